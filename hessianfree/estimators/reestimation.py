"""Training a net on a table, while its decays follow their re-estimates."""

import math
from functools import cached_property

import numpy as np

from hessianfree.curvature.effective import EffectiveParameters
from hessianfree.curvature.gram import Gram
from hessianfree.estimators import relevance
from hessianfree.estimators.chain import first_block
from hessianfree.estimators.relevance import Decays, for_scaled_inputs
from hessianfree.estimators.table import Table
from hessianfree.ffnet import FFNet
from hessianfree.loss_funcs import CrossEntropy, SquaredError
from hessianfree.optimizers import HessianFree
from hessianfree.training.neighbours import explained_share


class Reestimation:
    """Full-batch updates. Meanwhile the net is one for inputs times their relevance.

    Attributes
    ----------
    decays : Decays
    is_settled : bool
        Whether the fit has stopped gaining. The decays then stay as they are.
    """

    def __init__(
        self, net: FFNet, table: Table, optimizer: HessianFree, decays: Decays, tol: float
    ) -> None:
        self._net, self._table, self._optimizer = net, table, optimizer
        self._first, self._tuned = first_block(net), relevance.RELEVANCE
        self._gram = Gram(net._learner.backend, net.W.size)
        self._is_regression = isinstance(net.loss, SquaredError)
        self._varying = int(np.count_nonzero(np.ptp(table.targets, axis=0))) or 1
        self._values = table.total * (1 if isinstance(net.loss, CrossEntropy) else self._varying)
        self._tol, self._least_gain = tol, tol * max(self._values, self._tuned.least_values)
        self._evidences: list[float] = []
        self._underfits: list[float] = []
        self.decays, self.is_settled = Decays.first(len(decays.relevance)), False
        net.optimizer, optimizer.preconditioner = optimizer, "kronecker"
        self._adopt(decays)

    @staticmethod
    def suits(net: FFNet, table: Table, curvature_rows: int) -> bool:
        """Whether there are enough rows, and the curvature is cheap enough."""
        tuned, (least, most) = relevance.RELEVANCE, relevance.RELEVANCE.rows
        residuals = table.targets[:curvature_rows].size
        side = min(net.W.size, residuals)
        is_affordable = side <= tuned.largest_side and residuals * side**2 <= tuned.most_work
        return least <= table.size <= most and is_affordable

    @property
    def log_evidence(self) -> float:
        """The latest estimate, but for a constant. It compares nets on the same rows."""
        return self._evidences[-1] if self._evidences else -math.inf

    def update(self, age: int) -> float:
        """Make the next update after so many; return the loss."""
        since = age - self._tuned.head_start
        if not self.is_settled and since >= 0 and since % self._tuned.period == 0:
            self._reestimate()
        self._net.W += self._optimizer.compute_update()
        return self._loss()

    def error(self, table: Table) -> float:
        """The loss on other rows."""
        return self._net.error(None, *table.weighed(self.decays.relevance).for_net())

    def _loss(self) -> float:
        with self._net._learner.locked():
            return self._net._learner.own_objective().value()

    def _reestimate(self) -> None:
        tuned, loss = self._tuned, self._loss()
        if self._is_regression and 2 * loss > self._most_noise:
            self._weaken(loss)
            return
        weights, effective = self._net.W.astype(float), self._effective_parameters()
        misfit = self._table.total * loss + self.decays.alpha / 2 * weights @ weights
        if self._is_regression:
            misfit = self._values / 2 * math.log(misfit) if misfit else -math.inf
            variance = 2 * loss * self._table.total / max(self._values - effective.total, 1)
            self._optimizer.preconditioner = "auto" if variance < tuned.precise else "kronecker"
            factors = tuned.over_estimate * variance, tuned.later_factor
        else:
            factors = tuned.over_estimate_for_labels, 1
        self._evidences.append(-misfit - effective.log_determinant / 2)
        earlier = max(self._evidences[: -tuned.patience], default=-math.inf)
        self.is_settled = max(self._evidences) - earlier <= self._least_gain
        if not self.is_settled:
            self._adopt(self.decays.reestimated(weights, self._first, effective, *factors))

    def _weaken(self, loss: float) -> None:
        """Help a net across a plateau, until it turns out to be too small for the data."""
        self._underfits.append(loss)
        earlier = min(self._underfits[: -self._tuned.patience], default=math.inf)
        self.is_settled = abs(earlier - loss) <= self._tol * loss
        self._optimizer.preconditioner = "auto"
        self._adopt(self.decays.weakened())

    def _effective_parameters(self) -> EffectiveParameters:
        learner, rows = self._net._learner, self._optimizer.curvature_batch
        with learner.locked():
            self._gram.form(learner.own_objective().part(rows or self._table.size, 0))
            decay = self.decays.alpha / self._table.total
            return EffectiveParameters.of(self._gram, decay, self._first)

    def _adopt(self, decays: Decays) -> None:
        net, change = self._net, decays.relevance / self.decays.relevance
        net.W, self.decays = for_scaled_inputs(net.W, self._first, change), decays
        net.cache_minibatch(*self._table.weighed(decays.relevance).for_net())
        self._optimizer.weight_decay = decays.alpha / self._table.total

    @cached_property
    def _most_noise(self) -> float:
        """The squared error of a row, less what its nearest neighbour explains."""
        order = np.random.default_rng(0).permutation(self._table.size)
        inputs, targets, _ = self._table.take(order[: self._tuned.neighbour_rows])
        share = explained_share(inputs, targets)
        return self._varying * (1 - share) if share else math.inf
