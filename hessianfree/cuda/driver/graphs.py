"""Capturing work as a CUDA graph, which replays at about a microsecond per launch."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from hessianfree.cuda.driver.libraries import cuda, has_edge_data, succeeded
from hessianfree.cuda.driver.memsets import replace_memsets

_thread = threading.local()


#: Given an address and a count of bytes, work that clears them with one kernel; or None.
Clearing: TypeAlias = Callable[[int, int], Callable[[], None] | None]


def is_capturing() -> bool:
    """Whether this thread's launches go into a `Graph`."""
    return getattr(_thread, "capturing", False)


@contextmanager
def _capturing() -> Iterator[None]:
    """Note the capture, and collect no garbage: that could free device memory, which is illegal."""
    collecting = gc.isenabled()
    gc.disable()
    _thread.capturing = True
    try:
        yield
    finally:
        _thread.capturing = False
        if collecting:
            gc.enable()


class Graph:
    """The launches that `work` makes on `stream`, and on streams that branch from it."""

    def __init__(self, stream: Any, work: Callable[[], None], clearing: Clearing) -> None:
        bindings = cuda().bindings
        self._stream = stream

        def capture_clearing(address: int, count: int) -> Any:
            return (clear := clearing(address, count)) and self._capture(clear)

        graph = self._capture(work)
        try:
            if has_edge_data():  # cuda-bindings 13 can read and add edges in no other way
                replace_memsets(graph, capture_clearing)
            (self._executable,) = succeeded(bindings.cuGraphInstantiate(graph, 0))
        finally:
            bindings.cuGraphDestroy(graph)
        weakref.finalize(self, bindings.cuGraphExecDestroy, self._executable).atexit = False

    def launch(self) -> None:
        """Queue the work again."""
        succeeded(cuda().bindings.cuGraphLaunch(self._executable, self._stream.handle))

    @_capturing()
    def _capture(self, work: Callable[[], None]) -> Any:
        bindings, handle = cuda().bindings, self._stream.handle
        mode = bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        succeeded(bindings.cuStreamBeginCapture(handle, mode))
        try:
            work()
        except BaseException:
            status, graph = bindings.cuStreamEndCapture(handle)
            if not int(status):
                bindings.cuGraphDestroy(graph)
            raise
        (graph,) = succeeded(bindings.cuStreamEndCapture(handle))
        return graph


class Replay:
    """Runs `work` directly the first time, which compiles what it needs, and then as a graph."""

    def __init__(self, stream: Any, work: Callable[[], None], clearing: Clearing) -> None:
        self._stream, self._clearing = stream, clearing
        self._work = work  # it also keeps alive the arrays that the graph points at
        self._has_run = False
        self._graph: Graph | None = None

    def __call__(self) -> None:
        if getattr(_thread, "in_replay", False):  # part of a larger replay
            self._work()
        elif not self._has_run:
            self._run_whole()
            self._has_run = True
        else:
            self._graph = self._graph or Graph(self._stream, self._run_whole, self._clearing)
            self._graph.launch()

    def _run_whole(self) -> None:
        _thread.in_replay = True
        try:
            self._work()
        finally:
            _thread.in_replay = False
