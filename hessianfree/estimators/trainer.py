"""Training a net on a table with one ``alpha`` at a time."""

import math
from dataclasses import dataclass, field

import numpy as np

from hessianfree.estimators import evidence
from hessianfree.estimators.table import Table
from hessianfree.ffnet import FFNet
from hessianfree.optimizers import HessianFree
from hessianfree.training import History

# Progress is measured over this many epochs.
_SPAN = 4
# A loss below this many roundings is as good as none.
_NEGLIGIBLE = 10
# Smaller batches would leave noise in the loss that drowns the differences between stages. The
# curvature can do with far fewer rows than the gradient.
_BATCH_ROWS, _CURVATURE_ROWS = 50_000, 5000


@dataclass
class Trainer:
    """A net, its data, and the epochs that are left."""

    net: FFNet
    table: Table
    held_out: Table | None
    epochs_left: int
    tol: float
    patience: int
    seed: int
    damping: float
    losses: list[float] = field(default_factory=list)
    held_out_losses: list[float] = field(default_factory=list)

    @property
    def is_exact(self) -> bool:
        """Whether the last epoch has left nothing to fit."""
        return self.losses[-1] < self._negligible_loss

    @property
    def _negligible_loss(self) -> float:
        return _NEGLIGIBLE * float(np.finfo(self.net.W.dtype).eps)

    def train(self, alpha: float, epochs: int) -> None:
        """Train until progress ends, for at most so many epochs."""
        decay = alpha / self.table.total
        batches = math.ceil(self.table.size / _BATCH_ROWS)
        # One for all stages, so that K-FAC leads in only once.
        optimizer = self.net.optimizer or HessianFree(
            plotting=False, curvature_batch=_CURVATURE_ROWS
        )
        optimizer.damping, optimizer.weight_decay = self.damping, decay
        objectives: list[float] = []

        def has_settled(net: FFNet, history: History) -> bool:
            objectives.append(history.train_error[-1] + decay / 2 * float(net.W @ net.W))
            recent = objectives[-1 - _SPAN :]
            return len(recent) > _SPAN and recent[0] - min(recent) < self.tol * recent[0]

        history = self.net.run_epochs(
            *self.table.for_net(),
            optimizer,
            max_epochs=min(epochs, self.epochs_left),
            minibatch_size=math.ceil(self.table.size / batches),
            target_err=self._negligible_loss,
            print_period=None,
            callback=has_settled,
            test=self.held_out and self.held_out.for_net(),
            patience=self.patience if self.held_out else None,
            restore_best=False,
        )
        self.damping = optimizer.damping
        self.epochs_left -= len(history.train_error)
        self.losses += history.train_error
        if self.held_out is not None:
            self.held_out_losses += history.test_error
            # Not by `restore_best`: the weights that a stage starts from say nothing of its alpha.
            self.net.W = self.net.best_W.copy()

    def judge(self, alpha: float) -> evidence.Verdict:
        """Score the weights by the rows that are held out, or without any by the evidence."""
        if self.held_out is None:
            return evidence.weigh(self.net, self.table, alpha, self.seed)
        loss = self.net.error(None, *self.held_out.for_net())
        return evidence.Verdict(evidence.log_likelihood(self.net, self.held_out, loss))

    def is_worse_than(self, weights: np.ndarray) -> bool:
        """Whether those weights have a lower loss than the net's on the rows that are held out."""
        if self.held_out is None:
            return False
        rows = self.held_out.for_net()
        return self.net.error(weights, *rows) < self.net.error(None, *rows)
