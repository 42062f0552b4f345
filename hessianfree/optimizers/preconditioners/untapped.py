"""Weights that no tap shows. A user's layer may leave some out, and others reach no loss."""

from collections.abc import Iterable

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.nn.parameters import Block
from hessianfree.optimizers.preconditioners.base import Point


class Untapped:
    """The weights outside some blocks, which all count as having their mean curvature."""

    def __init__(self, backend: Backend, size: int, tapped: Iterable[Block]) -> None:
        signs = np.random.default_rng(0).integers(2, size=size, dtype=np.int8) * 2 - 1
        for block in tapped:
            signs[block.start : block.stop] = 0
        self._backend, self._count = backend, np.count_nonzero(signs)
        self._signs = backend.to_device(signs.astype(backend.dtype))
        self._product = backend.vector(size)

    def curvature(self, point: Point) -> float:
        """Hutchinson's estimate of the mean of their diagonal of G, from one product."""
        point.objective.curvature(point.precision).apply(self._signs, self._product)
        total = self._backend.inner(self._signs, self._product)
        return total / self._count if 0 < total < np.inf else 0.0

    def add_curvature(self, point: Point, diagonal: Array) -> None:
        """Add that to their entries of a vector."""
        self._backend.combine(self.curvature(point), self._signs, 0, self._signs, self._product)
        self._backend.multiply(self._product, self._signs, diagonal, increment=True)
