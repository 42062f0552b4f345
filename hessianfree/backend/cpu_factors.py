"""The primitives of preconditioners in NumPy. ``cuda_src/factors.cu`` is the twin."""

import numpy as np

from hessianfree.backend.factors import FactorPrimitives


class NumpyFactors(FactorPrimitives):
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

    def balance(
        self, left: np.ndarray, right: np.ndarray, numbers: np.ndarray, out: np.ndarray
    ) -> None:
        weight, shift, least = numbers
        means = np.array([x[_diagonal(x)].mean(dtype=np.float64) for x in (left, right)])
        with np.errstate(all="ignore"):
            size = np.sqrt(means[0] / (weight * len(right)))
            scales = size / means
            usable = (means > 0).all() and np.isfinite(scales.astype(left.dtype)).all()
        if not usable:
            left.fill(0)
            right.fill(0)
        out[0::2] = scales if usable else 0
        out[1::2] = max(shift**0.5, least * size if usable else 0)

    def damp(self, stack: np.ndarray, numbers: np.ndarray, margin: float, out: np.ndarray) -> None:
        scale, shift = numbers.tolist()
        np.multiply(stack, scale, out=out)
        out[_diagonal(out)] = out[_diagonal(out)] * (1 + margin) + shift

    def inverse_root(self, matrix: np.ndarray, out: np.ndarray) -> None:
        growth = float(np.finfo(matrix.dtype).eps)
        while growth < 1:
            try:
                _invert_triangle(np.linalg.cholesky(matrix), out)
                return
            except np.linalg.LinAlgError:
                growth *= 30
                matrix[_diagonal(matrix)] *= 1 + growth
        out.fill(0)


def _diagonal(stack: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = np.arange(len(stack))
    return rows, rows % stack.shape[1]


def _invert_triangle(lower: np.ndarray, out: np.ndarray) -> None:
    """By halves. SciPy's routine brings its own BLAS, whose threads would fight NumPy's."""
    half = len(lower) // 2
    if half <= 16:
        out[...] = np.linalg.inv(lower.T).T  # of an upper triangle, so that no rows are swapped
        return
    _invert_triangle(lower[:half, :half], out[:half, :half])
    _invert_triangle(lower[half:, half:], out[half:, half:])
    out[half:, :half] = -out[half:, half:] @ (lower[half:, :half] @ out[:half, :half])
