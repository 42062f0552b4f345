"""The gradient Jᵀ s and the product JᵀHJ v, as sums over the windows of a truncation."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from hessianfree.backend import Array, Precision
from hessianfree.nn.jacobians import Jacobian
from hessianfree.nn.linearization import Linearization
from hessianfree.nn.model import Site
from hessianfree.nn.scratch import Scratch
from hessianfree.objective.forward import ForwardPass
from hessianfree.objective.truncation import Window


class _Piece(NamedTuple):
    """One window's Jacobian, and its signals split into the steps that it owns and the others."""

    jacobian: Linearization
    rows: slice  # the owned ones, among those of the whole batch
    owned: dict[Site, Array]
    others: list[Array]


class WindowedJacobian:
    """The Jacobian of some sites in which each step's rows come from the window that owns it."""

    def __init__(
        self,
        forward: ForwardPass,
        windows: Sequence[Window],
        sites: Collection[Site],
        precision: Precision,
    ) -> None:
        self.scratch = Scratch(forward.backend, precision)
        self.pieces = [self._piece(forward, window, sorted(sites)) for window in windows]
        self._addend = forward.backend.vector(forward.model.size) if len(windows) > 1 else None

    def pull_back(self, seed: Callable[[int], None], out: Array) -> None:
        """``out = Jᵀ signals``, where ``seed(index)`` fills the owned signals of each piece."""
        backend = self.scratch.backend
        for index, piece in enumerate(self.pieces):
            seed(index)
            for signal in piece.others:
                backend.fill(signal, 0)
            piece.jacobian.vjp(self._addend if index else out)
            if index:
                backend.combine(1, out, 1, self._addend, out)

    def gradient(self, slopes: Mapping[Site, Array], out: Array) -> None:
        """``out = Jᵀ slopes``."""

        def seed(index: int) -> None:
            piece = self.pieces[index]
            for site, signal in piece.owned.items():
                self.scratch.backend.copy(slopes[site][piece.rows], signal)

        self.pull_back(seed, out)

    def _piece(self, forward: ForwardPass, window: Window, sites: Sequence[Site]) -> _Piece:
        self.scratch.rewind()  # the windows take turns
        states = [state.window(window.steps) for state in forward.states]
        jacobian = Linearization(forward.model, self.scratch, forward.weights, states, sites)
        split = (window.owned.start - window.steps.start) * states[0].count
        return _Piece(
            jacobian,
            rows=states[0].rows(window.owned),
            owned={site: signal[split:] for site, signal in jacobian.signals.items()},
            others=[signal[:split] for signal in jacobian.signals.values() if split],
        )


class GaussNewton:
    """The operator JᵀHJ. The same J stands on both sides, so it is symmetric and semi-definite."""

    def __init__(self, jacobian: WindowedJacobian, hessians: Mapping[Site, Jacobian]) -> None:
        scratch = jacobian.scratch
        self._backend = scratch.backend
        self._jacobian = jacobian
        self._hessians = [
            [
                (hessians[site].rows(piece.rows).prepared(scratch), signal)
                for site, signal in piece.owned.items()
            ]
            for piece in jacobian.pieces
        ]
        self.refresh = self._backend.record(scratch.refresh)

    def apply(self, v: Array, out: Array) -> None:
        """``out = JᵀHJ v``."""

        def seed(index: int) -> None:
            self._jacobian.pieces[index].jacobian.jvp(v)
            for hessian, signal in self._hessians[index]:
                hessian.apply(self._backend, signal)

        self._jacobian.pull_back(seed, out)
