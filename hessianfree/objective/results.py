"""Putting the results of forward passes over chunks back together, on the host."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hessianfree.objective.data import Dataset, Source
from hessianfree.objective.forward import ForwardPass


def collected(data: Source, passes: Iterable[ForwardPass], with_derivatives: bool) -> Any:
    """Every layer's outputs for all of `data`, or a pair of those and their derivatives."""
    outputs, derivatives = [], []
    for forward in passes:
        outputs.append(forward.outputs())
        derivatives.append(forward.derivatives() if with_derivatives else [])
    results = tuple(
        [joined(data, chunks, layer) for layer, chunks in enumerate(zip(*each, strict=True))]
        for each in (outputs, derivatives)
    )
    return results if with_derivatives else results[0]


def joined(data: Source, chunks: Sequence[np.ndarray], layer: int) -> Any:
    """One layer's results for all chunks of `data`, in the form that its inputs had."""
    output = chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
    result = data.trimmed(output) if isinstance(data, Dataset) else output
    real = result if isinstance(result, list) else [result]
    if not np.isfinite(output).all() and not all(np.isfinite(x).all() for x in real):
        raise OverflowError(f"the output of layer {layer} is not finite; the weights are too large")
    return result


def in_order(groups: Sequence[Any], order: np.ndarray) -> Any:
    """Join the groups' lists of sequences, however those are nested, and put them in this order."""
    if isinstance(groups[0][0], np.ndarray):
        sequences = [sequence for group in groups for sequence in group]
        return [sequences[index] for index in order]
    return type(groups[0])(in_order(each, order) for each in zip(*groups, strict=True))
