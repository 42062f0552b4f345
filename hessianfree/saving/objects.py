"""Layers, nonlinearities, losses and optimizers as plain data, and back.

The library's own are stored as the arguments of their constructors, which check them again. A
user's are stored as their attributes, and rebuilt only from classes that the user hands over.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hessianfree import loss_funcs, nn
from hessianfree import nonlinearities as nl
from hessianfree.optimizers import SGD, Optimizer
from hessianfree.optimizers.state import arguments_of, hessian_free_from
from hessianfree.support import archive

_PARTS = nn.Layer, nl.Nonlinearity, loss_funcs.LossFunction

# The attributes that are also the arguments. Layers know their own.
_ARGUMENTS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys([getattr(nn, name) for name in nn.__all__ if name != "Layer"], ()),
    **dict.fromkeys([nl.Linear, nl.Tanh, nl.Logistic, nl.Gaussian, nl.Softmax, nl.LogSoftmax], ()),
    **dict.fromkeys([nl.Formula, loss_funcs.Formula], ("expression",)),
    nl.ReLU: ("max",),
    nl.SoftLIF: ("sigma", "tau_rc", "tau_ref", "amp"),
    nl.Continuous: ("base", "coeff"),
    **dict.fromkeys([loss_funcs.SquaredError, loss_funcs.ClassificationError], ()),
    **dict.fromkeys([loss_funcs.CrossEntropy, loss_funcs.BinaryCrossEntropy], ()),
    loss_funcs.NegativeLogLikelihood: (),
    **dict.fromkeys([loss_funcs.SparseL1, loss_funcs.SparseL2], ("weight", "layers", "target")),
    loss_funcs.StructuralDamping: ("weight", "layers", "opt"),
    loss_funcs.LossSet: ("set",),
}


def _stored_name(kind: type) -> str:
    return "FormulaLoss" if kind is loss_funcs.Formula else kind.__name__


def _continuous(base: Any, coeff: Any) -> nl.Continuous:
    made = nl.Continuous(base, 1 / coeff)
    made.coeff = coeff  # exactly
    return made


_BUILDERS: dict[str, Callable[..., Any]] = {
    **{_stored_name(kind): kind for kind in [*_ARGUMENTS, SGD]},
    "HessianFree": hessian_free_from,
    "Continuous": _continuous,
    "StructuralDamping": lambda opt, **rest: loss_funcs.StructuralDamping(**rest, optimizer=opt),
}


def _origin(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class MissingClassError(ValueError):
    """A file needs a class, or an object, that only the user has."""


class Describer:
    """Turns objects into plain data. One that it meets again becomes a reference.

    Attributes
    ----------
    unsaved : list of str
        The attributes of users' objects that are not plain data.
    """

    def __init__(self) -> None:
        self.unsaved: list[str] = []
        self._numbers: dict[int, int] = {}

    def __call__(self, value: Any) -> Any:
        """Describe a value. A user's optimizer, which predictions never need, becomes None."""
        if type(value) in (list, tuple):
            return type(value)(map(self, value))
        if isinstance(value, Optimizer) or hasattr(value, "compute_update"):
            arguments = arguments_of(value)
            if arguments is None or not archive.is_plain(arguments):
                return None
        elif not isinstance(value, _PARTS):
            return value
        elif type(value) in _ARGUMENTS and all(map(_can_describe, _settings(value))):
            arguments = {name: getattr(value, name) for name in _ARGUMENTS[type(value)]}
            arguments |= value.arguments() if isinstance(value, nn.Layer) else {}
        else:
            arguments = None
        if id(value) in self._numbers:
            return {"@same": self._numbers[id(value)]}
        number = self._numbers[id(value)] = len(self._numbers)
        if arguments is None:
            return {"@number": number} | self.own(value, attributes_of(value))
        described = {name: self(argument) for name, argument in arguments.items()}
        return {"@number": number, "class": _stored_name(type(value)), "arguments": described}

    def own(self, value: object, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Describe an object of a user's class by some of its attributes."""
        name = type(value).__name__
        unsaved = [key for key, part in attributes.items() if not _can_describe(part)]
        self.unsaved += [f"{name}.{key}" for key in unsaved]
        saved = {key: self(part) for key, part in attributes.items() if key not in unsaved}
        return {
            "class": name,
            "origin": _origin(type(value)),
            "attributes": saved,
            "unsaved": unsaved,
        }


def attributes_of(value: object) -> dict[str, Any]:
    """An object's attributes, those in slots included."""
    state: Any = object.__getstate__(value)
    return {
        key: part
        for each in (state if isinstance(state, tuple) else [state])
        for key, part in (each or {}).items()
    }


def _settings(built_in: object) -> Iterable[Any]:
    """Its attributes, among which a user may have put a method."""
    return (value for name, value in vars(built_in).items() if name != "opt")


def _can_describe(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_can_describe, value))
    return isinstance(value, (*_PARTS, Optimizer)) or archive.is_plain(value)


class Builder:
    """Rebuilds what a `Describer` described, with the user's classes or instances of them."""

    def __init__(self, classes: Iterable[Any]) -> None:
        self._given = list(classes)
        self._built: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        """Rebuild a value."""
        match value:
            case list() | tuple():
                return type(value)(map(self, value))
            case {"@same": number}:
                return self._built[number]
            case {"@number": number, "arguments": arguments}:
                if value["class"] not in _BUILDERS:
                    raise ValueError(f"{value['class']!r} is not one of the library's classes")
                built = {name: self(argument) for name, argument in arguments.items()}
                self._built[number] = _BUILDERS[value["class"]](**built)
                return self._built[number]
            case {"@number": number}:
                return self.own(value, number)
        return value

    def own(self, description: dict[str, Any], number: int = -1) -> Any:
        """Rebuild an object of a user's class, in an instance if one was handed over."""
        name, unsaved = description["class"], description["unsaved"]
        classes = [each if isinstance(each, type) else type(each) for each in self._given]
        matches = [index for index, kind in enumerate(classes) if kind.__name__ == name]
        if len({classes[index] for index in matches}) > 1:
            matches = [i for i in matches if _origin(classes[i]) == description["origin"]]
        instances = [index for index in matches if not isinstance(self._given[index], type)]
        if not instances and len({classes[index] for index in matches}) > 1:
            raise MissingClassError(f"several classes are called {name}: hand over instances")
        if unsaved and not instances:
            raise MissingClassError(
                f"the net has a {name} whose {', '.join(unsaved)} could not be stored: hand over "
                f"an instance for each such object, as in load(path, classes=[{name}(...)])"
            )
        if not matches:
            raise MissingClassError(
                f"the net needs your class {name}: hand it over, as in load(path, classes=[{name}])"
            )
        made: Any = self._given[instances[0]] if instances else object.__new__(classes[matches[0]])
        if instances:
            self._given[instances[0]] = type(made)  # each serves one object
        self._built[number] = made
        for key, part in description["attributes"].items():
            object.__setattr__(made, key, self(part))
        return made
