"""Building the Laplace approximation to a net's posterior.

The weight decay is the prior, and the Gauss-Newton matrix the curvature of the likelihood. That is
the cross-entropy of a classifier, and otherwise Gaussian, with a noise level for each target.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np

from hessianfree.backend import NumpyBackend, Precision
from hessianfree.curvature.covariance import (
    RESOLUTION,
    Covariance,
    DenseCovariance,
    KroneckerCovariance,
)
from hessianfree.curvature.gram import SQUARES, Gram
from hessianfree.curvature.moderation import logit_gain
from hessianfree.curvature.noise import NoiseTrend
from hessianfree.curvature.posterior import Posterior
from hessianfree.curvature.spectrum import Spectrum
from hessianfree.loss_funcs import LossFunction, SquaredError
from hessianfree.loss_funcs.pairing import member, wants_targets_as_outputs
from hessianfree.nonlinearities import Logistic, LogSoftmax, Softmax
from hessianfree.nonlinearities.base import is_plain
from hessianfree.objective import Objective
from hessianfree.objective.criterion import ScaledLoss
from hessianfree.objective.data import Dataset, Rows
from hessianfree.objective.standardized import Standardized
from hessianfree.objective.transform import Transform
from hessianfree.training import tuning
from hessianfree.training.evidence import Evidence, Observations
from hessianfree.training.fingerprints import checksum
from hessianfree.training.learner import Learner
from hessianfree.training.mask import free_of
from hessianfree.training.moments import as_rows
from hessianfree.training.prior import CROSS_ENTROPIES, Prior
from hessianfree.training.uncertainty import Workspace, is_joint, plain_examples

METHODS = "auto", "exact", "kfac"
# A residual that the fit has left a smaller share of its variance says little of the noise.
_LEAST_FREEDOM = 0.01


def fit_posterior(
    learner: Learner,
    x: Any,
    y: Any,
    prior: Prior,
    method: str = "auto",
    is_quick: bool = False,
    is_robust: bool = False,
) -> Posterior:
    """That of the present weights.

    If it `is_quick`, many rows leave the curvature to a sample. If it `is_robust`, a regression
    allows for errors that are not the same everywhere: in its noise, and in exact variances.
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}")
    return _Laplace(learner, x, y, prior, method, is_quick).posterior(is_robust)


