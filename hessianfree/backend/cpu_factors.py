"""The primitives of preconditioners in NumPy. ``cuda_src/factors.cu`` is the twin."""

from typing import Any

import numpy as np

from hessianfree.backend.factors import FactorPrimitives, InversePrimitives
from hessianfree.backend.vectors import Array


class PortableInverses(InversePrimitives):
    """Written in what NumPy and PyTorch share. The float64 numbers are on the host."""

    xp: Any = np

    def balance(self, left: Array, right: Array, numbers: np.ndarray, out: np.ndarray) -> None:
        xp, (weight, shift, least) = self.xp, numbers
        means = np.array([float(x[_diagonal(x)].mean(dtype=xp.float64)) for x in (left, right)])
        with np.errstate(all="ignore"):
            size = np.sqrt(means[0] / (weight * len(right)))
            scales = size / means
            usable = (means > 0).all() and (scales <= xp.finfo(left.dtype).max).all()
        if not usable:
            left[...] = right[...] = 0
        out[0::2] = scales if usable else 0
        out[1::2] = max(shift**0.5, least * size if usable else 0)

    def damp(self, stack: Array, numbers: Array, margin: float, out: Array) -> None:
        scale, shift = numbers.tolist()
        self.xp.multiply(stack, scale, out=out)
        out[_diagonal(out)] = out[_diagonal(out)] * (1 + margin) + shift

    def inverse_root(self, matrix: Array, out: Array) -> None:
        growth = float(self.xp.finfo(matrix.dtype).eps)
        while growth < 1:
            try:
                self._invert_triangle(self.xp.linalg.cholesky(matrix), out)
                return
            except self.xp.linalg.LinAlgError:
                growth *= 30
                matrix[_diagonal(matrix)] *= 1 + growth
        out[...] = 0

    def _invert_triangle(self, lower: Array, out: Array) -> None:
        """By halves. SciPy's routine brings its own BLAS, whose threads would fight NumPy's."""
        half = len(lower) // 2
        if half <= 16:
            out[...] = np.linalg.inv(lower.T).T  # of an upper triangle, so that no rows are swapped
            return
        self._invert_triangle(lower[:half, :half], out[:half, :half])
        self._invert_triangle(lower[half:, half:], out[half:, half:])
        out[half:, :half] = -out[half:, half:] @ (lower[half:, :half] @ out[:half, :half])


class NumpyFactors(PortableInverses, FactorPrimitives):
    """The reference for the other backends."""

    def power(self, x: np.ndarray, shift: float, exponent: float, out: np.ndarray) -> None:
        base = x + float(shift)
        positive = base > 0
        out[...] = np.where(positive, base, 1) ** exponent * positive

    def random_signs(self, seed: int, out: np.ndarray) -> None:
        bits = np.arange(out.size, dtype=np.uint32) * np.uint32(0x9E3779B1) + np.uint32(seed)
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        out[...] = (bits.view(np.int32) >> 31 | 1).reshape(out.shape)

    def weigh_rows(self, a: np.ndarray, by: np.ndarray) -> None:
        a *= np.sqrt(np.vecdot(by, by))[:, None]

    def outer_rows(self, a: np.ndarray, b: np.ndarray, count: int, out: np.ndarray) -> None:
        examples = len(out)
        squares = out.reshape(examples, a.shape[1], b.shape[1])
        if len(a) <= count:
            np.einsum("ij,ik->ijk", a[:examples], b[:examples], out=squares)
        else:
            rows = np.arange(examples)[:, None] + np.arange(0, len(a), count)
            np.matmul(a[rows].swapaxes(1, 2), b[rows], out=squares)


def _diagonal(stack: Array) -> tuple[np.ndarray, np.ndarray]:
    rows = np.arange(len(stack))
    return rows, rows % stack.shape[1]
