"""The emulated device: its memory, its streams' queues, and counts of what it was asked."""

import ctypes
from collections import Counter, deque

import numpy as np

GUARD_BYTES = 256
GUARD, POISON = 0xFE, 0xFF  # bytes of 0xFF make NaN in every floating-point type


class DriverError(Exception):
    pass


class Machine:
    def __init__(self):
        self.capability = (9, 0)
        self.multiprocessors = 1
        self.largest_cluster = 8
        self.shared_bytes = 227 * 1024
        self.driver, self.toolkit = (12, 9), (12, 9)  # CUDA versions
        self.cards = 1
        self.off_first_card = {}  # the cards of allocations, by address
        self.shows_nodes = False  # which lets graphs be edited, and so slows them
        self.reversed = False
        self.counts = Counter()
        self.most_allocations = float("inf")  # then the memory is full
        self.total_bytes = 2**36  # only reported
        self.allocated_bytes = self.peak_bytes = 0
        self.computes = True  # or else kernels and products are skipped
        self.capture = None
        self.streams = {}
        self.blocks = {}
        self.freed = []
        self.pinned = []

    def allocate(self, size):
        self.refuse_in_capture("allocation")
        self.counts["allocations"] += 1
        raw = np.full(size + 3 * GUARD_BYTES, GUARD, np.uint8)
        start = GUARD_BYTES + -raw.ctypes.data % GUARD_BYTES
        raw[start : start + size] = POISON
        self.blocks[raw.ctypes.data + start] = raw, start, size
        return raw.ctypes.data + start

    def card_of(self, address):
        for start, card in self.off_first_card.items():
            if start <= address < start + self.blocks[start][2]:
                return card
        return 0

    def bytes_in_use(self):
        self.finish()
        return sum(size for _, _, size in self.blocks.values())

    def refuse_in_capture(self, what):
        if self.capture is not None:
            raise DriverError(f"{what} during a graph capture")

    def finish(self, streams=None):
        """Run what is queued on some streams, or on all."""
        self.refuse_in_capture("waiting for the device")
        for stream in list(self.streams.values()) if streams is None else streams:
            stream.run()
        if not any(stream.queue for stream in self.streams.values()):
            while self.freed:
                self.off_first_card.pop(address := self.freed.pop(), None)
                self.check_guards(self.blocks.pop(address))

    def check_guards(self, *blocks):
        for raw, start, size in blocks or list(self.blocks.values()):
            intact = (raw[:start] == GUARD).all() and (raw[start + size :] == GUARD).all()
            assert intact, f"a write outside an allocation of {size} bytes"


machine = Machine()


class Queue:
    """Work that runs only when something waits for it."""

    def __init__(self):
        self.queue = deque()
        self.submitted = self.completed = 0

    def submit(self, work):
        self.queue.append(work)
        self.submitted += 1

    def run(self, until=None):
        while self.completed < (self.submitted if until is None else until):
            self.completed += 1
            self.queue.popleft()()


KERNEL, MEMSET = 0, 2


class Node:
    """Queued work that a graph lists."""

    def __init__(self, kind, work, **parameters):
        vars(self).update(parameters, kind=kind, work=work)

    def __call__(self):
        self.work()

    def __int__(self):
        return id(self)


def memory(pointer, count, dtype=np.uint8):
    """Device memory as a NumPy vector."""
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(int(pointer)), dtype)
