"""What preconditioners see of a layer: the two sides of its weights."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from hessianfree.backend import Array, Backend
from hessianfree.nn.parameters import Block
from hessianfree.nn.state import ALL


class Feed(NamedTuple):
    """A connection, and the rows of the layer that its product and its bias go to."""

    block: Block
    source: Array
    product_rows: slice = ALL
    bias_rows: slice = ALL


class Tap(NamedTuple):
    """Connections that add up to one affine map, whose gradient is ``sources.T @ cotangent``."""

    feeds: Sequence[Feed]
    #: Of the map's result, as the last backward sweep left it.
    cotangent: Array

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The map's weights."""
        return tuple(feed.block for feed in self.feeds)

    @property
    def sources_shape(self) -> tuple[int, int]:
        """The shape that `write_sources` fills."""
        return self.cotangent.shape[0], sum(block.rows + 1 for block in self.blocks)

    def write_sources(self, backend: Backend, out: Array) -> None:
        """Put the sources side by side, each followed by a column of ones for its bias."""
        if any(feed.product_rows != ALL or feed.bias_rows != ALL for feed in self.feeds):
            backend.fill(out, 0)
        for feed, (_, span) in zip(self.feeds, places(self.blocks), strict=True):
            backend.copy(feed.source, out[feed.product_rows, span.start : span.stop - 1])
            backend.fill(out[feed.bias_rows, span.stop - 1 : span.stop], 1)


def places(blocks: Sequence[Block]) -> list[tuple[Block, slice]]:
    """Each block with its rows, the bias last, when they are stacked into one matrix."""
    edges = [0, *accumulate(block.rows + 1 for block in blocks)]
    return [(block, slice(*pair)) for block, pair in zip(blocks, pairwise(edges), strict=True)]
