"""Doing work in other threads, on the guess that its result will be asked for."""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

# A fork just as a job starts a program keeps that program's pipes open, and the job from ending.
_PATIENCE_SECONDS = 60


@contextmanager
def meanwhile(work: Callable[[], object]) -> Iterator[None]:
    """Have another thread try, inside, what the caller will do anyway and then finds done."""

    def attempt() -> None:
        with suppress(Exception):
            work()

    thread = threading.Thread(target=attempt)
    with suppress(RuntimeError):  # the system may have no more threads
        thread.start()
    try:
        yield
    finally:
        if thread.is_alive():
            thread.join()


@dataclass
class _Job:
    result: Any = None
    done: threading.Event = field(default_factory=threading.Event)


class Ahead:
    """Jobs that nothing depends on: whoever asks for a result and gets none does the work itself.

    So no error is raised from here, and neither the end of the program nor the child of a fork
    waits for a job.
    """

    def __init__(self) -> None:
        self._forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def start(self, works: Mapping[Any, Callable[[], Any]], workers: int) -> None:
        """Queue those whose keys are new, for at most so many threads in all."""
        with self._lock:
            self._queue.extend(works.items())
            count = max(0, min(workers - self._threads, len(works)))
            self._threads += count
        with suppress(RuntimeError):  # the system may have no more threads
            for _ in range(count):
                threading.Thread(target=self._serve, name="hessianfree", daemon=True).start()

    def take(self, key: Hashable) -> Any:
        """A job's result, once it has ended; or None if it failed, or had not begun."""
        with self._lock:
            job, self._begun[key] = self._begun.get(key), None
        return job.result if job and job.done.wait(_PATIENCE_SECONDS) else None

    def _serve(self) -> None:
        while found := self._next():
            job, work = found
            try:
                job.result = work()
            except Exception:  # the rest would fail too, or Ctrl-C has stopped its program
                with self._lock:
                    self._queue.clear()
            finally:
                job.done.set()

    def _next(self) -> tuple[_Job, Callable[[], Any]] | None:
        with self._lock:
            while self._queue:
                key, work = self._queue.popleft()
                if key not in self._begun:
                    job = self._begun[key] = _Job()
                    return job, work
            self._threads -= 1
            return None

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[tuple[Hashable, Callable[[], Any]]] = deque()
        self._begun: dict[Hashable, _Job | None] = {}  # None once it is taken
        self._threads = 0
