"""The Gauss-Newton matrix as RᵀR, where R = BᵀJ and the loss's curvature is BBᵀ."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.nn.jacobians import Diagonal, SoftmaxJacobian
from hessianfree.nn.model import Site
from hessianfree.nn.taps import Tap
from hessianfree.objective.derivatives import WindowedJacobian


class Residual(NamedTuple):
    """One unit at one step, or one channel at one pixel. It has a row of R for each example."""

    site: Site
    place: int
    unit: int


class CurvatureRoot:
    """Products with R, and the backward sweeps that show its rows a layer at a time.

    Attributes
    ----------
    count, steps : int
        The examples, and their steps.
    """

    def __init__(
        self, jacobian: WindowedJacobian, hessians: Mapping[Site, Diagonal | SoftmaxJacobian]
    ) -> None:
        self.backend = backend = jacobian.scratch.backend
        self.precision = jacobian.scratch.precision
        self.count, self.steps = jacobian.count, jacobian.steps
        self._jacobian = jacobian
        self._roots = {site: _Root(backend, hessians[site]) for site in jacobian.pieces[0].owned}

    @property
    def taps(self) -> list[Tap]:
        """The taps of the first window. Every window has the same blocks."""
        return self._jacobian.pieces[0].jacobian.taps

    @property
    def is_fully_tapped(self) -> bool:
        """Whether the taps show all of R."""
        return self._jacobian.pieces[0].jacobian.is_fully_tapped

    def refresh(self) -> None:
        """Follow the loss's curvature, after it has changed."""
        for root in self._roots.values():
            root.refresh()

    def draw(self, seed: int, *more: int) -> None:
        """Draw the signs of the next `sweep_sample`."""
        for index, root in enumerate(self._roots.values()):
            mixed = np.random.SeedSequence([seed, index, *more]).generate_state(1)[0]
            self.backend.random_signs(int(mixed), root.values)

    def sweep_sample(self, visit: Callable[[list[Tap]], None]) -> None:
        """Sweep back a cotangent whose covariance is the loss's curvature; visit each window."""
        self._jacobian.sweep(self._times_root(), visit)

    def residuals(self) -> list[Residual]:
        """Those whose rows of R are not all zero. It waits for the device."""
        owned = {step for piece in self._jacobian.pieces for step in piece.steps}
        found = (
            Residual(site, place, unit)
            for site, root in self._roots.items()
            for place, unit in np.argwhere(root.support(self.count)).tolist()
        )
        return [residual for residual in found if self._step_of(residual) in owned]

    def sweep(self, residual: Residual) -> list[Tap]:
        """Sweep back from one residual. Each example's gradient in the taps is its row of R."""
        self._clear()
        self.backend.fill(self._column(residual), 1)
        piece = next(p for p in self._jacobian.pieces if self._step_of(residual) in p.steps)
        piece.seed(self.backend, self._times_root())
        piece.jacobian.vjp(None)
        return piece.jacobian.taps

    def apply(self, v: Array, residuals: list[Residual], out: Array) -> None:
        """``out = R v``, a column with the examples of one residual after another."""
        backend = self.backend
        for piece in self._jacobian.pieces:
            piece.jacobian.jvp(v)
            for site, signal in piece.owned.items():
                backend.copy(signal, self._roots[site].values[piece.rows[site]])
        for root in self._roots.values():
            root.apply_transpose()
        for index, residual in enumerate(residuals):
            backend.copy(self._column(residual), out[self.rows_of(index)])

    def apply_transpose(self, column: Array, residuals: list[Residual], out: Array) -> None:
        """``out = Rᵀ column``."""
        self._clear()
        for index, residual in enumerate(residuals):
            self.backend.copy(column[self.rows_of(index)], self._column(residual))
        self._jacobian.gradient(self._times_root(), out)

    def rows_of(self, index: int) -> slice:
        """The rows of the place, or of the residual, with this index."""
        return slice(index * self.count, (index + 1) * self.count)

    def _step_of(self, residual: Residual) -> int:
        return residual.place // self._jacobian.pixels[residual.site.layer]

    def _column(self, residual: Residual) -> Array:
        site, place, unit = residual
        return self._roots[site].values[self.rows_of(place), unit : unit + 1]

    def _clear(self) -> None:
        for root in self._roots.values():
            self.backend.fill(root.values, 0)

    def _times_root(self) -> dict[Site, Array]:
        for root in self._roots.values():
            root.apply()
        return {site: root.values for site, root in self._roots.items()}


class _Root:
    """B at one site, and a matrix of values to apply it to.

    A diagonal has its square root. For ``s (diag(p) - p pᵀ)``, B is that matrix over ``√(s p)``.
    """

    def __init__(self, backend: Backend, hessian: Diagonal | SoftmaxJacobian) -> None:
        self._backend = backend
        if isinstance(hessian, Diagonal):
            self._factors = backend.matrix(*hessian.entries.shape)
            self._powers = [(hessian.entries, 0.5, self._factors)]
            self._softmax = None
        else:
            self._factors = backend.matrix(*hessian.p.shape)
            self._softmax = SoftmaxJacobian(hessian.p, backend.matrix(*hessian.scale.shape))
            self._powers = [
                (hessian.p, -0.5, self._factors),
                (hessian.scale, 0.5, self._softmax.scale),
            ]
        self.values = backend.matrix(*self._factors.shape)

    def refresh(self) -> None:
        for source, exponent, out in self._powers:
            self._backend.power(source, 0, exponent, out)

    def apply(self) -> None:
        self._backend.multiply(self.values, self._factors, self.values)
        if self._softmax:
            self._softmax.apply(self._backend, self.values)

    def apply_transpose(self) -> None:
        if self._softmax:
            self._softmax.apply(self._backend, self.values)
        self._backend.multiply(self.values, self._factors, self.values)

    def support(self, count: int) -> np.ndarray:
        """For each place and unit, whether any example has curvature there."""
        scale = self._backend.download(self._softmax.scale if self._softmax else self._factors)
        found = scale.reshape(-1, count, scale.shape[1]).any(axis=1)
        return np.broadcast_to(found, (scale.shape[0] // count, self._factors.shape[1]))
