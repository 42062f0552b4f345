"""The memory that an optimizer holds, so that a batch can be given the rest.

Which vectors a strategy allocates depends on values, so they cannot be counted by a dry run.
"""

from typing import NamedTuple

from hessianfree.backend import Backend, Precision
from hessianfree.curvature.whitening import Whitening
from hessianfree.nn.parameters import Block
from hessianfree.objective.memory.costs import MemoryRequirement
from hessianfree.objective.sizes import Sizes
from hessianfree.objective.transform import Transform
from hessianfree.optimizers import cg, kinks
from hessianfree.optimizers.choice import KINDS, Choice

# In vectors like the weights. CG has four, and there is the last solution.
_SOLVER = 5
# Two in the plane search, and two for trials.
_SHORT_SOLVES = 4
# The gradient, the start, a trial, the update and the one before.
_LONG_SOLVES = 5

#: That of a stepper which has made no choice.
OF_SOLVER = MemoryRequirement(_SOLVER)


class _Whitened(NamedTuple):
    """Builds a `Whitening`. Unlike a function's, equal ones compare equal."""

    blocks: tuple[Block, ...]

    def __call__(self, backend: Backend, size: int) -> Whitening:
        return Whitening(backend, size, self.blocks)


def required(
    choice: Choice, sizes: Sizes, precision: Precision, backend: Backend, solves_itself: bool
) -> MemoryRequirement:
    """That of the Gauss-Newton stepper. If it `solves_itself`, a user's CG copies snapshots."""
    # On the host, the last solution's two copies count too.
    vectors = _SOLVER + (not sizes.is_full_batch) + 2 * backend.is_host
    # Steps along kinks have a gradient and a trial of their own.
    vectors += kinks.vectors_for(sizes) and kinks.vectors_for(sizes) + 2
    vectors += Transform.VECTORS if sizes.coordinates else 0
    if choice.is_whitened:
        return MemoryRequirement(vectors, _Whitened(sizes.blocks), precision)
    if choice.has_short_solves:
        vectors += _SHORT_SOLVES
    else:
        snapshots = len(cg.snapshot_iterations(choice.iterations))
        vectors += _LONG_SOLVES + (1 + solves_itself) * snapshots + solves_itself
    return MemoryRequirement(
        vectors,
        KINDS.get(choice.preconditioner or ""),
        precision,
        choice.curvature_batch if choice.curvature_batch < sizes.batch else None,
        max(sizes.residuals, sizes.weights * sizes.is_split),
    )
