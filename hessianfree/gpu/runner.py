"""Running an operation over many samples, in chunks that fit a memory limit."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from hessianfree.cuda.driver.device import Stream, current_device
from hessianfree.cuda.driver.kernels import ceil_div
from hessianfree.cuda.driver.libraries import cuda
from hessianfree.cuda.tensor import ALIGNMENT, Shape, Tensor, c_strides
from hessianfree.gpu import ops
from hessianfree.gpu.toolbox import ReductionKernel
from hessianfree.gpu.toolbox.call import Call
from hessianfree.gpu.toolbox.elementwise import copied
from hessianfree.gpu.toolbox.samples import Samples
from hessianfree.support.fair_lock import gpu_lock
from hessianfree.support.validation import whole_number

# Larger chunks would gain nothing, and leave less of the copying to overlap.
_CHUNK_BYTES = 2**22
_AVERAGED = ("step_bias", "step_weights")
_ACCUMULATE = ReductionKernel("X x", "Z total", "x", "a + b", "total += a", 0, "accumulate")

Work = Callable[..., Any]


class BatchRunner:
    """Runs an operation over many samples, with a launch per chunk of them.

    A sample is the first arguments of the operation, as NumPy arrays and numbers. Each function of
    `hf.gpu.ops` is a method: ``runner.sum(axis=0)`` is ``runner.run(ops.sum, axis=0)``. But
    `step_weights` and `step_bias` take the `mean`, and the layers' operations are refused.

    Parameters
    ----------
    memory_limit : int
        The most bytes that inputs, intermediate values and results may take on the device. They
        are freed when a call returns. The library's own scratch for sums and cuBLAS is not counted.
    """

    def __init__(self, memory_limit: int = 2**28) -> None:
        self.memory_limit = whole_number("memory_limit", memory_limit, 1)
        self._samples = Samples()

    def append(self, *values: Any) -> None:
        """Add a copy of a sample, whose values must have the shapes of the first one's."""
        self._samples.append(values)

    def replace(self, samples: Iterable[Any]) -> None:
        """Drop all the samples for others. Each is a tuple of values, or a single value."""
        fresh = Samples()
        for sample in samples:
            fresh.append(_as_tuple(sample))
        self._samples = fresh

    def clear(self) -> None:
        """Drop all the samples. The next may have other shapes."""
        self._samples = Samples()

    def __len__(self) -> int:
        return self._samples.count

    def __setitem__(self, index: int, sample: Any) -> None:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no sample {index} among {len(self)}")
        self._samples.append(_as_tuple(sample), index % len(self))

    def __getattr__(self, name: str) -> Work:
        if name not in ops.__all__:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return partial(self.mean if name in _AVERAGED else self.run, getattr(ops, name))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *ops.__all__]

    @gpu_lock
    def run(self, operation: Work, /, *shared: Any, **options: Any) -> Any:
        """Return ``operation(*sample, *shared, **options)`` for every sample.

        Parameters
        ----------
        operation : callable
            A function of `hf.gpu.ops`, a kernel, or a function that only calls those. It is called
            for each chunk, with arrays that have the shapes of one sample.
        *shared, **options
            Numbers, arrays on the GPU and settings that all the samples share.

        Returns
        -------
        ndarray, or a tuple of them
            With an entry along the first axis for each sample.
        """
        if not len(self):
            return np.empty(0)
        return _Job(self._samples, _bound(operation, shared, options), False).run(self.memory_limit)

    @gpu_lock
    def mean(self, operation: Work, /, *shared: Any, **options: Any) -> Any:
        """The mean of `run` over the samples. It is summed on the device, in double precision."""
        if not len(self):
            raise ValueError("there are no samples to average over")
        return _Job(self._samples, _bound(operation, shared, options), True).run(self.memory_limit)


