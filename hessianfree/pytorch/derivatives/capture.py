"""Replaying a user's residuals and their Jacobian, where launches take longer than the work.

Each step still calls the function once. A capture serves that step only if the call has the same
trace and the same values. It works on copies of the inputs, so it cannot harm the user's tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hessianfree.pytorch import cuda_graphs, tuning
from hessianfree.pytorch.calls.graph import Graph
from hessianfree.pytorch.calls.problem import Problem, half_sum_of_squares
from hessianfree.pytorch.calls.trace import Trace
from hessianfree.pytorch.derivatives.jacobian import Assembler, Jacobian
from hessianfree.pytorch.derivatives.linearization import Linearization
from hessianfree.pytorch.derivatives.passes import Passes
from hessianfree.pytorch.derivatives.planner import Planner
from hessianfree.pytorch.flat import joined, parted


class Capture:
    """Two replays of a trace: for the residuals at any weights, and for their Jacobian."""

    def __init__(self, trace: Trace, problem: Problem, planner: Planner) -> None:
        self.routes, self._trace, self._planner = planner.routes, trace, planner
        self._inputs = [x.detach().clone() for x in trace.inputs]
        self._needs_gradient = [x.requires_grad for x in trace.inputs]
        places = {id(x): place for place, x in enumerate(trace.inputs)}
        self._places = [places[id(p)] for p in problem.parameters]
        self._weights = problem.weights.clone()
        self._parts = parted(self._weights, problem.parameters)
        self._residuals = cuda_graphs.record(self._find_residuals, self._weights.device)
        self._jacobian = cuda_graphs.record(self._find_jacobian, self._weights.device)

    def linearize(self, trace: Trace, linear: Linearization, is_first: bool) -> Jacobian | None:
        """Take on a call's inputs. None if the result is not the call's, or fails its check."""
        torch._foreach_copy_(self._inputs, [x.detach() for x in trace.inputs])
        matrix, residuals, expected = self._jacobian()
        if is_first:  # a trace does not show everything that a backward pass does
            expected = linear.passes.vjp(self._planner.probe)
        jacobian, own = Jacobian.of(matrix), linear.loss_gradient
        is_same = residuals.dist(own) <= tuning.CAPTURE.mismatch * own.norm()
        return jacobian if self._planner.agrees(jacobian, expected) and is_same else None

    def evaluate(self, weights: Tensor) -> tuple[float, Tensor]:
        """The loss and the residuals at some weights. Those last until the next call."""
        self._weights.copy_(weights)
        loss, residuals = self._residuals()
        return loss.item(), residuals

    def _find_residuals(self) -> tuple[Tensor, Tensor]:
        for place, part in zip(self._places, self._parts, strict=True):
            self._inputs[place].copy_(part)
        results, _ = self._run()
        residuals = joined([r.detach() for r in results if r.requires_grad], self._weights)
        if self._trace.has_loss:
            return results[-1], residuals
        return half_sum_of_squares([result.detach() for result in results]), residuals

    def _find_jacobian(self) -> tuple[Tensor, Tensor, Tensor]:
        """With the residuals, and with autograd's product for the planner's probe."""
        (results, parameters), planner = self._run(), self._planner
        outputs = [result for result in results if result.requires_grad]
        with torch.enable_grad():
            vectors = [joined([output], self._weights) for output in outputs]
            whole = joined(vectors, self._weights)
        if not planner.describes(graph := Graph(outputs), vectors, parameters):
            raise RuntimeError("the trace has another graph than the function")
        assembler = Assembler(graph, vectors, parameters, planner.together)
        jacobian = assembler.jacobian([assembler.block(route) for route in self.routes or []])
        expected = Passes(whole, parameters, self._weights, 1).vjp(planner.probe)
        return jacobian.rows(range(len(whole))), whole.detach(), expected

    def _run(self) -> tuple[list[Tensor], list[Tensor]]:
        """The results and the parameters. New leaves belong to the stream that is capturing."""
        pairs = zip(self._inputs, self._needs_gradient, strict=True)
        leaves = [x.detach().requires_grad_(needs) for x, needs in pairs]
        return self._trace.run(leaves), [leaves[place] for place in self._places]


class Captures:
    """Decides when to capture, and keeps the last capture for as long as it serves.

    Attributes
    ----------
    replayed : int
        How many steps a capture has served.
    failure : Exception or None
        Why the last attempt failed. Steps are then made without, on the same device.
    """

    def __init__(self) -> None:
        self.replayed = 0
        self.failure: Exception | None = None
        self._capture: Capture | None = None
        self._signature: Any = None
        self._streak, self._patience = 0, tuning.CAPTURE.patience

    def trace(self, parameters: Sequence[Tensor], planner: Planner) -> Trace | None:
        """What to note a step's first call in, if a capture might serve that step."""
        is_wanted = planner.routes and cuda_graphs.can_record(parameters[0].device)
        return Trace(parameters) if is_wanted else None

    def serve(
        self, trace: Trace | None, problem: Problem, linear: Linearization, planner: Planner
    ) -> Capture | None:
        """The capture for a step's trials, if there is one. Then `linear` has its Jacobian."""
        signature = trace.signature if trace and _is_small(trace, linear) else None
        is_alike = signature is not None and signature == self._signature
        self._signature, self._streak = signature, self._streak + 1 if is_alike else 0
        if not trace or not is_alike or not planner.routes or not problem.is_pure:
            self._capture = None
            return None
        if self._capture and self._capture.routes is not planner.routes:
            self._capture = None
        if is_first := self._capture is None:
            if self._streak < self._patience:
                return None
            # So that a function which keeps changing spends little of its time on captures.
            self._streak, self._patience = 0, 2 * self._patience
            try:
                self._capture = Capture(trace, problem, planner)
            except Exception as error:
                self.failure = error.with_traceback(None)
                return None
        assert self._capture is not None
        if (jacobian := self._capture.linearize(trace, linear, is_first)) is None:
            self._capture, self._streak = None, 0
            return None
        linear.adopt(jacobian)
        self.replayed += 1
        return self._capture


def _is_small(trace: Trace, linear: Linearization) -> bool:
    """Larger work does not wait for its launches, and would only take more memory."""
    values = linear.residuals * linear.size + sum(x.numel() for x in trace.inputs)
    return values <= tuning.JACOBIAN.chunk_values(linear.device.type)
