"""Estimates of the diagonal of G."""

from collections.abc import Iterable

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.layer_io import LayerIO, cover
from hessianfree.nn.parameters import Block
from hessianfree.nn.scratch import Scratch
from hessianfree.objective import Objective
from hessianfree.support.cache import RecentlyUsed


class SquaredGradients:
    """The `mean` of the examples' squared gradients: the diagonal of the empirical Fisher matrix.

    In a sequence, each step's share of the gradient is squared on its own.
    """

    def __init__(self, backend: Backend, size: int) -> None:
        self.mean = backend.vector(size)
        self._backend, self._size = backend, size
        self._uncovered: RecentlyUsed[Uncovered] = RecentlyUsed(1)

    def measure(self, objective: Objective, precision: Precision) -> None:
        """Fill `mean`. Weights that no layer IO shows take a product, at this precision."""
        backend, size, mean = self._backend, self._size, self.mean
        scratch = Scratch(backend, Precision.FULL)
        covered: set[Block] = set()

        def add_squares(layer_ios: list[LayerIO]) -> None:
            scratch.rewind()
            for io in layer_ios:
                covered.update(io.blocks)
                inputs = scratch.matrix(*io.sources_shape)
                gradients = scratch.matrix(*io.cotangent.shape)
                io.write_sources(backend, inputs)
                backend.multiply(inputs, inputs, inputs)
                backend.multiply(io.cotangent, io.cotangent, gradients)
                if io.stands_for > 1:
                    backend.combine(io.stands_for, gradients, 0, gradients, gradients)
                for block, span, units in io.parts:
                    backend.matmul(inputs[:, span].T, gradients[:, units], block.whole(mean), True)

        backend.fill(mean, 0)
        for piece in objective.pieces():
            piece.backward_gradient(add_squares)
        objective.all_reduce(mean)
        # The gradients are those of a mean, so their squares have been divided by the count twice.
        backend.combine(objective.count, mean, 0, mean, mean)
        if not cover(covered, size):
            rest = self._uncovered.get(
                frozenset(covered), lambda: Uncovered(backend, size, covered)
            )
            rest.add_curvature(objective, precision, mean)


class Uncovered:
    """The weights that no layer IO shows, which all count as having their mean curvature.

    A user's layer may leave some out, and others reach no loss.
    """

    def __init__(self, backend: Backend, size: int, covered: Iterable[Block]) -> None:
        signs = np.random.default_rng(0).integers(2, size=size, dtype=np.int8) * 2 - 1
        for block in covered:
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
