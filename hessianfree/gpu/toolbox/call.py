"""One call of a kernel or an operation: its arguments, its stream, and memory for its results."""

import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np

from hessianfree.cuda.driver.device import device_under_lock
from hessianfree.cuda.driver.kernels import Grid
from hessianfree.cuda.driver.libraries import cuda
from hessianfree.cuda.tensor import Shape, Tensor, from_interface

# The driver's handle of the default stream, with which the main stream is always ordered.
_DEFAULT_STREAM = 1
_READY = (Tensor, bool, int, float, complex, np.number, np.bool_)


class Call:
    """Use it as ``with Call.on(stream) as call``, while you have the GPU's lock.

    Attributes
    ----------
    samples : int
        How many samples each `Tensor` stands for.
    """

    samples = 1
    is_dry_run = False
    _standing_in: ClassVar["Call | None"] = None

    def __init__(self, stream: Any = None) -> None:
        self.device = device_under_lock()
        self._foreign_streams: list[int] = []
        is_foreign = stream is not None and not isinstance(stream, cuda().driver.Stream)
        self.stream = self.device.stream_in_order(None if is_foreign else stream)
        if is_foreign:
            self._follow(_handle_of(stream))

    @staticmethod
    def on(stream: Any) -> "Call":
        """A new call, unless a `BatchRunner`'s stands in for it."""
        return Call._standing_in or Call(stream)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Make every call inside this one."""
        before, Call._standing_in = Call._standing_in, self
        try:
            yield
        finally:
            Call._standing_in = before

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        while self._foreign_streams:  # their owners may go on to read, write or free the arrays
            self.stream.hold_up(self._foreign_streams.pop())

    def take(self, name: str, value: Any) -> Any:
        """An argument as a `Tensor`, or as a number."""
        if isinstance(value, _READY):
            return value
        if isinstance(value, cuda().gpuarray.GPUArray):
            self.device.require_on_card(name, address := int(value.gpudata or 0))
            return Tensor(address, value.shape, value.strides, value.dtype, 0, value)
        if isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype.kind in "biufc":
            return value[()]
        return self._take_foreign(name, value, is_written=False)

    def take_array(self, name: str, value: Any, is_written: bool = False) -> Tensor:
        """An argument that has to be an array."""
        if isinstance(value, (Tensor, cuda().gpuarray.GPUArray)):
            return self.take(name, value)
        return self._take_foreign(name, value, is_written)

    def empty(self, shape: Shape, dtype: np.dtype) -> Tensor:
        """A new contiguous array, which is a ``GPUArray`` to users."""
        array = cuda().gpuarray.GPUArray(shape, dtype, self.stream.pool.allocate)
        return Tensor(int(array.gpudata or 0), shape, array.strides, dtype, 0, array)

    def launch(self, function: Any, grid: Grid, *arguments: bytes) -> None:
        """Queue a generated kernel."""
        if not self.is_dry_run:
            function.prepared_async_call(*grid, self.stream.raw, *arguments)

    def _take_foreign(self, name: str, value: Any, is_written: bool) -> Tensor:
        tensor, interface = from_interface(name, value)
        if is_written and interface["data"][1]:
            raise ValueError(f"{name} is read-only")
        self.device.require_on_card(name, tensor.pointer)
        if (stream := _stream_of(value, interface)) is not None:
            self._follow(stream)
        return tensor

    def _follow(self, stream: int) -> None:
        """Order this call after what another library's stream has been given, and before more."""
        stream = stream or _DEFAULT_STREAM
        is_ordered = stream == _DEFAULT_STREAM and self.stream is self.device.main
        if not is_ordered and stream not in (self.stream.raw.handle, *self._foreign_streams):
            self.stream.wait_for_foreign(stream)
            self._foreign_streams.append(stream)


def _stream_of(array: Any, interface: dict[str, Any]) -> int | None:
    """The stream on which an array's library works. PyTorch leaves it out of the interface."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return torch.cuda.current_stream(array.device).cuda_stream
    return interface.get("stream")


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return operator.index(stream.__cuda_stream__()[1])
    for attribute in ("ptr", "cuda_stream"):  # before that protocol, in CuPy and in PyTorch
        if hasattr(stream, attribute):
            return operator.index(getattr(stream, attribute))
    raise TypeError(f"stream must be a stream of PyCUDA, CuPy or PyTorch, or None, not {stream!r}")
