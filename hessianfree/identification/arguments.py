"""Checking a user's records, and bringing them into standard units."""

from typing import Any, NamedTuple, Self

import numpy as np

from hessianfree.objective.columns import Columns, require_same_row_order
from hessianfree.support import validation


def are_several(values: Any) -> bool:
    """Whether `values` is a list of records. Lists of lists of one length are the rows of one."""
    if not isinstance(values, list | tuple) or not values:
        return getattr(values, "ndim", None) == 3
    first = values[0]
    if not isinstance(first, list | tuple):
        return np.ndim(first) > 0
    return np.ndim(first) > 1 or len(set(map(np.size, values))) > 1


def as_list(values: Any) -> list[Any]:
    """The records in `values`."""
    return list(values) if are_several(values) else [values]


def matrices(name: str, values: Any, columns: Columns | None = None) -> list[np.ndarray]:
    """Each record as (steps, columns). Tables are matched to `columns`, or else to the first."""
    found = []
    for index, record in enumerate(as_list(values)):
        label = f"{name}[{index}]" if are_several(values) else name
        given = validation.real_array(
            label, columns.matched(label, record) if columns else record, float
        )
        matrix = given[:, None] if given.ndim == 1 else given
        if matrix.ndim != 2 or not matrix.size or (columns and matrix.shape[1] != columns.size):
            width = columns.size if columns else "columns"
            raise ValueError(f"{label} must have shape (steps, {width}), not {given.shape}")
        validation.require_finite(label, given, allow_nan=True)
        if name == "u" and (empty := np.isnan(matrix).all(axis=0)).any():
            raise ValueError(f"column {empty.argmax()} of {label} has only NaN")
        if columns is None:
            columns = Columns("input" if name == "u" else "target", matrix.shape[1], None)
            columns = columns._replace(names=columns.names_after(as_list(values)))
        found.append(matrix)
    return found


def require_paired(
    name: str, inputs: list[np.ndarray], outputs: list[np.ndarray], may_be_shorter: bool = False
) -> None:
    """Refuse outputs, which errors call `name`, that are not those of these inputs."""
    if len(inputs) != len(outputs):
        raise ValueError(f"{name} must have {len(inputs)} record(s), like u, not {len(outputs)}")
    for index, (u, y) in enumerate(zip(inputs, outputs, strict=True)):
        if len(y) > len(u) or (len(y) < len(u) and not may_be_shorter):
            label, limit = (
                f"{name}[{index}]" if len(inputs) > 1 else name,
                "at most " * may_be_shorter,
            )
            raise ValueError(f"{label} must have {limit}{len(u)} steps, like its u, not {len(y)}")


def require_same_order(u: Any, y: Any, columns: Columns) -> None:
    """Refuse tables whose steps pair up in one way by label, and in another by position."""
    for pair in zip(as_list(u), as_list(y), strict=True):
        require_same_row_order("", *pair, columns)


class Units(NamedTuple):
    """The mean and the standard deviation of each column. A constant one has none."""

    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, name: str, records: list[np.ndarray]) -> Self:
        """Those of the values that are not NaN."""
        values = np.concatenate(records)
        if (empty := np.isnan(values).all(axis=0)).any():
            raise ValueError(f"column {empty.argmax()} of {name} has only NaN")
        low, high = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
        span = high - low
        shares = (values - low) / np.where(span, span, 1)  # so that no square overflows or vanishes
        return cls(low + span * np.nanmean(shares, axis=0), span * np.nanstd(shares, axis=0))

    def apply(self, values: np.ndarray) -> np.ndarray:
        """From the user's units to the net's, in which a constant column is always 0."""
        return (values - self.mean) / np.where(self.scale, self.scale, np.inf)

    def undo(self, values: np.ndarray) -> np.ndarray:
        """From the net's units to the user's."""
        return values * self.scale + self.mean
