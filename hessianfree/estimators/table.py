"""Weighted rows: merging and splitting them."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from hessianfree.objective.formats import Weighted
from hessianfree.training.fingerprints import checksum


class Table(NamedTuple):
    """Distinct rows of inputs and targets, and how many observations each stands for."""

    inputs: np.ndarray
    targets: np.ndarray
    counts: np.ndarray

    @classmethod
    def merged(cls, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Self:
        """Sort the rows, merge equal ones, and drop those without weight.

        Training magnifies rounding. Only this makes a weight of 2 give the very same net as a
        repeated row does.
        """
        rows = np.ascontiguousarray(np.hstack([inputs, targets]), np.float64)
        if not weights.all():
            rows, weights = rows[weights > 0], weights[weights > 0]
        keys = rows.view(f"V{rows[0].nbytes}").ravel()
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        counts = np.bincount(groups, weights)
        # Weights that sum to 1, say, do not mean that there is just one observation.
        counts = counts / min(1.0, counts.mean())
        width = inputs.shape[1]
        return cls(rows[firsts, :width], rows[firsts, width:], counts)

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.counts)

    @property
    def total(self) -> float:
        """The number of observations."""
        return float(self.counts.sum())

    @property
    def checksums(self) -> dict[str, int]:
        """For the inputs and for the targets, a number that other ones all but surely change."""
        columns = {"inputs": self.inputs, "targets": self.targets}
        return {name: checksum(x) for name, x in columns.items()}

    def for_net(self) -> tuple[np.ndarray, Any]:
        """Inputs and targets on which a net's loss is the mean over the observations."""
        if np.ptp(self.counts) == 0:
            return self.inputs, self.targets
        return self.inputs, Weighted(self.targets, self.counts / self.counts.mean())

    def weighed(self, relevance: np.ndarray) -> Self:
        """The same with a factor on each input."""
        return self._replace(inputs=self.inputs * relevance)

    def take(self, rows: np.ndarray) -> Self:
        """Some of the rows."""
        return type(self)(*(column[rows] for column in self))

    def to_hold_out(self, share: float, stratify: bool, rng: np.random.Generator) -> np.ndarray:
        """A mask that picks a share of each class, but never the last of one."""
        order = rng.permutation(self.size)
        classes = self.targets[order] @ np.arange(1, 1 + self.targets.shape[1]) * stratify
        held = np.zeros(self.size, bool)
        for each in np.unique(classes):
            members = order[classes == each]
            held[members[: min(math.ceil(share * len(members)), len(members) - 1)]] = True
        if not held.any():
            raise ValueError(
                f"early_stopping needs rows to hold out, and {self.size} distinct ones are too few"
            )
        return held
