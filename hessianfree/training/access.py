"""How the methods and attributes of a net reach its `Learner`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def in_turn(method: Method) -> Method:
    """Decorate a method of a net that uses the device."""

    @functools.wraps(method)
    def wrapper(net: Any, *args: Any, **kwargs: Any) -> Any:
        with net._learner.turn():
            return method(net, *args, **kwargs)

    return cast(Method, wrapper)


def from_learner(name: str, doc: str) -> Any:
    """An attribute that the learner holds."""

    def holder(net: Any) -> dict[str, Any]:
        return vars(vars(net).get("_learner", net))  # a subclass may set it before the constructor

    return property(
        lambda net: holder(net).get(name),
        lambda net, value: holder(net).update({name: value}),
        doc=doc,
    )
