"""Reading pickles of plain data, without running the code that a pickle can name."""

import io
import os
import pickle
import pickletools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

# What NumPy's arrays and scalars are rebuilt with.
_ARRAYS = {
    "_codecs.encode",
    "numpy.dtype",
    "numpy.ndarray",
    "numpy._core.multiarray.scalar",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.numeric._frombuffer",
}


def load_arrays(path: str | os.PathLike[str]) -> Any:
    """Unpickle a file that names nothing but NumPy's arrays and scalars."""
    return _load(path, _ARRAYS)


def load_numbers(path: str | os.PathLike[str]) -> Any:
    """Unpickle dicts and lists of text, numbers and NumPy's real scalars."""
    return _load(path, _STAND_INS)


def _load(path: str | os.PathLike[str], allowed: Collection[str]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            module = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins")
            if (full := f"{module}.{name}") not in allowed:
                raise ValueError(f"it may not hold a {full}")
            return allowed[full] if isinstance(allowed, dict) else super().find_class(module, name)

    content = Path(path).read_bytes()
    try:
        _check_opcodes(content)
        return Unpickler(io.BytesIO(content)).load()
    except Exception as error:  # damaged pickles raise nearly every kind
        raise ValueError(f"{path} is not a pickle of the expected data: {error!s:.200}") from None


def _check_opcodes(content: bytes) -> None:
    """Refuse sizes that a damaged file only claims, for which the unpickler would allocate."""
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
            raise ValueError("it is damaged")
        if opcode.name.endswith("STRING"):
            raise ValueError(
                "Python 2 wrote it. If you trust it, read it with "
                'pickle.load(file, encoding="latin1"), and dump it again'
            )


class _NumberType:
    """Stands for ``numpy.dtype``, whose own ``__setstate__`` believes whatever it is told."""

    def __init__(self, code: Any, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biuf":
            raise ValueError("it may hold only NumPy scalars that are real numbers")

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


_STAND_INS = {
    "builtins.list": list,
    "collections.defaultdict": lambda factory: {},
    "numpy.dtype": _NumberType,
    "numpy._core.multiarray.scalar": lambda kind, data: np.frombuffer(data, kind.dtype)[0],
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # bytes, in protocols 0 to 2
}
