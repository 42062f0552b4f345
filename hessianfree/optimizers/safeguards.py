"""What protects the weights where a lower loss on the batch does not mean a better net.

That is so at the start, when a long step can saturate units for good, and on a very small batch,
whose best step can ruin the fit of all the other rows.
"""

import math
from dataclasses import dataclass

from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers import tuning
from hessianfree.optimizers.step_control import GOOD_RATIO, bounded
from hessianfree.optimizers.strategies import Outcome, Strategy, Task


@dataclass
class Safeguards:
    """Makes a strategy's updates, with more damping or a shorter step where that is called for."""

    has_started: bool = False
    is_undamped: bool = False
    mean_square_gradient: float | None = None

    def update(self, strategy: Strategy, task: Task, is_plain: bool) -> Outcome:
        """`is_plain` says that the user has asked for plain CG, whose first step is as 0.4.0's."""
        tuned, needs_good_step = tuning.STEP, not (self.has_started or is_plain)
        if not self.has_started:
            self.is_undamped = task.damping < (tuned.plain_undamped if is_plain else tuned.undamped)

        for tries_left in reversed(range(1 + tuned.first_tries)):
            careful = self._for_its_batch(strategy, task)
            outcome = strategy.update(careful)
            if not careful.point.is_typical:
                outcome = outcome._replace(damping=task.damping)
            if not tries_left:
                break
            is_good = outcome.ratio is None or outcome.ratio > GOOD_RATIO
            has_risen = outcome.damping > bounded(task.damping, strategy.backend.dtype)
            if self.is_undamped and (has_risen or not is_good):
                self.is_undamped, needs_good_step, damping = False, not is_plain, 1.0
            elif needs_good_step and not is_good:
                damping = max(outcome.damping, tuned.first_rise * task.damping)
            else:
                break
            strategy.backend.fill(task.last_solution, 0)
            task = task._replace(damping=damping)
        self.has_started = True
        return outcome

    def _for_its_batch(self, strategy: Strategy, task: Task) -> Task:
        """The task, with more damping and a shorter step if its batch is very small."""
        objective, sizes = task.objective, task.sizes
        share = _share_of_step(objective.count, sizes)
        if share == 1:
            return task
        square = objective.backend.inner(gradient := objective.gradient(), gradient)
        is_remainder = _share_of_step(sizes.batch, sizes) == 1
        if not is_remainder and math.isfinite(square):
            earlier = square if self.mean_square_gradient is None else self.mean_square_gradient
            memory = tuning.STEP.gradient_memory
            self.mean_square_gradient = square = memory * earlier + (1 - memory) * square
        damping = max(task.damping, strategy.damping_floor * (1 - share) * math.sqrt(square))
        share *= objective.count / sizes.batch
        careful = task._replace(damping=damping, share=share)
        if not is_remainder:
            return careful
        # An epoch's small last batch says nothing of what its others need, so it leaves no trace.
        objective.backend.fill(aside := strategy.spare_solution, 0)
        return careful._replace(last_solution=aside, point=task.point._replace(is_typical=False))


@dataclass
class UnitFreeSafeguards(Safeguards):
    """Those for damping that is a pure number, on changing batches that may or may not be noisy.

    Damping is at least a multiple of the loss, so that it vanishes in a fit without noise. The
    multiple is steered until a step removes only a share of its batch's residuals. That share grows
    as the loss falls, which shows how little of them is noise, and shrinks again once it stalls.
    """

    first_loss: float = 0.0
    recent_loss: float = 0.0
    damping_per_loss: float = 0.0
    last_damping: float = 0.0
    #: A further share of the step, which the owner sets.
    taper: float = 1.0

    def update(self, strategy: Strategy, task: Task, is_plain: bool) -> Outcome:
        before, least = task.objective.value(), 0.0
        if not task.sizes.is_full_batch:
            least = min(self.damping_per_loss * before, tuning.STEP.most_rise * self.last_damping)
        self.last_damping = used = max(task.damping, least)
        outcome = super().update(strategy, task._replace(damping=used), is_plain)
        self._steer(task, before, outcome.report.loss if outcome.report else 0)
        if task.damping < used and outcome.damping <= used:
            # The strategy's own must not keep the peaks of a noisy floor.
            return outcome._replace(damping=outcome.damping * (task.damping / used))
        return outcome

    def _steer(self, task: Task, before: float, after: float) -> None:
        tuned, self.damping_per_loss = tuning.STEP, 0.0
        self.first_loss = self.first_loss or before
        if min(self.first_loss, before, after) <= 0:  # such a loss has no natural zero
            return
        if (fitted := self._share_to_fit(before, task.point.number)) < 1:
            kept = (1 - fitted * math.sqrt(_share_of_step(task.objective.count, task.sizes))) ** 2
            shortfall = max(0.0, 1 - math.log(after / before) / math.log(kept))
            self.damping_per_loss = self.last_damping * kept / after * tuned.shortfall**shortfall

    def _share_to_fit(self, loss: float, updates: int) -> float:
        """That of the next batch's residuals. It also takes this loss into the recent one."""
        tuned = tuning.STEP
        in_all, lately = (
            math.log10(earlier or loss) - math.log10(loss)
            for earlier in (self.first_loss, self.recent_loss)
        )
        self.recent_loss = loss * 10 ** (tuned.loss_memory * min(lately, tuned.longest_lag))
        pace = min(max(0.0, lately / tuned.brisk_lag), 1.0)
        early = min(tuned.first_fitted, tuned.early_batches / (1 + updates))
        return max(tuned.fitted, early) + tuned.fitted_per_decade * max(0.0, in_all) * pace

    def _for_its_batch(self, strategy: Strategy, task: Task) -> Task:
        taper = 1.0 if task.sizes.is_full_batch else self.taper
        return task._replace(share=taper * _share_of_step(task.objective.count, task.sizes))


def _share_of_step(count: int, sizes: Sizes) -> float:
    """The share of its best step that a batch of `count` examples takes."""
    # The targets of one sequence say less than as many that are independent.
    worth = min(sizes.targets, math.sqrt(sizes.targets)) * sizes.worth
    enough = min(sizes.examples, tuning.STEP.enough_examples / worth if worth else 0)
    return math.sqrt(count / enough) if count < enough else 1.0
