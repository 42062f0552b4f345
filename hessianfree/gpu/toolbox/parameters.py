"""Parameter lists such as ``"T x, raw int32 table"``, and the types that a call gives them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hessianfree.cuda.tensor import Tensor

C_TYPES = {
    np.dtype(code): name
    for code, name in {
        "?": "bool",
        "i1": "signed char",
        "i2": "short",
        "i4": "int",
        "i8": "long long",
        "u1": "unsigned char",
        "u2": "unsigned short",
        "u4": "unsigned int",
        "u8": "unsigned long long",
        "f2": "float16",
        "f4": "float",
        "f8": "double",
        "c8": "complex<float>",
        "c16": "complex<double>",
    }.items()
}
IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)


class Parameter(NamedTuple):
    """`type` is a dtype, or the letter of a placeholder."""

    name: str
    type: np.dtype | str
    is_raw: bool
    is_output: bool

    def dtype(self, placeholders: dict[str, np.dtype]) -> np.dtype:
        """Its type in one call."""
        return placeholders[self.type] if isinstance(self.type, str) else self.type


def parse(in_params: str, out_params: str) -> list[Parameter]:
    """The inputs, and then the outputs."""
    parameters = []
    for label, listed in {"in_params": in_params, "out_params": out_params}.items():
        if not isinstance(listed, str):
            raise TypeError(f"{label} must be a string such as 'T x, float32 y', not {listed!r}")
        if listed.strip():
            parameters += [_parse_one(label, text.strip()) for text in listed.split(",")]
    names = [parameter.name for parameter in parameters]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two parameters are named {name!r}")
    return parameters


def named_dtype(name: str) -> np.dtype | None:
    """The dtype of that name, if kernels take it."""
    dtype = np.dtype(np.sctypeDict[name]) if name in np.sctypeDict else None
    return dtype if dtype is not None and dtype in C_TYPES else None


def supported(name: str, dtype: np.dtype) -> np.dtype:
    """Return `dtype` if kernels take it."""
    if dtype not in C_TYPES:
        raise TypeError(f"{name} has dtype {dtype}, and must be one of {_listed_types()}")
    return dtype


def decide_types(parameters: Sequence[Parameter], arguments: Sequence[Any]) -> dict[str, np.dtype]:
    """Each placeholder's dtype: that of its outputs, else its input arrays, else its numbers."""
    given = list(zip(parameters, arguments, strict=False))  # the outputs may be left out
    deciders: dict[str, tuple[str, np.dtype]] = {}
    for (name, wanted, *_), argument in sorted(given, key=lambda pair: not pair[0].is_output):
        if not isinstance(argument, Tensor):
            continue
        dtype, reason = supported(name, argument.dtype), ""
        if isinstance(wanted, str):
            decider, decided = deciders.setdefault(wanted, (name, dtype))
            wanted, reason = decided, f", like {decider}, which also has type {wanted}"
        if dtype != wanted:
            raise TypeError(
                f"{name} must have dtype {wanted}{reason}, not {dtype}: arrays are never cast"
            )
    types = {letter: dtype for letter, (_, dtype) in deciders.items()}
    for name, letter, *_ in parameters:
        if isinstance(letter, str) and letter not in types:
            numbers = [n for p, n in given if isinstance(p.type, str) and p.type == letter]
            if not numbers:
                raise TypeError(f"no input decides the type {letter} of {name}: pass the outputs")
            # By their types alone, since the plan serves other values too.
            types[letter] = supported(name, np.result_type(*(type(n)(0) for n in numbers)))
    return types


def cast(name: str, number: Any, dtype: np.dtype) -> np.generic:
    """A number as a `dtype`."""
    try:
        if isinstance(number, np.complexfloating) and dtype.kind != "c":
            raise TypeError("it is complex")
        return dtype.type(number)
    except (TypeError, ValueError, OverflowError) as error:
        raise type(error)(f"{name} = {number!r} cannot be cast to {dtype}: {error}") from None


def _parse_one(label: str, text: str) -> Parameter:
    words = text.split()
    is_raw = len(words) == 3 and words[0] == "raw"
    if len(words) != 2 + is_raw or not IDENTIFIER.fullmatch(words[-1]):
        raise ValueError(f"{label} has {text!r} where '[raw] TYPE name' should be")
    kind, name = words[-2:]
    if name in ("i", "n") or name.startswith("_"):
        raise ValueError(f"{label} has {text!r}, but i, n and names that start with _ are reserved")
    decided = kind if re.fullmatch("[A-Za-z]", kind) else named_dtype(kind)
    if decided is None:
        raise ValueError(
            f"{label} has {text!r}, whose type must be a single letter or one of {_listed_types()}"
        )
    return Parameter(name, decided, is_raw, label == "out_params")


def _listed_types() -> str:
    return ", ".join(map(str, C_TYPES))
