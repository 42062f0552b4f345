"""Layers of two stages: a map of their sources, and then a nonlinearity."""

from abc import abstractmethod
from typing import Protocol

from hessianfree.backend import Array, Backend
from hessianfree.nn.activation import activate, jacobian_of
from hessianfree.nn.layer import Layer, Passes, Signals, Wiring
from hessianfree.nn.layer_io import LayerIO
from hessianfree.nn.recurrence import RecurrentStage, recur
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import State


class DrivePasses(Protocol):
    """The derivatives of a layer's first stage."""

    def jvp(self, v: Array, out: Array) -> Array | None:
        """Write the tangent to `out`, and return the bias that has yet to be added, if any."""

    def vjp(self, cotangent: Array, out: Array | None) -> None:
        """Pass `cotangent` on to the sources, and to the layer's blocks of `out` if given."""

    def layer_ios(self, cotangent: Array) -> list[LayerIO]:
        """The stage's weights as affine maps."""


class Staged(Layer):
    """A layer that only has to say what drives its nonlinearity."""

    @abstractmethod
    def drive(self, backend: Backend, wiring: Wiring, state: State, rows: slice) -> Array | None:
        """Write rows of the logits, and return the bias that has yet to be added, if any."""

    @abstractmethod
    def linearize_drive(self, scratch: Scratch, wiring: Wiring, state: State) -> DrivePasses:
        """Allocate the derivatives of `drive`."""

    def forward(self, backend: Backend, wiring: Wiring, state: State, steps: range) -> None:
        bias = self.drive(backend, wiring, state, state.rows(steps))
        if self.remembers:
            recur(backend, self.activation, wiring, state, bias, steps)
        else:
            activate(backend, self.activation, state, bias, state.rows(steps))

    def linearize(self, scratch: Scratch, wiring: Wiring, state: State, signals: Signals) -> Passes:
        stage = RecurrentStage if self.remembers else _MemorylessStage
        return _BothStages(
            self.linearize_drive(scratch, wiring, state), stage(scratch, wiring, state, signals)
        )


class _MemorylessStage:
    """The derivatives of a nonlinearity that takes each row by itself."""

    def __init__(self, scratch: Scratch, wiring: Wiring, state: State, signals: Signals) -> None:
        self._backend = scratch.backend
        self._logits, self._output = (signal and signal.array for signal in signals)
        self.drive = self._output if self._logits is None else self._logits
        self.cotangent = self._logits if self._output is None else self._output
        if self._output is not None:
            self._jacobian = jacobian_of(state).prepared(scratch)

    def jvp(self, bias: Array | None) -> None:
        if self._logits is None:
            self._jacobian.apply_shifted(self._backend, self._output, bias)
            return
        if bias is not None:
            self._backend.iadd(self._logits, bias)
        if self._output is not None:
            self._backend.copy(self._logits, self._output)
            self._jacobian.apply(self._backend, self._output)

    def vjp(self) -> None:
        if self._output is None:
            return
        self._jacobian.apply_transpose(self._backend, self._output)
        if self._logits is not None:
            self._backend.combine(1, self._output, 1, self._logits, self._output)


class _BothStages:
    def __init__(self, drive: DrivePasses, stage: _MemorylessStage | RecurrentStage) -> None:
        self._drive = drive
        self._stage = stage

    def jvp(self, v: Array) -> None:
        self._stage.jvp(bias=self._drive.jvp(v, self._stage.drive))

    def vjp(self, out: Array | None) -> None:
        self._stage.vjp()
        self._drive.vjp(self._stage.cotangent, out)

    def layer_ios(self) -> list[LayerIO]:
        return self._drive.layer_ios(self._stage.cotangent)
