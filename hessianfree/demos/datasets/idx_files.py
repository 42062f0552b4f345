"""Reading IDX, the format of MNIST."""

import gzip
import io
import math
import struct
import zlib
from pathlib import Path

import numpy as np

_MOST_BYTES = 2**28  # five times MNIST's largest file


def read_idx(path: Path) -> np.ndarray:
    """Read an IDX file of up to 256 MiB of unsigned bytes, gzipped or not.

    Raises
    ------
    ValueError
        If it is anything else. No more is unpacked than the header announces.
    """
    with open(path, "rb") as file:
        is_packed = file.peek(2).startswith(b"\x1f\x8b")
        try:
            return _parse_idx(path, gzip.GzipFile(fileobj=file) if is_packed else file)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}") from None


def _parse_idx(path: Path, file: io.BufferedIOBase) -> np.ndarray:
    magic = file.read(4)
    if len(magic) < 4 or magic[:3] != b"\0\0\x08" or not 0 < magic[3] <= 4:
        raise ValueError(f"{path} is not an IDX file of unsigned bytes")
    if len(sizes := file.read(4 * magic[3])) < 4 * magic[3]:
        raise ValueError(f"{path} ends within its header")
    shape = struct.unpack(f">{magic[3]}I", sizes)
    if not 0 < (count := math.prod(shape)) <= _MOST_BYTES:
        raise ValueError(f"{path} claims the shape {shape}; 1 to {_MOST_BYTES:,} values are read")
    data = _read_up_to(file, count + 1)  # the attempt at one more has gzip test its checksum
    if len(data) != count:
        found = len(data) if len(data) < count else "more"
        raise ValueError(f"{path} should hold {shape} values, but has {found}")
    return np.frombuffer(data, np.uint8).reshape(shape)


def _read_up_to(file: io.BufferedIOBase, count: int) -> bytearray:
    """In pieces, because ``read(count)`` allocates it all, however little there is."""
    data = bytearray()
    while piece := file.read(min(count - len(data), 2**20)):
        data += piece
    return data


def unpacked(download: bytes) -> bytes:
    """The content of a gzip file, as far as an IDX file may go."""
    return bytes(_read_up_to(gzip.GzipFile(fileobj=io.BytesIO(download)), _MOST_BYTES))
