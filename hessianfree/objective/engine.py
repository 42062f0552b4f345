"""Turning a batch into an objective, whole or in chunks, as the memory allows."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Protocol

from hessianfree.backend import Array, Backend, Precision
from hessianfree.control.loop import ClosedLoop
from hessianfree.loss_funcs import LossFunction
from hessianfree.nn.model import Model
from hessianfree.nonlinearities import Plant
from hessianfree.objective.batch import BatchObjective, Lent, Moment
from hessianfree.objective.chunked import Chunked, Grouped
from hessianfree.objective.criterion import Criterion
from hessianfree.objective.data import Dataset, Extent, PlantSource, Rollout, Rows, Source
from hessianfree.objective.episodes import Episodes
from hessianfree.objective.evaluation import Evaluator
from hessianfree.objective.forward import HostForward
from hessianfree.objective.grouping import Grouping
from hessianfree.objective.memory.budget import Job, MemoryPlan
from hessianfree.objective.memory.costs import MemoryRequirement, Work
from hessianfree.objective.memory.holdings import UNPLANNED, Holdings
from hessianfree.objective.sizes import Sizes
from hessianfree.objective.truncation import Truncation
from hessianfree.support.cache import RecentlyUsed

# A plant to train on, one to test on, and one that a callback simulates.
_LOOPS = 3
# An optimizer's replays may keep the groups of the last batch, beside those of this one.
_GROUPS_HELD = 2


class Client(Protocol):
    """Who uses an engine's objectives, and shares its memory."""

    @property
    def epoch_sizes(self) -> Sizes | None:
        """Those of the epoch that is running."""

    def requirement(self, sizes: Sizes) -> MemoryRequirement:
        """What training on such a problem holds."""

    def release(self) -> None:
        """Let go of all that refers to objectives, without a change to what comes next."""


