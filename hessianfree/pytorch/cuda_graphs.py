"""Recording PyTorch's work as a CUDA graph."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import TypeVar

import torch

Results = TypeVar("Results")
# For work that overlaps. There are few, since cuBLAS keeps a workspace for every stream.
_BRANCHES = 4
_LOCK = threading.RLock()  # all threads share the streams


def can_record(device: torch.device) -> bool:
    """Whether a device has such graphs."""
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def record(work: Callable[[], Results], device: torch.device) -> Callable[[], Results]:
    """A quicker way to repeat `work`. Every replay writes to the same results.

    Raises
    ------
    RuntimeError
        If the work waits for the device, or cannot be captured for another reason.
    """
    with _aside(device):
        # Libraries set themselves up for the stream. This also fails more cleanly than a capture.
        with _waiting_refused():
            work()
        graph, results = _captured(work)

    def replay() -> Results:
        graph.replay()
        return results

    return replay


class Recorder:
    """Graphs of work that changes its arrays, and so must run once for each call and no more.

    Attributes
    ----------
    failure : Exception or None
        Why a capture has failed. That work is then called each time, on the same device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._branches = device, 0
        self.failure: Exception | None = None

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """The first call runs `work`, and the second captures it. It must not wait."""
        graph, has_run = None, False

        def replay() -> None:
            nonlocal graph, has_run
            if has_run and not (graph or self.failure):
                try:
                    with _aside(self._device):
                        graph, _ = _captured(work)
                except RuntimeError as error:
                    self.failure = error.with_traceback(None)
            if graph:
                return graph.replay()
            with _aside(self._device):
                work()
            has_run = True

        return replay

    def branch(self) -> AbstractContextManager[object]:
        """The work inside overlaps with other branches, until `join`."""
        stream = _streams(self._device.index)[1 + self._branches % _BRANCHES]
        stream.wait_stream(torch.cuda.current_stream(self._device))
        self._branches += 1
        return torch.cuda.stream(stream)

    def join(self) -> None:
        """Make the work that follows wait for every branch."""
        for stream in _streams(self._device.index)[1 : 1 + self._branches]:
            torch.cuda.current_stream(self._device).wait_stream(stream)
        self._branches = 0


@contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """Work on the stream for captures, in turn with the present one, which may not be captured."""
    with _LOCK, torch.cuda.device(device):
        own, stream = torch.cuda.current_stream(), _streams(torch.cuda.current_device())[0]
        stream.wait_stream(own)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            own.wait_stream(stream)


@cache
def _streams(index: int) -> list[torch.cuda.Stream]:
    """A device's stream for captures, and then those for branches."""
    return [torch.cuda.Stream(index) for _ in range(1 + _BRANCHES)]


def _captured(work: Callable[[], Results]) -> tuple[torch.cuda.CUDAGraph, Results]:
    # In newer PyTorch the end of any graph frees cuBLAS's workspace for its stream, which others
    # may still use. After this one's, the capture allocates a workspace of its own.
    _capture_nothing()
    graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # to destroy an old graph would spoil the capture
    try:
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            return graph, work()
        finally:
            graph.capture_end()
    except BaseException:
        # Only a capture that succeeds takes the random generator out of its capturing state.
        with suppress(RuntimeError):
            _capture_nothing()
        raise
    finally:
        if was_collecting:
            gc.enable()


def _capture_nothing() -> None:
    with warnings.catch_warnings(action="ignore"):
        (empty := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
        empty.capture_end()


@contextmanager
def _waiting_refused() -> Iterator[None]:
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls it a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode(earlier)
