"""The Gauss-Newton matrix as RᵀR, where R = BᵀJ and the loss's curvature is BBᵀ."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.jacobians import Diagonal, SoftmaxJacobian
from hessianfree.nn.layer_io import LayerIO
from hessianfree.nn.model import Site
from hessianfree.objective.contract import Piece
from hessianfree.objective.derivatives import WindowedJacobian
from hessianfree.objective.transform import Transform


class Residual(NamedTuple):
    """One unit at one step, or one channel at one pixel. It has a row of R for each example."""

    site: Site
    place: int
    unit: int


@dataclass(unsafe_hash=True)
class CurvatureRoot:
    """Products with R, and the backward passes that show its rows a layer at a time.

    In standard coordinates it is R T. Equal ones share their CUDA graphs.

    Attributes
    ----------
    count, steps : int
        The examples, and their steps.
    layer_ios : list of LayerIO
        Those of the first window, for their shapes. Every window has the same blocks.
    is_fully_covered : bool
        Whether the layer IOs show all of R.
    """

    _loss: "_LossRoot"
    _transform: Transform | None

    def __post_init__(self) -> None:
        self._jacobian = jacobian = self._loss.jacobian
        self.backend, self.precision = jacobian.scratch.backend, jacobian.scratch.precision
        self.count, self.steps = jacobian.count, jacobian.steps
        first = jacobian.pieces[0].jacobian
        self.layer_ios, self.is_fully_covered = first.layer_ios, first.is_fully_covered

    @classmethod
    def of(cls, piece: Piece, precision: Precision) -> Self:
        """That of some examples, at the current weights."""
        return cls(piece.derive(_LossRoot, precision), piece.transform)

    def draw(self, seed: int, *more: int) -> None:
        """Draw the signs of the next `backward_sample`."""
        for index, values in enumerate(self._loss.values.values()):
            mixed = np.random.SeedSequence([seed, index, *more]).generate_state(1)[0]
            self.backend.random_signs(int(mixed), values)

    def backward_sample(self, visit: Callable[[list[LayerIO]], None]) -> None:
        """Pass back a cotangent whose covariance is the loss's curvature; visit each window."""
        self._jacobian.backward(
            self._loss.apply(), lambda layer_ios: visit(self._standard(layer_ios))
        )

    def residuals(self) -> list[Residual]:
        """Those whose rows of R are not all zero. It waits for the device."""
        owned = {step for window in self._jacobian.pieces for step in window.steps}
        found = (
            Residual(site, place, unit)
            for site, root in self._loss.sites.items()
            for place, unit in np.argwhere(root.support(self.count)).tolist()
        )
        return [residual for residual in found if self._step_of(residual) in owned]

    def backward(self, residual: Residual) -> list[LayerIO]:
        """Pass back from one residual. Each example's gradient in the layer IOs is its row of R."""
        self._loss.clear()
        self.backend.fill(self._column(residual), 1)
        window = next(w for w in self._jacobian.pieces if self._step_of(residual) in w.steps)
        return self._standard(window.layer_ios_after(self.backend, self._loss.apply()))

    def apply(self, v: Array, residuals: list[Residual], out: Array) -> None:
        """``out = R v``, a column with the examples of one residual after another."""
        transform = self._transform
        v = transform.apply(v, transform.v) if transform else v
        self._jacobian.push_forward(v, self._loss.values)
        for root in self._loss.sites.values():
            root.apply_transpose()
        for index, residual in enumerate(residuals):
            self.backend.copy(self._column(residual), out[self.rows_of(index)])
        if transform:
            transform.scale_loss(out, 0.5)

    def apply_transpose(self, column: Array, residuals: list[Residual], out: Array) -> None:
        """``out = Rᵀ column``."""
        self._loss.clear()
        for index, residual in enumerate(residuals):
            self.backend.copy(column[self.rows_of(index)], self._column(residual))
        self._jacobian.gradient(self._loss.apply(), out)
        if self._transform:
            self._transform.scale_loss(out, 0.5)
            self._transform.pull_back(out)

    def rows_of(self, index: int) -> slice:
        """The rows of the place, or of the residual, with this index."""
        return slice(index * self.count, (index + 1) * self.count)

    def _step_of(self, residual: Residual) -> int:
        return residual.place // self._jacobian.pixels[residual.site.layer]

    def _column(self, residual: Residual) -> Array:
        site, place, unit = residual
        return self._loss.values[site][self.rows_of(place), unit : unit + 1]

    def _standard(self, layer_ios: list[LayerIO]) -> list[LayerIO]:
        return self._transform.standardized(layer_ios) if self._transform else layer_ios


class _LossRoot:
    """B at all the sites of a Jacobian, and the `values` that it is applied to, in place."""

    def __init__(
        self, jacobian: WindowedJacobian, hessians: Mapping[Site, Diagonal | SoftmaxJacobian]
    ) -> None:
        self.jacobian, backend = jacobian, jacobian.scratch.backend
        self.sites = {site: _SiteRoot(backend, hessians[site]) for site in jacobian.pieces[0].owned}
        self.values = {site: root.values for site, root in self.sites.items()}

    def refresh(self) -> None:
        for root in self.sites.values():
            root.refresh()

    def clear(self) -> None:
        for values in self.values.values():
            self.jacobian.scratch.backend.fill(values, 0)

    def apply(self) -> dict[Site, Array]:
        for root in self.sites.values():
            root.apply()
        return self.values


class _SiteRoot:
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
