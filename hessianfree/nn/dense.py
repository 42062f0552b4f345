"""Fully connected layers: plain, recurrent, and the input layer, which nothing feeds."""

from hessianfree.backend import Array, Backend
from hessianfree.nn.activation import activate, jacobian_of
from hessianfree.nn.affine import AffineSweeps, affine
from hessianfree.nn.layer import Layer, Signals, Sweeps, Wiring
from hessianfree.nn.recurrence import RecurrentStage, recur
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import State
from hessianfree.nn.taps import Tap
from hessianfree.nonlinearities import Nonlinearity


class Dense(Layer):
    """A fully connected layer, ``activation(x @ W + b)``.

    Parameters
    ----------
    size : int
        The number of units.
    activation : str or Nonlinearity
        Linear unless told otherwise. A name may be in any letter case.
    """

    def forward(self, backend: Backend, wiring: Wiring, state: State, steps: range) -> None:
        bias = affine(backend, wiring, state, state.rows(steps))
        if self.remembers:
            recur(backend, self.activation, wiring, state, bias, steps)
        else:
            activate(backend, self.activation, state, bias, state.rows(steps))

    def linearize(self, scratch: Scratch, wiring: Wiring, state: State, signals: Signals) -> Sweeps:
        stage = RecurrentStage if self.remembers else _MemorylessStage
        return _DenseSweeps(
            AffineSweeps(scratch, wiring, state), stage(scratch, wiring, state, signals)
        )


class Recurrent(Dense):
    """A layer that also takes its own previous output: ``activation(x @ W + b + h @ U)``.

    At step 0 a second bias takes the place of ``h @ U``.

    Parameters
    ----------
    size : int
        The number of units.
    activation : str or Nonlinearity
    """

    recurs = True

    def __init__(self, size: int, activation: Nonlinearity | str = "tanh") -> None:
        super().__init__(size, activation)


class Input(Dense):
    """The first layer of every net.

    Parameters
    ----------
    size : int
        The number of features.
    activation : str or Nonlinearity
        Applied to the inputs.
    """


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


class _DenseSweeps:
    """The incoming connections, and then the stage that makes their sum the layer's output."""

    def __init__(self, affine: AffineSweeps, stage: _MemorylessStage | RecurrentStage) -> None:
        self._affine = affine
        self._stage = stage

    def jvp(self, v: Array) -> None:
        self._stage.jvp(bias=self._affine.jvp(v, self._stage.drive))

    def vjp(self, out: Array | None) -> None:
        self._stage.vjp()
        self._affine.vjp(self._stage.cotangent, out)

    def taps(self) -> list[Tap]:
        return [Tap(self._affine.feeds, self._stage.cotangent)]
