"""Where each connection's weights lie in the flat vector ``W``."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from hessianfree.backend import Array

#: The layers (pre, post); the same one twice for a recurrence.
Connection: TypeAlias = tuple[int, int]


class Form(NamedTuple):
    """The size of a block's matrix."""

    rows: int
    cols: int


class Block(NamedTuple):
    """A part of a flat vector: a matrix by rows, then a bias unless it has none."""

    start: int
    rows: int
    cols: int
    #: The rows of biases: 1, or 0 for the matrix alone.
    biases: int = 1

    @property
    def height(self) -> int:
        """The rows of `whole`."""
        return self.rows + self.biases

    @property
    def bias_start(self) -> int:
        return self.start + self.rows * self.cols

    @property
    def stop(self) -> int:
        return self.start + self.height * self.cols

    def matrix(self, vector: Array) -> Array:
        """A view of the matrix."""
        return vector[self.start : self.bias_start].reshape(self.rows, self.cols)

    def whole(self, vector: Array) -> Array:
        """A view of the matrix with the bias as its last row."""
        return vector[self.start : self.stop].reshape(self.height, self.cols)

    def bias(self, vector: Array) -> Array:
        """A view of the bias."""
        return vector[self.bias_start : self.stop]


def lay_out(forms: Mapping[Connection, Sequence[Form]]) -> dict[Connection, tuple[Block, ...]]:
    """Place the blocks of the connections one after another."""
    placed, start = {}, 0
    for connection, each in forms.items():
        blocks = []
        for form in each:
            blocks.append(Block(start, *form))
            start = blocks[-1].stop
        placed[connection] = tuple(blocks)
    return placed
