"""The objective on one batch: value, gradient and Gauss-Newton product."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.model import Model, Site
from hessianfree.objective.contract import Curvature
from hessianfree.objective.criterion import Criterion, read_loss
from hessianfree.objective.data import Batch, Extent, Rollout, Rows
from hessianfree.objective.derivatives import GaussNewton, WindowedJacobian
from hessianfree.objective.forward import ForwardPass, HostForward
from hessianfree.objective.terms import Derivatives
from hessianfree.objective.truncation import Truncation, warn_of_unreached_targets, windows


class BatchObjective:
    """An `Objective` for batches of one size, whose buffers and recordings serve them all.

    Each result is computed when it is first asked for, and kept until `move_to` outdates it.
    A user's loss may change unseen, so its value and gradient are not kept.

    Attributes
    ----------
    rows : Rows or None
        The examples of the batch; after a rollout, what the plant recorded.
    """

    def __init__(
        self,
        backend: Backend,
        model: Model,
        weights: Array,
        extent: Extent,
        keep_logits: bool,
        truncation: Truncation | None,
        replacement: HostForward | None,
    ) -> None:
        self.backend = backend
        self.weights = weights
        self.product_flops = 8.0 * model.size * extent.rows
        self.rows: Rows | None = None
        batch = Batch(backend, model, extent)
        new_pass = partial(
            ForwardPass, backend, model, batch, keep_logits=keep_logits, replacement=replacement
        )
        self.forward = new_pass(weights, differentiate=True)
        self._trial = new_pass(backend.vector(model.size))
        self._windows = windows(extent.steps or 1, truncation)
        self._may_miss_targets = truncation is not None and truncation.length < truncation.period
        self._scale = 1 / extent.count
        self._total = backend.vector(1, np.float64)
        self._slopes = Derivatives(self.forward)
        self._curvatures = Derivatives(self.forward)
        self._gradient = backend.vector(model.size)

        self._jacobians: dict[tuple[Precision, frozenset[Site]], WindowedJacobian] = {}
        self._gradient_sweeps: dict[frozenset[Site], Callable[[], None]] = {}
        self._products: dict[tuple[Precision, frozenset[Site]], GaussNewton] = {}

        self._version: int | None = None
        self._criterion = Criterion(())
        self._value = 0.0
        self._current: set[str] = set()

    def move_to(self, rows: Rows | Rollout, criterion: Criterion, weights_version: int) -> None:
        """Become the objective of these rows and this loss, at the weights as they are now."""
        if rows is not self.rows or weights_version != self._version:
            new_rows = None if rows is self.rows else rows
            self.rows = None  # until the pass has succeeded
            self._current.clear()
            self.forward.run(new_rows)
            self.rows, self._version = self.forward.batch.rows, weights_version
        if criterion != self._criterion:
            self._current.clear()
            self._criterion = criterion

    def unload(self) -> None:
        """Let go of the data set."""
        self.forward.batch.unload()
        self.rows = None

    def value(self) -> float:
        if "value" not in self._current or self._criterion.calls_user_loss:
            self._value = self._loss_of(self.forward)
            self._current.add("value")
        return self._value

    def value_at(self, weights: Array) -> float:
        self.backend.copy(weights, self._trial.weights)
        try:
            self._trial.run()
        except OverflowError:
            return np.inf
        return self._loss_of(self._trial)

    def gradient(self) -> Array:
        if "gradient" not in self._current or self._criterion.calls_user_loss:
            if self._may_miss_targets:
                targets = self.forward.batch.rows.examples.targets
                self._may_miss_targets = not warn_of_unreached_targets(targets, self._windows)
            self._slopes.clear()
            for term in self._criterion.terms:
                term.add_slopes(self.forward, self._scale, self._slopes)
            sites = frozenset(self._slopes.arrays)
            if sites not in self._gradient_sweeps:
                jacobian = self._jacobian(Precision.FULL, sites)
                sweep = partial(jacobian.gradient, self._slopes.arrays, self._gradient)
                self._gradient_sweeps[sites] = self.backend.record(sweep)
            self._gradient_sweeps[sites]()
            self._current.add("gradient")
        return self._gradient

    def curvature(self, precision: Precision) -> Curvature:
        if "curvature" not in self._current:
            self._curvatures.clear()
            for term in self._criterion.terms:
                term.add_curvatures(self.forward, self._scale, self._curvatures)
            self._current.add("curvature")
        hessians = self._curvatures.operators()
        key = precision, frozenset(hessians)
        if key not in self._products:
            self._products[key] = GaussNewton(self._jacobian(*key), hessians)
        product = self._products[key]
        if precision is not Precision.FULL and precision not in self._current:
            product.refresh()
            self._current.add(precision)
        return Curvature(product.apply)

    def _loss_of(self, forward: ForwardPass) -> float:
        self.backend.fill(self._total, 0)
        self._criterion.add_value(forward, self._scale, self._total)
        return read_loss(self.backend.download(self._total))

    def _jacobian(self, precision: Precision, sites: Collection[Site]) -> WindowedJacobian:
        key = precision, frozenset(sites)
        if key not in self._jacobians:
            self._jacobians[key] = WindowedJacobian(self.forward, self._windows, sites, precision)
        return self._jacobians[key]
