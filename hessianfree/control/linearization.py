"""The two derivative passes of a closed loop, from those of the open one.

A change of the weights first changes the commands as it would with the observations held fixed,
which the net's own `jvp` gives for all steps at once. `Feedback` then carries that round the loop.
Backward, the feedback comes first, and the net's own `vjp` last. So the layers' inputs and output
gradients are those of the closed loop, and every preconditioner follows.
"""

from collections.abc import Collection, Sequence

from hessianfree.backend import Array
from hessianfree.control.feedback import feedback_of
from hessianfree.control.loop import ClosedLoop
from hessianfree.nn.linearization import Linearization
from hessianfree.nn.model import Site
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import State


class LoopLinearization:
    """Like a `Linearization`, over some consecutive steps of a finished pass."""

    as_chain = None

    def __init__(
        self,
        loop: ClosedLoop,
        scratch: Scratch,
        weights: Array,
        states: Sequence[State],
        steps: range,
        sites: Collection[Site],
    ) -> None:
        net, self._backend = loop.controller, scratch.backend
        own = [state.window(steps) for state in states[: len(net.layers)]]
        self._command, self._output = Site(net.last), Site(net.last + 1)
        inner = set(sites) - {self._command, self._output}
        self._open = Linearization(net, scratch, weights, own, {self._command, *inner}, bool(inner))
        self._inner = sorted(inner & self._open.signals.keys())
        self._feedback = feedback_of(loop, self._backend, weights, states, steps)
        scratch.after_refresh(self._feedback.refresh)
        self.signals = {
            site: scratch.signal_matrix(*states[site.layer].window(steps).output.shape)
            for site in sites
            if site not in inner or site in self._inner
        }
        self.layer_ios, self.is_fully_covered = self._open.layer_ios, self._open.is_fully_covered

    def jvp(self, v: Array) -> None:
        """``signals = J v``."""
        backend, opened, feedback = self._backend, self._open, self._feedback
        if self._inner:
            backend.fill(opened.of_inputs, 0)
        opened.jvp(v)
        backend.copy(opened.signals[self._command], feedback.commands)
        feedback.push_forward()
        if self._inner:  # only now is it known how their inputs change
            backend.copy(feedback.observations, opened.of_inputs)
            opened.jvp(v)
        found = opened.signals | {self._command: feedback.commands, self._output: feedback.outputs}
        for site, signal in self.signals.items():
            backend.copy(found[site], signal)

    def vjp(self, out: Array | None) -> None:
        """``out = Jᵀ signals``. Without `out`, it only fills the layer IOs."""
        backend, opened, feedback = self._backend, self._open, self._feedback
        if self._inner:
            backend.fill(opened.signals[self._command], 0)
            self._open_vjp(None)
        self._seed(opened.of_inputs, feedback.observations)
        self._seed(self.signals.get(self._command), feedback.commands)
        if feedback.outputs is not None:
            self._seed(self.signals.get(self._output), feedback.outputs)
        feedback.pull_back()
        backend.copy(feedback.commands, opened.signals[self._command])
        self._open_vjp(out)

    def _open_vjp(self, out: Array | None) -> None:
        for site in self._inner:
            self._backend.copy(self.signals[site], self._open.signals[site])
        self._open.vjp(out)

    def _seed(self, cotangent: Array | None, out: Array) -> None:
        if cotangent is None:
            self._backend.fill(out, 0)
        else:
            self._backend.copy(cotangent, out)
