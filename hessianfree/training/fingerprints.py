"""Hashes by which weights and examples are known again. Files depend on every one of them."""

import zlib
from collections.abc import Iterator

import numpy as np

from hessianfree.objective.data import Dataset

# Examples are read so many bytes at a time at most, and a block is copied about so many times.
_BLOCK_BYTES, _COPIES = 2**22, 8
_SAMPLED_ROWS = 16


def checksum(array: np.ndarray) -> int:
    """A hash of an array's bytes."""
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def sum_of_row_hashes(data: Dataset) -> int:
    """A hash of every example, whatever their order. Those of shards add up, modulo 2**64."""
    total = 0
    for block in _blocks(data):
        lengths = np.full(len(block), block.steps or 1) if block.lengths is None else block.lengths
        weights = None if block.weights is None else block.weights[:, 0]  # not those of padding
        parts = block.inputs, block.targets, lengths, weights, *block.starts.values()
        rows = np.hstack([_bytes_by_row(x, block.inputs.dtype) for x in parts if x is not None])
        hashes = np.fromiter(map(zlib.crc32, rows), np.uint64, len(rows))
        # A CRC is linear, so the changes to two rows could cancel. Cubing permutes the odd numbers.
        total += int(((2 * hashes + 1) ** 3).sum())
    return total


def sum_of_values(data: Dataset) -> int:
    """The sum of the leading bits of the inputs and targets, whatever their places."""
    total = 0
    for block in _blocks(data):
        for values in block.inputs, block.targets:
            if values is not None and values.dtype.kind in "biuf":
                patterns = np.nan_to_num(values.astype(float)).view(np.uint64)
                total += int((patterns >> 24).sum(dtype=np.uint64))
    return total


def sampled_rows(count: int) -> np.ndarray:
    """Which of so many examples stand for all, where reading all would take too long."""
    return np.linspace(0, count - 1, _SAMPLED_ROWS).astype(int)


def checksums(sample: Dataset) -> list[int]:
    """Those of the inputs and the targets."""
    arrays = sample.inputs, sample.targets
    return [checksum(array) for array in arrays if array is not None and array.dtype != object]


def _blocks(data: Dataset) -> Iterator[Dataset]:
    """All the examples, a few at a time, on the host."""
    row_bytes = sum(8 * x.size for x in (data.inputs, data.targets) if x is not None) / len(data)
    count = max(1, int(min(_BLOCK_BYTES, data.most_copied / _COPIES) / row_bytes))
    for start in range(0, len(data), count):
        yield data.rows(np.arange(start, min(start + count, len(data)))).examples


def _bytes_by_row(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The same bytes for equal values: NaN and zero each have several forms."""
    rows = values.reshape(len(values), -1)
    rows = rows.astype(dtype if rows.dtype == dtype else np.float64, order="C")
    rows += 0
    rows[np.isnan(rows)] = np.nan
    return rows.view(np.uint8)
