"""What plain recurrent layers need if their targets are rare, or their sequences very long."""

from dataclasses import replace

import numpy as np

from hessianfree.loss_funcs import LossFunction, LossSet, StructuralDamping
from hessianfree.loss_funcs.base import members
from hessianfree.nn import Recurrent, start
from hessianfree.nonlinearities import Tanh
from hessianfree.nonlinearities.base import is_plain
from hessianfree.objective.criterion import ScaledLoss
from hessianfree.objective.data import Dataset
from hessianfree.optimizers import Optimizer
from hessianfree.training import tuning
from hessianfree.training.feed import Feed
from hessianfree.training.learner import Learner, Scaled
from hessianfree.training.mask import free_of


class LongMemory:
    """Chooses the start and the structural damping of a net's recurrent tanh layers."""

    def __init__(self, learner: Learner, data: Feed) -> None:
        self._learner, self._lag, self.is_needed = learner, 0.0, False
        if self._layers() and isinstance(data.own, Dataset):
            sizes, tuned = data.sizes(len(data)), tuning.MEMORY
            # How far a target lies from the last one is all that shows how far back it may look.
            lag = data.mean_steps() / max(sizes.targets, 1)
            self._lag = lag if lag >= tuned.least_lag else 0.0
            self.is_needed = bool(self._lag) or data.mean_steps() >= tuned.least_steps

    def adapt_start(self) -> None:
        """Make weights that the net has just drawn remember for as long as the targets may need."""
        learner = self._learner
        if self._lag and learner.has_default_start:
            weights, gain = learner.weights.host(), tuning.MEMORY.summed_gain / self._lag
            adapted = start.with_long_memory(learner.model, weights, self._layers(), gain)
            np.copyto(weights, adapted, where=free_of(learner.mask, len(weights)))

    def may_damp(self, optimizer: Optimizer, scaled: Scaled) -> bool:
        """Whether structural damping is called for, and the user has left that open."""
        learner = self._learner
        is_given = any(isinstance(each, StructuralDamping) for each in members(learner.loss))
        is_open = scaled.is_standard and not is_given and not learner.shows_loss(optimizer)
        return self.is_needed and is_open and bool(self._layers())

    def damped(self, optimizer: Optimizer, scaled: Scaled) -> LossFunction:
        """The loss to train on, with structural damping that is tied to the optimizer's."""
        damping = StructuralDamping(tuning.MEMORY.damping, self._layers(), optimizer)
        loss = LossSet([*members(self._learner.loss), damping])
        return replace(scaled.loss, unscaled=loss) if isinstance(scaled.loss, ScaledLoss) else loss

    def _layers(self) -> list[int]:
        layers = enumerate(self._learner.current_model().layers)
        return [i for i, x in layers if isinstance(x, Recurrent) and is_plain(x.activation, Tanh)]
