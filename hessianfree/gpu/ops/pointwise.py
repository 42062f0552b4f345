"""Operations element by element. Their formulas are in ``cuda_src/toolbox/ops.cuh``.

The activations and their backward forms write ``alpha * result + beta * out``.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from hessianfree.cuda.tensor import Tensor, broadcast_shape
from hessianfree.gpu.ops.rules import checked_scales, common_type, output, working_type
from hessianfree.gpu.toolbox import ElementwiseKernel
from hessianfree.gpu.toolbox.call import Call
from hessianfree.gpu.toolbox.compiling import text_of
from hessianfree.gpu.toolbox.parameters import C_TYPES, cast, supported
from hessianfree.support.fair_lock import gpu_lock

#: Gives the type of a result, from the common type of the operands.
Rule = Callable[[np.dtype], np.dtype]
_UNSCALED = (1, 0)


def add(x1: Any, x2: Any, out: Any = None, *, stream: Any = None) -> Any:
    """``x1 + x2``."""
    return _called("add", like(np.add), {"x1": x1, "x2": x2}, out, stream)


def subtract(x1: Any, x2: Any, out: Any = None, *, stream: Any = None) -> Any:
    """``x1 - x2``."""
    return _called("subtract", like(np.subtract), {"x1": x1, "x2": x2}, out, stream)


def multiply(x1: Any, x2: Any, out: Any = None, *, stream: Any = None) -> Any:
    """``x1 * x2``."""
    return _called("multiply", like(np.multiply), {"x1": x1, "x2": x2}, out, stream)


def divide(x1: Any, x2: Any, out: Any = None, *, stream: Any = None) -> Any:
    """``x1 / x2``, which is float64 for integers."""
    return _called("divide", like(np.divide), {"x1": x1, "x2": x2}, out, stream)


def log(x: Any, out: Any = None, *, base: Any = None, stream: Any = None) -> Any:
    """The logarithm: the natural one, unless a `base` is given."""
    if base is not None:
        return _called("logn", like(np.log), {"base": base, "x": x}, out, stream)
    return _called("natural_log", like(np.log), {"x": x}, out, stream)


def logn(n: Any, x: Any, out: Any = None, *, stream: Any = None) -> Any:
    """The logarithm of `x` to the base `n`. Real arguments give a real result."""
    return _called("logn", like(np.log), {"n": n, "x": x}, out, stream)


def relu(x: Any, out: Any = None, *, alpha: float = 1, beta: float = 0, stream: Any = None) -> Any:
    """``max(x, 0)``."""
    return _called("relu", real, {"x": x}, out, stream, (alpha, beta))


def sigmoid(
    x: Any, out: Any = None, *, alpha: float = 1, beta: float = 0, stream: Any = None
) -> Any:
    """``1 / (1 + exp(-x))``."""
    return _called("sigmoid", floating, {"x": x}, out, stream, (alpha, beta))


def tanh(x: Any, out: Any = None, *, alpha: float = 1, beta: float = 0, stream: Any = None) -> Any:
    """The hyperbolic tangent."""
    return _called("hyperbolic_tangent", like(np.tanh), {"x": x}, out, stream, (alpha, beta))


def relu_derivative(x: Any, out: Any = None, *, stream: Any = None) -> Any:
    """1 where ``x > 0``, and else 0."""
    return _called("relu_derivative", real, {"x": x}, out, stream)


def sigmoid_derivative(x: Any, out: Any = None, *, stream: Any = None) -> Any:
    """The derivative of `sigmoid` at `x`."""
    return _called("sigmoid_derivative", floating, {"x": x}, out, stream)


def relu_backward(
    x: Any, grad: Any, out: Any = None, *, alpha: float = 1, beta: float = 0, stream: Any = None
) -> Any:
    """The gradient for the input `x` of `relu`, from `grad`, which is that for its output."""
    return _called("relu_backward", real, {"x": x, "grad": grad}, out, stream, (alpha, beta))


def sigmoid_backward(
    x: Any, grad: Any, out: Any = None, *, alpha: float = 1, beta: float = 0, stream: Any = None
) -> Any:
    """The gradient for the input `x` of `sigmoid`, from `grad`, which is that for its output."""
    return _called("sigmoid_backward", floating, {"x": x, "grad": grad}, out, stream, (alpha, beta))


def tanh_backward(
    x: Any, grad: Any, out: Any = None, *, alpha: float = 1, beta: float = 0, stream: Any = None
) -> Any:
    """The gradient for the input `x` of `tanh`, from `grad`, which is that for its output."""
    return _called("tanh_backward", floating, {"x": x, "grad": grad}, out, stream, (alpha, beta))


@cache
def like(ufunc: np.ufunc) -> Rule:
    """The rule of one of NumPy's functions."""
    return cache(lambda dtype: ufunc.resolve_dtypes((*[dtype] * ufunc.nin, None))[-1])


