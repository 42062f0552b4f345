"""One pass over the data: batches, and the updates made on them."""

import math
from collections import deque
from collections.abc import Callable, Generator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeGuard

import numpy as np

from hessianfree.backend import Array, Precision
from hessianfree.backend.memory import MemoryLimitError
from hessianfree.backend.mirror import Snapshot
from hessianfree.objective import Objective
from hessianfree.objective.batch import BatchObjective
from hessianfree.objective.data import Dataset
from hessianfree.objective.memory.holdings import UNPLANNED
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers.base import Optimizer, stepper_of
from hessianfree.optimizers.choice import Choice
from hessianfree.optimizers.stepper import NetStepper, StepPlan, Traits
from hessianfree.optimizers.strategies.base import LossNotFiniteError
from hessianfree.training import tuning
from hessianfree.training.batches import BatchSchedule
from hessianfree.training.bursts import Average, Bursts
from hessianfree.training.feed import Feed, cut
from hessianfree.training.learner import Epoch, Learner, Request, Scaled
from hessianfree.training.long_memory import LongMemory
from hessianfree.training.preflight import require_trainable
from hessianfree.training.scaling import Scaling
from hessianfree.training.survey import Survey


class Updater:
    """Trains a learner on a data set, and never leaves it with weights that overflow.

    Attributes
    ----------
    last_update : array
        What was last added to the weights.
    precision : Precision
        That of the last update's gradient.
    survey : Survey
    scaling : Scaling
    memory : LongMemory
    scaled : Scaled
        The coordinates and the loss of the latest epoch.
    schedule : BatchSchedule
    made : int
        How many updates the current epoch has made.
    remaining : deque of ndarray
        The rows of each batch that the current epoch has yet to see.
    """

    def __init__(self, learner: Learner, data: Feed, minibatch_size: int | str | None) -> None:
        require_trainable(learner, data)
        self.survey = Survey(learner, data)
        self.scaling = Scaling(learner, data, self.survey)
        self.memory = LongMemory(learner, data)
        self.scaled = Scaled()
        self.last_update: Array = None
        self.precision = Precision.FULL
        self.schedule = BatchSchedule(minibatch_size, data.sizes(len(data)), learner.updates)
        if not isinstance(data.own, Dataset):  # a plant has its own size of batch
            self.schedule.take_all_rows()
        self.made = 0
        self.remaining: deque[np.ndarray] = deque()
        self._learner = learner
        self._data = data
        self._bursts = Bursts(learner)
        self._last_good: Snapshot | None = None
        self._has_learnt = False

    def prepare(self, optimizer: Optimizer) -> None:
        """Suit the batches to the optimizer, and refuse a memory limit that is too low for them."""

        def is_whitened(batch: int) -> bool:
            choice = self.choice_for(optimizer, batch)
            return choice is not None and choice.is_whitened

        self.schedule.suit(len(self._data), is_whitened)
        refusal = self._refusal(optimizer)
        if self.schedule.is_automatic and any(self._data.gather(refusal is not None)):
            self.schedule.take_all_rows()  # which can be worked in chunks, and needs no averages
            refusal = self._refusal(optimizer)
        if refusal is not None:
            raise refusal

    def choice_for(self, optimizer: Optimizer, batch: int) -> Choice | None:
        """How the optimizer would step on batches of so many rows, once any lead-in is over."""
        return stepper_of(optimizer).final_choice(self._data.sizes(batch), self._learner.backend)

    def suit_to_loss(self, loss: Callable[[], float]) -> None:
        """Note how far the fit has come. The loss of labels vanishes without being precise."""
        survey, measure = self.survey, self._learner.loss
        if self.memory.is_needed:
            untrained = (survey.target_error(measure) or 0) / tuning.LOOP.target_share
            self._has_learnt = loss() < tuning.MEMORY.damped_until * untrained
        if self.schedule.is_whitened and not survey.has_labels(measure):
            self.schedule.is_precise = loss() < (survey.target_error(measure) or -math.inf)

    def epoch(
        self, optimizer: Optimizer, printing: bool, average: Average | None = None
    ) -> Generator[float, None, None]:
        """Update the weights once per batch, yielding after each the share of the rows seen.

        It goes on with an epoch that was cut short, if there is one. With an `average`, it may make
        a burst of updates between two yields, and then adds those to the average itself.
        """
        if not self.remaining:
            self.made = 0
            self.remaining.extend(
                self._data.deal(self.schedule.next_epoch, self.schedule.is_whitened)
            )
        learner, total = self._learner, len(self._data.trained)
        learner.updates = self.schedule.updates
        seen = total - sum(map(len, self.remaining))
        stepper = stepper_of(optimizer, partial(self._ask_user, optimizer, printing))
        traits = stepper.traits()._replace(calls_user_code=learner.calls_user_code(optimizer))
        self.scaled = scaled = self.scaling.of_epoch(optimizer)
        if not self._has_learnt:
            scaled = self._with_damping(optimizer, scaled, self.schedule.size)
        sizes = self._data.planned(self.schedule.size, scaled)
        if self.schedule.averages:
            sizes = sizes._replace(usual_loss=self.usual_loss())
        is_undisturbed = isinstance(self._data.own, Dataset) and not traits.calls_user_code
        with learner.running(Epoch(sizes, scaled.loss, is_undisturbed)):
            while self.remaining:
                burst = self._update(stepper, traits, sizes, self.remaining[0])
                seen += self._count_as_made(1)
                yield seen / total
                if burst and average and is_undisturbed:
                    seen += self._count_as_made(burst(average))

    def usual_loss(self) -> float:
        """The standard loss of a net that has learnt nothing; 0 if that is not known."""
        coordinates, exact = self.scaled.coordinates, self.survey.target_error(self._learner.loss)
        scale = coordinates.loss_scale if coordinates else 1
        return (exact or 0) / tuning.LOOP.target_share / scale

    def state(self) -> dict[str, Any]:
        """Where the batches stand."""
        return {
            "schedule": [self.schedule.updates, self.schedule.size, self.schedule.averages],
            "made": self.made,
            "order": np.concatenate([np.zeros(0, int), *self.remaining]),
            "counts": [len(batch) for batch in self.remaining],
        } | ({"has_learnt": True} if self._has_learnt else {})

    def restore(self, state: dict[str, Any], is_same_data: bool) -> None:
        """The inverse of `state`. On other data, an unfinished epoch starts again."""
        self.schedule.updates, self.schedule.size, self.schedule.averages = state["schedule"]
        self._learner.updates = self.schedule.updates
        if self.schedule.size == len(self._data):  # a run on all rows goes on as it was
            self.schedule.take_all_rows()
        self.made, self._has_learnt = int(state["made"]), bool(state.get("has_learnt"))
        if is_same_data and state["counts"]:
            order = np.arange(len(self._data))[state["order"]]  # so that all are in range
            self.remaining.extend(cut(order, state["counts"]))

    def require_finite(self, loss: float) -> None:
        """Note the weights as good if `loss` is finite; else go back to the last good ones."""
        learner = self._learner
        if math.isfinite(loss):
            self._last_good = Snapshot.of(learner.backend, learner.device_weights())
            return
        if self._last_good is None:
            raise StartingLossError(
                f"the loss {learner.loss!r} is not finite at the starting weights; "
                "check the loss, the weights and the scale of the data"
            )
        learner.weights.host()[...] = self._last_good.host()
        raise OverflowError(
            f"training diverged: the loss {learner.loss!r} is no longer finite. W holds the last "
            "weights at which it was; try a smaller learning rate"
        )

    def _with_damping(self, optimizer: Optimizer, scaled: Scaled, batch: int) -> Scaled:
        """With structural damping, if that is called for and K-FAC then makes the updates."""
        if not self.memory.may_damp(optimizer, scaled):
            return scaled
        loss = self.memory.damped(optimizer, scaled)
        sizes = self._data.sizes(batch, loss)
        with suppress(ValueError):  # it would leave no room for an exact factor that was asked for
            choice = stepper_of(optimizer).final_choice(sizes, self._learner.backend)
            if choice is not None and choice.preconditioner == "kronecker":
                return scaled._replace(loss=loss)
        return scaled

    def _refusal(self, optimizer: Optimizer) -> MemoryLimitError | None:
        """Why the memory limit is too low for the next batch, if it is."""
        data, scaled = self._data, self.scaling.of_epoch(optimizer)
        batch = self.schedule.counts(len(data))[0]
        plan = stepper_of(optimizer).plan(data.sizes(batch), self._learner.backend)
        try:
            data.planned(
                batch, self._with_damping(optimizer, scaled, batch), plan.gradient_precision
            )
        except MemoryLimitError as error:
            return error
        return None

    def _count_as_made(self, updates: int) -> int:
        """Return how many rows they had."""
        self.made += updates
        return sum(len(self.remaining.popleft()) for _ in range(updates))

    def _may_burst(self, objective: Objective) -> TypeGuard[BatchObjective]:
        """Not if memory is short, for their replays keep arrays alive."""
        learner = self._learner
        return (
            learner.backend.runs_ahead
            and self.schedule.is_whitened
            and self.schedule.averages
            and isinstance(objective, BatchObjective)
            and learner.engine().holdings.plan is UNPLANNED
            and not learner.net.debug
        )

    def _burst(
        self, stepper: NetStepper, plan: StepPlan, objective: BatchObjective, average: Average
    ) -> int:
        """Make the updates that are a matter of routine, and return their number."""
        learner = self._learner
        routine = objective.can_repeat and stepper.routine(plan, objective, learner.free_weights())
        if not routine:
            return 0
        if made := self._bursts.make(objective, routine, average, self.remaining):
            self.last_update = routine.update
            learner.rows = self._data.own.rows(self.remaining[made - 1])
        return made

    def _update(
        self, stepper: NetStepper, traits: Traits, sizes: Sizes, rows: np.ndarray
    ) -> Callable[[Average], int] | None:
        """Make one update; return the `_burst` that may follow it, if any."""
        learner, data = self._learner, self._data
        plan = stepper.plan(sizes, learner.backend)
        self.precision = plan.gradient_precision
        request = Request(self.precision, plan.product_precision, plan.starts_with_gradient)
        # Checks wait for the device, so after the first a stepper's own have to do.
        is_checked = not (traits.guards_itself and self._last_good)
        try:
            data.select(rows, traits.calls_user_code, request)
            loss = data.objective(request).value() if is_checked else None
        except OverflowError:
            loss = math.inf
        if loss is not None:
            self.require_finite(loss)
        learner.inspect_batch()
        # Overflow is looked for in the results, but a user's own arithmetic keeps its warnings.
        is_users = traits.replaced_method == "compute_update"
        try:
            with nullcontext() if is_users else np.errstate(all="ignore"):
                objective = self._objective(request)
                update = stepper.step(plan, objective, learner.free_weights())
        except LossNotFiniteError:
            self.require_finite(math.inf)
        self.last_update = update
        if not traits.guards_itself:
            self._check_last_update()
        with np.errstate(all="ignore"):
            learner.weights.add(learner.backend, update)
        if self._may_burst(objective):
            return partial(self._burst, stepper, plan, objective)
        self._bursts.release()
        return None

    def _objective(self, request: Request) -> Objective:
        try:
            return self._data.objective(request)
        except OverflowError as error:  # from a user's nonlinearity
            raise LossNotFiniteError(*error.args) from error

    def _ask_user(self, optimizer: Optimizer, printing: bool) -> Array:
        learner = self._learner
        name = f"the result of {type(optimizer).__name__}.compute_update"
        with learner.lock.passed_on():
            result = optimizer.compute_update(printing)
        backend = learner.backend
        update = backend.to_device(learner.checked_vector(name, result).copy())
        if (free := learner.free_weights()) is not None:
            backend.multiply(update, free, update)
        return update

    def _check_last_update(self) -> None:
        learner, backend = self._learner, self._learner.backend
        moved = backend.vector(learner.model.size)
        with np.errstate(all="ignore"):
            backend.combine(1, learner.device_weights(), 1, self.last_update, moved)
            if not math.isfinite(backend.inner(moved, moved)):
                raise OverflowError(
                    "training diverged: an update is not finite. W holds the weights from before "
                    "it; try a smaller learning rate"
                )


class StartingLossError(ValueError, OverflowError):
    """The loss is not finite before any update: bad input, and an overflow too."""
