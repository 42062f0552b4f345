"""The input layer and the fully connected layer."""

from collections.abc import Sequence

from hessianfree.backend import Array, Backend
from hessianfree.nn.activation import activate
from hessianfree.nn.affine import AffineSweeps, affine
from hessianfree.nn.layer import Layer, Link, Signals, State, Sweeps
from hessianfree.nn.scratch import Scratch


class Input(Layer):
    """The first layer of every net.

    Parameters
    ----------
    size : int
        The number of features.
    activation : str or Nonlinearity
        Applied to the inputs.
    """

    def forward(
        self, backend: Backend, links: Sequence[Link], weights: Array, state: State
    ) -> None:
        activate(backend, self.activation, state, bias=None)

    def linearize(
        self,
        scratch: Scratch,
        links: Sequence[Link],
        weights: Array,
        state: State,
        signals: Signals,
    ) -> Sweeps:
        raise NotImplementedError("no weight changes the input layer")


class Dense(Layer):
    """A fully connected layer, ``activation(x @ W + b)``.

    Parameters
    ----------
    size : int
        The number of units.
    activation : str or Nonlinearity
        Linear unless told otherwise. A name may be in any letter case.
    """

    def forward(
        self, backend: Backend, links: Sequence[Link], weights: Array, state: State
    ) -> None:
        bias = affine(backend, links, weights, state.logits)
        activate(backend, self.activation, state, bias)

    def linearize(
        self,
        scratch: Scratch,
        links: Sequence[Link],
        weights: Array,
        state: State,
        signals: Signals,
    ) -> Sweeps:
        return _DenseSweeps(scratch, AffineSweeps(scratch, links, weights), state, signals)


class _DenseSweeps:
    def __init__(
        self, scratch: Scratch, affine: AffineSweeps, state: State, signals: Signals
    ) -> None:
        assert state.jacobian is not None
        self._backend = scratch.backend
        self._affine = affine
        self._logits, self._output = (signal and signal.array for signal in signals)
        if self._output is not None:
            self._jacobian = state.jacobian.prepared(scratch)

    def jvp(self, v: Array) -> None:
        if self._logits is None:
            bias = self._affine.jvp(v, self._output)
            self._jacobian.apply_shifted(self._backend, self._output, bias)
            return
        self._backend.iadd(self._logits, self._affine.jvp(v, self._logits))
        if self._output is not None:
            self._backend.copy(self._logits, self._output)
            self._jacobian.apply(self._backend, self._output)

    def vjp(self, out: Array) -> None:
        if self._output is None:
            self._affine.vjp(self._logits, out)
            return
        self._jacobian.apply_transpose(self._backend, self._output)
        if self._logits is not None:
            self._backend.combine(1, self._output, 1, self._logits, self._output)
        self._affine.vjp(self._output, out)
