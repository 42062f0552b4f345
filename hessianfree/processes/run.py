"""The epoch loop, with every decision taken by all processes together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from hessianfree.optimizers.base import stepper_of
from hessianfree.processes import agreement
from hessianfree.processes.feed import SharedFeed
from hessianfree.processes.process_group import ProcessGroup
from hessianfree.support.interrupts import deferred_interrupt
from hessianfree.training.history import History
from hessianfree.training.loop import Checkpoint, Run


@dataclass
class SharedRun(Run):
    """Each process makes the same updates, from the same sums."""

    data: SharedFeed
    test: SharedFeed | None
    group: ProcessGroup
    net: Any

    def __post_init__(self) -> None:
        self._require_alike()
        super().__post_init__()
        self._has_callback = self.group.any(self.callback is not None)

    def train(self) -> History:
        agreement.warn_of_idle_gpus(self.group, self.learner.backend)
        agreement.share_state(self.group, self.optimizer)
        self._spread_weights()
        self.learner.updates = self.group.tell(self.learner.updates)
        try:
            with self.group.together():
                history = super().train()
        except BaseException:
            with suppress(Exception), self.group.together():  # its GPU may be what failed
                self._spread_weights(self.group.culprit)
            raise
        self._spread_weights()
        return history

    def _require_alike(self) -> None:
        agreement.require_summable(self.net, self.optimizer)
        arguments = self.limits.rules() | {
            "minibatch_size": self.minibatch_size or None,
            "test_err": self.test_err and type(self.test_err).__name__,
            "restore_best": self.restore_best,
        }
        agreement.require_alike(self.group, self.net, self.optimizer, arguments)

    def _start(self) -> None:
        super()._start()
        self._spread_weights()  # only rank 0's weights that were set aside count

    def _spread_weights(self, root: int = 0) -> None:
        backend, weights = self.learner.backend, self.learner.device_weights()
        self.group.spread(backend, weights, root)
        self.learner.weights.assign(backend, weights)

    @contextmanager
    def _interrupts(self) -> Iterator[Callable[[], bool]]:
        with deferred_interrupt(True) as is_pressed:
            yield lambda: self.group.any(is_pressed())
            if self.group.any(is_pressed()):
                raise KeyboardInterrupt

    def _after_update(self) -> None:
        # Processes that round alike make the same update. Others are put right here as soon as it
        # shows, and in any case at the end of the epoch.
        update = self._updater.last_update
        if self.group.differ(self.learner.backend.inner(update, update)):
            self._spread_weights()
        super()._after_update()

    def _close_epoch(self) -> None:
        self._spread_weights()
        super()._close_epoch()

    def _called_off(self) -> bool:
        if not self._has_callback:
            return False
        learner, group = self.learner, self.group
        version, called_off, is_interrupted = learner.weights.version, False, False
        group.any(False)  # a callback may wait for the others' callbacks, so all must get there
        try:
            called_off = super()._called_off()
        except KeyboardInterrupt:
            is_interrupted = True
        self._require_alike()
        optimizer: Any = self.optimizer
        if stepper_of(optimizer).traits().is_damped:
            optimizer.damping = group.tell(optimizer.damping)
        learner.device_weights()  # finds its edits
        if group.any(learner.weights.version != version):
            self._spread_weights()
        if group.any(is_interrupted):
            raise KeyboardInterrupt
        return group.any(called_off)

    def _is_out_of_time(self) -> bool:
        return self.group.any(super()._is_out_of_time())

    def _stop_reason(self, called_off: bool, out_of_time: bool) -> str | None:
        return self.group.tell(super()._stop_reason(called_off, out_of_time))

    def _restore(self, state: dict[str, Any]) -> None:
        if self.group.rank:  # rank 0 alone shuffles
            state = state | {"learner": state["learner"] | {"random": None}}
        super()._restore(state)


class SharedCheckpoint:
    """A `Checkpoint` whose file only rank 0 has, so no other process need be able to see it."""

    def __init__(self, group: ProcessGroup, file: Checkpoint | None) -> None:
        self._group, self._file = group, file

    def origin(self) -> tuple[str, list[Any]] | None:
        return self._group.tell(None if self._file is None else self._file.origin())

    def resume(self, restore: Callable[[dict[str, Any]], None]) -> None:
        found = []

        def restore_and_keep(state: dict[str, Any]) -> None:
            restore(state)
            found.append(state)

        if self._file is not None:
            self._file.resume(restore_and_keep)
        for state in self._group.tell(found):
            if self._file is None:
                restore(state)

    def is_due(self) -> bool:
        return self._file is not None and self._file.is_due()

    def save(self, content: Callable[[], tuple[np.ndarray, dict[str, Any]]], is_last: bool) -> None:
        if self._file is not None:
            self._file.save(content, is_last)

    def amend(self, weights: np.ndarray) -> None:
        if self._file is not None:
            self._file.amend(weights)
