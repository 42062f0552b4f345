"""Predictions that allow for a net's posterior: error bars, and moderated probabilities."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from hessianfree.backend import Precision
from hessianfree.curvature.covariance import Covariance, DenseCovariance
from hessianfree.curvature.moderation import moderated
from hessianfree.curvature.posterior import Posterior
from hessianfree.curvature.predictive import Predictive
from hessianfree.loss_funcs import LossFunction
from hessianfree.nn.model import Model, Site
from hessianfree.nonlinearities import Logistic
from hessianfree.objective import Objective
from hessianfree.objective.batch import BatchObjective, Lent, Moment
from hessianfree.objective.chunked import Chunked, Layout
from hessianfree.objective.criterion import Criterion
from hessianfree.objective.data import Dataset, Extent, Rows, Source
from hessianfree.objective.results import joined
from hessianfree.training import tuning
from hessianfree.training.learner import Learner


class Workspace:
    """A net in float64 on its device, without dropout or truncation, and apart from its batch.

    Float32 would hide the small eigenvalues of the curvature, which make the large variances.
    """

    def __init__(self, learner: Learner) -> None:
        if learner.adapter("forward"):
            raise TypeError("a net that replaces forward has no error bars, which need its layers")
        self.model = learner.current_model().without_dropout()
        self.format = learner.format._replace(dtype=np.dtype(np.float64))
        self.backend = type(learner.backend)(np.float64)
        self.weights = self.backend.to_device(learner.weights.copy().astype(np.float64))
        #: How many numbers a chunk may take, and the posterior too.
        self.room = (learner.memory_limit or math.inf) / 8 * tuning.POSTERIOR.limit_share

    def chunk_size(self, data: Dataset, more: int = 0) -> int:
        """How many examples to take at a time, if each needs so many `more` numbers."""
        layers = zip(self.model.layers, self.model.shapes, strict=True)
        values = sum(layer.bulk * shape.units for layer, shape in layers) * (data.steps or 1)
        fitting = min(self.room, tuning.POSTERIOR.chunk_values) // (
            tuning.POSTERIOR.arrays * values + more
        )
        return math.ceil(len(data) / math.ceil(len(data) / max(fitting, 1)))

    def objective(self, data: Dataset, loss: LossFunction, is_split: bool) -> Objective:
        """That of all the examples: in chunks if it `is_split`, or if they need that."""
        rows, criterion, size = data.rows(), Criterion.of(loss, self.model), self.chunk_size(data)
        options = criterion.reads_logits, None, Precision.FULL, None

        def new(extent: Extent, lent: Lent | None = None) -> BatchObjective:
            return BatchObjective(self.backend, self.model, self.weights, extent, *options, lent)

        data.streams = size < len(data)
        chunked = partial(Chunked, self.backend, self.weights, rows.extent, Layout(size, 1), new)
        objective = chunked() if is_split or data.streams else new(rows.extent)
        objective.move_to(rows, criterion, Moment(0, 0))
        return objective

    def moments(
        self, data: Dataset, covariance: Covariance, logits: bool = False
    ) -> Iterator[tuple[Rows, np.ndarray, np.ndarray]]:
        """Each chunk, with what `Predictive.moments` gives for its outputs or its logits."""
        site = Site(self.model.last, logits)
        is_relative = logits and is_joint(self.model)
        net = Predictive(self.backend, self.model, self.weights, covariance, site, is_relative)
        gradients = 2 * self.model.size * isinstance(covariance, DenseCovariance)
        size = self.chunk_size(data, gradients)
        for start in range(0, len(data), size):
            rows = data.rows(np.arange(start, min(start + size, len(data)))).examples.rows()
            yield rows, *net.moments(rows)


def is_joint(classifier: Model) -> bool:
    """Whether its outputs are the classes of one label, and not a label each."""
    return not isinstance(classifier.activations[-1], Logistic)


def plain_examples(data: Source) -> Dataset:
    """Refuse a plant."""
    if type(data) is not Dataset:
        raise TypeError("error bars need arrays of examples, not a plant: pass what it recorded")
    return data


def standard_deviations(learner: Learner, x: Any, include_noise: bool) -> Any:
    """Those of the outputs, in the form of a prediction."""
    posterior = _current(learner)
    if posterior.noise_std is None:
        raise ValueError(
            "a classifier has no standard deviation: predict(x, moderated=True) gives "
            "probabilities that allow for its uncertainty"
        )
    noise = posterior.noise_std**2 * include_noise

    def deviations(outputs: np.ndarray, variances: np.ndarray) -> np.ndarray:
        local_noise = noise * posterior.noise_trend.factors(outputs)
        return np.sqrt(posterior.dispersion * variances + local_noise)

    return _mapped(learner, x, posterior, deviations)


def moderated_outputs(learner: Learner, x: Any) -> Any:
    """A classifier's outputs, averaged over the posterior."""
    posterior, activation = _current(learner), learner.current_model().activations[-1]
    if posterior.noise_std is not None:
        raise ValueError("moderated=True is for a classifier; this net has return_std=True")

    def outputs(logits: np.ndarray, variances: np.ndarray) -> np.ndarray:
        return activation.activation(moderated(logits, variances, posterior.logit_gain))

    return _mapped(learner, x, posterior, outputs)


def _mapped(
    learner: Learner,
    x: Any,
    posterior: Posterior,
    function: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> Any:
    space = Workspace(learner)
    data, shape = plain_examples(space.format.unlabelled("x", x)), space.model.shapes[-1]
    chunks = [
        rows.extent.by_example(function(*moments), shape).astype(learner.format.dtype)
        for rows, *moments in space.moments(data, posterior.covariance, posterior.noise_std is None)
    ]
    return joined(data, chunks, space.model.last)


def _current(learner: Learner) -> Posterior:
    if learner.posterior is None:
        raise RuntimeError(
            "the net has no posterior: call net.fit_posterior(x, y) with its training data first"
        )
    if learner.current_posterior() is None:
        raise RuntimeError(
            "the net's weights have changed since its posterior was built: call "
            "net.fit_posterior(x, y) again"
        )
    return learner.posterior
