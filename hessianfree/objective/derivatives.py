"""The gradient Jᵀ s and the product JᵀHJ v, as sums over the windows of a truncation."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from hessianfree.backend import Array, Backend, Precision
from hessianfree.control.linearization import LoopLinearization
from hessianfree.control.loop import ClosedLoop
from hessianfree.nn.jacobians import Diagonal, Jacobian
from hessianfree.nn.layer_io import LayerIO
from hessianfree.nn.linearization import Linearization
from hessianfree.nn.model import Site
from hessianfree.nn.scratch import Scratch
from hessianfree.objective.forward import ForwardPass
from hessianfree.objective.truncation import Window


class _Piece(NamedTuple):
    """One window's Jacobian, and its signals split into the steps that it owns and the others."""

    jacobian: Linearization | LoopLinearization
    steps: range  # the owned ones
    rows: dict[Site, slice]  # theirs, among those of the whole batch
    owned: dict[Site, Array]
    others: list[Array]

    def seed(self, backend: Backend, cotangents: Mapping[Site, Array]) -> None:
        """Start a backward pass from the window's part of cotangents for the whole batch."""
        for site, signal in self.owned.items():
            backend.copy(cotangents[site][self.rows[site]], signal)
        self.clear_others(backend)

    def layer_ios_after(self, backend: Backend, cotangents: Mapping[Site, Array]) -> list[LayerIO]:
        """Pass those back without summing into weights."""
        self.seed(backend, cotangents)
        self.jacobian.vjp(None)
        return self.jacobian.layer_ios

    def clear_others(self, backend: Backend) -> None:
        for signal in self.others:
            backend.fill(signal, 0)


class WindowedJacobian:
    """The Jacobian of some sites in which each step's rows come from the window that owns it."""

    def __init__(
        self,
        forward: ForwardPass,
        windows: Sequence[Window],
        sites: Collection[Site],
        precision: Precision,
    ) -> None:
        if isinstance(forward.model, ClosedLoop):  # feedback would amplify any rounding
            precision = Precision.FULL
        self.scratch = Scratch(forward.backend, precision)
        self.count, self.steps = forward.states[0].count, len(forward.states[0].steps)
        self.pixels = [state.pixels for state in forward.states]
        self.pieces = [self._piece(forward, window, sorted(sites)) for window in windows]
        self.refresh = self.scratch.recorded_refresh()
        self._addend = forward.backend.vector(forward.model.size) if len(windows) > 1 else None

    def push_forward(self, v: Array, out: Mapping[Site, Array]) -> None:
        """``out = J v``."""
        for piece in self.pieces:
            piece.jacobian.jvp(v)
            for site, signal in piece.owned.items():
                self.scratch.backend.copy(signal, out[site][piece.rows[site]])

    def pull_back(self, seed: Callable[[int], None], out: Array) -> None:
        """``out = Jᵀ signals``, where ``seed(index)`` fills the signals of each piece."""
        backend = self.scratch.backend
        for index, piece in enumerate(self.pieces):
            seed(index)
            piece.jacobian.vjp(self._addend if index else out)
            if index:
                backend.combine(1, out, 1, self._addend, out)

    def gradient(self, gradients: Mapping[Site, Array], out: Array) -> None:
        """``out = Jᵀ gradients``."""
        self.pull_back(lambda index: self.pieces[index].seed(self.scratch.backend, gradients), out)

    def backward(
        self, cotangents: Mapping[Site, Array], visit: Callable[[list[LayerIO]], None]
    ) -> None:
        """Pass back without summing into weights, and visit the layer IOs of each window."""
        for piece in self.pieces:
            visit(piece.layer_ios_after(self.scratch.backend, cotangents))

    def _piece(self, forward: ForwardPass, window: Window, sites: Sequence[Site]) -> _Piece:
        self.scratch.rewind()  # the windows take turns
        states = [state.window(window.steps) for state in forward.states]
        model, point = forward.model, (self.scratch, forward.weights)
        jacobian = (
            LoopLinearization(model, *point, forward.states, window.steps, sites)
            if isinstance(model, ClosedLoop)
            else Linearization(model, *point, states, sites)
        )
        split = (window.owned.start - window.steps.start) * states[0].count
        return _Piece(
            jacobian,
            steps=window.owned,
            rows={site: states[site.layer].rows(window.owned) for site in jacobian.signals},
            owned={site: signal[split:] for site, signal in jacobian.signals.items()},
            others=[signal[:split] for signal in jacobian.signals.values() if split],
        )