class _Chunk(Call):
    """A call on some samples at once, whose arrays lie one after another from an address on.

    Without any `room` it is a dry run, which launches nothing.
    """

    def __init__(self, samples: int, start: int = 0, room: int | None = None) -> None:
        super().__init__()
        self.samples, self.is_dry_run = samples, room is None
        self._next, self._end = start, math.inf if room is None else start + room
        #: The bytes that one sample has of each array.
        self.sizes: list[int] = []

    def empty(self, shape: Shape, dtype: np.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        tensor = Tensor(self._next, shape, c_strides(shape, dtype.itemsize), dtype, size)
        self._next += _room([size], self.samples)
        if self._next > self._end:
            raise ValueError("the operation must do the same each time that it is called")
        self.sizes.append(size)
        return tensor

    def inputs(self, stacks: list[np.ndarray]) -> list[Tensor]:
        """Room for the samples."""
        return [self.empty(stack.shape[1:], stack.dtype) for stack in stacks]

    def perform(self, work: Work, inputs: list[Tensor]) -> tuple[list[Tensor], bool]:
        """The results, each without gaps, and whether they came as a tuple."""
        with self.standing_in():
            returned = work(*inputs)
        results = [self.take_array("the operation's result", x) for x in _as_tuple(returned)]
        results = [x if x.spacing and x.is_contiguous else copied(self, x) for x in results]
        return results, isinstance(returned, tuple)


class _Job:
    """One operation over all the samples.

    Chunks alternate between two slots. A slot's copies run on a side stream and its launches on
    the main one, so one chunk is computed while the other travels.
    """

    def __init__(self, samples: Samples, work: Work, averages: bool) -> None:
        self._count, self._stacks, self._work = samples.count, samples.stacks(), work
        self._device = current_device()
        # A dry run shows the results' shapes, and all the memory that is needed.
        dry_run = _Chunk(samples=2)
        self._examples, self._is_tuple = dry_run.perform(work, dry_run.inputs(self._stacks))
        self._sizes, self._averages = dry_run.sizes, averages
        # For a mean there is just one entry, of totals.
        self._results = [
            np.empty((1, *x.shape), np.promote_types(x.dtype, np.float64))
            if averages
            else np.empty((self._count, *x.shape), x.dtype)
            for x in self._examples
        ]

    def run(self, limit: int) -> Any:
        fixed = _room([total.nbytes for total in self._results], 1) if self._averages else 0
        slots, per_chunk = self._division(limit, fixed)
        slot_bytes = _room(self._sizes, per_chunk)
        travelling = self._stacks if self._averages else self._stacks + self._results
        staged = _room([stack[0].nbytes for stack in travelling], per_chunk)
        staging = self._device.staging(slots * staged).reshape(slots, staged)
        memory = self._device.pool.allocate_alone(max(fixed + slots * slot_bytes, 1))
        streams = self._device.sides[:slots]
        try:
            totals = self._zeroed_totals(int(memory), fixed) if self._averages else []
            arrivals: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in streams]
            for index, first in enumerate(range(0, self._count, per_chunk)):
                slot, rows = index % slots, slice(first, min(first + per_chunk, self._count))
                _collect(streams[slot], arrivals[slot])
                start = int(memory) + fixed + slot * slot_bytes
                chunk = _Chunk(rows.stop - first, start, slot_bytes)
                pinned = _carved(staging[slot], [stack[rows] for stack in travelling])
                arrivals[slot] = self._start(chunk, streams[slot], rows, pinned, totals)
            for stream, arriving in zip(streams, arrivals, strict=True):
                _collect(stream, arriving)
            results = self._means(totals) if self._averages else self._results
        finally:  # after an error too, since the staging memory serves the next job
            for stream in (*streams, self._device.main):
                stream.raw.synchronize()
            memory.free()
        return tuple(results) if self._is_tuple else results[0]

    def _division(self, limit: int, fixed: int) -> tuple[int, int]:
        """How many slots there are, and how many samples each holds."""
        one = _room(self._sizes, 1)
        if fixed + one > limit:
            raise ValueError(
                f"one sample needs {fixed + one:,} bytes on the device with its results, which is "
                f"more than memory_limit={limit:,}"
            )
        slots = 2 if fixed + 2 * one <= limit and self._count > 1 else 1
        room = min((limit - fixed) // slots, _CHUNK_BYTES) - ALIGNMENT * len(self._sizes)
        per_chunk = min(max(room // max(sum(self._sizes), 1), 1), self._count)
        return 1 if per_chunk == self._count else slots, per_chunk

    def _start(
        self,
        chunk: _Chunk,
        stream: Stream,
        rows: slice,
        pinned: list[np.ndarray],
        totals: list[Tensor],
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Queue a chunk. Returns where each result belongs, and where it will arrive."""
        driver, inputs = cuda().driver, chunk.inputs(self._stacks)
        for stack, staged, tensor in zip(self._stacks, pinned, inputs, strict=False):
            if staged.size:
                staged[...] = stack[rows]
                driver.memcpy_htod_async(tensor.pointer, staged, stream.raw)
        chunk.stream.wait_for(stream)
        results, _ = chunk.perform(self._work, inputs)
        for x, total in zip(results, totals, strict=False):
            every = Tensor(x.pointer, (chunk.samples, *x.shape), (x.spacing, *x.strides), x.dtype)
            _ACCUMULATE.run(Call(), every, total, axis=0)
        stream.wait_for(chunk.stream)
        landings = pinned[len(inputs) :]
        for staged, tensor in zip(landings, results, strict=False):
            if staged.size:
                driver.memcpy_dtoh_async(staged, tensor.pointer, stream.raw)
        return [(all_[rows], each) for all_, each in zip(self._results, landings, strict=False)]

    def _zeroed_totals(self, start: int, size: int) -> list[Tensor]:
        cuda().driver.memset_d8_async(start, 0, size, self._device.main.raw)
        return _Chunk(1, start, size).inputs(self._results)

    def _means(self, totals: list[Tensor]) -> list[np.ndarray]:
        stream = self._device.main.raw
        for host, total in zip(self._results, totals, strict=True):
            if host.size:
                cuda().driver.memcpy_dtoh_async(host, total.pointer, stream)
        stream.synchronize()
        return [
            (host[0] / self._count).astype(np.result_type(example.dtype, 1.0))
            for host, example in zip(self._results, self._examples, strict=True)
        ]


def _bound(operation: Work, shared: tuple[Any, ...], options: dict[str, Any]) -> Work:
    if not callable(operation):
        raise TypeError(f"operation must be a function such as hf.gpu.ops.add, not {operation!r}")
    for name in options.keys() & {"out", "stream"}:
        raise TypeError(
            f"a runner takes no {name}=: it uses its own streams, and returns new arrays"
        )
    return lambda *sample: operation(*sample, *shared, **options)


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


def _room(sizes: list[int], samples: int) -> int:
    """The bytes for arrays that have those sizes per sample, and each start aligned."""
    return sum(ceil_div(size * samples, ALIGNMENT) * ALIGNMENT for size in sizes)


def _carved(memory: np.ndarray, examples: list[np.ndarray]) -> list[np.ndarray]:
    """Views of some bytes, with the shapes and types of the examples."""
    views, start = [], 0
    for example in examples:
        views.append(np.ndarray(example.shape, example.dtype, memory, start))
        start += _room([example.nbytes], 1)
    return views


def _collect(stream: Stream, arrivals: list[tuple[np.ndarray, np.ndarray]]) -> None:
    stream.raw.synchronize()
    for destination, staged in arrivals:
        destination[...] = staged
