"""Training a net on a table."""

import math
from dataclasses import dataclass, field

import numpy as np

from hessianfree.curvature.posterior import Posterior
from hessianfree.estimators.chain import first_block
from hessianfree.estimators.reestimation import Reestimation
from hessianfree.estimators.relevance import Decays, for_scaled_inputs
from hessianfree.estimators.table import Table
from hessianfree.ffnet import FFNet
from hessianfree.loss_funcs import SquaredError
from hessianfree.objective.formats import Weighted
from hessianfree.optimizers import HessianFree
from hessianfree.optimizers.base import stepper_of
from hessianfree.optimizers.decay import DecayState
from hessianfree.training import History, laplace
from hessianfree.training.search import Search

# Progress is measured over this many epochs.
_SPAN = 4
# A loss below this many roundings is as good as none.
_NEGLIGIBLE = 10
# Smaller batches would leave noise in the loss that drowns the differences between strengths. The
# curvature can do with far fewer rows than the gradient.
_BATCH_ROWS, _CURVATURE_ROWS = 50_000, 5000


@dataclass
class Trainer:
    """A net and its data. Training changes the `damping` and the state of the `decay`."""

    net: FFNet
    table: Table
    held_out: Table | None
    tol: float
    patience: int
    damping: float
    decay: DecayState
    #: Of the trained net, if its decays were re-estimated.
    log_evidence: float | None = field(default=None, kw_only=True)

    def train(
        self, alpha: float | str, epochs: int, start: Decays, age: int
    ) -> tuple[History, Decays]:
        """Train until progress ends, for at most so many epochs, a net that has had `age` of them.

        Before and after, the net is one for the table's inputs as they are.
        """
        optimizer = HessianFree(
            init_damping=self.damping,
            plotting=False,
            curvature_batch=_CURVATURE_ROWS,
            weight_decay=alpha if isinstance(alpha, str) else alpha / self.table.total,
        )
        if alpha == "auto" and Reestimation.suits(self.net, self.table, _CURVATURE_ROWS):
            history, decays = self._with_relevance(optimizer, start, range(age, age + epochs))
            self.decay = DecayState(decays.alpha / self.table.total)
        else:
            history = self._with_one_decay(optimizer, epochs)
            alpha = history.weight_decay[-1] * self.table.total if alpha == "auto" else alpha
            decays = Decays(float(alpha), np.ones_like(start.relevance))
        self.damping = optimizer.damping
        return history, decays

    def posterior(self, net: FFNet, decays: Decays) -> Posterior:
        """That of a net for the inputs times their relevance."""
        return posterior_of(net, self.table.weighed(decays.relevance), decays)

    def is_worse_than(self, weights: np.ndarray) -> bool:
        """Whether those weights have a lower loss than the net's on the rows that are held out."""
        if self.held_out is None:
            return False
        rows = self.held_out.for_net()
        return self.net.error(weights, *rows) < self.net.error(None, *rows)

    @property
    def _negligible(self) -> float:
        return _NEGLIGIBLE * float(np.finfo(self.net.W.dtype).eps)

    def _with_relevance(
        self, optimizer: HessianFree, start: Decays, ages: range
    ) -> tuple[History, Decays]:
        net, held_out, history, progress = self.net, self.held_out, History(), _Progress(self)
        run, self.decay = Reestimation(net, self.table, optimizer, start, self.tol), DecayState()
        for age in ages:
            before, loss = run.decays, run.update(age)
            history.train_error.append(loss)
            history.test_error.append(run.error(held_out) if held_out else loss)
            history.weight_decay.append(run.decays.alpha / self.table.total)
            progress = progress if run.decays is before else _Progress(self)
            is_over = progress(net, history) or held_out is None
            if loss < self._negligible or (run.is_settled and is_over):
                break
        weights = progress.best_weights if held_out else net.W
        net.W = for_scaled_inputs(weights, first_block(net), 1 / run.decays.relevance)
        self.log_evidence = run.log_evidence
        return history, run.decays

    def _with_one_decay(self, optimizer: HessianFree, epochs: int) -> History:
        table, held_out = self.table, self.held_out
        if automatic := stepper_of(optimizer).automatic_decay():
            vars(automatic.state).update(vars(self.decay), repeats=table.total / table.size)
            self.decay = automatic.state
        progress = _Progress(self)
        history = self.net.run_epochs(
            *table.for_net(),
            optimizer,
            max_epochs=epochs,
            minibatch_size=math.ceil(table.size / math.ceil(table.size / _BATCH_ROWS)),
            target_err=self._negligible,
            print_period=None,
            callback=progress,
            test=held_out and held_out.for_net(),
            patience=epochs,  # in place of the default rules, for `progress` has its own
            restore_best=False,
        )
        if held_out is not None:
            self.net.W = progress.best_weights
        return history


def posterior_of(net: FFNet, table: Table, decays: Decays) -> Posterior:
    """That of a net which has been trained on these rows."""
    alpha = decays.of_prior if isinstance(net.loss, SquaredError) else decays.alpha
    rows, prior = (table.inputs, Weighted(table.targets, table.counts)), alpha / table.size
    found = laplace.fit_posterior(
        net._learner, *rows, laplace.Prior(prior), is_quick=True, is_robust=True
    )
    net._learner.let_go()
    return found


class _Progress:
    """The callback that ends a fit. Only passes with the latest decay count."""

    best_weights: np.ndarray

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._objectives: list[float] = []
        self._errors: list[float] = []

    def __call__(self, net: FFNet, history: History) -> bool:
        trainer, objectives, errors = self._trainer, self._objectives, self._errors
        if len(set(history.weight_decay[-2:])) > 1 and not any(history.held_out_error[-1:]):
            objectives.clear()
            errors.clear()
        penalty = history.weight_decay[-1] / 2 * float(net.W @ net.W)
        objectives.append(history.train_error[-1] + penalty)
        errors.append(history.test_error[-1])
        if not (waited := len(errors) - 1 - np.argmin(errors)):
            self.best_weights = net.W.copy()

        search, recent = Search.of(trainer.decay), objectives[-1 - _SPAN :]
        if search.is_under_way:
            return False
        # A validation loss that rises without decay is no reason to stop before trying one.
        may_search = search.phase == "watch" and search.age > 0
        if trainer.held_out and not may_search and waited >= trainer.patience:
            return True
        return len(recent) > _SPAN and recent[0] - min(recent) < trainer.tol * recent[0]
