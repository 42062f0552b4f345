"""Finding how few backward passes give a Jacobian.

If each row at a site leads to only one entry of the outputs, its owner, then a pass from all
entries at once keeps their gradients apart. Nothing is assumed of the operations on the way. Passes
from entries that are scaled by powers of two, which rounding cannot blur, show who owns each row.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.calls.graph import Edge, Graph
from hessianfree.pytorch.derivatives.passes import as_slice
from hessianfree.pytorch.derivatives.sites import Site, sites_at, source_of

# One pass shows one digit of each owner in this base, as the exponent of its scale.
_BASE = 32
# A site may take so many times the memory of its rows, or of the parameters.
_MOST_WASTE = 4


class Use(NamedTuple):
    """A site at which every row has one owner."""

    site: Site
    #: For each entry, the rows that it owns, padded with the row after the last. None if entry i
    #: owns just row i.
    rows: Tensor | None
    #: The weight without its views, whether those transpose it, and the parameters behind it.
    source: Edge
    is_transposed: bool
    parameters: frozenset[int]


class Route(NamedTuple):
    """How to get the rows of the Jacobian for some entries of one output."""

    output: int
    entries: range
    uses: list[Use]
    #: The parameters that take the general route, with a pass for each row or each column.
    general: frozenset[int]
    #: The output's other parameters, whose whole gradient is held to be that at the sites.
    claimed: frozenset[int]

    def with_general(self, more: frozenset[int]) -> "Route":
        """The same, but for some parameters that cannot do without the general route."""
        general = self.general | more
        uses = [use._replace(parameters=use.parameters - general) for use in self.uses]
        uses = [use for use in uses if use.parameters]
        return self._replace(uses=uses, general=general, claimed=self.claimed - general)


class Router:
    """Finds routes in the graph of some outputs, which are given as vectors."""

    def __init__(
        self, graph: Graph, outputs: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> None:
        self._graph, self._outputs = graph, outputs
        self._sizes = [parameter.numel() for parameter in parameters]
        self._leaves = {
            graph.leaves[id(p)]: index
            for index, p in enumerate(parameters)
            if id(p) in graph.leaves
        }

    def routes(self) -> list[Route]:
        """The cheapest that it finds. They cover each entry once."""
        return [route for output in range(len(self._outputs)) for route in self._routes(output)]

    def are_worthwhile(self, routes: list[Route]) -> bool:
        """Whether they beat the general route for all outputs at once, and fit in memory."""
        graph, side = self._graph, min(sum(map(len, self._outputs)), sum(self._sizes))
        values = [graph.values([root]) for root in graph.roots]
        work = sum(self._cost([route]) * values[route.output] for route in routes)
        stored = sum(len(route.entries) * self._general_columns(route) for route in routes)
        is_quicker = any(route.uses for route in routes) and work < side * graph.values(graph.roots)
        return is_quicker and stored <= tuning.JACOBIAN.stored_values

    def _routes(self, output: int) -> list[Route]:
        everything = range(len(self._outputs[output]))
        parameters = self._parameters_behind(self._graph.roots[output])
        general = [Route(output, everything, [], parameters, frozenset())]
        if self._cost(general) <= tuning.JACOBIAN.few_passes:
            return general
        best = self._grouped(output, everything)
        cuts = sorted({0, *self._cuts(self._graph.roots[output], 0), len(everything)})
        if self._is_dear(best) and 2 < len(cuts) <= tuning.JACOBIAN.most_groups:
            pieces = [r for a, b in pairwise(cuts) for r in self._grouped(output, range(a, b))]
            best = min(best, pieces, key=self._cost)
        return min(general, best, key=self._cost)

    def _grouped(self, output: int, entries: range) -> list[Route]:
        """Several residuals at one point share its rows, and so need a pass each."""
        best, size = [self._traced(output, entries)], len(entries)
        if not self._is_dear(best):
            return best
        sites = [site for node in range(len(self._graph.nodes)) for site in self._sites(node)]
        lengths = {length for site in sites for length in self._graph.shape((site.node, 0))}
        own = set(self._graph.shape(self._graph.roots[output]))
        counts = {size // length for length in lengths | own if size % length == 0}
        counts |= {length for length in own if size % length == 0}
        for count in sorted(counts & set(range(2, tuning.JACOBIAN.most_groups + 1))):
            length = size // count
            interleaved = [entries[i::count] for i in range(count)]
            in_turn = [entries[i * length :][:length] for i in range(count)]
            for first, *others in (interleaved, in_turn):
                sample = self._traced(output, first)
                if count * self._cost([sample]) < self._cost(best) / 2:
                    routes = [sample, *(self._traced(output, group) for group in others)]
                    best = min(best, routes, key=self._cost)
                if not self._is_dear(best):
                    return best
        return best

    def _traced(self, output: int, entries: range) -> Route:
        """Go down from the output, as far as the sites. Any parameter that is reached has none."""
        graph, root = self._graph, self._graph.roots[output]
        sites = {node: self._sites(node) for node in graph.behind([root])}
        probed = self._probe(output, entries, [node for node in sites if sites[node]])
        uses, reached, waiting = [], set(), [root[0]]
        while waiting:
            if (node := waiting.pop()) in reached:
                continue
            reached.add(node)
            if sites[node] and node not in probed:  # no gradient passes here, for now
                continue
            found = [use for s in sites[node] if (use := self._use(s, probed[node], len(entries)))]
            if len(matrices := [use for use in found if use.site.side is not None]) == 2:
                found.remove(max(matrices, key=lambda use: math.prod(graph.shape(use.source))))
            uses += found
            weights = {use.site.operand for use in found}
            waiting += [e[0] for i, e in enumerate(graph.operands[node]) if e and i not in weights]
        general = frozenset(self._leaves[node] for node in reached & self._leaves.keys())
        return Route(
            output, entries, uses, frozenset(), self._parameters_behind(root)
        ).with_general(general)

    def _probe(self, output: int, entries: range, nodes: list[int]) -> dict[int, list[Tensor]]:
        """The gradients at nodes, if not zero: from all entries alike, and then for each digit."""
        if not nodes:
            return {}
        vector, edges = self._outputs[output], [(node, 0) for node in nodes]
        places = torch.arange(len(entries), device=vector.device)
        scales = [torch.ones_like(places)]
        for power in range(math.ceil(math.log(len(entries) + 1, _BASE))):
            scales.append(1 << (places // _BASE**power % _BASE))
        passes = []
        for scale in scales:
            cotangent = torch.zeros_like(vector)
            cotangent[as_slice(entries)] = scale
            passes.append(self._graph.gradients(vector, cotangent, edges))
        return {
            node: list(gradients)
            for node, gradients in zip(nodes, zip(*passes, strict=True), strict=True)
            if any(g is not None and (g.layout != torch.strided or g.any()) for g in gradients)
        }

    def _use(self, site: Site, gradients: list[Tensor], count: int) -> Use | None:
        graph, edge = self._graph, site.edge(self._graph)
        plain = gradients[0]
        is_usual = plain.is_floating_point() and plain.layout == torch.strided
        if not is_usual or plain.device != self._outputs[0].device:
            return None
        if math.prod(graph.shape(edge)) > _MOST_WASTE * sum(self._sizes):
            return None
        owners = _owners([site.by_rows(graph, gradient) for gradient in gradients])
        if owners is None or owners.max() >= count:
            return None
        places = torch.arange(len(owners), device=owners.device)
        # A row without a gradient may have one later. Its owner is a fair guess in a plain slice.
        if len(offsets := (owners - places)[owners >= 0].unique()) == 1:
            owners = (places + offsets).where(places + offsets < count, -1)
        rows = None
        if len(owners) != count or not torch.equal(owners, places):
            most = int(owners[owners >= 0].bincount(minlength=1).max())
            if count * most > _MOST_WASTE * max(count, len(owners)):
                return None
            rows = _owned_rows(owners, count, most)
        return Use(site, rows, *source_of(graph, site), self._parameters_behind(edge))

    def _sites(self, node: int) -> list[Site]:
        return list(sites_at(self._graph, node))

    def _cuts(self, edge: Edge, start: int) -> Iterator[int]:
        """Where the pieces of a concatenation may begin. A bad guess only costs time."""
        graph = self._graph
        while graph.operation(edge[0]) != "Cat":
            size = math.prod(graph.shape(edge))
            alike = [e for e in graph.operands[edge[0]] if e and math.prod(graph.shape(e)) == size]
            if not alike:
                return
            edge = alike[0]
        shape = graph.shape(edge)
        places = torch.arange(math.prod(shape), device="cpu").view(shape) + start
        pieces = graph.nodes[edge[0]](places.double())
        pieces = pieces if isinstance(pieces, tuple) else [pieces]
        for piece, operand in zip(pieces, graph.operands[edge[0]], strict=True):
            if operand and piece.numel() and piece.max() - piece.min() + 1 == piece.numel():
                yield (first := int(piece.min()))
                yield from self._cuts(operand, first)

    def _parameters_behind(self, edge: Edge) -> frozenset[int]:
        nodes = self._graph.behind([edge]) & self._leaves.keys()
        return frozenset(self._leaves[node] for node in nodes)

    def _cost(self, routes: list[Route]) -> int:
        """In passes."""
        return sum(bool(r.uses) + min(len(r.entries), self._general_columns(r)) for r in routes)

    def _general_columns(self, route: Route) -> int:
        return sum(self._sizes[index] for index in route.general)

    def _is_dear(self, routes: list[Route]) -> bool:
        return self._cost(routes) > len(routes) + tuning.JACOBIAN.few_passes


def _owners(gradients: list[Tensor]) -> Tensor | None:
    """Those of the rows, with -1 where there is no gradient; None if any row has several."""
    limits = torch.finfo(gradients[0].dtype)
    rounding, underflow = limits.eps**0.5, limits.tiny / limits.eps
    plain, *scaled = (gradient.double() for gradient in gradients)
    sizes = plain.abs().sum(1)
    owners = torch.zeros_like(sizes, dtype=torch.int64)
    for power, rows in enumerate(scaled):
        digits = (rows.abs().sum(1) / sizes).log2().round().nan_to_num().clamp(0, _BASE - 1).long()
        misfit = (rows / (1 << digits)[:, None] - plain).abs().sum(1)
        if not (misfit <= rounding * sizes + underflow).all():
            return None
        owners += digits * _BASE**power
    return owners.where(sizes > underflow, -1)


def _owned_rows(owners: Tensor, count: int, most: int) -> Tensor:
    ordered, rows = owners.sort(stable=True)
    turns = torch.arange(len(rows), device=rows.device) - torch.searchsorted(ordered, ordered)
    table, is_owned = owners.new_full((count, most), len(owners)), ordered >= 0
    table[ordered[is_owned], turns[is_owned]] = rows[is_owned]
    return table
