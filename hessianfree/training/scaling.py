"""How the start and the steps of a run follow the units of its data."""

import math
from functools import partial

import numpy as np

from hessianfree.loss_funcs import penalties
from hessianfree.nn.coordinates import Coordinates, Units, in_units, output_blocks
from hessianfree.objective.criterion import Criterion, ScaledLoss
from hessianfree.optimizers import Optimizer
from hessianfree.optimizers.base import stepper_of
from hessianfree.support.cache import RecentlyUsed
from hessianfree.training.feed import Feed
from hessianfree.training.learner import Learner, Scaled
from hessianfree.training.long_memory import LongMemory
from hessianfree.training.mask import free_of
from hessianfree.training.moments import NARROW, WIDE
from hessianfree.training.survey import Survey


class Scaling:
    """The units that a run works in. Columns of an ordinary size are left alone."""

    def __init__(self, learner: Learner, data: Feed, survey: Survey) -> None:
        self._learner, self._data, self._survey = learner, data, survey
        self._units: RecentlyUsed[tuple[Units, Units, float]] = RecentlyUsed(1)
        self._coordinates: RecentlyUsed[Coordinates] = RecentlyUsed(1)

    def adapt_start(self, optimizer: Optimizer, memory: LongMemory) -> None:
        """Bring weights that the net has just drawn into the data's units, and its lags."""
        learner = self._learner
        is_drawn = learner.has_drawn_weights()
        is_default = learner.has_default_start and (is_drawn or learner.drawn is None)
        is_drawn, learner.has_default_start = self._data.gather((is_drawn, is_default))[0]
        learner.drawn = None
        if is_drawn and self.knows_units(optimizer):
            memory.adapt_start()
        if is_drawn and (found := self._unusual_units(optimizer)):
            weights, (inputs, targets, _) = learner.weights.host(), found
            weights[...] = in_units(learner.model, weights, inputs, targets, self._free())

    def of_epoch(self, optimizer: Optimizer) -> Scaled:
        """The coordinates and the loss to train in."""
        found = self._unusual_units(optimizer)
        scaled = self._choose(optimizer, *found) if found else Scaled()
        return scaled._replace(is_standard=self.knows_units(optimizer))

    def knows_units(self, optimizer: Optimizer) -> bool:
        """Whether those of inputs and targets are known, and the optimizer can make use of that."""
        return self._can_scale(optimizer) and not self._survey.is_of_plant

    def _can_scale(self, optimizer: Optimizer) -> bool:
        is_known = self._survey.inputs is not None and self._learner.sees_data_as_given()
        return is_known and stepper_of(optimizer).traits().takes_coordinates

    def _unusual_units(self, optimizer: Optimizer) -> tuple[Units, Units, float] | None:
        """Those of the inputs and the outputs, and the size of the loss in them."""
        learner, traits = self._learner, stepper_of(optimizer).traits()
        if not self._can_scale(optimizer):
            return None
        # A start, a given decay or plain CG is meant for ``W`` itself, as far as that can serve.
        is_plain = not traits.is_preconditioned or learner.has_replaced_methods()
        is_narrow = learner.has_default_start and not (traits.weight_decay or is_plain)
        is_narrow = is_narrow and not self._survey.is_of_plant  # whose inputs are only guessed
        key = is_narrow, learner.current_model(), id(learner.loss)  # a callback may change them
        inputs, targets, cost = self._units.get(key, lambda: self._measured(is_narrow))
        return None if inputs.are_standard and targets.are_standard else (inputs, targets, cost)

    def _measured(self, is_narrow: bool) -> tuple[Units, Units, float]:
        survey, model, loss = self._survey, self._learner.model, self._learner.loss
        assert survey.inputs is not None
        inputs = survey.inputs.as_inputs(NARROW if is_narrow else WIDE)
        if survey.targets is not None and output_blocks(model):
            is_own = Criterion.of(loss, model).calls_user_loss  # and is called no more than needed
            targets = survey.targets.as_targets(NARROW if is_narrow and not is_own else WIDE)
            if not targets.are_standard:
                cost = self._data.gather(survey.cost_of_missing(loss, targets.scale.max()))[0]
                if not math.isnan(cost):
                    return inputs, targets, 2 * cost
        return inputs, Units.standard(model.shapes[-1].width), 1.0

    def _choose(self, optimizer: Optimizer, inputs: Units, targets: Units, cost: float) -> Scaled:
        learner, model = self._learner, self._learner.model
        scale, loss = np.full_like(targets.scale, targets.scale.max()), None
        if (targets.scale == 1).all():
            cost = 1
        elif not learner.shows_loss(optimizer):
            loss = ScaledLoss(learner.loss, cost)
            # Small columns would count for nothing. Beside a penalty, that is what the user asks.
            if (scale != targets.scale).any() and self._is_plain_least_squares(optimizer):
                scale, loss = targets.scale, ScaledLoss(learner.loss, cost, tuple(targets.scale))
        free = self._free()
        # Only a decay of the standard weights depends on where they are 0.
        shift = targets.shift * (stepper_of(optimizer).automatic_decay() is not None)
        key = cost, loss is None, *(x.tobytes() for x in (*inputs, scale, shift, np.packbits(free)))
        build = partial(Coordinates, model, inputs, scale, cost, loss is not None, free, shift)
        coordinates = self._coordinates.get(key, build)
        return Scaled() if coordinates.are_plain else Scaled(coordinates, loss)

    def _is_plain_least_squares(self, optimizer: Optimizer) -> bool:
        criterion = Criterion.of(self._learner.loss, self._learner.model)
        decay = stepper_of(optimizer).traits().weight_decay
        is_alone = len(criterion.without_damping) == 1 and not decay
        return is_alone and criterion.penalties_on_targets == [penalties.SQUARED]

    def _free(self) -> np.ndarray:
        return free_of(self._learner.mask, self._learner.model.size)