class _Laplace:
    """The steps of `fit_posterior`. Losses and curvatures are means, in standard scale."""

    def __init__(
        self, learner: Learner, x: Any, y: Any, prior: Prior, method: str, is_quick: bool
    ) -> None:
        self._learner, self._prior, self._space = learner, prior, Workspace(learner)
        self._model = model = self._space.model
        self._labels_loss = _cross_entropy_of(learner)
        self._has_joint_labels = bool(self._labels_loss) and is_joint(model)
        loss = self._labels_loss or SquaredError()
        self._data = data = plain_examples(learner.format.for_training(x, y, loss))
        self._free = free_of(learner.mask, model.size)
        self._coordinates = prior.coordinates(learner, data, self._free)
        ones = np.ones(model.shapes[-1].width)
        self._scales = next(iter(self._coordinates.outputs.values()), ones)
        self._loss = self._labels_loss or ScaledLoss(loss, 1, tuple(self._scales))

        self._is_exact = self._takes_exact(method, is_quick)
        self._sample = plain_examples(self._space.format.for_training(x, y, loss))
        if is_quick:
            self._sample = _some(self._sample, self._enough_rows())

        #: The observations of each target, and the sum of their squared standard errors.
        self._counts, self._squares = self._residuals()
        if not self._counts.any():
            raise ValueError("a posterior needs targets, but all are NaN or have no weight")

    def posterior(self, is_robust: bool) -> Posterior:
        with np.errstate(all="ignore"):
            covariance, decay, determined = self._exact() if self._is_exact else self._kronecker()
        covariance = covariance.scaled(1 / len(self._data))
        dispersion, noise, gain = np.ones(len(self._scales)), None, 1.0
        trend = NoiseTrend.flat(len(self._scales))
        if self._labels_loss:
            output = Softmax() if self._has_joint_labels else Logistic()
            gain = logit_gain(output.activation, *self._excerpt(covariance))
        else:
            dispersion = self._dispersion(covariance, decay, determined)
            noise = self._scales * np.sqrt(dispersion)
            if is_robust:
                dispersion, trend = self._uneven(covariance, dispersion)
        weights = checksum(self._learner.weights.copy())
        return Posterior(noise, determined, decay, covariance, dispersion, trend, gain, weights)

    def _takes_exact(self, method: str, is_quick: bool) -> bool:
        size, tuned = self._model.size, tuning.POSTERIOR
        fits = SQUARES * size**2 <= self._space.room
        if method == "exact" and not fits:
            raise ValueError(
                f"memory_limit has no room for the exact covariance of {size:,} weights: raise it, "
                'or use method="kfac"'
            )
        most = tuned.quick_exact_weights if is_quick else tuned.exact_weights
        return method == "exact" or (method == "auto" and fits and size <= most)

    def _exact(self) -> tuple[Covariance, float, float]:
        backend = self._space.backend
        gram = Gram(backend, self._model.size)  # which for a split objective is in weight space
        gram.form(self._standard(self._space.objective(self._sample, self._loss, is_split=True)))
        matrix = backend.download(gram.matrix) * np.outer(self._free, self._free)
        if not np.isfinite(matrix).all():
            raise OverflowError("the curvature is not finite; the weights are too large")
        decay = self._prior.strength or self._likeliest(Spectrum.of(matrix))
        covariance, determined = DenseCovariance.of(matrix, decay, self._free, self._coordinates)
        return covariance, decay, determined

    def _kronecker(self) -> tuple[Covariance, float, float]:
        """K-FAC gives the covariance its shape, and the true curvature its size.

        Layers that K-FAC takes as independent would each count what they learn together.
        """
        backend, tuned = self._space.backend, tuning.POSTERIOR
        plain = self._space.objective(self._sample, self._loss, is_split=False)
        objective, outputs = self._standard(plain), self._sample.targets.size // plain.count
        free = None if self._free.all() else backend.to_device(self._free.astype(float))
        is_shared = self._model.sequential or self._model.shapes[0].image
        is_small = not plain.is_split and outputs * plain.count <= tuned.exact_side
        if is_small and free is None and not is_shared:
            spectrum = Spectrum.exact(objective, free)
        else:
            spectrum = Spectrum.estimated(objective, free, tuned.products)
        decay = self._prior.strength or self._likeliest(spectrum)
        determined = spectrum.effective_parameters(decay)
        samples = tuned.factor_samples if outputs > 1 else 1
        found = KroneckerCovariance.of(objective, decay, self._free, self._coordinates, samples)

        multiply = plain.curvature(Precision.FULL).apply
        v, product, counted = backend.vector(found.size), backend.vector(found.size), 0.0
        for direction in found.directions(tuned.trace_samples):
            backend.upload(direction, v)
            multiply(v, product)
            counted += backend.inner(v, product)
        # The rows' leverages add up to the effective parameters. Those of new rows are larger.
        values = self._observations().values
        wanted = determined * values / (values - determined if determined < values else 1)
        return found.scaled(wanted / counted if counted > 0 else 1), decay, determined

    def _standard(self, objective: Objective) -> Objective:
        if self._coordinates.are_plain:
            return objective
        return Standardized(objective, Transform(self._space.backend, self._coordinates), 0)

    def _enough_rows(self) -> int:
        size, tuned = self._model.size, tuning.POSTERIOR
        if not self._is_exact:
            return tuned.quick_rows
        residuals = max(tuned.quick_flops / size**2, tuned.residuals_per_weight * size)
        return math.ceil(residuals / self._model.shapes[-1].units)

    def _observations(self) -> Observations:
        values = self._counts.mean() if self._has_joint_labels else self._counts.sum()
        return Observations(len(self._data), float(values), are_labels=bool(self._labels_loss))

    def _likeliest(self, spectrum: Spectrum) -> float:
        """The decay with the highest evidence, among those that rounding does not hide."""
        loss, data = self._squares.sum() / 2 / len(self._data), self._observations()
        found = Evidence.of(data, spectrum, loss, loss, self._squared_norm, 0)
        return max(found.suggestion, RESOLUTION * spectrum.trace)

    @cached_property
    def _squared_norm(self) -> float:
        """That of the standard weights which are free to move."""
        weights = self._learner.weights.copy().astype(float)
        transform = Transform(NumpyBackend(np.float64), self._coordinates)
        return float(np.sum(transform.standardize(weights, transform.spare)[self._free] ** 2))

    def _residuals(self) -> tuple[np.ndarray, np.ndarray]:
        evaluator, data = self._learner.evaluator(), self._data
        counts, squares = np.zeros((2, len(self._scales)))
        passes = evaluator.forward_passes(data, self._learner.device_weights())
        for rows, forward in zip(evaluator.chunks(data), passes, strict=True):
            assert isinstance(rows, Rows)
            weights = _weights_of_targets(rows.examples)
            errors = as_rows(forward.output(-1).astype(float) - rows.examples.targets)
            counts += weights.sum(axis=0)
            squares += np.sum(weights * np.where(weights, errors / self._scales, 0) ** 2, axis=0)
        if not np.isfinite(squares).all():
            raise OverflowError("the net's outputs are not finite; the weights are too large")
        return counts, squares

    def _dispersion(self, covariance: Covariance, decay: float, determined: float) -> np.ndarray:
        """The variance of each target's noise, in standard scale.

        A fit takes one degree of freedom from the residuals for each effective parameter. Targets
        share those as they do the leverages.
        """
        counts, shares = self._counts, np.ones(1)
        if len(counts) > 1:
            _, variances, _, weights = self._excerpt(covariance)
            means = (weights * variances).sum(axis=0) / np.where(weights.any(0), weights.sum(0), 1)
            shares = counts * means / self._scales**2
        freedom = counts - determined * shares / (shares.sum() or 1)
        # A net that passes through every point leaves none. The prior, which the decay relates to
        # the noise, then has the size of the weights.
        implied = decay * self._squared_norm * len(self._data) / counts.sum()
        variances = (self._squares + np.clip(1 - freedom, 0, 1) * implied) / np.maximum(freedom, 1)
        variances[counts == 0] = variances[counts > 0].max()
        return np.maximum(variances, float(np.finfo(self._learner.format.dtype).eps) ** 2)

    def _uneven(
        self, covariance: Covariance, dispersion: np.ndarray
    ) -> tuple[np.ndarray, NoiseTrend]:
        """The dispersion and the trend of noise that is not the same everywhere."""
        outputs, variances, targets, weights = self._excerpt(covariance)
        squares = ((outputs - targets) / self._scales) ** 2
        if self._is_exact:  # K-FAC's leverages are right only in their sum
            leverages = variances / self._scales**2
            squares /= (1 - leverages).clip(_LEAST_FREEDOM)
            dispersion = _sandwiched(dispersion, leverages, squares, weights)
        return dispersion, NoiseTrend.of(outputs, squares, weights)

    def _excerpt(self, covariance: Covariance) -> list[np.ndarray]:
        """The moments, the targets and their weights in some rows; 0 where there is no target."""
        shape, tuned, chunks = self._model.shapes[-1], tuning.POSTERIOR, []
        rows_each = (self._sample.steps or 1) * shape.pixels
        data = _some(self._sample, max(tuned.excerpt_rows // rows_each, tuned.least_examples))
        for rows, *moments in self._space.moments(data, covariance, bool(self._labels_loss)):
            columns = *(rows.extent.by_example(x, shape) for x in moments), rows.data.targets
            weights = _weights_of_targets(rows.data)
            chunks.append([*(np.where(weights, as_rows(x), 0) for x in columns), weights])
        return [np.concatenate(column) for column in zip(*chunks, strict=True)]


def _sandwiched(
    dispersion: np.ndarray, leverages: np.ndarray, squares: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Each target's noise where it moves the fit, if that is more than elsewhere.

    Without real noise, the residuals are what the net cannot express. That is largest at the edges
    of the data, where rows have most leverage. This is the mean variance of the sandwich estimator
    HC2 (MacKinnon and White 1985) over that of the plain one, less its standard error.
    """
    total = (weights * leverages).sum(axis=0)
    found = (weights * leverages * squares).sum(axis=0)
    error = dispersion * np.sqrt(2 * (weights * leverages**2).sum(axis=0))
    return np.maximum(dispersion, (found - error) / np.where(total, total, 1))


def _cross_entropy_of(learner: Learner) -> LossFunction | None:
    """That of a classifier, or None for a regression. Any other net is refused."""
    loss, last = member(learner.loss, *CROSS_ENTROPIES), learner.current_model().activations[-1]
    if loss and any(is_plain(last, kind) for kind in (Logistic, Softmax, LogSoftmax)):
        return loss
    if loss or not wants_targets_as_outputs(learner.loss):
        raise ValueError(
            f"{learner.loss!r} after {last!r} has no known likelihood. A posterior needs a "
            'built-in cross-entropy after "logistic", "softmax" or "log_softmax", or outputs that '
            "estimate the targets: if they do, set net.loss = SquaredError() for this call"
        )
    return None


def _some(data: Dataset, count: int) -> Dataset:
    """At most so many of the examples, and always the same ones."""
    return data if len(data) <= count else data.rows().sample(count, 0).subset()


def _weights_of_targets(examples: Dataset) -> np.ndarray:
    """With a row for each example, step or pixel; 0 where there is no target."""
    weights = (~np.isnan(examples.targets)).astype(float)
    return as_rows(weights if examples.weights is None else weights * examples.weights)
