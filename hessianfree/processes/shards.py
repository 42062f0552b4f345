"""Bringing the rows that each process was given into one form."""

import sys
from typing import Any

import numpy as np

from hessianfree.nonlinearities import Plant
from hessianfree.objective.data import Dataset, PlantSource, Source
from hessianfree.processes.process_group import ProcessGroup
from hessianfree.support.ragged import padded, sequences_in


def has_no_rows(*arrays: Any) -> bool:
    """Whether inputs and targets are None or empty."""

    def is_empty(values: Any) -> bool:
        if isinstance(values, list | tuple):
            return not values
        return not isinstance(values, Plant) and tuple(getattr(values, "shape", ()))[:1] == (0,)

    return all(values is None or is_empty(values) for values in arrays)


def aligned(group: ProcessGroup, shard: Source | None) -> tuple[Source, np.ndarray] | None:
    """Return this process's rows and the count in each process; None if no process has any.

    Sequences are padded to the longest in any process, as they would be in one. A process without
    rows gets one of another's as a stand-in, which is not counted.
    """
    own = 0 if shard is None else len(shard), shard and shard.steps, isinstance(shard, PlantSource)
    counts, steps, are_plants = zip(*group.gather(own), strict=True)
    if not any(counts):
        return None
    if any(are_plants) and not all(are_plants):
        raise ValueError(
            f"rank {are_plants.index(True)} has a plant and rank {are_plants.index(False)} has "
            "none: with comm=, give every process a plant of its own, or none"
        )
    if not all(counts):
        first = shard.rows(np.arange(1)).examples if isinstance(shard, Dataset) else None
        stand_in = group.tell(first, root=int(np.flatnonzero(counts)[0]))
        shard = shard or stand_in
    assert shard is not None
    longest = max(each or 0 for each in steps)
    if isinstance(shard, Dataset) and shard.steps and shard.steps < longest:
        shard = _padded(shard, longest)
    return shard, np.array(counts)


def _padded(shard: Dataset, steps: int) -> Dataset:
    shape, targets = shard.inputs.shape[:2], shard.targets
    if targets is not None and not (
        targets.ndim == 3 and targets.shape[:2] == shape and targets.dtype.kind == "f"
    ):
        raise ValueError(
            "the processes' sequences differ in length, so targets must be floats of shape "
            f"(sequences, steps, features), not {targets.dtype} of shape {targets.shape}"
        )

    lengths = np.full(*shape) if shard.lengths is None else shard.lengths
    most_bytes = int(min(shard.most_copied, sys.maxsize))

    def pad(values: Any, filling: float) -> Any:
        if values is None:
            return None
        return padded(sequences_in(values, lengths), steps, filling, most_bytes)

    weights = None if shard.weights is None else np.asarray(pad(shard.weights, 0))
    longer = Dataset(pad(shard.inputs, 0), pad(targets, np.nan), lengths, weights)
    longer.most_copied, longer.starts = shard.most_copied, shard.starts
    return longer
