"""Mixed-scale dense layers (Pelt and Sethian 2018)."""

from collections.abc import Iterable, Sequence
from itertools import cycle, islice

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.backend.mixed_scale import CELLS, Footprint
from hessianfree.nn.layer import Fit, Wiring
from hessianfree.nn.mixed_scale_passes import Stack, StackPasses, StackPlan
from hessianfree.nn.parameters import Block, Form
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.shapes import Shape
from hessianfree.nn.staged import DrivePasses, Staged
from hessianfree.nn.state import State
from hessianfree.nn.weightless import only
from hessianfree.support import validation

# That is 1.8 billion weights. The bound keeps a damaged file from using up the memory.
_DEEPEST = 20_000


class MixedScaleDense(Staged):
    """Adds channels to an image one at a time, each made from all the channels before it.

    A new channel is the ReLU of a bias plus a dilated 3x3 correlation of each earlier one. Edges
    are mirrored, without repeating the last pixel. The output has the input's channels and then
    the new ones; ``Conv(n, 1)`` mixes them into a result.

    Parameters
    ----------
    depth : int
        The number of new channels.
    dilations : int or iterable of int
        For each new channel, the distance between the cells of its filters. They repeat, and
        those in use must be less than both sides of the image.

    Notes
    -----
    Each new channel has a block of ``W``: its filters by source channel, row and column, and then
    its bias.
    """

    takes_images = keeps_work = keeps_units = True
    _arguments = ("depth", "dilations")

    def __init__(self, depth: int, dilations: int | Iterable[int] = range(1, 11)) -> None:
        self.depth = validation.whole_number("the depth of a MixedScaleDense", depth, 1)
        if self.depth > _DEEPEST:
            raise ValueError(
                f"the depth of a MixedScaleDense must be at most {_DEEPEST:,}, not {depth}"
            )
        super().__init__(self.depth)
        given: Iterable[object] = [dilations]
        if isinstance(dilations, Iterable) and getattr(dilations, "ndim", None) != 0:
            given = islice(dilations, self.depth)
        self.dilations = [validation.whole_number("a dilation", each, 1) for each in given]
        if not self.dilations:
            raise ValueError("dilations must hold at least one number")

    @property
    def all_dilations(self) -> list[int]:
        """One for each new channel."""
        return list(islice(cycle(self.dilations), self.depth))

    def fit(self, sources: Sequence[Shape]) -> Fit:
        channels, image = only(sources)
        if not image:
            raise ValueError(f"needs an image, but its source has {channels} plain units")
        if max(self.dilations) >= min(image):
            raise ValueError(
                f"has a dilation of {max(self.dilations)}, which must be less than both sides of "
                f"its {sources[0]} image"
            )
        forms = [Form(CELLS * (channels + index), 1) for index in range(self.depth)]
        return Fit(Shape(channels + self.depth, image), [forms])

    def channels_read(self, source: Shape, block: Block) -> np.ndarray:
        return np.arange(block.rows) // CELLS

    def prepare(self, scratch: Scratch, wiring: Wiring, state: State) -> None:
        (link,) = wiring.links
        height, width = link.shape.image
        footprints = [Footprint(height, width, dilation) for dilation in self.all_dilations]
        state.work = Stack(scratch, StackPlan(link.blocks, footprints), wiring.weights, link.source)

    def drive(self, backend: Backend, wiring: Wiring, state: State, rows: slice) -> Array | None:
        state.work.forward(state.logits)
        return None

    def linearize_drive(self, scratch: Scratch, wiring: Wiring, state: State) -> DrivePasses:
        return StackPasses(scratch, state.work, wiring.links[0].signal, state.count)

    def __repr__(self) -> str:
        return f"MixedScaleDense({self.depth}, {self.dilations})"
