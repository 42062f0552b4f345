"""The backends whose arrays are tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from hessianfree.backend import Array, MatrixBackend, Precision, VectorBackend
from hessianfree.backend.cpu_factors import PortableInverses
from hessianfree.backend.cpu_whitening import NumpyWhitening
from hessianfree.pytorch.cuda_graphs import Recorder

NUMPY_TYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
# A smaller sum of products may have lost terms that underflow in float32.
_SURELY_IN_RANGE = 1e-24


class TorchBackend(VectorBackend):
    """Vectors on any device. The solvers' scalars stay on the host, which computes with them."""

    def __init__(self, dtype: torch.dtype, device: torch.device, is_scaled: bool = False) -> None:
        super().__init__(NUMPY_TYPES[dtype])
        if is_scaled:  # the loss may be in any units, like the weights
            self.residual_floor = 0
        self.tensor_type, self.device = dtype, device

    def vector(self, size: int, dtype: DTypeLike | None = None) -> Tensor | np.ndarray:
        if dtype is not None:  # only scalars are asked for by type
            return np.zeros(size, dtype)
        return torch.zeros(size, dtype=self.tensor_type, device=self.device)

    def upload(self, values: np.ndarray, out: np.ndarray) -> None:
        out[...] = values

    def download(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def is_known_set(self, flag: np.ndarray) -> bool:
        return bool(flag[0])

    def fill(self, out: Tensor, value: float) -> None:
        out.fill_(value)

    def copy(self, source: Tensor, out: Tensor) -> None:
        out.copy_(source)

    def combine(self, a: float, x: Tensor, b: float, y: Tensor, out: Tensor) -> None:
        # The argument `alpha` would refuse a number that overflows in float32.
        torch.add(x if a == 1 else x * float(a), y if b == 1 else y * float(b), out=out)

    def multiply(self, a: Tensor, b: Tensor, out: Tensor, increment: bool = False) -> None:
        if increment:
            out.addcmul_(a, b)
        else:
            torch.mul(a, b, out=out)

    def power(self, x: Tensor, shift: float, exponent: float, out: Tensor) -> None:
        base = x + shift
        out.copy_(torch.where(base > 0, base**exponent, 0))

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, increment: bool = False) -> None:
        out.addmm_(a, b, beta=int(increment))

    def dot(self, x: Tensor, y: Tensor, out: np.ndarray, increment: bool = False) -> None:
        out[0] = self.inner(x, y) + (out[0] if increment else 0)

    def inner(self, x: Tensor, y: Tensor) -> float:
        # Products of float32 entries overflow and underflow long before the entries do.
        return torch.dot(x.double().ravel(), y.double().ravel()).item()


class TorchMatrices(TorchBackend, PortableInverses, NumpyWhitening, MatrixBackend):
    """Matrices too. Their products are PyTorch's, because NumPy's threads would fight its own."""

    xp = torch

    def matrix(self, rows: int, cols: int, precision: Precision = Precision.FULL) -> Tensor:
        return torch.zeros(rows, cols, dtype=self.tensor_type, device=self.device)

    def to_device(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def upload(self, values: np.ndarray, out: Array) -> None:
        out[...] = torch.from_numpy(values) if isinstance(out, Tensor) else values

    def download(self, array: Array) -> np.ndarray:
        return (array.cpu().numpy() if isinstance(array, Tensor) else array).copy()

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        out: Tensor,
        increment: bool = False,
        precision: Precision = Precision.FULL,
    ) -> None:
        super().matmul(a, b, out, increment)

    def inner(self, x: Tensor, y: Tensor) -> float:
        result = torch.dot(x.ravel(), y.ravel()).item()
        return result if _SURELY_IN_RANGE < abs(result) < math.inf else super().inner(x, y)

    def _invert_triangle(self, lower: Tensor, out: Tensor) -> None:
        identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
        out.copy_(torch.linalg.solve_triangular(lower, identity, upper=False))


class QueuedMatrices(TorchMatrices):
    """For whitening on a GPU. Its scalars stay on the device, so that the host never waits."""

    runs_ahead = True

    def vector(self, size: int, dtype: DTypeLike | None = None) -> Tensor:
        kind = self.tensor_type if dtype is None else torch.float64
        return torch.zeros(size, dtype=kind, device=self.device)

    def dot(self, x: Tensor, y: Tensor, out: Array, increment: bool = False) -> None:
        wide = x.double().ravel()
        found = torch.dot(wide, wide if y is x else y.double().ravel())
        out[0] = found + out[0] if increment else found

    def _scalars(self, array: Tensor) -> Sequence[Tensor]:
        return array.clone().unbind()

    def _select(self, condition: Tensor, chosen: Any, otherwise: Any) -> Tensor:
        return torch.where(condition, chosen, otherwise)

    def _clear_unless(self, condition: Tensor, out: Tensor) -> None:
        out.masked_fill_(~condition, 0)


class RecordedMatrices(QueuedMatrices):
    """With CUDA graphs, without which each of its small operations would wait for the host."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self._recorder = Recorder(device)

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        return self._recorder.record(work)

    def branch(self) -> Any:
        return self._recorder.branch()

    def join(self) -> None:
        self._recorder.join()