class Engine:
    """One model on one backend, with the buffers and replays that its work reuses.

    Parameters
    ----------
    backend : Backend
    model : Model
    weights : array
        The device vector that objectives take the current weights from.
    replacement : callable, optional
        A user's forward pass, which losses and their derivatives are to be computed from.
    client : Client

    Attributes
    ----------
    evaluator : Evaluator
        For whole data sets.
    holdings : Holdings
        The memory that objectives share with that.
    """

    def __init__(
        self,
        backend: Backend,
        model: Model,
        weights: Array,
        replacement: HostForward | None,
        client: Client,
    ) -> None:
        self.backend = backend
        self.model = model
        self._weights = weights
        self._replacement = replacement
        self._client = client
        self.holdings = Holdings(backend, model, client.release)
        self.evaluator = Evaluator(backend, model, replacement, self.holdings)
        self._plans_of_epoch: dict[Hashable, MemoryPlan] = {}
        self._loops: RecentlyUsed[Engine] = RecentlyUsed(_LOOPS)

    def serving(self, data: Source | None) -> "Engine":
        """Itself, or for episodes the engine of the model in their closed loop."""
        if not isinstance(data, Episodes):
            return self
        shared = self._weights, None, self._client
        return self._loops.get(
            data.dynamics,
            lambda: Engine(self.backend, ClosedLoop(self.model, data.dynamics), *shared),
        )

    def objective(
        self,
        rows: Rows | Rollout,
        loss: LossFunction,
        truncation: Truncation | None,
        moment: Moment,
        precision: Precision,
        settled: Hashable | None = None,
        with_gradient: bool = False,
    ) -> BatchObjective | Chunked:
        """The objective on a batch. It is valid until the next call.

        In an epoch where no user's code runs, `settled` is all that its requirements may differ by.
        """
        criterion, extent = self._criterion(loss), rows.extent
        is_part = moment.scale is not None
        occasion = settled, id(rows.data), extent, precision, is_part
        if settled is None or (plan := self._plans_of_epoch.get(occasion)) is None:
            plan = self._plan_for(
                rows.data, extent.count, criterion, truncation, precision, is_part
            )
            if settled is not None:
                self._plans_of_epoch[occasion] = plan
        options = criterion.reads_logits, truncation, precision, self._replacement

        def build() -> BatchObjective | Chunked:
            new = partial(_new_objective, self.backend, self.model, self._weights, options)
            if plan.grouping is not None:
                return Grouped(self.backend, self._weights, extent, plan.grouping, new)
            if plan.layout is None:
                return new(extent)
            return Chunked(self.backend, self._weights, extent, plan.layout, new)

        objective = self.holdings.objective(plan, rows.data, (extent, *options[:-1]), build)
        if with_gradient and isinstance(objective, BatchObjective) and isinstance(rows, Rows):
            objective.move_with_gradient(rows, criterion, moment)
        else:
            objective.move_to(rows, criterion, moment)
        return objective

    def sizes(self, data: Source, loss: LossFunction, batch: int) -> Sizes:
        """The sizes of training on `data`."""
        sizes = Sizes.of(self.model, self._criterion(loss), data, batch)
        if isinstance(data, Dataset) and data.lengths is not None and self._grouping(data):
            return sizes._replace(steps=math.ceil(data.lengths.mean()), is_split=True)
        return sizes

    def planned(
        self,
        sizes: Sizes,
        data: Source,
        count: int,
        loss: LossFunction,
        truncation: Truncation | None,
        precision: Precision,
    ) -> Sizes:
        """`sizes`, split if `count` of these examples need chunks. A shard's are split already.

        Raises
        ------
        MemoryLimitError
        """
        self._plans_of_epoch.clear()  # each epoch starts with this call
        options = self._criterion(loss), truncation, precision
        plan = self._plan_for(data, count, *options, is_part=sizes.is_split, sizes=sizes)
        return sizes._replace(is_split=True) if plan.layout else sizes

    def _criterion(self, loss: LossFunction) -> Criterion:
        return Criterion.of(loss, self.model, logits_known=self._replacement is None)

    def _grouping(self, data: Source, truncation: Truncation | None = None) -> Grouping | None:
        period = truncation.period if truncation else 1
        return None if self._replacement else Grouping.of(self.backend, self.model, data, period)

    def _plan_for(
        self,
        data: Source,
        count: int,
        criterion: Criterion,
        truncation: Truncation | None,
        precision: Precision,
        is_part: bool,
        sizes: Sizes | None = None,
    ) -> MemoryPlan:
        """Sequences are grouped if that pays, and all the groups of a batch fit together."""
        plan = partial(self._padded_plan, data, criterion, truncation, precision, is_part, sizes)
        if isinstance(data, Dataset) and (grouping := self._grouping(data, truncation)):
            grouped = plan(_GROUPS_HELD * grouping.most_worth(data, count))
            if grouped.layout is None:
                return grouped._replace(grouping=grouping)
        return plan(count)

    def _padded_plan(
        self,
        data: Source,
        criterion: Criterion,
        truncation: Truncation | None,
        precision: Precision,
        is_part: bool,
        sizes: Sizes | None,
        count: int,
    ) -> MemoryPlan:
        to_upload, fixed = data.device_bytes(self.backend) if isinstance(data, Dataset) else (0, 0)
        if self.holdings.budget.is_ample(count * (data.steps or 1), to_upload):
            return UNPLANNED
        sizes = sizes or self._client.epoch_sizes
        sizes = sizes or Sizes.of(self.model, criterion, data, count)
        whole, split = map(self._client.requirement, (sizes, sizes._replace(is_split=True)))
        if is_part:
            whole = split = split.in_a_process(len(data) / sizes.examples)
        job = Job(
            Work.of(self.backend, self.model, data, criterion, precision, truncation),
            count,
            (whole, split),
            to_upload,
            fixed,
            has_company=not sizes.is_full_batch and (is_part or sizes.examples % sizes.batch > 0),
            obstacle=self._obstacle(data),
        )
        return self.holdings.budget.plan(job)

    def _obstacle(self, data: Source) -> str:
        """What needs a batch whole, in words."""
        has_plant = any(isinstance(each, Plant) for each in self.model.activations)
        if has_plant or isinstance(data, PlantSource):
            return "A plant's rollout"
        return "A net that replaces forward or edits activations" if self._replacement else ""


def _new_objective(
    backend: Backend,
    model: Model,
    weights: Array,
    options: tuple[bool, Truncation | None, Precision, HostForward | None],
    extent: Extent,
    lent: Lent | None = None,
) -> BatchObjective:
    return BatchObjective(backend, model, weights, extent, *options, lent)
