"""What plain recurrent layers need if their targets are rare, or their sequences very long."""

from dataclasses import replace
from typing import Any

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
            # How far a target lies from the last one shows how far back it may look.
            lag = data.mean_steps() / max(sizes.targets, 1)
            if lag >= tuned.least_lag and not data.gather(_is_recent(data, lag))[0]:
                self._lag = lag
            self.is_needed = bool(self._lag) or data.mean_steps() >= tuned.least_steps

    def adapt_start(self) -> None:
        """Make weights that the net has just drawn remember for as long as the targets may need."""
        learner = self._learner
        if self._lag and learner.has_default_start:
            weights, tuned = learner.weights.host(), tuning.MEMORY
            scales = self._lag, tuned.summed_gain, tuned.fading
            adapted = start.with_long_memory(learner.model, weights, self._layers(), *scales)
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


def _is_recent(data: Feed, lag: float) -> bool:
    """Whether a simple fit finds the targets in the last few inputs, and little more before."""
    tuned = tuning.MEMORY
    examples: Any = data.excerpt_of(tuned.fitted_targets, tuned.fitted_values)
    older = np.geomspace(tuned.recent_steps, lag, tuned.older_spans + 1).astype(int)
    ages = np.array([*range(tuned.recent_steps), *older])
    places = np.argwhere(~np.isnan(examples.targets).all(axis=2))
    rows, steps = np.random.default_rng(0).permutation(places)[: tuned.fitted_targets].T
    if len(rows) < 2 * len(ages) * examples.inputs.shape[2]:  # too few to tell
        return False
    totals = np.pad(np.cumsum(examples.inputs, axis=1, dtype=float), [(0, 0), (1, 0), (0, 0)])
    spans = np.diff(totals[rows[:, None], np.maximum(steps[:, None] + 1 - ages, 0)], axis=1)
    targets = np.ma.masked_invalid(examples.targets[rows, steps].astype(float)).anom(0).filled(0)
    recent, whole = (_explained(spans[:, :count], targets) for count in (tuned.recent_steps, None))
    gain_of_older, last = whole - recent, spans[:, : tuned.multiplied_steps].reshape(len(rows), -1)
    if len(rows) >= 2 * last.shape[1] ** 2:
        products = last[:, np.transpose(np.triu_indices(last.shape[1]))].prod(axis=2)
        recent = max(recent, _explained(np.hstack([last, products]), targets))
    return recent > tuned.recent_share and gain_of_older < tuned.older_share


def _explained(inputs: np.ndarray, targets: np.ndarray) -> float:
    """The leave-one-out R² of least squares, on targets whose mean is 0. It is NaN if they are."""
    columns = inputs.reshape(len(inputs), -1) - inputs.mean(axis=0).ravel()
    basis, sizes, _ = np.linalg.svd(columns / (columns.std(axis=0) + 1e-300), full_matrices=False)
    basis = basis[:, sizes > 1e-6 * sizes[0]]
    with np.errstate(all="ignore"):
        misses = (targets - basis @ (basis.T @ targets)) / (1 - np.vecdot(basis, basis))[:, None]
        return float(1 - np.square(misses).sum() / np.square(targets).sum())
