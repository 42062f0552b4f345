"""Refusing data whose variation the net's dtype cannot hold."""

from typing import Any

import numpy as np

from hessianfree.objective.data import Dataset
from hessianfree.objective.formats import DataFormat, take_rows
from hessianfree.training import tuning
from hessianfree.training.fingerprints import sampled_rows
from hessianfree.training.moments import Moments, rows_of

# Squares of spreads must leave room for errors that are a millionth of them.
_SPREADS = {np.dtype(np.float32): (1e-12, 1e15), np.dtype(np.float64): (1e-100, 1e100)}


def require_resolved(name: str, moments: Moments, dtype: np.dtype) -> None:
    """Refuse a column that is too far from 0 for its spread, or of an extreme size."""
    rounding, (least, most) = np.finfo(dtype).eps * abs(moments.mean), _SPREADS[dtype]
    is_blurred = moments.spread * moments.doubt < tuning.DATA.least_roundings * rounding
    is_lost = (is_blurred | (moments.spread < least) | (moments.spread > most)) & (
        moments.deviation > 0
    )
    if is_lost.any():
        column = is_lost.argmax()
        cure = "subtract its mean" if is_blurred[column] else "give it in other units"
        if dtype != np.float64:
            cure = f"give the net dtype=np.float64, or {cure}"
        raise ValueError(
            f"column {column} of {name} varies by about {moments.deviation[column]:.2g} around "
            f"{moments.mean[column]:.6g}, which {dtype} cannot resolve well enough: {cure}"
        )


def require_not_rounded_away(form: DataFormat, data: Dataset, has_targets: bool) -> None:
    """Likewise for the values as they were given, since rounding may have made them constant."""
    if form.dtype == np.float64 or len(data) < 2 or all(map(_is_single, data.originals)):
        return
    rows = np.unique(sampled_rows(len(data)))
    wide = form._replace(dtype=np.dtype(np.float64), memory_limit=None)
    inputs, targets = data.originals
    sample = wide.labelled(*take_rows(inputs, targets, rows, wide.dtype), any_targets=True)
    assert isinstance(sample, Dataset)
    sample = sample.rows().examples
    for name, given in zip(["inputs", "targets"][: 1 + has_targets], data.originals, strict=False):
        if not _is_single(given):
            values = rows_of(sample, getattr(sample, name))
            with np.errstate(over="ignore"):
                is_constant = Moments.of(values.astype(form.dtype)).deviation == 0
            moments = Moments.of(values)
            lost = moments._replace(deviation=moments.deviation * is_constant)
            require_resolved(name, lost, form.dtype)


def _is_single(values: Any) -> bool:
    return str(getattr(values, "dtype", "")).endswith("float32")  # PyTorch's too
