"""The objective on one batch: value, gradient and Gauss-Newton product."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.jacobians import Jacobian
from hessianfree.nn.model import Linearization, Model, Site
from hessianfree.nn.scratch import Scratch
from hessianfree.objective.contract import Curvature
from hessianfree.objective.criterion import Criterion, read_loss
from hessianfree.objective.data import Batch, Rows
from hessianfree.objective.forward import ForwardPass, HostForward
from hessianfree.objective.terms import Derivatives


class GaussNewton:
    """The operator JᵀHJ."""

    def __init__(self, jacobian: Linearization, hessians: dict[Site, Jacobian]) -> None:
        scratch = jacobian.scratch
        self._backend = scratch.backend
        self._jacobian = jacobian
        self._hessians = [
            (hessians[site].prepared(scratch), signal) for site, signal in jacobian.signals.items()
        ]
        self.refresh = self._backend.record(scratch.refresh)

    def apply(self, v: Array, out: Array) -> None:
        """``out = JᵀHJ v``."""
        self._jacobian.jvp(v)
        for hessian, signal in self._hessians:
            hessian.apply(self._backend, signal)
        self._jacobian.vjp(out)


class BatchObjective:
    """An `Objective` for batches of one size, whose buffers and recordings serve them all.

    Each result is computed when it is first asked for, and kept until `move_to` outdates it.
    """

    def __init__(
        self,
        backend: Backend,
        model: Model,
        weights: Array,
        count: int,
        keep_logits: bool,
        replacement: HostForward | None,
    ) -> None:
        self.backend = backend
        self.weights = weights
        self.product_flops = 8.0 * model.size * count
        self._model = model
        self._batch = Batch(backend, model, count)
        new_pass = partial(
            ForwardPass,
            backend,
            model,
            self._batch,
            keep_logits=keep_logits,
            replacement=replacement,
        )
        self.forward = new_pass(weights, differentiate=True)
        self._trial = new_pass(backend.vector(model.size))
        self._scale = 1 / count
        self._total = backend.vector(1, np.float64)
        self._slopes = Derivatives(self.forward)
        self._curvatures = Derivatives(self.forward)
        self._gradient = backend.vector(model.size)

        self._linearizations: dict[tuple[Precision, frozenset[Site]], Linearization] = {}
        self._gradient_sweeps: dict[frozenset[Site], Callable[[], None]] = {}
        self._products: dict[tuple[Precision, frozenset[Site]], GaussNewton] = {}

        self._rows: Rows | None = None
        self._version: int | None = None
        self._criterion = Criterion(())
        self._value = 0.0
        self._current: set[str] = set()

    def move_to(self, rows: Rows, criterion: Criterion, weights_version: int) -> None:
        """Become the objective of these rows and this loss, at the weights as they are now."""
        if rows is not self._rows:
            self.unload()
            self._batch.load(rows)
            self._rows = rows
        if weights_version != self._version:
            self._version = None  # until the pass has succeeded
            self._current.clear()
            self.forward.run()
            self._version = weights_version
        if criterion != self._criterion:
            self._current.clear()
            self._criterion = criterion

    def unload(self) -> None:
        """Let go of the data set."""
        self._batch.unload()
        self._rows = self._version = None

    def value(self) -> float:
        if "value" not in self._current:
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
        if "gradient" not in self._current:
            self._slopes.clear()
            for term in self._criterion.terms:
                term.add_slopes(self.forward, self._scale, self._slopes)
            sites = frozenset(self._slopes.arrays)
            if sites not in self._gradient_sweeps:
                sweep = partial(self._sweep_slopes, self._linearize(Precision.FULL, sites))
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
            self._products[key] = GaussNewton(self._linearize(*key), hessians)
        product = self._products[key]
        if precision is not Precision.FULL and precision not in self._current:
            product.refresh()
            self._current.add(precision)
        return Curvature(product.apply)

    def _loss_of(self, forward: ForwardPass) -> float:
        self.backend.fill(self._total, 0)
        self._criterion.add_value(forward, self._scale, self._total)
        return read_loss(self.backend.download(self._total))

    def _linearize(self, precision: Precision, sites: Collection[Site]) -> Linearization:
        key = precision, frozenset(sites)
        if key not in self._linearizations:
            self._linearizations[key] = Linearization(
                self._model,
                Scratch(self.backend, precision),
                self.weights,
                self.forward.states,
                sorted(sites),
            )
        return self._linearizations[key]

    def _sweep_slopes(self, jacobian: Linearization) -> None:
        for site, signal in jacobian.signals.items():
            self.backend.copy(self._slopes.arrays[site], signal)
        jacobian.vjp(self._gradient)
