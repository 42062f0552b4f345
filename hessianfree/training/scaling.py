"""How the start, the steps and the stop of a run follow the units of its data."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from hessianfree.backend import Penalty
from hessianfree.loss_funcs import LossFunction, penalties
from hessianfree.nn.coordinates import Coordinates, Units, in_units, output_blocks
from hessianfree.objective.criterion import Criterion, ScaledLoss
from hessianfree.objective.data import Dataset
from hessianfree.objective.terms import PenaltyTerm
from hessianfree.optimizers import Optimizer, driving
from hessianfree.support.cache import RecentlyUsed
from hessianfree.training import resolution
from hessianfree.training.feed import Feed
from hessianfree.training.learner import Learner
from hessianfree.training.mask import free_of
from hessianfree.training.moments import FOR_START, FOR_STEPS, Moments, Ordinary, rows_of

#: The default `target_err`, for targets of variance 1 and for losses that have no unit.
TARGET_ERROR = 1e-6
_UNITLESS = {
    penalties.NEGATIVE_LOG,
    penalties.BERNOULLI,
    penalties.LIKELIHOOD,
    penalties.NEGATIVE_LOG_OF_LOGIT,
    penalties.BERNOULLI_OF_LOGIT,
}


class Scaling:
    """The units of a run's data. Those of an ordinary size, and a plant's, change nothing."""

    def __init__(self, learner: Learner, data: Feed) -> None:
        self._learner, self._data = learner, data
        self._inputs: Moments | None = None
        self._targets: Moments | None = None
        self._coordinates: RecentlyUsed[Coordinates] = RecentlyUsed(1)
        if (excerpt := data.excerpt()) is not None:
            self._measure(excerpt)
        self._for_steps = self._units(FOR_STEPS)

    def adapt_start(self, optimizer: Optimizer) -> None:
        """Bring weights that the net has just drawn into the data's units."""
        learner = self._learner
        is_drawn, is_named = self._data.gather(
            (learner.has_drawn_weights(), learner.has_named_start)
        )[0]
        if is_drawn and driving.takes_coordinates(optimizer):
            inputs, targets = self._for_steps if is_named else self._units(FOR_START)
            targets, _ = self._as_the_loss_allows(targets)
            if not (inputs.are_standard and targets.are_standard):
                weights = learner.weights.host()
                weights[...] = in_units(learner.model, weights, inputs, targets, self._free())

    @contextmanager
    def applied(self, optimizer: Optimizer) -> Iterator[None]:
        """Give the learner the coordinates and the loss to train in, inside."""
        learner, is_standard = self._learner, all(x.are_standard for x in self._for_steps)
        try:
            if not is_standard and driving.takes_coordinates(optimizer):
                learner.coordinates, learner.scaled_loss = self._choose(optimizer)
            yield
        finally:
            learner.coordinates = learner.scaled_loss = None

    def target_error(self, measure: LossFunction) -> float:
        """The error at which a fit is as good as exact; minus infinity if that is not known."""
        criterion = Criterion.of(measure, self._learner.current_model())
        found, columns = _penalties_on_targets(criterion), self._targets
        if criterion.calls_user_loss:
            return -math.inf
        if criterion.reads_targets and set(found) <= _UNITLESS:
            return TARGET_ERROR
        if columns is None or not found:
            return -math.inf
        varies = ~columns.varies_rarely
        miss = np.where(varies, columns.deviation, columns.spread)
        least = columns.cost_of_missing(found, miss)[varies if varies.any() else ...].min()
        ends_at_zero = not any(each.value(columns.mean, columns.mean).any() for each in found)
        if math.isnan(least) or not ends_at_zero:
            return -math.inf
        return TARGET_ERROR * 2 * least * self._rows_per_example

    def _measure(self, excerpt: Dataset) -> None:
        form, last, targets = self._learner.format, self._learner.model.shapes[-1], excerpt.targets
        self._inputs = Moments.of(rows_of(excerpt, excerpt.inputs))
        measured = {"inputs": self._inputs}
        # A user's loss may take targets of any form.
        if np.shape(targets) == excerpt.rows().extent.shape(last) and targets.dtype == form.dtype:
            rows, is_same = rows_of(excerpt, targets), np.array_equal(excerpt.inputs, targets)
            self._targets = measured["targets"] = self._inputs if is_same else Moments.of(rows)
            self._rows_per_example = np.count_nonzero(~np.isnan(rows)) / last.width / len(excerpt)
        for name, moments in measured.items():
            resolution.require_resolved(name, moments, form.dtype)
        if not all(moments.deviation.all() for moments in measured.values()):
            resolution.require_not_rounded_away(form, self._data.own, "targets" in measured)

    def _units(self, ordinary: Ordinary) -> tuple[Units, Units]:
        """Those of the inputs and of the targets."""
        first, *_, last = self._learner.model.shapes
        inputs, targets = self._inputs, self._targets
        return (
            inputs.as_inputs(ordinary) if inputs else Units.standard(first.width),
            targets.as_targets(ordinary) if targets else Units.standard(last.width),
        )

    def _as_the_loss_allows(self, units: Units) -> tuple[Units, float]:
        """The targets' units if the outputs have them too, and the size of the loss in them."""
        model, targets = self._learner.current_model(), self._targets
        if targets is not None and not units.are_standard and output_blocks(model):
            criterion = Criterion.of(self._learner.loss, model)
            found = _penalties_on_targets(criterion)
            if found and not criterion.calls_user_loss:
                near = targets.cost_of_missing(found, targets.spread / 8)
                costs = targets.cost_of_missing(found, targets.spread)
                if not np.isnan(near + costs).any():
                    return units, float((2 * costs * (units.scale / targets.spread) ** 2).max())
        return Units.standard(len(units.scale)), 1.0

    def _choose(self, optimizer: Optimizer) -> tuple[Coordinates | None, ScaledLoss | None]:
        learner, (inputs, targets) = self._learner, self._for_steps
        (targets, cost), model = self._as_the_loss_allows(targets), learner.model
        scale, loss = np.full_like(targets.scale, targets.scale.max()), None
        if not learner.shows_loss(optimizer) and (targets.scale != 1).any():
            loss = ScaledLoss(learner.loss, cost)
            # Small columns would count for nothing. Beside a penalty, that is what the user asks.
            if (scale != targets.scale).any() and self._is_plain_least_squares(optimizer):
                scale, loss = targets.scale, ScaledLoss(learner.loss, cost, tuple(targets.scale))
        free, loss_scale = self._free(), loss.scale if loss else 1
        coordinates = self._coordinates.get(
            (model, scale.tobytes(), loss_scale, np.packbits(free).tobytes()),
            lambda: Coordinates(model, inputs, scale, loss_scale, free),
        )
        return (None, None) if coordinates.are_plain else (coordinates, loss)

    def _is_plain_least_squares(self, optimizer: Optimizer) -> bool:
        criterion = Criterion.of(self._learner.loss, self._learner.model)
        is_alone = len(criterion.without_damping) == 1 and not getattr(optimizer, "weight_decay", 0)
        return is_alone and _penalties_on_targets(criterion) == [penalties.SQUARED]

    def _free(self) -> np.ndarray:
        mask = self._learner.mask
        return free_of([] if mask is None else mask, self._learner.model.size)


def _penalties_on_targets(criterion: Criterion) -> list[Penalty]:
    terms = (term for term in criterion.terms if isinstance(term, PenaltyTerm))
    return [term.penalty for term in terms if term.target is None]
