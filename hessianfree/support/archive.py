"""Plain data in an ``.npz`` file: its structure as JSON, and its arrays beside that.

Plain data is None, booleans, numbers, strings, slices, NumPy's numeric arrays, scalars and random
generators, and lists, tuples, sets and dicts of those. Nothing is pickled.
"""

import json
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from hessianfree.support.files import atomic_write

_STRUCTURE = "description"
_NUMERIC = "biufc"
# Someone may have compressed the file, but weights do not shrink much.
_MOST_EXPANSION, _FREE_BYTES = 20, 2**24
_MOST_DEPTH = 30
_BIT_GENERATORS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"

#: What reading a damaged file, or making sense of what it held, can raise.
DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, EOFError, SyntaxError),
    *(RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether `write` can store a value, and `read` gives back the same."""
    if depth > _MOST_DEPTH:
        return False
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in _NUMERIC
    if type(value) in (np.random.RandomState, np.random.Generator):
        return random_state(value)["bit_generator"] in _BIT_GENERATORS
    if type(value) in (list, tuple, set, dict):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return all(is_plain(part, depth + 1) for part in parts)
    return value is None or type(value) in (bool, int, float, str, slice, range)


def random_state(rng: Any) -> dict[str, Any]:
    """The state of a RandomState or a Generator."""
    is_generator = isinstance(rng, np.random.Generator)
    return dict(rng.bit_generator.state if is_generator else rng.get_state(legacy=False))


def set_random_state(rng: Any, state: dict[str, Any]) -> None:
    """The inverse of `random_state`."""
    inner = state["state"]
    # NumPy does not check this index into the generator's memory.
    if not (0 <= inner.get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("the random state is out of range")
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = state
    else:
        rng.set_state(state)


def write(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    """Replace a file, atomically. Its arrays are named for their place in `content`."""
    arrays: dict[str, Any] = {}
    arrays[_STRUCTURE] = np.bytes_(json.dumps(_encoded(content, "", arrays)))
    with atomic_write(path, durable=True) as file:
        np.savez(file, **arrays)


def read(path: str | os.PathLike[str]) -> Any:
    """Read what `write` wrote, in memory that is bounded by the file's size.

    Raises
    ------
    Exception
        One of `DAMAGE`, if the file is anything else.
    """
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                room = _MOST_EXPANSION * os.fstat(file.fileno()).st_size + _FREE_BYTES
                if sum(member.file_size for member in archive.infolist()) > room:
                    raise ValueError("it claims to hold far more than its size allows")
                unread = {member.filename: member for member in archive.infolist()}

                def array(name: str) -> np.ndarray:
                    return _read_array(archive, unread.pop(f"{name}.npy"))

                return _decoded(json.loads(array(_STRUCTURE).item()), array)
        except OSError as error:  # a damaged offset sends the reader outside the file
            raise ValueError(error) from None


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} is compressed in an unknown way")
    with archive.open(member) as file:
        if np.lib.format.read_magic(file) != (1, 0):
            raise ValueError(f"{member.filename} is an array of an unknown version")
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        size = math.prod(shape) * dtype.itemsize
        if dtype.kind not in _NUMERIC + "S" or size != member.file_size - file.tell():
            raise ValueError(f"{member.filename} does not hold the {shape} {dtype} that it claims")
        file.seek(0)
        return np.lib.format.read_array(file)


def _encoded(value: Any, place: str, arrays: dict[str, Any]) -> Any:
    def each(parts: Any) -> list[Any]:
        return [_encoded(part, f"{place}.{index}", arrays) for index, part in enumerate(parts)]

    match value:
        case None | bool() | int() | float() | str() if not isinstance(value, np.generic):
            return value
        case np.str_():
            return str(value)
        case np.dtype():
            return value.str
        case np.generic():
            return {"$scalar": [value.dtype.name, str(value.item())]}
        case np.ndarray():
            name = place.lstrip(".")
            name += f"~{len(arrays)}" * (name in arrays)
            arrays[name] = value
            return {"$array": name}
        case list():
            return each(value)
        case dict() if all(isinstance(key, str) and key[:1] != "$" for key in value):
            return {key: _encoded(part, f"{place}.{key}", arrays) for key, part in value.items()}
        case dict():
            return {"$dict": each(map(list, value.items()))}
        case tuple() | set():
            return {"$set" if isinstance(value, set) else "$tuple": each(value)}
        case slice() | range():
            return {f"${type(value).__name__}": each([value.start, value.stop, value.step])}
        case np.random.RandomState() | np.random.Generator():
            return {f"${type(value).__name__}": _encoded(random_state(value), place, arrays)}
    raise TypeError(f"{place.lstrip('.')} is a {type(value).__name__}, which cannot be stored")


def _decoded(value: Any, array: Callable[[str], np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_decoded(part, array) for part in value]
    if not isinstance(value, dict):
        return value
    parts = {key: _decoded(part, array) for key, part in value.items()}
    match list(parts.items()):
        case [("$array", name)]:
            return array(name)
        case [("$scalar", [str(name), text])] if np.dtype(name).kind in _NUMERIC:
            return np.dtype(name).type(text == "True" if name == "bool" else text)
        case [("$dict" | "$set" | "$tuple" as kind, items)]:
            return {"$dict": dict, "$set": set, "$tuple": tuple}[kind](items)
        case [("$slice" | "$range" as kind, items)]:
            return slice(*items) if kind == "$slice" else range(*items)
        case [("$RandomState" | "$Generator" as kind, state)]:
            if state["bit_generator"] not in _BIT_GENERATORS:
                raise ValueError(f"{state['bit_generator']!r} is not a known random generator")
            rng = getattr(np.random, kind[1:])(getattr(np.random, state["bit_generator"])(0))
            set_random_state(rng, state)
            return rng
    return parts
