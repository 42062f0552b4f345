"""What an engine keeps on its device, and which of it makes way for something new."""

import gc
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from functools import cached_property

from hessianfree.backend import Backend
from hessianfree.nn.model import Model
from hessianfree.objective.batch import BatchObjective
from hessianfree.objective.chunked import Chunked, Layout
from hessianfree.objective.data import Dataset, Extent, Source
from hessianfree.objective.forward import ForwardPass
from hessianfree.objective.memory.budget import Budget, MemoryPlan, examples
from hessianfree.objective.memory.costs import MemoryRequirement, Work
from hessianfree.support.cache import RecentlyUsed

#: For a batch that is so far within the free memory that nothing is counted.
UNPLANNED = MemoryPlan()

# An epoch has a whole and a remaining batch. It scores two data sets, each in a whole and a
# remaining chunk, and a sample and the held-out rows.
_OBJECTIVES, _PASSES = 2, 6
# An optimizer's replays may keep the arrays of so many objectives that have been dropped.
_LINGERING = 4


class Holdings:
    """The objectives of training, the passes of evaluation, and the data sets on the device.

    Passes give way first. Before objectives do, `release` has the optimizer let go of them.

    Attributes
    ----------
    budget : Budget
    plan : MemoryPlan
        The latest that was followed.
    """

    def __init__(self, backend: Backend, model: Model, release: Callable[[], None]) -> None:
        self.budget = Budget(backend, model)
        self.plan = UNPLANNED
        self._backend, self._model, self._release = backend, model, release
        self._objectives: RecentlyUsed[BatchObjective | Chunked] = RecentlyUsed(_OBJECTIVES)
        self._passes: RecentlyUsed[ForwardPass] = RecentlyUsed(_PASSES)
        self._objective_bytes: deque[int] = deque(maxlen=_OBJECTIVES + _LINGERING)
        self._pass_bytes: weakref.WeakKeyDictionary[ForwardPass, int] = weakref.WeakKeyDictionary()
        self._uploaded: weakref.WeakSet[Dataset] = weakref.WeakSet()

    @property
    def room(self) -> int:
        """The bytes for objectives and passes together."""
        return self.budget.usable - (self.plan.beside or self._least_beside)

    def objective(
        self,
        plan: MemoryPlan,
        data: Source,
        kind: Hashable,
        build: Callable[[], BatchObjective | Chunked],
    ) -> BatchObjective | Chunked:
        """The objective of this kind that carries out a plan for `data`."""
        key = kind, plan.layout, plan.own, plan.grouping
        if isinstance(data, Dataset):
            data.streams = plan.streams
        if plan is not UNPLANNED and not (plan.grouping and plan.requirement is None):
            self._follow(plan, data, is_new=key not in self._objectives)
        return self._objectives.get(key, build)

    def forward_pass(
        self, extent: Extent, work: Work | None, kind: Hashable, build: Callable[[], ForwardPass]
    ) -> ForwardPass:
        """The pass of this size and kind. It is counted if it has `work`."""

        def counted() -> ForwardPass:
            forward = build()
            if work is not None:
                self._pass_bytes[forward] = self.budget.evaluation_costs(work).of(extent.count)
            return forward

        return self._passes.get((extent, work, kind), counted)

    def make_room_for_passes(self, work: Work, kind: Hashable, size: int, count: int) -> None:
        """Free what passes of this kind need, to take `count` examples `size` at a time.

        Raises
        ------
        MemoryLimitError
        """
        budget, sizes = self.budget, Layout(size, 1).slot_sizes(count)
        costs = budget.evaluation_costs(work)
        needed = costs.passing(size) + sum(map(costs.of, sizes))
        keys = {
            each: (Extent(each, work.data.steps, work.data.slots), work, kind) for each in sizes
        }
        built = sum(costs.of(each) for each, key in keys.items() if key in self._passes)
        if needed - built <= self._spare_bytes():
            return
        self._drop_passes()
        if needed > self.room and budget.is_given:
            name = "the weights and the optimizer" if self.plan.beside else "the weights"
            parts = {name: budget.usable - self.room, "activations": needed}
            raise budget.refusal(f"evaluating {examples(size)} at a time", parts)
        if needed > self._spare_bytes():
            self._drop_objectives()

    def stream_if_large(self, data: Dataset) -> None:
        """Keep data that no plan counts on off the device, unless there is ample room."""
        if data not in self._uploaded and not data.is_on(self._backend):
            to_upload = data.device_bytes(self._backend)[0]
            data.streams |= to_upload > 0 and not self.budget.is_ample(0, 4 * to_upload)

    def unload(self) -> None:
        """Let go of every data set."""
        for objective in self._objectives.values():
            objective.unload()

    def _follow(self, plan: MemoryPlan, data: Source, is_new: bool) -> None:
        """Free whatever a plan counts on."""
        if plan is self.plan and not is_new and data in self._uploaded:
            return
        for other in list(self._uploaded):
            if other is not data or plan.streams:
                self._uploaded.discard(other)
                other.leave(self._backend)
        if isinstance(data, Dataset) and not plan.streams:
            self._uploaded.add(data)

        is_alike = _lasting(plan.requirement) == _lasting(self.plan.requirement or plan.requirement)
        self.plan = plan
        if not is_alike or self._spare_bytes() < plan.own * is_new:
            self._drop_passes()
        if not is_alike or self._spare_bytes() < plan.own * is_new:
            self._drop_objectives()
            is_new = True
        if is_new:
            self._objective_bytes.append(plan.own)

    def _spare_bytes(self) -> int:
        return self.room - sum(self._objective_bytes) - sum(self._pass_bytes.values())

    @cached_property
    def _least_beside(self) -> int:
        """The weights, those of the passes, a caller's, and on the host the user's two copies."""
        backend = self._backend
        return (3 + 2 * backend.is_host) * backend.cost(self._model.size * backend.dtype.itemsize)

    def _drop_passes(self) -> None:
        self._passes = RecentlyUsed(_PASSES)
        self._pass_bytes.clear()

    def _drop_objectives(self) -> None:
        self._objectives = RecentlyUsed(_OBJECTIVES)
        self._objective_bytes.clear()
        self._release()
        gc.collect()  # replays and their owners refer to each other


def _lasting(requirement: MemoryRequirement | None) -> Hashable:
    """What an optimizer keeps from one batch to the next depends on this."""
    return requirement and (requirement.vectors, requirement.preconditioner, requirement.precision)
