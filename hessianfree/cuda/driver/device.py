"""The owner of a CUDA context, its streams and events, the cuBLAS handle and the memory pool."""

import atexit
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hessianfree.cuda.driver import clusters, kernels, nvcc, sources
from hessianfree.cuda.driver.array import DeviceArray
from hessianfree.cuda.driver.blas import Cublas
from hessianfree.cuda.driver.kernels import PACK, WARP, Kernels
from hessianfree.cuda.driver.libraries import (
    INSTALL_EXTRA,
    GPUUnavailableError,
    cuda,
    pinned_empty,
    prepare_context_and_cublas,
    succeeded,
)
from hessianfree.cuda.driver.memory import Pool
from hessianfree.cuda.driver.uploads import Uploader
from hessianfree.support.cache import RecentlyUsed
from hessianfree.support.fair_lock import gpu_lock
from hessianfree.support.launchers import local_rank

_SIDE_STREAMS = 8
_BACKGROUND_STREAMS = 9
_MOST_GUESTS = 8
_BLOCKS_PER_MULTIPROCESSOR = 8
# cuBLAS's documentation recommends 32 MiB from Hopper on, and 4 MiB before.
LIGHT_WORKSPACE, _HOPPER_WORKSPACE = 4 << 20, 32 << 20


class Stream:
    """PyCUDA's `raw` stream, with an event and scratch memory that only its own work may use."""

    def __init__(
        self,
        device: "Device",
        raw: Any,
        workspace_bytes: int | None = None,
        allocate: Callable[[int], Any] | None = None,
    ) -> None:
        self.raw = raw
        self._device = device
        self._event = cuda().driver.Event(cuda().driver.event_flags.DISABLE_TIMING)
        self.partials_bytes = 8 * PACK * WARP * device.resident_blocks
        usual = _HOPPER_WORKSPACE if device.capability >= (9, 0) else LIGHT_WORKSPACE
        self.workspace_bytes = workspace_bytes or usual
        self._allocate = allocate or device.pool.allocate_alone

    @cached_property
    def pool(self) -> Pool:
        """Memory for results. A pool reuses it at once, so each stream needs its own."""
        return self._device.pool if self is self._device.main else Pool()

    @cached_property
    def partials(self) -> DeviceArray:
        """Room for the first stage of a sum."""
        return self._own_bytes(self.partials_bytes)

    @cached_property
    def blas_workspace(self) -> DeviceArray:
        """Room for cuBLAS."""
        return self._own_bytes(self.workspace_bytes)

    def wait_for(self, other: "Stream") -> None:
        """Make this stream's later work wait for all that `other` has been given so far."""
        other._event.record(other.raw)
        self.raw.wait_for_event(other._event)

    def wait_for_foreign(self, stream: int) -> None:
        """`wait_for` another library's stream, which is given by its handle."""
        self._order(stream, self.raw.handle)

    def hold_up(self, stream: int) -> None:
        """Make another library's stream wait for all that this stream has been given so far."""
        self._order(self.raw.handle, stream)

    def _order(self, first: int, second: int) -> None:
        bindings = cuda().bindings
        (event,) = succeeded(bindings.cuEventCreate(bindings.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        try:
            succeeded(bindings.cuEventRecord(event, first))
            succeeded(bindings.cuStreamWaitEvent(second, event, 0))
        finally:
            bindings.cuEventDestroy(event)

    def _own_bytes(self, count: int) -> DeviceArray:
        memory = self._allocate(count)
        return DeviceArray.contiguous(int(memory), (count,), np.dtype(np.uint8), memory)


class Device:
    """Everything that the library holds in one CUDA context.

    Attributes
    ----------
    main : Stream
        Where work goes by default. It is a blocking stream, and so is ordered with the default one.
    sides : list of Stream
        For work that may overlap with `main`'s.
    in_background : list
        Keeps alive the arrays of background work that nothing has waited for yet.
    generated : dict
        The toolbox's kernels, by their text.
    ordinal : int
        The card's number among the visible ones.
    resident_blocks : int
        About how many blocks fill the device.
    """

    def __init__(self, context: Any) -> None:
        driver = cuda().driver
        card = context.get_device()
        self._probe = nvcc.probe()
        self.context = context
        self.ordinal = next(i for i in range(driver.Device.count()) if driver.Device(i) == card)
        self.name: str = card.name()
        self.capability: tuple[int, int] = card.compute_capability()
        self.multiprocessors: int = card.get_attribute(driver.device_attribute.MULTIPROCESSOR_COUNT)
        self.resident_blocks: int = _BLOCKS_PER_MULTIPROCESSOR * self.multiprocessors
        self.kernels = Kernels(self.capability)
        self.pool = Pool()
        self.bounded_pools: weakref.WeakSet[Any] = weakref.WeakSet()
        self.main = Stream(self, driver.Stream())
        self.sides = [Stream(self, driver.Stream()) for _ in range(_SIDE_STREAMS)]
        self._guests: RecentlyUsed[Stream] = RecentlyUsed(_MOST_GUESTS)
        self._busy_guests: dict[Stream, None] = {}
        self._staging = np.empty(0, np.uint8)
        self.uploader = Uploader()
        self.in_background: list[object] = []
        self.generated: dict[str, Any] = {}

    @cached_property
    def largest_cluster(self) -> int:
        """The most blocks that a cluster can have."""
        return clusters.largest_cluster(self.context.get_device(), self._probe)

    @cached_property
    def background(self) -> list[Stream]:
        """A stream and its sides, for chains of small launches that outlast other work."""
        return [
            Stream(self, cuda().driver.Stream(), LIGHT_WORKSPACE)
            for _ in range(_BACKGROUND_STREAMS)
        ]

    @cached_property
    def copier(self) -> Stream:
        """The stream that brings data in."""
        return Stream(self, cuda().driver.Stream())

    @cached_property
    def cublas(self) -> Cublas | None:
        """The cuBLAS handle; or None, with one warning, if there can be none."""
        try:
            return Cublas()
        except (ImportError, OSError, RuntimeError) as error:
            warnings.warn(
                f"cuBLAS is not available ({error}), so matrices are multiplied with shared_dot, "
                f"which is slower. Install the CUDA Toolkit's cuBLAS, and {INSTALL_EXTRA}",
                RuntimeWarning,
                stacklevel=2,
            )
            return None

    def stream_of(self, raw: Any) -> Stream:
        """A caller's stream, with scratch memory; the main one for None."""
        if raw is None:
            return self.main
        if not isinstance(raw, cuda().driver.Stream):
            raise TypeError(f"stream must be a pycuda.driver.Stream or None, not {raw!r}")
        return self._guests.get(raw, lambda: Stream(self, raw))

    def stream_in_order(self, raw: Any) -> Stream:
        """`stream_of`, with the main stream ordered with callers' as the default stream is."""
        stream = self.stream_of(raw)
        if stream is not self.main:
            stream.wait_for(self.main)
            self._busy_guests[stream] = None
        while self._busy_guests and (stream is self.main or len(self._busy_guests) > _MOST_GUESTS):
            oldest = next(iter(self._busy_guests))  # not `stream`, whose work is yet to come
            del self._busy_guests[oldest]
            self.main.wait_for(oldest)
        return stream

    def require_on_card(self, name: str, address: int) -> None:
        """Refuse memory on another card.

        A kernel that read it would spoil the context for good; or, with peer access, would not
        wait for that card's work.
        """
        if not address:  # an empty array is on no card
            return
        bindings = cuda().bindings
        ordinal = bindings.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, card = bindings.cuPointerGetAttribute(ordinal, address)
        if not int(status) and card != self.ordinal:
            raise ValueError(
                f"{name} is on GPU {card}, but hessianfree works on GPU {self.ordinal}: move the "
                "array, or choose one card for all libraries with CUDA_VISIBLE_DEVICES"
            )

    def settled_pool(self) -> Pool:
        """`pool`, with the main stream behind callers', which may still read its memory."""
        return self.stream_in_order(None).pool

    def staging(self, size: int) -> np.ndarray:
        """Pinned host memory, for whoever has the lock. Pinning is slow, so it is kept."""
        if self._staging.size < size:
            self._staging = pinned_empty(size, np.uint8)
        return self._staging[:size]

    def release(self) -> None:
        """Give the driver the memory that is only kept for later."""
        self.context.synchronize()
        self.in_background.clear()
        self._staging = np.empty(0, np.uint8)
        self.uploader.release()
        for stream in (*self._guests.values(), self.main):
            stream.pool.release()
        for pool in self.bounded_pools:
            pool.release()

    def enter(self) -> None:
        """Make the context current in the calling thread."""
        if _is_current(self.context):
            return
        if (own := getattr(_thread, "pushed", None)) is not None:
            own.release()
        if not _is_current(self.context):
            _thread.pushed = _Pushed(self.context)


_devices: dict[int, Device] = {}
_thread = threading.local()


@gpu_lock
def current_device() -> Device:
    """The device of the current PyCUDA context; if there is none, of the primary context."""
    return device_under_lock()


def device_under_lock() -> Device:
    """`current_device`, for a caller that has the lock and no time to lose."""
    driver = cuda().driver
    context = driver.Context.get_current()
    if context is None:
        primary = driver.Device(_own_card()).retain_primary_context()
        # PyCUDA ties memory to the very object that was current, so every thread pushes that one.
        context = _devices[primary.handle].context if primary.handle in _devices else primary
        _thread.pushed = _Pushed(context)
    if context.handle not in _devices:
        _devices[context.handle] = Device(context)
    return _devices[context.handle]


@gpu_lock
def init_kernels() -> None:
    """Get the GPU ready: take a context, and compile the float32 kernels or load them from disk.

    It adopts the current PyCUDA context. If there is none it makes the primary context of device 0
    (under MPI, of the local rank's) current, which PyTorch and CuPy use too. Calling it is
    optional, and calling it again harmless.

    Raises
    ------
    GPUUnavailableError
        If a GPU, PyCUDA, cuda-bindings or nvcc is missing, or they do not go together.
    """
    expect([sources.CORE], np.dtype(np.float32))
    current_device().kernels.load_unit(sources.CORE, sources.FLOAT32)


def expect(units: Sequence[str], dtype: np.dtype) -> None:
    """Start all that a net with the kernels of some units would wait for, at once."""
    driver = cuda().driver
    context = driver.Context.get_current()
    card = driver.Device(_own_card()) if context is None else context.get_device()
    kernels.compile_ahead(units, dtype, card.compute_capability())
    if context is None and not _devices:
        prepare_context_and_cublas(_own_card())


@gpu_lock
def free_memory() -> None:
    """Give back the device memory that discarded nets held, so that other libraries can have it."""
    for device in sorted(_devices.values(), key=lambda each: _is_current(each.context)):
        device.enter()  # the current one last, so that it stays so
        device.release()


def is_available() -> bool:
    """Whether the GPU can be used. If it can, a context is current afterwards."""
    try:
        current_device()
    except GPUUnavailableError:
        return False
    return True


def _own_card() -> int:
    """The first, unless MPI has started several processes on this machine."""
    rank = local_rank()
    return rank and rank % cuda().driver.Device.count()


def _is_current(context: Any) -> bool:
    current = cuda().driver.Context.get_current()
    return current is not None and current.handle == context.handle


class _Pushed:
    """A context that the library pushed. PyCUDA aborts if one is left when its thread ends."""

    def __init__(self, context: Any) -> None:
        context.push()
        self._context = context
        self._thread = threading.get_ident()

    def release(self) -> None:
        """Pop it, unless someone has pushed another on top."""
        if self._context and self._thread == threading.get_ident() and _is_current(self._context):
            self._context.pop()
            self._context = None

    __del__ = release  # a thread's local values are dropped as it ends


@atexit.register
def _release_in_main_thread() -> None:
    if (own := getattr(_thread, "pushed", None)) is not None:
        own.release()
