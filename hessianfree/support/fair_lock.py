"""The lock of the GPU, whose streams, scratch memory and cuBLAS handle all nets share."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class FairLock:
    """A re-entrant lock that a waiting thread gets before the one that has just let go."""

    def __init__(self) -> None:
        self._lock, self._next_in_line = threading.Lock(), threading.Lock()
        self._holder: int | None = None

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Hold the lock inside."""
        if self.is_mine():
            yield
            return
        try:
            self._acquire()
            yield
        finally:
            self._release()

    @contextmanager
    def passed_on(self) -> Iterator[None]:
        """Let other threads have the lock inside, if this one has it."""
        was_mine = self.is_mine()
        self._release()
        try:
            yield
        finally:
            if was_mine:
                self._acquire()

    def let_others_go(self) -> None:
        """Give a waiting thread the lock now."""
        if self._next_in_line.locked():
            with self.passed_on():
                pass

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        """Decorate a function that needs the lock."""

        @functools.wraps(function)
        def locked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            # Not `taken`, whose generator a small call would notice.
            if self.is_mine():
                return function(*args, **kwargs)
            try:
                self._acquire()
                return function(*args, **kwargs)
            finally:
                self._release()

        return locked

    def is_mine(self) -> bool:
        """Whether this thread has the lock."""
        return self._holder == threading.get_ident()

    def _acquire(self) -> None:
        with self._next_in_line:
            self._lock.acquire()
            self._holder = threading.get_ident()

    def _release(self) -> None:
        if self.is_mine():
            self._holder = None
            self._lock.release()


gpu_lock = FairLock()
