"""How threads share a net: one call at a time, and one run.

A thread takes a net's lock before the GPU's. A run keeps both, but for the moments between its
updates and in its callback, when other threads may read the net and may not change it.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from hessianfree.support.fair_lock import FairLock, gpu_lock

# By the ids of threads, the lock that each waits for.
_awaited: dict[int, "NetLock"] = {}
# By the ids of objects: the lock of the nets that share each, and the thread that trains with it.
_shared: weakref.WeakValueDictionary[int, "NetLock"] = weakref.WeakValueDictionary()
_trainers: dict[int, int] = {}
_bookkeeping = threading.RLock()


class NetLock(FairLock):
    """The lock of a net, and of those that share state with it."""

    @classmethod
    def of(cls, stateful: Iterable[object]) -> "NetLock":
        """A new lock, unless another net has one of these objects too."""
        keys = list(map(id, stateful))
        with _bookkeeping:
            lock = next(filter(None, map(_shared.get, keys)), None) or cls()
            _shared.update(dict.fromkeys(keys, lock))
        return lock

    @contextmanager
    def passed_on(self) -> Iterator[None]:
        """Let other threads have the net and the GPU inside."""
        with gpu_lock.passed_on(), super().passed_on():
            yield

    def let_others_go(self) -> None:
        super().let_others_go()
        gpu_lock.let_others_go()

    def _acquire(self) -> None:
        thread = threading.get_ident()
        if not self._next_in_line.locked() and self._lock.acquire(blocking=False):
            self._holder = thread
            return
        # A user's loss or nonlinearity may call another net, so this thread may hold other locks.
        _awaited[thread] = self
        try:
            if self._waits_for(thread) and self._waits_for(thread):  # holders may move meanwhile
                raise RuntimeError(
                    "two nets call each other from different threads, so each would wait for the "
                    "other: train them in one thread, or give each a copy.deepcopy of the other"
                )
            with gpu_lock.passed_on():
                super()._acquire()
                del _awaited[thread]
        finally:
            _awaited.pop(thread, None)

    def _waits_for(self, thread: int) -> bool:
        """Whether its holder waits, perhaps through others, for a lock that `thread` holds."""
        lock: NetLock | None = self
        for _ in range(len(_awaited)):
            holder = lock._holder if lock else None
            if holder is None or holder == thread:
                return holder == thread
            lock = _awaited.get(holder)
        return False


@contextmanager
def reserved(parts: dict[str, object]) -> Iterator[None]:
    """Mark what a run changes as this thread's inside; refuse what another run has, by its name."""
    with ExitStack() as stack:
        with _bookkeeping:
            for name, part in parts.items():
                if id(part) in _trainers:
                    raise RuntimeError(
                        f"{name} is in a run that has not ended: wait for that, or train a "
                        "copy.deepcopy of the net, with an optimizer of its own"
                    )
                stack.callback(_trainers.pop, id(part), None)
                _trainers[id(part)] = threading.get_ident()
        yield


def is_trained_elsewhere(part: object) -> bool:
    """Whether a run in another thread has `reserved` it."""
    return _trainers.get(id(part)) not in (None, threading.get_ident())


def require_idle(part: object, action: str) -> None:
    """Refuse what would disturb a run in another thread."""
    if is_trained_elsewhere(part):
        raise RuntimeError(
            f"cannot {action} while another thread trains with it: do that in the run's callback, "
            "after the run, or on a copy.deepcopy of the net"
        )
