"""What ``curvature/`` sees of a layer: its inputs and its output gradients."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from hessianfree.backend import Array, Backend
from hessianfree.nn.parameters import Block
from hessianfree.nn.state import ALL

_SAMPLED_ROWS = 2**16


class Feed(NamedTuple):
    """A connection, and the rows of the layer that its product and its bias go to."""

    block: Block
    source: Array
    product_rows: slice = ALL
    bias_rows: slice = ALL


class Part(NamedTuple):
    """Weights whose gradient is a product of some columns of a layer IO's sources and cotangent."""

    block: Block
    sources: slice
    units: slice = ALL


class LayerIO(NamedTuple):
    """Connections that add up to one affine map, whose gradient is ``sources.T @ cotangent``."""

    feeds: Sequence[Feed]
    #: Of the map's result, as the last backward pass left it.
    cotangent: Array
    #: If the rows are a sample, how many each stands for. A pass without `out` fills those.
    stands_for: int = 1
    #: What to add to each column of the sources, and then to multiply it by.
    standardization: tuple[Array, Array] | None = None

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The map's weights."""
        return tuple(feed.block for feed in self.feeds)

    @property
    def parts(self) -> list[Part]:
        """Where each of them stands."""
        return [Part(*place) for place in places(self.blocks)]

    @property
    def sources_shape(self) -> tuple[int, int]:
        """The shape that `write_sources` fills."""
        return self.cotangent.shape[0], max(part.sources.stop for part in self.parts)

    def write_sources(self, backend: Backend, out: Array) -> None:
        """Put the sources side by side, each followed by a column of ones for its bias."""
        self._gather_sources(backend, out)
        if self.standardization is not None:
            shifts, factors = self.standardization
            backend.iadd(out, shifts)
            backend.scale_columns(out, factors)

    def _gather_sources(self, backend: Backend, out: Array) -> None:
        if any(feed.product_rows != ALL or feed.bias_rows != ALL for feed in self.feeds):
            backend.fill(out, 0)
        for feed, (_, span) in zip(self.feeds, places(self.blocks), strict=True):
            ones = span.start + feed.block.rows
            if feed.block.rows:
                backend.copy(feed.source, out[feed.product_rows, span.start : ones])
            backend.fill(out[feed.bias_rows, ones : span.stop], 1)


class NestedLayerIO(LayerIO):
    """Maps to one unit each, whose sources are ever fewer of the first map's leading ones.

    The first feed's `source` is a function that writes them, because they are too many to keep.
    """

    @property
    def parts(self) -> list[Part]:
        return nested_parts(self.blocks)

    def _gather_sources(self, backend: Backend, out: Array) -> None:
        """The column of ones comes first, where all the maps have it."""
        backend.fill(out[:, :1], 1)
        self.feeds[0].source(out[:, 1:])


def nested_parts(blocks: Sequence[Block]) -> list[Part]:
    """The bias and the matrix of each block of a `NestedLayerIO`."""
    parts = []
    for index, block in enumerate(blocks):
        unit = slice(index, index + 1)
        parts.append(Part(Block(block.bias_start, 0, 1), slice(0, 1), unit))
        parts.append(Part(block._replace(biases=0), slice(1, block.height), unit))
    return parts


def places(blocks: Sequence[Block]) -> list[tuple[Block, slice]]:
    """Each block with its rows, the bias last, when they are stacked into one matrix."""
    edges = [0, *accumulate(block.height for block in blocks)]
    return [(block, slice(*pair)) for block, pair in zip(blocks, pairwise(edges), strict=True)]


def cover(blocks: Iterable[Block], size: int) -> bool:
    """Whether distinct blocks hold all of so many weights."""
    return sum(block.stop - block.start for block in blocks) >= size


def tile(blocks: Iterable[Block], size: int) -> bool:
    """Whether each of so many weights is in exactly one of the blocks."""
    spans = sorted((block.start, block.stop) for block in blocks)
    return [*(start for start, _ in spans), size] == [0, *(stop for _, stop in spans)]


def sampling_step(rows: int, count: int, most: int | None = None) -> int:
    """For weights that all pixels share, every how many rows to show the preconditioners.

    It has no factor in common with the `count` of examples, so that it visits them all.
    """
    step = math.ceil(rows / (most or _SAMPLED_ROWS))
    while math.gcd(step, count) > 1:
        step += 1
    return step
