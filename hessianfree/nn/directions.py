"""What all recurrent layers share: their options, and running in both directions.

The second direction is an ordinary forward layer, between two flips of each sequence within its
own length. Padding stays at the end, where no real step can see it. A flip is its own transpose.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.nn import activation
from hessianfree.nn.jacobians import Diagonal, Full
from hessianfree.nn.layer import Fit, Layer, Link, Passes, Signals, Wiring
from hessianfree.nn.layer_io import LayerIO
from hessianfree.nn.parameters import Form
from hessianfree.nn.scratch import Scratch, Signal
from hessianfree.nn.shapes import Shape
from hessianfree.nn.state import State
from hessianfree.nonlinearities import LogSoftmax, Nonlinearity, Softmax

_OPTIONS = "bidirectional", "skip_input"
_NOT_POINTWISE = "is bidirectional, so its nonlinearity must be pointwise and have no state"


class Directed(Layer):
    """A recurrent layer that only has to say how it runs forward in time.

    Each of its connections has a block for each direction.
    """

    recurs = True
    #: How many values a unit gets from each connection.
    gates = 1

    def __init__(
        self, size: int, activation: Nonlinearity | str, bidirectional: bool, skip_input: bool
    ) -> None:
        super().__init__(size, activation)
        self.bidirectional = self.looks_ahead = flag("bidirectional", bidirectional)
        self.skip_input = flag("skip_input", skip_input)
        self.keeps_work = self.keeps_work or self.bidirectional

    def prepare_one_way(self, scratch: Scratch, wiring: Wiring, state: State) -> None:
        """`prepare`, for one direction."""

    @abstractmethod
    def forward_one_way(self, backend: Backend, wiring: Wiring, state: State, steps: range) -> None:
        """`forward`, for one direction."""

    @abstractmethod
    def linearize_one_way(
        self, scratch: Scratch, wiring: Wiring, state: State, signals: Signals
    ) -> Passes:
        """`linearize`, for one direction."""

    def arguments(self) -> dict[str, Any]:
        # Without defaults, so that checkpoints from before these options still match.
        options = {name: getattr(self, name) for name in _OPTIONS}
        return super().arguments() | (options if any(options.values()) else {})

    def fit(self, sources: Sequence[Shape]) -> Fit:
        if self.skip_input and any(source.width != self.size for source in sources):
            raise ValueError(
                f"has no input matrix, so its sources must have {self.size} units, "
                f"not {' and '.join(map(str, sources))}"
            )
        mixes_units = isinstance(self.activation, Softmax | LogSoftmax)
        if self.bidirectional and (mixes_units or self.activation.stateful):
            raise ValueError(_NOT_POINTWISE)
        ways, cols = 1 + self.bidirectional, self.gates * self.size
        links = [[Form(0 if self.skip_input else source.width, cols)] * ways for source in sources]
        return Fit(Shape(ways * self.size), links, [Form(self.size, cols)] * ways)

    def prepare(self, scratch: Scratch, wiring: Wiring, state: State) -> None:
        if not self.bidirectional:
            self.prepare_one_way(scratch, wiring, state)
            return
        state.work = _Both(*(_Way(self, scratch, wiring, state, index) for index in range(2)))

    def forward(self, backend: Backend, wiring: Wiring, state: State, steps: range) -> None:
        if not self.bidirectional:
            self.forward_one_way(backend, wiring, state, steps)
            return
        for way in state.work:
            way.forward(backend, wiring, state)

    def linearize(self, scratch: Scratch, wiring: Wiring, state: State, signals: Signals) -> Passes:
        if not self.bidirectional:
            return self.linearize_one_way(scratch, wiring, state, signals)
        return _BothPasses(scratch, wiring, state.work, signals)

    def __repr__(self) -> str:
        words = [repr(getattr(self, name)) for name in self._arguments]
        words += [
            f"{name}=True" for name in (*_OPTIONS, "learn_start") if getattr(self, name, False)
        ]
        return f"{type(self).__name__}({', '.join(words)})"


def one_way_states(state: State) -> list[State]:
    """The state of each of a layer's directions, with the steps in the order that it took them."""
    return [way.state for way in state.work] if isinstance(state.work, _Both) else [state]


def flag(name: str, value: Any) -> bool:
    """Return an option that must be True or False."""
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


