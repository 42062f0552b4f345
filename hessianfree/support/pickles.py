"""Reading pickles of plain data, without running the code that a pickle can name."""

import os
import pickle
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, ClassVar

import numpy as np

# What NumPy's arrays and scalars are rebuilt with.
_NUMPY_ARRAYS = frozenset(
    {
        "_codecs.encode",
        "numpy.dtype",
        "numpy.ndarray",
        "numpy._core.multiarray.scalar",
        "numpy._core.multiarray._reconstruct",
        "numpy._core.numeric._frombuffer",
    }
)
_OLD_SPELLINGS = {"numpy.core": "numpy._core", "__builtin__": "builtins"}
_LONGEST_LINE = 1000


def load_arrays(path: str | os.PathLike[str]) -> Any:
    """Unpickle a file from Python 2 or 3 that names nothing but NumPy's arrays and scalars."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return super().find_class(*_permitted(module, name, _NUMPY_ARRAYS).rsplit(".", 1))

    with open(path, "rb") as file, _refusing(path):
        return Unpickler(file, encoding="latin1").load()


def load_numbers(path: str | os.PathLike[str]) -> Any:
    """Unpickle dicts and lists of text, numbers and NumPy scalars, from Python 2 or 3.

    Nothing that the file names is called, and time and memory are in proportion to its size.
    """
    with open(path, "rb") as file, _refusing(path):
        return _NumbersUnpickler(_BoundedFile(file), encoding="latin1").load()


def _permitted(module: str, name: str, allowed: Collection[str]) -> str:
    for old, new in _OLD_SPELLINGS.items():
        module = module.replace(old, new)
    if f"{module}.{name}" not in allowed:
        raise pickle.UnpicklingError(f"it may not hold a {module}.{name}")
    return f"{module}.{name}"


@contextmanager
def _refusing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # damaged pickles raise nearly every kind
        reason = "it ends too soon" if isinstance(error, EOFError) else str(error)[:200]
        raise ValueError(f"{path} is not a pickle of the expected data: {reason}") from None


class _BoundedFile:
    """A file that allocates nothing for sizes that it only claims to have."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size

    def read(self, size: int) -> bytes:
        if size > self._size or len(data := self._file.read(size)) < size:
            raise EOFError
        return data

    def readline(self) -> bytes:
        line = self._file.readline(_LONGEST_LINE)
        if not line.endswith(b"\n"):
            raise EOFError if len(line) < _LONGEST_LINE else ValueError("a line is too long")
        return line


class _NumberType:
    """Stands for ``numpy.dtype``, whose own ``__setstate__`` believes whatever it is told."""

    def __init__(self, code: Any, *_: Any) -> None:
        if code not in ("b1", "f2", "f4", "f8", *(kind + size for kind in "iu" for size in "1248")):
            raise ValueError("it may hold only NumPy scalars that are real numbers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(">" if state[1] == ">" else "<")


def _scalar(kind: _NumberType, data: bytes | str) -> Any:
    if len(data) != kind.dtype.itemsize:
        raise ValueError("a NumPy scalar has the wrong size")
    return np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, kind.dtype)[0]


_STAND_INS: dict[str, Callable[..., Any]] = {
    "builtins.list": lambda: [],  # noqa: PIE807  (list itself would copy an argument)
    "collections.defaultdict": lambda factory: {},
    "numpy.dtype": _NumberType,
    "numpy._core.multiarray.scalar": _scalar,
    "_codecs.encode": lambda text, encoding: text,  # bytes, from Python 3 in protocols 0 to 2
}


class _Steps(dict[int, Callable[[Any], None]]):
    """What an unpickler does for each opcode that plain data needs."""

    _TUPLES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
    _UNNEEDED = (
        (pickle.EMPTY_SET + pickle.ADDITEMS + pickle.FROZENSET + pickle.BYTEARRAY8)
        + (pickle.INST + pickle.OBJ + pickle.NEWOBJ + pickle.NEWOBJ_EX)
        + (pickle.EXT1 + pickle.EXT2 + pickle.EXT4 + pickle.PERSID + pickle.BINPERSID)
        + (pickle.NEXT_BUFFER + pickle.READONLY_BUFFER)
    )

    def __init__(self) -> None:
        for code, step in pickle._Unpickler.dispatch.items():
            if code not in self._UNNEEDED:
                self[code] = self._flat_tuple(step) if code in self._TUPLES else step

    def __missing__(self, code: int) -> Any:
        raise pickle.UnpicklingError(f"it has the unexpected byte {code:#04x}")

    @staticmethod
    def _flat_tuple(step: Callable[[Any], None]) -> Callable[[Any], None]:
        def checked(unpickler: Any) -> None:
            step(unpickler)
            # Hashing nested tuples can take for ever, or overflow the C stack.
            made = unpickler.stack[-1]
            if len(made) > 16 or any(isinstance(each, tuple) for each in made):
                raise pickle.UnpicklingError("it may not hold long or nested tuples")

        return checked


class _NumbersUnpickler(pickle._Unpickler):
    """Built on the unpickler in Python: the one in C allocates whatever sizes a file claims."""

    dispatch: ClassVar[Any] = _Steps()

    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS[_permitted(module, name, _STAND_INS)]
        return lambda *arguments: stand_in(*arguments)  # a new one, as a pickle can set attributes
