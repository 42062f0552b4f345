"""Reading pickles of plain data, without running the code that a pickle can name."""

import os
import pickle
from collections.abc import Collection
from typing import Any

#: What NumPy's scalars, and what its arrays, are rebuilt with.
NUMPY_SCALARS = frozenset({"numpy.dtype", "numpy._core.multiarray.scalar", "_codecs.encode"})
NUMPY_ARRAYS = NUMPY_SCALARS | {
    "numpy.ndarray",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.numeric._frombuffer",
}
_OLD_SPELLINGS = {"numpy.core": "numpy._core", "__builtin__": "builtins"}


def load_plain(path: str | os.PathLike[str], allowed: Collection[str]) -> Any:
    """Unpickle a file from Python 2 or 3 that names nothing but what is `allowed`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            for old, new in _OLD_SPELLINGS.items():
                module = module.replace(old, new)
            if f"{module}.{name}" not in allowed:
                raise pickle.UnpicklingError(f"it may not hold a {module}.{name}")
            return super().find_class(module, name)

    with open(path, "rb") as file:
        try:
            return Unpickler(file, encoding="latin1").load()
        except (pickle.UnpicklingError, EOFError, ValueError, TypeError, LookupError) as error:
            raise ValueError(f"{path} is not a pickle of the expected data: {error}") from None
