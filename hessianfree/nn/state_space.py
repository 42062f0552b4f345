"""A linear state-space system with a small net beside it, and its three passes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.backend.state_space import System
from hessianfree.nn.affine import AffinePasses, sum_of_links
from hessianfree.nn.affine_products import DirectProducts
from hessianfree.nn.layer import Fit, Layer, Signals, Wiring
from hessianfree.nn.layer_io import Feed, LayerIO
from hessianfree.nn.parameters import Block, Form
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.shapes import Shape
from hessianfree.nn.state import ALL, State
from hessianfree.nonlinearities import Tanh
from hessianfree.nonlinearities.base import formula_of
from hessianfree.support import validation

_HIDDEN = {"tanh": formula_of(Tanh()), "abs": None}
# At the start the state fades by the first factor in a step, and the net has the second.
_RADIUS, _NET_SHARE = 0.9, 0.1


class _Work(NamedTuple):
    """The arrays of a forward pass."""

    #: The next state, the output and the hidden units.
    values: Array
    slopes: Array
    #: The state before each step, and after it. They overlap.
    before: Array
    memory: Array


class StateSpace(Layer):
    """A linear state-space system with a small net beside it.

    With input `u` and state `x`, a step computes::

        h = hidden_activation(u @ E + x @ F + c)
        next x = x @ A + u @ B + h @ V + a
        output = x @ C + u @ D + h @ U + b

    Parameters
    ----------
    size : int
        The number of outputs.
    order : int
        The number of states. Unless sequences are given theirs, they start in a learnt one.
    hidden : int
        The units of the net. With 0, the system is linear.
    hidden_activation : {"tanh", "abs"}
        "abs" is ``sqrt(z² + 0.1)``. It suits corners, such as an overflow or a dead zone.
    """

    recurs = keeps_work = keeps_memory = True
    _arguments = ("size", "order", "hidden", "hidden_activation")

    def __init__(
        self, size: int, order: int, hidden: int = 16, hidden_activation: str = "tanh"
    ) -> None:
        super().__init__(size)
        self.order = validation.whole_number("order", order, 1)
        self.hidden = validation.whole_number("hidden", hidden, 0)
        if hidden_activation not in tuple(_HIDDEN):
            raise ValueError(
                f"hidden_activation must be 'tanh' or 'abs', not {hidden_activation!r}"
            )
        self.hidden_activation = hidden_activation
        self.bulk = 2 + 2 * (self.order + self.hidden) // self.size

    def fit(self, sources: Sequence[Shape]) -> Fit:
        if not sources:
            raise ValueError("must have a source, and has none")
        self.require_no_activation()
        results = self.order + self.size
        links = [[Form(source.width, results + self.hidden)] for source in sources]
        from_state, from_hidden = (
            Form(self.order, results + self.hidden),
            Form(self.hidden, results),
        )
        return Fit(Shape(self.size), links, [from_state, from_hidden, Form(0, self.order)])

    def channels_read(self, source: Shape, block: Block) -> np.ndarray:
        return source.channels_when_flat

    def adjust_initial(
        self, weights: np.ndarray, links: Sequence[Sequence[Block]], loops: Sequence[Block]
    ) -> None:
        transition = loops[0].matrix(weights)[:, : self.order]
        left, _, right = np.linalg.svd(transition)
        transition[...] = _RADIUS * left @ right
        loops[1].matrix(weights)[...] *= _NET_SHARE
        for (block,) in links:  # so that the state is about as large as the inputs
            block.matrix(weights)[:, : self.order] *= np.sqrt(1 - _RADIUS**2)

    def prepare(self, scratch: Scratch, wiring: Wiring, state: State) -> None:
        backend, rows = scratch.backend, state.output.shape[0]
        states = backend.matrix(rows + state.count, self.order)
        state.work = _Work(
            values=backend.matrix(rows, wiring.loops[0].cols),
            slopes=backend.matrix(rows, self.hidden),
            before=states[:rows],
            memory=states[state.count :],
        )

    def forward(self, backend: Backend, wiring: Wiring, state: State, steps: range) -> None:
        work, rows, weights = state.work, state.rows(steps), wiring.weights
        values, first = work.values[rows], work.before[state.rows_at(steps.start)]
        system = _system(wiring, work.slopes[rows])
        next_states, results, _ = system.parts(values)
        if steps.start == 0 and state.initial_memory is not None:
            backend.copy(state.initial_memory, first)
        elif steps.start == 0:
            backend.fill(first, 0)
            backend.iadd(first, wiring.loops[2].bias(weights))
        backend.iadd(values, sum_of_links(backend, wiring, rows, values))
        for block, out in zip(wiring.loops, (values, results), strict=False):
            backend.iadd(out, block.bias(weights))
        backend.scan_state_space(_HIDDEN[self.hidden_activation], system, first, values)
        backend.copy(next_states, work.memory[rows])
        backend.copy(results[:, self.order :], state.output[rows])

    def linearize(
        self, scratch: Scratch, wiring: Wiring, state: State, signals: Signals
    ) -> "StateSpacePasses":
        return StateSpacePasses(scratch, wiring, state, signals)

    def __repr__(self) -> str:
        kind = "" if self.hidden_activation == "tanh" else ", hidden_activation='abs'"
        return f"StateSpace({self.size}, order={self.order}, hidden={self.hidden}{kind})"


def _system(wiring: Wiring, slopes: Array) -> System:
    from_state, from_hidden, _ = (block.matrix(wiring.weights) for block in wiring.loops)
    return System(from_state, from_hidden, slopes)


class StateSpacePasses:
    """Carries a tangent forward through time, and a cotangent backward.

    The recurrence is always at full precision: rounding would swamp a light damping.

    Attributes
    ----------
    first : array
        The signal of the state before the first step.
    """

    def __init__(self, scratch: Scratch, wiring: Wiring, state: State, signals: Signals) -> None:
        assert signals.output is not None
        self._scratch, self._backend, self._output = scratch, scratch.backend, signals.output.array
        work, count = state.work, state.count
        values, before = state.part_of(work.values), state.part_of(work.before)
        self._system = system = _system(wiring, state.part_of(work.slopes))
        self._rows = scratch.matrix(values.shape[0], values.shape[1], Precision.FULL)
        self.first = scratch.matrix(count, before.shape[1], Precision.FULL)
        # Products with other layers read rounded copies of those two.
        self._drive, self._rounded_first, self._identity = self._rows, self.first, None
        if scratch.precision is not Precision.FULL:
            self._drive = scratch.signal_matrix(*values.shape)
            self._rounded_first = scratch.signal_matrix(*self.first.shape)
            identity = np.eye(self._output.shape[1], dtype=scratch.backend.dtype)
            self._identity = scratch.fixed(scratch.backend.to_device(identity))
        self._links = AffinePasses(scratch, wiring._replace(loops=()), state)
        self._loops = [
            Feed(wiring.loops[0], before),
            Feed(wiring.loops[1], system.parts(values)[2]),
        ]
        is_learnt = state.first_step == 0 and state.initial_memory is None
        self._start = Feed(wiring.loops[2], before[:count, :0], ALL, ALL if is_learnt else slice(0))
        self._results = system.parts(self._rows)[1]
        self._own_output = self._results[:, before.shape[1] :]

    def jvp(self, v: Array) -> None:
        backend = self._backend
        backend.fill(self.first, 0)
        backend.iadd(self.first[self._start.bias_rows], self._start.block.bias(v))
        self.jvp_from_first(v)

    def jvp_from_first(self, v: Array) -> None:
        """`jvp`, with the tangent that `first` holds."""
        backend, bias = self._backend, self._links.jvp(v, self._rows)
        if bias is not None:
            backend.iadd(self._rows, bias)
        for feed, out in zip(self._loops, (self._rows, self._results), strict=True):
            backend.matmul(feed.source, feed.block.matrix(v), out, increment=True)
            backend.iadd(out, feed.block.bias(v))
        backend.scan_state_space_jvp(self._system, self.first, self._rows)
        backend.clear_padding(self._output)
        backend.copy(self._own_output, self._output)

    def vjp(self, out: Array | None) -> None:
        backend = self._backend
        backend.fill(self._rows, 0)
        if self._identity is None:
            backend.copy(self._output, self._own_output)
        else:  # only a product reads a rounded matrix into a full one
            self._scratch.matmul(self._output, self._identity, self._own_output)
        backend.scan_state_space_vjp(self._system, self.first, self._rows)
        if self._drive is not self._rows:
            backend.copy(self._rows, self._drive)
            backend.copy(self.first, self._rounded_first)
        self._links.vjp(self._drive, out)
        if out is not None:
            cotangents = self._rows, self._results, self.first
            for feed, cotangent in zip([*self._loops, self._start], cotangents, strict=True):
                DirectProducts(backend, [feed]).transpose(cotangent, out)

    def layer_ios(self) -> list[LayerIO]:
        return [
            LayerIO([*self._links.feeds, self._loops[0]], self._drive),
            LayerIO([self._loops[1]], self._system.parts(self._drive)[1]),
            LayerIO([self._start], self._rounded_first),
        ]