class Refreshable(Hashable, Protocol):
    """Something that is built on J and H, whose arrays stay put while their values change."""

    def refresh(self) -> None:
        """Follow new values."""


Derived = TypeVar("Derived", bound=Refreshable)


class Derive(Protocol):
    """How a batch hands out its Jacobian J, and the loss's curvature H at each site."""

    def __call__(self, kind: Callable[..., Derived], precision: Precision) -> Derived:
        """``kind(J, H)``, which is built once, and refreshed for each new batch and weights."""


class GaussNewton:
    """The operator JᵀHJ. The same J stands on both sides, so it is symmetric and semi-definite."""

    def __init__(self, jacobian: WindowedJacobian, hessians: Mapping[Site, Jacobian]) -> None:
        self._backend = jacobian.scratch.backend
        self._scratch = scratch = Scratch(self._backend, jacobian.scratch.precision)
        self._jacobian = jacobian
        self._hessians = [
            [
                (hessians[site].rows(piece.rows[site]).prepared(scratch), signal)
                for site, signal in piece.owned.items()
            ]
            for piece in jacobian.pieces
        ]
        self._round_trip = _round_trip(jacobian.pieces, hessians)
        self.refresh = scratch.recorded_refresh()

    def apply(self, v: Array, out: Array) -> None:
        """``out = JᵀHJ v``."""
        if self._round_trip:
            self._round_trip(v, out)
            return

        def seed(index: int) -> None:
            piece = self._jacobian.pieces[index]
            piece.jacobian.jvp(v)
            for hessian, signal in self._hessians[index]:
                hessian.apply(self._backend, signal)
            piece.clear_others(self._backend)

        self._jacobian.pull_back(seed, out)

    def recover(self) -> None:
        """Clear the NaN that an overflow has left in the signals' padding."""
        self._jacobian.refresh()

    def on_plane(self, u: Array, v: Array, out: Array) -> None:
        """``out = uGu, uGv, vGv``, from forward passes alone."""
        self._backend.fill(out, 0)
        self.add_on_plane(u, v, out)

    def add_on_plane(self, u: Array, v: Array, out: Array) -> None:
        """Like `on_plane`, with ``+=``."""
        backend = self._backend
        for piece, hessians in zip(self._jacobian.pieces, self._hessians, strict=True):
            self._scratch.rewind()
            sites = [(*each, self._scratch.matrix(*each[1].shape)) for each in hessians]
            piece.jacobian.jvp(u)
            for hessian, tangent, weighted in sites:
                self._add_square(hessian, tangent, weighted, out[0:1])
            piece.jacobian.jvp(v)
            for hessian, tangent, weighted in sites:
                backend.dot(tangent, weighted, out[1:2], increment=True)
                self._add_square(hessian, tangent, weighted, out[2:3])

    def _add_square(self, hessian: Jacobian, tangent: Array, weighted: Array, total: Array) -> None:
        self._backend.copy(tangent, weighted)
        hessian.apply(self._backend, weighted)
        self._backend.dot(tangent, weighted, total, increment=True)


def _round_trip(
    pieces: Sequence[_Piece], hessians: Mapping[Site, Jacobian]
) -> Callable[[Array, Array], None] | None:
    """The whole product as one primitive, for a net that is one chain with a diagonal H."""
    piece = pieces[0]
    if len(pieces) > 1 or piece.others or not (chain := piece.jacobian.as_chain):
        return None
    ((site, rows),) = piece.rows.items()
    if not isinstance(hessian := hessians[site].rows(rows), Diagonal):
        return None
    return lambda v, out: chain.round_trip(v, hessian.entries, out)
