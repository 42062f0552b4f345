"""Measuring the evidence of a net in a run, on either device, in chunks and over processes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from hessianfree.curvature.diagonal import SquaredGradients
from hessianfree.curvature.spectrum import Spectrum
from hessianfree.loss_funcs import LossFunction, LossSet, StructuralDamping
from hessianfree.loss_funcs.base import members
from hessianfree.objective import Objective
from hessianfree.objective.criterion import ScaledLoss
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers import choice
from hessianfree.optimizers.coordinates import Decay
from hessianfree.optimizers.decay import AutomaticDecay
from hessianfree.training import tuning
from hessianfree.training.evidence import Evidence, Observations
from hessianfree.training.feed import Feed
from hessianfree.training.learner import Epoch, Learner, Request, Scaled
from hessianfree.training.survey import Survey


class Gauge:
    """Measures at the learner's current weights, and gives all processes the same numbers."""

    def __init__(
        self, learner: Learner, data: Feed, survey: Survey, scaled: Scaled, decay: AutomaticDecay
    ) -> None:
        self._learner, self._data, self._survey = learner, data, survey
        self._scaled, self._decay = scaled, decay
        #: What the standard scale divides the loss by.
        self.loss_scale = scaled.coordinates.loss_scale if scaled.coordinates else 1.0

    def observations(self) -> Observations:
        """Those of all the data."""
        examples, loss = len(self._data) * self._decay.state.repeats, self._learner.loss
        values = examples * self._survey.values_per_example(loss)
        return Observations(examples, values, self._survey.has_labels(loss))

    def squared_norm(self) -> float:
        """That of the standard weights which are free to move."""
        learner, coordinates = self._learner, self._scaled.coordinates
        weights, free = learner.device_weights(), learner.free_weights()
        found = self._decay.coordinates.squared_norm(learner.backend, coordinates, weights, free)
        return self._data.gather(found)[0]

    def standard_loss(self, train_loss: float) -> float:
        """The loss that is minimised, given the one that is reported."""
        loss = self._scaled.loss
        if isinstance(loss, ScaledLoss) and loss.columns:
            return self._data.scores([loss])[0]
        return train_loss / self.loss_scale

    def underfits(self, train_loss: float) -> bool:
        """Whether a reported loss is more than noise can account for."""
        data, excerpt = self._data, self._data.excerpt
        most = self._survey.loss_of_noise(self._learner.loss, self.observations().values)
        if excerpt is None or not data.gather(train_loss > most)[0]:
            return False
        # That bound is the excerpt's, and knows nothing of an outlier among the other rows.
        return data.gather(data.sample(len(excerpt)).scores([None])[0] > most)[0]

    def net_is_empty(self) -> bool:
        """Whether the outputs no longer depend on the inputs."""
        return self._data.gather(self._survey.net_is_empty())[0]

    def evidence(self, loss: float, strength: float) -> Evidence:
        """That of weights with this standard loss, which were trained with this strength."""
        data, free = self.observations(), self._learner.free_weights()
        squared_norm = self.squared_norm()
        with np.errstate(all="ignore"), self._sample() as (objective, sizes):
            is_dispersed = not self._survey.is_zero_on_target(self._learner.loss)
            variance = self._gradient_variance(objective) if is_dispersed else 0.0

            def judged(spectrum: Spectrum) -> Evidence:
                # Under any loss, the noise is the gradients' variance over the curvature.
                noise = variance / spectrum.trace if spectrum.trace else 0.0
                deviance = noise / 2 * data.values / data.examples if is_dispersed else loss
                found = Evidence.of(data, spectrum, loss, deviance, squared_norm, strength)
                return self._data.gather(found)[0]

            if self._suits_exact(sizes):
                return judged(Spectrum.exact(objective, free))
            spectra = Spectrum.estimates(objective, free, tuning.SEARCH.products)
            return Evidence.settled(map(judged, spectra), data)

    @contextmanager
    def _sample(self) -> Iterator[tuple[Objective, Sizes]]:
        """The standard objective on enough rows for its curvature; after, the batch is back."""
        learner, data, tuned = self._learner, self._data, tuning.SEARCH
        whole, loss = data.sizes(len(data)), self._without_damping()
        fitting = tuned.most_activations / (whole.units * whole.steps)
        count = min(len(data), math.ceil(min(tuned.most_rows / whole.worth, fitting)))
        rows = np.random.default_rng(0).choice(len(data), count, replace=False)
        sizes = data.planned(count, self._scaled._replace(loss=loss))
        batch, draws = learner.rows, learner.draws
        try:
            with learner.running(Epoch(sizes, loss)):
                data.select(rows, False, Request())
                objective = data.objective(Request())
                frame = self._decay.coordinates.frame(objective, sizes, Decay(), count, 0)
                yield frame.objective, sizes
        finally:
            learner.rows, learner.draws = batch, draws

    def _without_damping(self) -> LossFunction | None:
        """The loss to train on, but for structural damping, whose curvature is not the data's."""
        scaled, every = self._scaled.loss, members(self._learner.loss)
        kept = [loss for loss in every if not isinstance(loss, StructuralDamping)]
        if len(kept) in (0, len(every)):
            return scaled
        loss = LossSet(kept)
        return replace(scaled, unscaled=loss) if isinstance(scaled, ScaledLoss) else loss

    def _suits_exact(self, sizes: Sizes) -> bool:
        # A memory limit has been given to the batch, and has no room for a matrix.
        is_limited = any(self._data.gather(self._learner.memory_limit is not None))
        return (
            not is_limited
            and sizes.sharing == 1
            and choice.exact_side(sizes, sizes.batch) <= tuning.SEARCH.exact_side
            and choice.factor_cost(sizes, sizes.batch) <= tuning.SEARCH.exact_products
        )

    def _gradient_variance(self, objective: Objective) -> float:
        backend, free = objective.backend, self._learner.free_weights()
        squares = SquaredGradients(backend, objective.weights.shape[0])
        squares.measure(objective, Request().precision)
        if free is not None:
            backend.multiply(squares.mean, free, squares.mean)
        total = float(backend.download(squares.mean).sum(dtype=float))
        return total if math.isfinite(total) else 0.0