def real(dtype: np.dtype) -> np.dtype:
    """The rule that keeps any type but a complex one."""
    if dtype.kind == "c":
        raise TypeError(f"this operation takes real numbers, not {dtype}")
    return dtype


def floating(dtype: np.dtype) -> np.dtype:
    """The rule that also turns integers into floats."""
    return like(np.exp)(real(dtype))


def apply(
    call: Call,
    function: str,
    rule: Rule,
    operands: dict[str, Any],
    out: Any = None,
    scales: tuple[float, float] = _UNSCALED,
    spare: Tensor | None = None,
) -> Tensor:
    """Apply a function of ``ops.cuh``. The result may take the place of a `spare` array."""
    operands = {name: call.take(name, value) for name, value in operands.items()}
    shapes = {name: x.shape for name, x in operands.items() if isinstance(x, Tensor)}
    if not shapes and out is None:
        raise TypeError(f"{' or '.join(operands)} must be an array on the GPU, not a number")
    shape, dtype = broadcast_shape(shapes), rule(common_type(operands))
    if scales is not _UNSCALED and (scales := checked_scales(*scales, out)) != _UNSCALED:
        operands |= {"alpha": scales[0], "beta": scales[1]}
        dtype = np.result_type(dtype, 1.0)
        if out is not None:  # it is an operand too, and must keep its digits
            out = call.take_array("out", out, is_written=True)
            dtype = rule(np.promote_types(dtype, supported("out", out.dtype)))
    if out is None and spare is not None and (spare.shape, spare.dtype) == (shape, dtype):
        out = spare
    kernel = _kernel(function, tuple(operands), dtype)
    result = output(call, out, shape, dtype, may_grow=True)
    arguments = [x if name in shapes else cast(name, x, dtype) for name, x in operands.items()]
    if out is None:  # looking for overlaps would take a quarter of a small call's time
        kernel.launch(call, [*arguments, result])
    else:
        kernel.run(call, *arguments, result)
    return result


@gpu_lock
def _called(
    function: str,
    rule: Rule,
    operands: dict[str, Any],
    out: Any,
    stream: Any,
    scales: tuple[float, float] = _UNSCALED,
) -> Any:
    with Call.on(stream) as call:
        return apply(call, function, rule, operands, out, scales).result


@cache
def _kernel(function: str, names: tuple[str, ...], dtype: np.dtype) -> ElementwiseKernel:
    """It casts operands of any types as it reads them. Their names appear in its errors."""
    names = tuple("base" if name == "n" else name for name in names)  # kernels reserve n
    working = working_type(dtype)
    operands = ", ".join(f"({working}){name}" for name in names if name not in ("alpha", "beta"))
    value = f"ops::{function}<{working}>({operands})"
    if "beta" in names:
        value = f"ops::blend<{working}>(alpha, {value}, beta, out)"
    inputs = ", ".join(f"{letter} {name}" for letter, name in zip("ABCDEF", names, strict=False))
    operation = f"out = Z(({C_TYPES[dtype]}){value})"
    return ElementwiseKernel(inputs, "Z out", operation, function, text_of("ops.cuh"))
