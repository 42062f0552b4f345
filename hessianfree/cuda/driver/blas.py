"""Matrix products through cuBLAS."""

from functools import cache
from typing import Any

import numpy as np

from hessianfree.backend import Precision
from hessianfree.cuda.driver import libraries
from hessianfree.cuda.driver.array import BFLOAT16, DeviceArray

#: cuBLAS takes sizes as 32-bit integers.
MAX_SIZE = 2**31 - 1

# Values of cudaDataType, cublasComputeType_t and cublasGemmAlgo_t.
_DATA_TYPE = {np.dtype(code): value for code, value in zip("fdeFD", (0, 1, 2, 4, 5), strict=True)}
_DATA_TYPE[BFLOAT16] = 14
_COMPUTE_SINGLE, _COMPUTE_DOUBLE = 68, 70
_COMPUTE_TYPE = {Precision.BF16: 68, Precision.TF32: 77}
_DEFAULT_ALGORITHM = -1
_ZERO_AND_ONE = np.array([0, 1], np.float32)


def can_describe(matrix: DeviceArray) -> bool:
    """Whether cuBLAS's integers hold its sizes. scikit-cuda would cut them short unnoticed."""
    return max(*matrix.padded_shape, matrix.stride) <= MAX_SIZE


class Cublas:
    """A cuBLAS handle."""

    def __init__(self) -> None:
        try:
            self._classic, self._recent = libraries.cublas()
            self._handle = self._classic.cublasCreate()
        except Exception as error:
            # scikit-cuda's errors have no words, and are known by name as its import raises them.
            status = type(error).__name__
            if status == "cublasAllocFailed":
                raise libraries.no_room_for("cuBLAS") from None
            if status.startswith("cublas"):
                raise RuntimeError(f"it failed to start, with {status}") from None
            raise
        self._workspace: DeviceArray | None = None

    def version(self) -> str:
        """The library's."""
        major, rest = divmod(self._recent.get_version(self._handle), 10000)
        return "{}.{}.{}".format(major, *divmod(rest, 100))

    def use(self, stream: Any, workspace: DeviceArray) -> None:
        """Send the next products to a stream, which has `workspace` to itself."""
        if workspace is not self._workspace:
            self._classic.cublasSetStream(self._handle, stream.handle)
            # After the stream, because setting that resets the workspace.
            self._recent.set_workspace(self._handle, workspace.pointer, workspace.size)
            self._workspace = workspace

    def gemm(
        self,
        a: DeviceArray,
        b: DeviceArray,
        out: DeviceArray,
        increment: bool,
        precision: Precision,
    ) -> None:
        """``out = a @ b``, or ``+=``. cuBLAS works by columns, so it is asked for ``bᵀ aᵀ``."""
        if precision is Precision.FULL:
            single = a.dtype == np.float32
            gemm = self._classic.cublasSgemm if single else self._classic.cublasDgemm
            gemm(
                self._handle,
                *("t" if x.transposed else "n" for x in (b, a)),
                *(out.shape[1], out.shape[0], a.shape[1]),
                *(1.0, b.pointer, b.stride, a.pointer, a.stride),
                *(float(increment), out.pointer, out.stride),
            )
            return
        # The fast tensor-core kernels want aligned sizes, and the zeroed padding adds nothing.
        m = min(a.padded_shape[0], out.padded_shape[0])
        n = min(b.padded_shape[1], out.padded_shape[1])
        k = min(a.padded_shape[1], b.padded_shape[0])
        zero, one = _ZERO_AND_ONE[0:].ctypes.data, _ZERO_AND_ONE[1:].ctypes.data
        self._recent.gemm_ex(
            self._handle,
            *(int(b.transposed), int(a.transposed), n, m, k),
            *(one, *_describe(b), *_describe(a)),
            *(one if increment else zero, *_describe(out)),
            *(_COMPUTE_TYPE[precision], _DEFAULT_ALGORITHM),
        )

    def gemm_stack(
        self, a: DeviceArray, b: DeviceArray, out: DeviceArray, count: int, spacings: list[int]
    ) -> None:
        """`count` products at full precision, of matrices that lie `spacings` elements apart."""
        single = out.dtype in (np.float16, np.float32, np.complex64)
        zero, one, _ = _zero_and_one(out.dtype)
        self._recent.gemm_strided_batched_ex(
            self._handle,
            *(int(b.transposed), int(a.transposed), out.shape[1], out.shape[0], a.shape[1]),
            *(one, *_describe(b), spacings[1], *_describe(a), spacings[0]),
            *(zero, *_describe(out), spacings[2], count),
            *(_COMPUTE_SINGLE if single else _COMPUTE_DOUBLE, _DEFAULT_ALGORITHM),
        )


@cache
def _zero_and_one(dtype: np.dtype) -> tuple[int, int, np.ndarray]:
    """Their addresses, in the type that scales products of `dtype`, and what holds them."""
    both = np.array([0, 1], np.promote_types(dtype, np.float32))
    return both[0:].ctypes.data, both[1:].ctypes.data, both


def _describe(matrix: DeviceArray) -> tuple[int, int, int]:
    return matrix.pointer, _DATA_TYPE[matrix.dtype], matrix.stride