class _Way:
    """One direction, as a layer with its own wiring and state. The second is `flipped`."""

    def __init__(
        self, layer: Directed, scratch: Scratch, wiring: Wiring, whole: State, index: int
    ) -> None:
        backend, shape = scratch.backend, (whole.output.shape[0], layer.size)
        self.layer, self.flipped = layer, bool(index)
        self.columns = slice(index * layer.size, (index + 1) * layer.size)
        self._lengths = whole.examples.lengths

        output = backend.matrix(*shape)
        logits = output if whole.logits is whole.output else backend.matrix(*shape)
        self.state = State(logits, output, whole.count, whole.differentiate)
        activation.prepare(backend, layer.activation, self.state)

        def own(link: Link) -> Link:
            block = link.blocks[index]
            source = backend.matrix(*link.source.shape) if self.flipped else link.source
            return Link(
                [block], source, link.shape, None, scratch.right_operand(block, wiring.weights)
            )

        links = [own(link) for link in wiring.links]
        self.wiring = wiring._replace(links=links, loops=[wiring.loops[index]])
        layer.prepare_one_way(scratch, self.wiring, self.state)

    def move(self, backend: Backend, source: Array, out: Array) -> None:
        """Copy between the net's order of steps and this direction's."""
        if self.flipped:
            self.flip(backend, source, out)
        else:
            backend.copy(source, out)

    def flip(self, backend: Backend, source: Array, out: Array, increment: bool = False) -> None:
        backend.flip_steps(source, self._lengths, out, increment)

    def forward(self, backend: Backend, wiring: Wiring, whole: State) -> None:
        """Fill this direction's half of the `whole` state."""
        state = self.state
        if self.flipped:
            for link, own in zip(wiring.links, self.wiring.links, strict=True):
                self.flip(backend, link.source, own.source)
        state.initial_output = self._half(whole.initial_output)
        state.initial_memory = self._half(whole.initial_memory) if state.work else None
        self.layer.forward_one_way(backend, self.wiring, state, state.steps)

        self.move(backend, state.output, self._half(whole.output))
        if state.logits is not state.output:
            self.move(backend, state.logits, self._half(whole.logits))
        if isinstance(state.jacobian, Full):
            raise ValueError(f"layer {wiring.layer}, {self.layer!r}, {_NOT_POINTWISE}")
        if isinstance(state.jacobian, Diagonal):
            if not isinstance(whole.jacobian, Diagonal):  # a user's nonlinearity has none yet
                whole.jacobian = Diagonal(backend.matrix(*whole.output.shape))
            self.move(backend, state.jacobian.entries, self._half(whole.jacobian.entries))

    def _half(self, matrix: Array | None) -> Array:
        return None if matrix is None else matrix[:, self.columns]


class _Both(NamedTuple):
    onward: _Way
    backward: _Way


class _WayPasses:
    """The derivatives of one direction, between the signals of the net and its own."""

    def __init__(self, scratch: Scratch, wiring: Wiring, way: _Way, signals: Signals) -> None:
        self._backend, self._way = scratch.backend, way

        def like(signal: Signal | None, values: Array) -> Signal | None:
            return signal and Signal(scratch.signal_matrix(*values.shape))

        def pairs(outer: Any, inner: Any) -> list[tuple[Signal, Signal]]:
            return [(a, b) for a, b in zip(outer, inner, strict=True) if a is not b]

        given = [link.signal for link in wiring.links]
        links = [
            link._replace(signal=like(signal, link.source) if way.flipped else signal)
            for link, signal in zip(way.wiring.links, given, strict=True)
        ]
        own = Signals(*(like(signal, way.state.output) for signal in signals))
        self._flipped_sources = pairs(given, [link.signal for link in links])
        self._results = pairs(signals, own)
        inner = way.wiring._replace(links=links)
        self.passes = way.layer.linearize_one_way(scratch, inner, way.state, own)

    def jvp(self, v: Array) -> None:
        backend, way = self._backend, self._way
        for source, own in self._flipped_sources:
            backend.clear_padding(own.array)
            way.flip(backend, source.array, own.array)
        self.passes.jvp(v)
        for whole, own in self._results:
            way.move(backend, own.array, whole.array[:, way.columns])

    def vjp(self, out: Array | None) -> None:
        backend, way = self._backend, self._way
        for whole, own in self._results:
            own.started = whole.started
            if whole.started:
                way.move(backend, whole.array[:, way.columns], own.array)
        for _, own in self._flipped_sources:
            own.started = False
        self.passes.vjp(out)
        for source, own in self._flipped_sources:
            way.flip(backend, own.array, source.array, source.claim())


class _BothPasses:
    def __init__(self, scratch: Scratch, wiring: Wiring, ways: _Both, signals: Signals) -> None:
        self._backend, self._signals = scratch.backend, signals
        self._ways = [_WayPasses(scratch, wiring, way, signals) for way in ways]

    def jvp(self, v: Array) -> None:
        for signal in filter(None, self._signals):
            self._backend.clear_padding(signal.array)
        for way in self._ways:
            way.jvp(v)

    def vjp(self, out: Array | None) -> None:
        for way in self._ways:
            way.vjp(out)

    def layer_ios(self) -> list[LayerIO]:
        return [io for way in self._ways for io in way.passes.layer_ios()]
