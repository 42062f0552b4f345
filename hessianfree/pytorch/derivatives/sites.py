"""The places in a graph where one weight meets many rows.

At a site, each row adds an outer product to the weight's gradient. One backward pass gives the two
factors for all rows at once.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hessianfree.pytorch.calls.graph import Edge, Graph

# The names under which autograd saves the two matrices. They are a product's last two operands.
_PRODUCTS = {
    "Mm": ("self", "mat2"),
    "Addmm": ("mat1", "mat2"),
    "Bmm": ("self", "mat2"),
    "Baddbmm": ("batch1", "batch2"),
    "Mv": ("self", "vec"),
    "Addmv": ("mat", "vec"),
}
_BROADCASTS = {"Add", "Sub", "Rsub", "Mul", "Div", "Pow", "Addcmul", "Addcdiv", "Lerp", "Where"}
_VIEWS = {"T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Alias", "Clone"}
_VIEWS |= {"Squeeze", "Unsqueeze", "Expand"}
# A batch of weights counts as one, whose factor is block-diagonal, and so mostly zeros.
_MOST_BLOCKS = 16


class Site(NamedTuple):
    """An operand that may be a weight: a matrix of a product, or a tensor that is broadcast."""

    node: int
    operand: int
    #: Which of a product's matrices it is, or None.
    side: int | None

    def edge(self, graph: Graph) -> Edge:
        """The operand."""
        edge = graph.operands[self.node][self.operand]
        assert edge is not None
        return edge

    def by_rows(self, graph: Graph, gradient: Tensor) -> Tensor:
        """A gradient of the node's result, with a row for each use of the operand."""
        if self.side is not None:
            matrices = _as_batch(gradient)
            return (matrices if self.side else matrices.mT).flatten(0, 1)
        shape = graph.shape(self.edge(graph))
        padded = (1,) * (gradient.ndim - len(shape)) + shape
        spread = [axis for axis, size in enumerate(padded) if size == 1]
        return gradient.movedim(spread, list(range(len(spread)))).reshape(-1, math.prod(shape))

    def factors(self, graph: Graph, gradient: Tensor) -> tuple[Tensor, ...]:
        """Each use's gradient as a row; or, for a product, as the outer product of two rows."""
        node, operation = graph.nodes[self.node], graph.operation(self.node)
        if operation in _BROADCASTS:  # a node leaves it to the engine to sum over the copies
            gradient = node(gradient)[self.operand]
        elif (scale := getattr(node, f"_saved_{'beta' if self.side is None else 'alpha'}", 1)) != 1:
            gradient = scale * gradient
        rows = self.by_rows(graph, gradient)
        if self.side is None:
            return (rows,)
        other = _as_batch(getattr(node, "_saved_" + _PRODUCTS[operation][1 - self.side]).detach())
        if self.side:
            return _blocks(other), rows
        return _blocks(rows.unflatten(0, (len(other), -1))), other.mT.flatten(0, 1)


def sites_at(graph: Graph, node: int) -> Iterator[Site]:
    """The operands of a node that could be weights."""
    operation, operands = graph.operation(node), graph.operands[node]
    if operation not in _PRODUCTS and operation not in _BROADCASTS and operation != "Expand":
        return
    shape, first_matrix = graph.shape((node, 0)), len(operands) - 2 * (operation in _PRODUCTS)
    for operand, edge in enumerate(operands):
        if edge is None or not math.prod(shape):
            continue
        if operand < first_matrix:
            if math.prod(graph.shape(edge)) < math.prod(shape):
                yield Site(node, operand, None)
        elif len(shape) < 3 or shape[0] <= _MOST_BLOCKS:
            yield Site(node, operand, operand - first_matrix)


def source_of(graph: Graph, site: Site) -> tuple[Edge, bool]:
    """The tensor that a site's operand is just a view of, and whether that is transposed."""
    edge = found = site.edge(graph)
    shape, is_transposed = graph.shape(edge), False
    places = torch.arange(math.prod(shape), device="cpu")
    labels = places.view(shape)
    transposed = places.view(-1, shape[-1]).T.flatten() if len(shape) > 1 else places
    while graph.operation(edge[0]) in _VIEWS:
        (behind,) = graph.operands[edge[0]]
        if behind is None or math.prod(graph.shape(behind)) != len(places):
            break
        edge, labels = behind, graph.nodes[edge[0]](labels)
        if torch.equal(labels.flatten(), places):
            found, is_transposed = edge, False
        elif site.side is not None and torch.equal(labels.flatten(), transposed):
            found, is_transposed = edge, True
    return found, is_transposed


def _as_batch(tensor: Tensor) -> Tensor:
    """A batch of matrices. A vector is a column."""
    return (
        tensor if tensor.ndim == 3 else tensor[None] if tensor.ndim == 2 else tensor[None, :, None]
    )


def _blocks(batch: Tensor) -> Tensor:
    return batch[0] if len(batch) == 1 else torch.block_diag(*batch)
