"""Where each connection's weights lie in the flat vector ``W``."""

from typing import NamedTuple

from hessianfree.backend import Array


class Block(NamedTuple):
    """One connection's part of a flat vector: a matrix by rows, then a bias."""

    start: int
    rows: int
    cols: int

    @property
    def bias_start(self) -> int:
        return self.start + self.rows * self.cols

    @property
    def stop(self) -> int:
        return self.bias_start + self.cols

    def matrix(self, vector: Array) -> Array:
        """A view of the matrix."""
        return vector[self.start : self.bias_start].reshape(self.rows, self.cols)

    def whole(self, vector: Array) -> Array:
        """A view of the matrix with the bias as its last row."""
        return vector[self.start : self.stop].reshape(self.rows + 1, self.cols)

    def bias(self, vector: Array) -> Array:
        """A view of the bias."""
        return vector[self.bias_start : self.stop]


def lay_out(shapes: dict[tuple[int, int], tuple[int, int]]) -> dict[tuple[int, int], Block]:
    """Place the matrices of the connections ``(pre, post)`` one after another."""
    blocks, start = {}, 0
    for connection, (rows, cols) in shapes.items():
        blocks[connection] = Block(start, rows, cols)
        start = blocks[connection].stop
    return blocks
