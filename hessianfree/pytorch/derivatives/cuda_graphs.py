"""Recording PyTorch's work as a CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TypeVar

import torch

Results = TypeVar("Results")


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
    with torch.cuda.device(device):
        stream, graph = _stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(stream):
                work()  # libraries may wait while they set themselves up for the stream
                with _waiting_refused():  # this fails far more cleanly than a capture does
                    work()
                results = _captured(graph, work)
        finally:
            torch.cuda.synchronize()

    def replay() -> Results:
        graph.replay()
        return results

    return replay


@cache
def _stream(index: int) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream(index)


def _captured(graph: torch.cuda.CUDAGraph, work: Callable[[], Results]) -> Results:
    was_collecting = gc.isenabled()
    gc.disable()  # to destroy an old graph would spoil the capture
    try:
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            return work()
        finally:
            graph.capture_end()
    except BaseException:
        # Only a capture that succeeds takes the random generator out of its capturing state.
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            (empty := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
        raise
    finally:
        if was_collecting:
            gc.enable()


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
