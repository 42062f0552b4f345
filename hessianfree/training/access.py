"""How the methods and attributes of a net reach its `Learner`."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def locked(method: Method) -> Method:
    """Decorate a method of a net that computes, so that other threads wait for it."""

    @functools.wraps(method)
    def wrapper(net: Any, *args: Any, **kwargs: Any) -> Any:
        with net._learner.locked():
            return method(net, *args, **kwargs)

    return cast(Method, wrapper)


def changing(net: Any, action: str) -> AbstractContextManager[None]:
    """`Learner.changing`, if the net has its learner yet."""
    return net._learner.changing(action) if "_learner" in vars(net) else nullcontext()


def from_learner(name: str, doc: str) -> Any:
    """An attribute that the learner holds."""

    def holder(net: Any) -> dict[str, Any]:
        return vars(vars(net).get("_learner", net))  # a subclass may set it before the constructor

    def write(net: Any, value: Any) -> None:
        with changing(net, "change the net"):
            holder(net)[name] = value

    return property(lambda net: holder(net).get(name), write, doc=doc)
