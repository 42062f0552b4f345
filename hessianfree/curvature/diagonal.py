"""Estimates of the diagonal of G."""

from collections.abc import Iterable

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.parameters import Block
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.taps import Tap, cover
from hessianfree.objective import Objective
from hessianfree.support.cache import RecentlyUsed


class SquaredGradients:
    """The `mean` of the examples' squared gradients: the diagonal of the empirical Fisher matrix.

    In a sequence, each step's share of the gradient is squared on its own.
    """

    def __init__(self, backend: Backend, size: int) -> None:
        self.mean = backend.vector(size)
        self._backend, self._size = backend, size
        self._untapped: RecentlyUsed[Untapped] = RecentlyUsed(1)

    def measure(self, objective: Objective, precision: Precision) -> None:
        """Fill `mean`. Weights that no tap shows take a product, at this precision."""
        backend, size, mean = self._backend, self._size, self.mean
        scratch = Scratch(backend, Precision.FULL)
        tapped: set[Block] = set()

        def add_squares(taps: list[Tap]) -> None:
            scratch.rewind()
            for tap in taps:
                tapped.update(tap.blocks)
                inputs = scratch.matrix(*tap.sources_shape)
                gradients = scratch.matrix(*tap.cotangent.shape)
                tap.write_sources(backend, inputs)
                backend.multiply(inputs, inputs, inputs)
                backend.multiply(tap.cotangent, tap.cotangent, gradients)
                if tap.stands_for > 1:
                    backend.combine(tap.stands_for, gradients, 0, gradients, gradients)
                for block, span, units in tap.parts:
                    backend.matmul(inputs[:, span].T, gradients[:, units], block.whole(mean), True)

        backend.fill(mean, 0)
        for piece in objective.pieces():
            piece.sweep_slopes(add_squares)
        objective.all_reduce(mean)
        # The gradients are those of a mean, so their squares have been divided by the count twice.
        backend.combine(objective.count, mean, 0, mean, mean)
        if not cover(tapped, size):
            rest = self._untapped.get(frozenset(tapped), lambda: Untapped(backend, size, tapped))
            rest.add_curvature(objective, precision, mean)


class Untapped:
    """The weights that no tap shows, which all count as having their mean curvature.

    A user's layer may leave some out, and others reach no loss.
    """

    def __init__(self, backend: Backend, size: int, tapped: Iterable[Block]) -> None:
        signs = np.random.default_rng(0).integers(2, size=size, dtype=np.int8) * 2 - 1
        for block in tapped:
            signs[block.start : block.stop] = 0
        self._backend, self._count = backend, np.count_nonzero(signs)
        self._signs = backend.to_device(signs.astype(backend.dtype))
        self._product = backend.vector(size)

    def curvature(self, objective: Objective, precision: Precision) -> float:
        """Hutchinson's estimate of the mean of their diagonal of G, from one product."""
        objective.curvature(precision).apply(self._signs, self._product)
        total = self._backend.inner(self._signs, self._product)
        return total / self._count if 0 < total < np.inf else 0.0

    def add_curvature(self, objective: Objective, precision: Precision, diagonal: Array) -> None:
        """Add that to their entries of a vector."""
        curvature = self.curvature(objective, precision)
        self._backend.combine(curvature, self._signs, 0, self._signs, self._product)
        self._backend.multiply(self._product, self._signs, diagonal, increment=True)
