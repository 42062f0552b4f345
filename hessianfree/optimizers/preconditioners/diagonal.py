"""The diagonal preconditioner of Martens (2010)."""

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.parameters import Block
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.taps import Tap
from hessianfree.optimizers.preconditioners.base import Point, Preconditioner
from hessianfree.optimizers.preconditioners.untapped import Untapped
from hessianfree.support.cache import RecentlyUsed

# Less than the whole inverse, because the estimate's extremes are unreliable.
_EXPONENT = -0.75


class Diagonal(Preconditioner):
    """A power of the damped mean of the examples' squared gradients.

    In a sequence, each step's share of the gradient is squared on its own.
    """

    def __init__(self, backend: Backend, size: int) -> None:
        super().__init__(backend, size)
        self._scales = backend.vector(size)
        self._untapped: RecentlyUsed[Untapped] = RecentlyUsed(1)

    def fit(self, point: Point, shift: float) -> None:
        backend, objective = self.backend, point.objective
        scratch = Scratch(backend, Precision.FULL)
        tapped: set[Block] = set()

        def add_squares(taps: list[Tap]) -> None:
            scratch.rewind()
            for tap in taps:
                tapped.update(tap.blocks)
                sources = scratch.matrix(*tap.sources_shape)
                cotangent = scratch.matrix(*tap.cotangent.shape)
                tap.write_sources(backend, sources)
                backend.multiply(sources, sources, sources)
                backend.multiply(tap.cotangent, tap.cotangent, cotangent)
                if tap.stands_for > 1:
                    backend.combine(tap.stands_for, cotangent, 0, cotangent, cotangent)
                for block, span, units in tap.parts:
                    sides = sources[:, span].T, cotangent[:, units]
                    backend.matmul(*sides, block.whole(self._scales), True)

        backend.fill(self._scales, 0)
        for piece in objective.pieces():
            piece.sweep_slopes(add_squares)
        objective.all_reduce(self._scales)
        # The slopes are those of a mean, so their squares have been divided by the count twice.
        backend.combine(objective.count, self._scales, 0, self._scales, self._scales)
        if sum(block.stop - block.start for block in tapped) < self.size:
            rest = self._untapped.get(
                frozenset(tapped), lambda: Untapped(backend, self.size, tapped)
            )
            rest.add_curvature(point, self._scales)
        shift += point.ridge.typical if point.ridge else 0
        backend.power(self._scales, shift, _EXPONENT, self._scales)

    def apply(self, residual: Array, out: Array) -> None:
        self.backend.multiply(residual, self._scales, out)
