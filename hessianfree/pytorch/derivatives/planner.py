"""Keeping the routes to a Jacobian from step to step, for as long as autograd agrees."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.calls.graph import Graph
from hessianfree.pytorch.derivatives.jacobian import Assembler, Block, Jacobian
from hessianfree.pytorch.derivatives.passes import Passes, as_slice
from hessianfree.pytorch.derivatives.routes import Route, Router


class Planner:
    """Finds each step's Jacobian in as few passes as it can, and checks it with a random vjp.

    Attributes
    ----------
    routes : list of Route, or None
        None before the first Jacobian of a computation, and empty if the general route is best.
    is_new : bool
        Whether this step's computation differs from the last one's in more than its numbers.
    together : int
        How many vectors may share a pass through it.
    probe : Tensor
        The random vector of the check.
    """

    def __init__(self) -> None:
        self.routes: list[Route] | None = None
        self.is_new, self.together = True, 1
        self._layout: Any = None
        self._shapes: list[Any] = []
        self._lengths: list[int] = []
        self.probe, self._mismatch = torch.empty(0), 0.0

    def follow(self, graph: Graph, outputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> None:
        """Start a step. The outputs are the graph's roots, as vectors."""
        self.is_new = not self.describes(graph, outputs, parameters)
        if self.is_new:
            values = graph.values(graph.roots) + sum(x.numel() for x in (*outputs, *parameters))
            budget = 2 * tuning.JACOBIAN.chunk_values(outputs[0].device.type)
            self.together = max(1, budget // values)
            self.routes, self._layout, self._shapes = None, _layout(graph, outputs, parameters), []
            self._lengths = [parameter.numel() for parameter in parameters]

    def describes(
        self, graph: Graph, outputs: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> bool:
        """Whether a computation differs from the one that it follows only in its numbers."""
        is_alike = _layout(graph, outputs, parameters) == self._layout
        return is_alike and self._shapes_in(graph) == self._shapes

    def agrees(self, jacobian: Jacobian, expected: Tensor) -> bool:
        """Whether a Jacobian from its routes has autograd's product with the `probe`."""
        return not self._at_fault(self.routes or [], jacobian.vjp(self.probe), expected)

    def reconsider(self) -> None:
        """Look again for a better way than the general route, if that is in use."""
        if not self.routes or any(route.general for route in self.routes):
            self.routes, self._shapes = None, []

    def jacobian(
        self, graph: Graph, outputs: Sequence[Tensor], parameters: Sequence[Tensor], whole: Passes
    ) -> Jacobian | None:
        """That of what it follows; None if the general route is best for all of it."""
        if self.routes == [] or min(whole.shape) <= tuning.JACOBIAN.few_passes:
            return None
        if any(parameter.is_complex() for parameter in parameters):  # sites know only real ones
            return None
        assembler = Assembler(graph, outputs, parameters, self.together)
        if self.routes:
            jacobian = assembler.jacobian([assembler.block(route) for route in self.routes])
            jacobian.store()
            if self.agrees(jacobian, whole.vjp(self.probe)):
                return jacobian

        self.routes, self._shapes = None, []  # in case of an interruption
        self._mismatch = max(map(tuning.JACOBIAN.mismatch, graph.dtypes() | {outputs[0].dtype}))
        router = Router(graph, outputs, parameters)
        self.routes, blocks = self._plan(router, assembler, whole, outputs[0])
        self._shapes = self._shapes_in(graph)
        if not self.routes:
            return None
        (jacobian := assembler.jacobian(blocks)).store()
        return jacobian

    def _plan(
        self, router: Router, assembler: Assembler, whole: Passes, like: Tensor
    ) -> tuple[list[Route], list[Block]]:
        """Find new routes. What they get wrong, for whatever reason, takes the general one."""
        routes, blocks = router.routes(), []
        if not router.are_worthwhile(routes):
            return [], []
        generator = torch.Generator(like.device).manual_seed(0)
        self.probe = like.new_zeros(whole.shape[0])
        for index, route in enumerate(routes):
            blocks.append(assembler.block(route))
            if not route.claimed:
                continue
            alone, probe = assembler.jacobian(blocks[-1:]), torch.zeros_like(self.probe)
            probe[as_slice(assembler.entries(route))].normal_(generator=generator)
            # So that, in later checks, a block of small residuals cannot hide behind the others.
            found = alone.vjp(probe)
            self.probe += probe * (1 / found.norm()).nan_to_num(1, 1).clamp(1e-20, 1e20)
            if wrong := self._at_fault([route], found, whole.vjp(probe)):
                routes[index] = route.with_general(wrong)
                if not router.are_worthwhile(routes):
                    return [], []
                blocks[-1] = assembler.block(routes[index])
        return routes, blocks

    def _at_fault(self, routes: list[Route], found: Tensor, expected: Tensor) -> frozenset[int]:
        """The parameters for which routes have led to another vjp than autograd's."""
        parts = *(found - expected).split(self._lengths), *expected.double().split(self._lengths)
        misfits, sizes = torch.stack(torch._foreach_norm(parts)).view(2, -1)
        agrees = (misfits <= self._mismatch * sizes).tolist()
        return frozenset(i for route in routes for i in route.claimed if not agrees[i])

    def _shapes_in(self, graph: Graph) -> list[Any]:
        uses = (use for route in self.routes or [] for use in route.uses)
        return [(graph.shape((use.site.node, 0)), graph.shape(use.source)) for use in uses]


def _layout(graph: Graph, outputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> Any:
    kinds = [(len(output), output.dtype, output.device) for output in outputs]
    places = [(graph.leaves.get(id(p)), p.shape) for p in parameters]
    return graph.kinds, graph.operands, graph.roots, kinds, places
