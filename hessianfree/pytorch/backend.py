"""The backend whose vectors are tensors."""

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from hessianfree.backend import VectorBackend

NUMPY_TYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}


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
