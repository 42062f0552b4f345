"""Stands in for `pycuda.driver`."""

import pickle
import threading
import weakref
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.emulator.machine import MEMSET, DriverError, Node, Queue, machine, memory

CUDA_DEBUGGING = False
Error = DriverError
device_attribute = SimpleNamespace(
    MULTIPROCESSOR_COUNT="multiprocessors", MAX_SHARED_MEMORY_PER_BLOCK_OPTIN="shared_bytes"
)
event_flags = SimpleNamespace(DISABLE_TIMING=2)


def init():
    pass


def get_driver_version():
    return 1000 * machine.driver[0] + 10 * machine.driver[1]


def start_profiler():
    machine.counts["profiler starts"] += 1


def stop_profiler():
    machine.counts["profiler stops"] += 1


class Device:
    def __init__(self, ordinal):
        assert 0 <= ordinal < machine.cards
        self._ordinal = ordinal

    @staticmethod
    def count():
        return machine.cards

    def __eq__(self, other):
        return self._ordinal == other._ordinal

    def pci_bus_id(self):
        return f"0000:{self._ordinal:02x}:00.0"

    def name(self):
        return "emulator"

    def compute_capability(self):
        return machine.capability

    def get_attribute(self, attribute):
        return getattr(machine, attribute)

    def retain_primary_context(self):
        return Context(handle=1, card=self._ordinal)

    def make_context(self):
        machine.counts["contexts"] += 1
        context = Context(handle=1 + machine.counts["contexts"], card=self._ordinal)
        context.push()
        return context


class Context:
    _thread = threading.local()

    def __init__(self, handle, card=0):
        self.handle, self._card = handle, card

    @classmethod
    def _stack(cls):
        return vars(cls._thread).setdefault("stack", [])

    @classmethod
    def get_current(cls):
        return cls._stack()[-1] if cls._stack() else None

    def push(self):
        self._stack().append(self)

    @classmethod
    def pop(cls):
        if cls._stack():
            cls._stack().pop()

    def detach(self):
        pass

    @classmethod
    def get_device(cls):
        return Device(getattr(cls.get_current(), "_card", 0))

    @staticmethod
    def synchronize():
        machine.finish()


class Stream(Queue):
    def __init__(self, flags=0):
        super().__init__()
        self.blocking = not flags
        self.handle = len(machine.streams) + 3  # 1 and 2 stand for default streams
        machine.streams[self.handle] = self

    def enqueue(self, work):
        if Context.get_current() is None:
            raise Error("no context is current in this thread")
        (self if machine.capture is None else machine.capture.queue_of(self)).submit(work)

    def synchronize(self):
        machine.counts["synchronizations"] += 1
        machine.finish([self])

    def wait_for_event(self, event):
        if machine.capture is not None:
            machine.capture.admit(self, event.queue, event.position)
        self.enqueue(partial(event.queue.run, event.position))


class Event:
    def __init__(self, flags=0):
        self.queue, self.position = Queue(), 0

    def record(self, stream):
        self.queue = stream if machine.capture is None else machine.capture.queue_of(stream)
        self.position = self.queue.submitted

    def synchronize(self):
        machine.refuse_in_capture("waiting for an event")
        self.queue.run(self.position)


def default_stream_barrier():
    """The default stream waits for every blocking one."""
    machine.finish([stream for stream in machine.streams.values() if stream.blocking])


class MemoryError(DriverError):
    pass


class LogicError(DriverError):
    pass


class CompileError(DriverError):
    def __init__(self, msg, command_line, stdout, stderr):
        super().__init__(f"{msg}:\n{stderr}")
        self.msg, self.stdout, self.stderr = msg, stdout, stderr


def module_from_buffer(cubin):
    machine.refuse_in_capture("loading a module")
    if not cubin or (cubin := pickle.loads(cubin)).toolkit[0] > machine.driver[0]:
        raise LogicError("cuModuleLoadDataEx failed: device kernel image is invalid - ")
    return cubin.load()


def pagelocked_empty(size, dtype):
    host = np.empty(size, dtype)
    machine.pinned.append(weakref.ref(host))
    return host


def mem_get_info():
    return max(0, machine.total_bytes - machine.allocated_bytes), machine.total_bytes


class DeviceAllocation:
    def __init__(self, size, pool=None):
        if machine.counts["allocations"] >= machine.most_allocations:
            raise MemoryError("out of memory")
        self.pointer, self._size, self._pool = machine.allocate(size), size, pool
        if card := Context.get_device()._ordinal:
            machine.off_first_card[self.pointer] = card
        machine.allocated_bytes += size
        machine.peak_bytes = max(machine.peak_bytes, machine.allocated_bytes)
        if pool:
            pool.active_bytes += size

    def __int__(self):
        return self.pointer

    def free(self):
        if hasattr(self, "pointer") and machine is not None:  # it is None as Python exits
            machine.freed.append(vars(self).pop("pointer"))
            machine.allocated_bytes -= self._size
            if self._pool:
                self._pool.take_back(self._size)

    __del__ = free


mem_alloc = DeviceAllocation


class DeviceMemoryPool:
    """It reuses no memory, and only keeps count as if it did."""

    def __init__(self):
        # Blocks come back from any thread and from the collector, so each use of `_held` is atomic.
        self.active_bytes, self._held = 0, []

    @property
    def managed_bytes(self):
        return self.active_bytes

    def allocate(self, size):
        with suppress(ValueError):
            self._held.remove(size)
        return DeviceAllocation(size, self)

    def take_back(self, size):
        machine.counts["aborts"] += not self._held and Context.get_current() is None
        self.active_bytes -= size
        self._held.append(size)

    def free_held(self):
        self._held.clear()
        machine.finish()


def memset_d8_async(pointer, value, count, stream):
    fill = partial(memory(pointer, count).fill, value)
    stream.enqueue(
        Node(MEMSET, fill, dst=pointer, value=value, width=count, height=1, elementSize=1)
    )


def memcpy_htod_async(pointer, host, stream):
    machine.refuse_in_capture("an upload")
    assert host.flags.c_contiguous
    machine.counts["uploaded bytes"] += host.nbytes
    pinned = (each() for each in machine.pinned)
    is_pinned = any(each is not None and np.may_share_memory(each, host) for each in pinned)
    machine.counts["pinned bytes"] += host.nbytes * is_pinned
    source = host.reshape(-1) if is_pinned else host.flatten()  # pinned memory is read late
    stream.enqueue(partial(np.copyto, memory(pointer, host.size, host.dtype), source))


def memcpy_dtod_async(target, source, size):
    default_stream_barrier()
    memory(target, size)[:] = memory(source, size)


def memcpy_dtoh_async(host, pointer, stream):
    machine.refuse_in_capture("a read-back")
    machine.counts["downloaded bytes"] += host.nbytes
    stream.enqueue(partial(np.copyto, host.reshape(-1), memory(pointer, host.size, host.dtype)))
