"""NumPy's rules for types and for ``out``, which all the operations follow."""

from typing import Any

import numpy as np

from hessianfree.cuda.tensor import Shape, Tensor
from hessianfree.gpu.toolbox.call import Call
from hessianfree.gpu.toolbox.parameters import C_TYPES, supported
from hessianfree.support.validation import number


def common_type(operands: dict[str, Any]) -> np.dtype:
    """The type that arrays and numbers promote to. Python's numbers adapt to the arrays."""
    typed = Tensor, np.generic
    return np.result_type(
        *[supported(name, x.dtype) if isinstance(x, typed) else x for name, x in operands.items()]
    )


def working_type(dtype: np.dtype) -> str:
    """The C++ type to compute a `dtype` in. Like NumPy, we round to float16 only at the end."""
    return "float" if dtype == np.float16 else C_TYPES[dtype]


def output(call: Call, out: Any, shape: Shape, dtype: np.dtype, may_grow: bool = False) -> Tensor:
    """`out`, checked, or else a new array. With `may_grow`, the result may broadcast to it."""
    if out is None:
        return call.empty(shape, dtype)
    out = call.take_array("out", out, is_written=True)
    if not np.can_cast(dtype, supported("out", out.dtype), "same_kind"):
        raise TypeError(f"out has dtype {out.dtype}, which cannot hold a result of {dtype}")
    if out.shape != shape and not (may_grow and _broadcasts_to(shape, out.shape)):
        raise ValueError(f"out must have shape {shape}, not {out.shape}")
    return out


def checked_scales(alpha: Any, beta: Any, out: Any) -> tuple[float, float]:
    """The factors of ``alpha * result + beta * out``."""
    alpha, beta = number("alpha", alpha), number("beta", beta)
    if beta and out is None:
        raise ValueError("beta needs an out to add to")
    return alpha, beta


def _broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(own in (1, wanted) for own, wanted in pairs)
