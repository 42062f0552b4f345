"""A Jacobian in float64, kept as the factors that one backward pass leaves."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.calls.graph import Edge, Graph
from hessianfree.pytorch.derivatives.passes import Passes, as_slice
from hessianfree.pytorch.derivatives.routes import Route


class Term(NamedTuple):
    """A share of some rows of a Jacobian. Row i is ``left[i].T @ right[i]``, flattened."""

    #: Without `right`, the rows themselves.
    left: Tensor
    right: Tensor | None
    #: Where the columns belong, one span after another.
    spans: list[range]
    #: If the rows are by a weight that is computed from the parameters, its Jacobian.
    chain: Passes | None = None

    def rows(self, some: slice) -> Tensor:
        """Those of the Jacobian by the parameters."""
        rows = self.left[some]
        if self.right is not None:
            rows = (rows.mT @ self.right[some]).flatten(1)
        return self.chain.vjp(rows) if self.chain else rows

    def vjp(self, u: Tensor) -> Tensor:
        """``u @ rows``, without forming them."""
        if self.right is None:
            product = u @ self.left
        else:
            scaled = self.left * u[:, None, None]
            product = (scaled.flatten(0, 1).T @ self.right.flatten(0, 1)).flatten()
        return self.chain.vjp(product) if self.chain else product

    def jvp(self, v: Tensor) -> Tensor:
        """``rows @ v``, without forming them."""
        v = self.chain.jvp(v) if self.chain else v
        if self.right is None:
            return self.left @ v
        return (self.left @ v.view(self.left.shape[2], -1)).mul_(self.right).sum((1, 2))

    def add(self, values: Tensor, out: Tensor) -> None:
        """Put its columns in their places."""
        parts = values.split_with_sizes([len(span) for span in self.spans], -1)
        for span, part in zip(self.spans, parts, strict=True):
            out[..., as_slice(span)].add_(part)


class Block(NamedTuple):
    """Some rows of a Jacobian, as a sum."""

    entries: range
    terms: list[Term]


class Jacobian:
    """Blocks that cover all rows. It is formed whole only if that is no more than a chunk.

    Attributes
    ----------
    shape : tuple of int
    chunk : int
        How many rows to ask for at a time.
    """

    def __init__(self, blocks: list[Block], shape: tuple[int, int], like: Tensor) -> None:
        self.blocks, self.shape, self._like = blocks, shape, like.new_empty(0, dtype=torch.float64)
        chains = [term.chain.shape[0] for block in blocks for term in block.terms if term.chain]
        self.chunk = max(
            1, tuning.JACOBIAN.chunk_values(like.device.type) // max(shape[1], 1, *chains)
        )
        self._matrix: Tensor | None = None

    @classmethod
    def of(cls, matrix: Tensor) -> "Jacobian":
        """That which has been formed already."""
        jacobian = cls([], (matrix.shape[0], matrix.shape[1]), matrix)
        jacobian._matrix = matrix.double()
        return jacobian

    def store(self) -> None:
        """Form it, if it is small. Then a product is one operation."""
        if self._matrix is None and self.shape[0] <= self.chunk:
            self._matrix = self.rows(range(self.shape[0]))

    def rows(self, rows: range) -> Tensor:
        """Some that follow one another, for reading only."""
        if self._matrix is not None:
            return self._matrix[as_slice(rows)]
        matrix = self._like.new_zeros(len(rows), self.shape[1])
        for entries, terms in self.blocks:
            some = slice(bisect_left(entries, rows.start), bisect_left(entries, rows.stop))
            if here := entries[some]:
                out = matrix[here.start - rows.start : here.stop - rows.start : here.step]
                for term in terms:
                    term.add(term.rows(some), out)
        return matrix

    def vjp(self, u: Tensor) -> Tensor:
        """``Jᵀ u``, for a vector or for each row of a matrix."""
        u = u.double()
        if self._matrix is not None:
            return u @ self._matrix
        if u.ndim == 2:
            return torch.stack([self.vjp(row) for row in u])
        product = self._like.new_zeros(self.shape[1])
        for entries, terms in self.blocks:
            for term in terms:
                term.add(term.vjp(u[as_slice(entries)]), product)
        return product

    def jvp(self, v: Tensor) -> Tensor:
        """``J v``, for a vector or for each row of a matrix."""
        v = v.double()
        if self._matrix is not None:
            return v @ self._matrix.T
        if v.ndim == 2:
            return torch.stack([self.jvp(row) for row in v])
        product = self._like.new_zeros(self.shape[0])
        for entries, terms in self.blocks:
            for term in terms:
                own = torch.cat([v[as_slice(span)] for span in term.spans])
                product[as_slice(entries)].add_(term.jvp(own))
        return product


class Assembler:
    """Follows routes through the graph of some outputs, which are given as vectors.

    Attributes
    ----------
    spans : list of range
        The columns of each parameter.
    """

    def __init__(
        self, graph: Graph, outputs: Sequence[Tensor], parameters: Sequence[Tensor], together: int
    ) -> None:
        self._graph, self._outputs, self._parameters = graph, outputs, parameters
        self._together, self._like = together, outputs[0].new_empty(0, dtype=torch.float64)
        self.spans = _spans([parameter.numel() for parameter in parameters])
        self._rows = _spans([len(output) for output in outputs])

    def jacobian(self, blocks: list[Block]) -> Jacobian:
        """That of all outputs by all parameters, which is zero outside the blocks."""
        return Jacobian(blocks, (self._rows[-1].stop, self.spans[-1].stop), self._like)

    def entries(self, route: Route) -> range:
        """A route's rows in the whole Jacobian."""
        return self._rows[route.output][as_slice(route.entries)]

    def block(self, route: Route) -> Block:
        """The rows that a route leads to."""
        terms = self._at_sites(route) if route.uses else []
        if route.general and route.entries:
            output = self._outputs[route.output]
            inputs, spans = self._chosen(route.general)
            matrix = Passes(output, inputs, output.detach(), self._together).rows(route.entries)
            terms.append(Term(matrix.double(), None, spans))
        return Block(self.entries(route), terms)

    def _at_sites(self, route: Route) -> list[Term]:
        """A term for each weight, from one pass. All uses of a weight make one product."""
        graph, output = self._graph, self._outputs[route.output]
        cotangent = torch.zeros_like(output)
        cotangent[as_slice(route.entries)].fill_(1)
        nodes = list(dict.fromkeys(use.site.node for use in route.uses))
        found = graph.gradients(output, cotangent, [(node, 0) for node in nodes])
        gradients = dict(zip(nodes, found, strict=True))
        factors: dict[tuple[Edge, frozenset[int], int], list[list[Tensor]]] = defaultdict(list)
        for use in route.uses:
            if (gradient := gradients[use.site.node]) is not None:
                pair = [_by_owner(factor, use.rows) for factor in use.site.factors(graph, gradient)]
                pair = pair[::-1] if use.is_transposed else pair
                width = pair[1].shape[2] if len(pair) == 2 else 0
                factors[use.source, use.parameters, width].append(pair)

        terms = []
        for (source, parameters, width), pairs in factors.items():
            stacks = [torch.cat(each, 1).double() for each in zip(*pairs, strict=True)]
            left, right = stacks if width else (stacks[0].sum(1), None)
            inputs, spans = self._chosen(parameters)
            chain = None
            if graph.operands[source[0]]:
                chain = Passes(graph.gradient_edge(source), inputs, self._like, len(output))
            terms.append(Term(left, right, spans, chain))
        return terms

    def _chosen(self, indices: frozenset[int]) -> tuple[list[Tensor], list[range]]:
        order = sorted(indices)
        return [self._parameters[i] for i in order], [self.spans[i] for i in order]


def _by_owner(factor: Tensor, rows: Tensor | None) -> Tensor:
    return factor[:, None] if rows is None else torch.nn.functional.pad(factor, (0, 0, 0, 1))[rows]


def _spans(lengths: list[int]) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
