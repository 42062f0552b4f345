"""What an excerpt of a run's data shows of its sizes, and of the size of a loss on it."""

import math
from functools import cached_property

import numpy as np

from hessianfree.loss_funcs import LossFunction, penalties
from hessianfree.objective.criterion import Criterion
from hessianfree.objective.data import PlantSource
from hessianfree.objective.episodes import Episodes, StepSource
from hessianfree.objective.host_loss import summed_loss
from hessianfree.objective.terms import LikelihoodTerm, SoftmaxCrossEntropyTerm
from hessianfree.training import neighbours, resolution, tuning
from hessianfree.training.feed import Feed
from hessianfree.training.learner import Learner
from hessianfree.training.moments import Moments, as_rows, rows_of

_UNITLESS = {
    penalties.NEGATIVE_LOG,
    penalties.BERNOULLI,
    penalties.LIKELIHOOD,
    penalties.NEGATIVE_LOG_OF_LOGIT,
    penalties.BERNOULLI_OF_LOGIT,
}


class Survey:
    """Making it refuses data that the net's dtype cannot resolve.

    Attributes
    ----------
    inputs, targets : Moments or None
        None for a plant's, but for a `StepPlant`'s inputs; and for targets in a form that only a
        user's loss knows.
    """

    def __init__(self, learner: Learner, data: Feed) -> None:
        self._learner, form = learner, learner.format
        self.inputs: Moments | None = None
        self.targets: Moments | None = None
        self._are_binary = False
        self._source = data.own
        #: Whether the examples come from a plant.
        self.is_of_plant = isinstance(data.own, PlantSource)
        if isinstance(data.own, StepSource):
            seen = Moments.of(data.own.plant._likely_observations(tuning.DATA.least_excerpt_rows))
            # What is small at the start may grow on the way, so nothing is magnified.
            self.inputs = data.gather(seen._replace(spread=np.maximum(seen.spread, 1)))[0]
        if (excerpt := data.excerpt) is None:
            return
        self._excerpt, last, targets = excerpt, learner.model.shapes[-1], excerpt.targets
        self.inputs = Moments.of(rows_of(excerpt, excerpt.inputs))
        measured = {"inputs": self.inputs}
        if np.shape(targets) == excerpt.rows().extent.shape(last) and targets.dtype == form.dtype:
            rows, is_same = rows_of(excerpt, targets), np.array_equal(excerpt.inputs, targets)
            self.targets = measured["targets"] = self.inputs if is_same else Moments.of(rows)
            self._target_count = int(np.count_nonzero(~np.isnan(rows))) or 1
            self._are_binary = bool(np.isin(np.nan_to_num(rows), (0, 1)).all())
        for name, moments in measured.items():
            resolution.require_resolved(name, moments, form.dtype)
        if not all(moments.deviation.all() for moments in measured.values()):
            resolution.require_not_rounded_away(form, data.own, "targets" in measured)

    def target_error(self, measure: LossFunction) -> float | None:
        """The error at which a fit is as good as exact; None if that is not known."""
        criterion = Criterion.of(measure, self._learner.current_model())
        found, targets = criterion.penalties_on_targets, self.targets
        if criterion.calls_user_loss or not criterion.reads_targets:
            return None
        if self._is_cross_entropy(criterion):
            return tuning.LOOP.target_share
        if isinstance(self._source, StepSource) and found == [penalties.SQUARED]:
            return self._error_at_rest(self._source.scored)
        if targets is None or any(p.value(targets.mean, targets.mean).any() for p in found):
            return None
        varies = ~targets.varies_rarely
        costs = targets.cost_of_missing(found, np.where(varies, targets.deviation, targets.spread))
        least = costs[varies].min() if varies.any() else costs.min()
        rows_per_example = self._target_count / len(costs) / len(self._excerpt)
        return (
            None if math.isnan(least) else tuning.LOOP.target_share * 2 * least * rows_per_example
        )

    def values_per_example(self, loss: LossFunction) -> float:
        """How many targets an example has, on average. A softmax's label counts as one."""
        model = self._learner.model
        if self.targets is None:
            return model.shapes[-1].units * (self._excerpt.steps or 1)
        classes = model.shapes[-1].width if self._has_joint_labels(loss) else 1
        return self._target_count / len(self._excerpt) / classes

    def has_labels(self, loss: LossFunction) -> bool:
        """Whether the targets are all 0 or 1, and the loss is a cross-entropy."""
        return self._are_binary and self._is_cross_entropy(Criterion.of(loss, self._learner.model))

    def is_zero_on_target(self, loss: LossFunction) -> bool:
        """Whether a perfect fit is known to have a loss of 0. That of soft labels has not."""
        criterion = Criterion.of(loss, self._learner.model)
        if self._is_cross_entropy(criterion):
            return self._are_binary
        return len(criterion.without_damping) == 1 and self.target_error(loss) is not None

    def loss_of_noise(self, loss: LossFunction, values: float) -> float:
        """The most loss that noise can account for, among so many targets; inf if it is unknown."""
        share, targets, model = self._explained_share, self.targets, self._learner.model
        if values <= tuning.SEARCH.few_values:
            share = max(share, tuning.SEARCH.assumed_share)
        if targets is None or not share or not self.is_zero_on_target(loss):
            return math.inf
        found = Criterion.of(loss, model).penalties_on_targets
        if not self.has_labels(loss):
            costs = np.nan_to_num(targets.cost_of_missing(found, targets.deviation))
        else:  # the entropy
            is_joint = self._has_joint_labels(loss)
            costs = (penalties.NEGATIVE_LOG if is_joint else penalties.BERNOULLI).value(
                targets.mean, targets.mean
            )
        return (1 - share) * float(costs.mean()) * self._target_count / len(self._excerpt)

    def net_is_empty(self) -> bool:
        """Whether the net's outputs are all but the same for every input."""
        if self.targets is None:
            return False
        learner, excerpt = self._learner, self._excerpt
        try:
            outputs = learner.evaluator().predictions(excerpt, learner.device_weights())
        except OverflowError:
            return False
        rows = as_rows(outputs) if excerpt.lengths is None else np.concatenate(outputs)
        return bool((rows.std(axis=0) < tuning.DECAY.least_output * self.targets.spread).all())

    @cached_property
    def _explained_share(self) -> float:
        excerpt = self._excerpt
        if self.targets is None:
            return 0.0
        return neighbours.explained_share(excerpt.inputs, excerpt.targets)

    def _error_at_rest(self, episodes: Episodes) -> float:
        """That of a plant which is on its goal but for a few of the dtype's digits."""
        size = max(abs(episodes.inputs).max(), np.nanmax(abs(episodes.targets)))
        miss = float(size) * float(np.finfo(episodes.inputs.dtype).eps) ** tuning.LOOP.goal_digits
        return miss**2 / 2 * np.count_nonzero(~np.isnan(episodes.targets)) / len(episodes)

    def _has_joint_labels(self, loss: LossFunction) -> bool:
        terms = Criterion.of(loss, self._learner.model).terms
        return any(isinstance(term, SoftmaxCrossEntropyTerm | LikelihoodTerm) for term in terms)

    def _is_cross_entropy(self, criterion: Criterion) -> bool:
        is_built_in = criterion.reads_targets and not criterion.calls_user_loss
        return is_built_in and set(criterion.penalties_on_targets) <= _UNITLESS

    def cost_of_missing(self, loss: LossFunction, by: float) -> float:
        """The loss of one output that is so far from its target.

        It is NaN unless the loss is least where they meet: outputs may be logarithms, say.
        """
        assert self.targets is not None
        criterion, spread = Criterion.of(loss, self._learner.model), self.targets.spread.max()
        near, far = (
            self._cost_to_user(loss, miss)
            if criterion.calls_user_loss
            else self.targets.cost_of_missing(criterion.penalties_on_targets, miss).mean()
            for miss in (tuning.DATA.nearby * spread, spread)
        )
        return math.nan if math.isnan(near) else float(far * (by / spread) ** 2)

    def _cost_to_user(self, loss: LossFunction, miss: float) -> float:
        excerpt, shapes = self._excerpt, self._learner.model.shapes
        extent, met = excerpt.rows().extent, np.nan_to_num(excerpt.targets.astype(float))
        others = [excerpt.inputs, *(np.zeros(extent.shape(shape)) for shape in shapes[1:-1])]
        try:
            with np.errstate(all="ignore"):
                below, on, above = (
                    summed_loss(loss, [*others, met + side * miss], excerpt) for side in (-1, 0, 1)
                )
        except ValueError:  # it has data of its own for each of the rows
            return math.nan
        is_least = on < below < math.inf and on < above < math.inf
        return ((below + above) / 2 - on) / self._target_count if is_least else math.nan
