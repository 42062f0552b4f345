"""The factors of K-FAC, Kronecker-factored approximate curvature (Martens and Grosse 2015).

A layer's block of G is a sum over rows of ``a aᵀ ⊗ d dᵀ``, where a is the row's inputs and d an
output gradient drawn from the loss's curvature. It is approximated by ``A ⊗ S / trace(S)``, where
``A = Σ |d|² a aᵀ`` and ``S = Σ d dᵀ``. Weighting A so keeps the trace, and leaves out the rows
that no loss reaches: padding, and steps without targets.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from hessianfree.backend import Array, MatrixBackend, Precision
from hessianfree.curvature.inverse import diagonal_blocks
from hessianfree.curvature.root import CurvatureRoot
from hessianfree.nn.layer_io import LayerIO, NestedLayerIO
from hessianfree.nn.parameters import Block
from hessianfree.nn.scratch import Scratch
from hessianfree.objective import Objective
from hessianfree.support.cache import RecentlyUsed


@dataclass(frozen=True)
class KFACSettings:
    """The tuning constants of K-FAC."""

    #: A wider factor keeps only blocks along its diagonal, so that memory is linear in the width.
    largest_side: int = 1280
    #: A sample's weight in the averages halves with each so many later rows. Inverses that serve
    #: several updates are worth a steadier estimate.
    half_life: float = 2000
    steady_half_life: float = 4000
    #: Bounds on the share of that weight which is left one sample later.
    least_decay: float = 0.2
    most_decay: float = 0.95
    #: A factor's damping is at least this share of its mean diagonal: the estimate is no better.
    least_shift: float = 1e-3
    #: Rounding moves each entry of a factor by up to this many roundings of its diagonal.
    roundings: int = 64
    #: The curvature changes fastest at the start, so the time between inversions grows by one with
    #: each so many updates.
    ramp: int = 8


class LayerFactors(NamedTuple):
    """A and S of one layer, each as a stack of its diagonal blocks."""

    inputs: Array
    gradients: Array


class KFACFactors:
    """Running sums of every layer's factors.

    Attributes
    ----------
    layers : dict
        The factors of each layer IO's blocks. It is replaced when the layer IOs change.
    nested : list of int
        The indices of those that come from a `NestedLayerIO`.
    weight : float
        That of all the samples in the sums.
    samplers : RecentlyUsed
        The CUDA graphs that add a sample. They keep their batches' arrays alive.
    """

    def __init__(self, backend: MatrixBackend, settings: KFACSettings) -> None:
        self.backend, self.settings = backend, settings
        self.allocate([], [])

    def allocate(self, layout: list[tuple[Block, ...]], nested: list[int]) -> None:
        """Start from nothing, for layer IOs with these blocks."""
        self.layers: dict[tuple[Block, ...], LayerFactors] = {}
        for index, blocks in enumerate(layout):
            sides = sum(block.height for block in blocks), blocks[0].cols
            sides = (blocks[0].height, len(blocks)) if index in nested else sides
            self.layers[blocks] = LayerFactors(*map(self._stack, sides))
        self.sums = [factor for layer in self.layers.values() for factor in layer]
        self.nested, self.weight = nested, 0.0
        self.samplers: RecentlyUsed[Callable[[], None]] = RecentlyUsed(2)

    def sample(
        self, objective: Objective, precision: Precision, seed: int, worth: float, half_life: float
    ) -> None:
        """Fade the sums, and add a batch in which an example's step counts as `worth` rows."""
        for index, piece in enumerate(objective.pieces()):
            root = CurvatureRoot.of(piece, precision)
            layout = [io.blocks for io in root.layer_ios]
            if layout != list(self.layers):
                nested = [i for i, io in enumerate(root.layer_ios) if isinstance(io, NestedLayerIO)]
                self.allocate(layout, nested)
            if index == 0:
                decay = 0.5 ** (objective.count * root.steps * worth / half_life)
                decay = min(max(decay, self.settings.least_decay), self.settings.most_decay)
            # Of all the processes' pieces, the first alone carries the earlier samples.
            kept = 1.0 if index else 0.0 if any(piece.place) else decay
            if objective.is_split:  # so that one sampler serves all the pieces that share a root
                _fade(self.backend, self.layers, kept)
                kept = 1.0
            root.draw(seed, *piece.place)
            self.samplers.get((root, kept), partial(self._new_sampler, root, kept))()
        for factor in self.sums:
            objective.all_reduce(factor)
        self.weight = decay * self.weight + 1

    def _stack(self, size: int) -> Array:
        blocks = math.ceil(size / self.settings.largest_side)
        return self.backend.matrix(size, math.ceil(size / blocks))

    def _new_sampler(self, root: CurvatureRoot, kept: float) -> Callable[[], None]:
        scratch = Scratch(root.backend, root.precision)
        return self.backend.record(partial(_sample, root, self.layers, kept, scratch))


def _sample(
    root: CurvatureRoot,
    layers: dict[tuple[Block, ...], LayerFactors],
    kept: float,
    scratch: Scratch,
) -> None:
    backend = root.backend

    def add(layer_ios: list[LayerIO]) -> None:
        scratch.rewind()
        # Allocated here, because memory is cleared on the stream that allocates it.
        buffers = [scratch.matrix(*io.sources_shape) for io in layer_ios]
        for io, inputs in zip(layer_ios, buffers, strict=True):
            with backend.branch():
                io.write_sources(backend, inputs)
                backend.weigh_rows(inputs, io.cotangent)
                if io.stands_for > 1:  # the other factor's scale cancels
                    backend.combine(math.sqrt(io.stands_for), inputs, 0, inputs, inputs)
                for rows, factor in zip((inputs, io.cotangent), layers[io.blocks], strict=True):
                    for span, block in diagonal_blocks(factor):
                        backend.matmul(rows[:, span].T, rows[:, span], block, True, root.precision)
        backend.join()

    _fade(backend, layers, kept)
    root.backward_sample(add)


def _fade(
    backend: MatrixBackend, layers: dict[tuple[Block, ...], LayerFactors], kept: float
) -> None:
    if kept != 1:
        for layer in layers.values():
            for factor in layer:
                backend.combine(kept, factor, 0, factor, factor)
