"""A dense layer, ``activation(x @ weights + bias)``, forward and backward.

As in the nets, each row of `x` is an example, and `weights` has shape ``(n_in, n_out)``. `grad` is
the gradient for ``x @ weights + bias``; `relu_backward` and `sigmoid_backward` give it.
"""

from typing import Any

import numpy as np

from hessianfree.cuda.tensor import Tensor
from hessianfree.gpu.ops import pointwise
from hessianfree.gpu.ops.matrices import product
from hessianfree.gpu.ops.reductions import fold
from hessianfree.gpu.toolbox.call import Call
from hessianfree.support.fair_lock import gpu_lock

_ACTIVATIONS = {
    None: ("add", pointwise.like(np.add)),
    "relu": ("biased_relu", pointwise.real),
    "sigmoid": ("biased_sigmoid", pointwise.floating),
}


@gpu_lock
def dense(
    x: Any,
    weights: Any,
    bias: Any = None,
    activation: str | None = None,
    out: Any = None,
    *,
    stream: Any = None,
) -> Any:
    """``activation(x @ weights + bias)``.

    Parameters
    ----------
    x : array on the GPU of shape (..., n_in)
    weights : array on the GPU of shape (n_in, n_out)
    bias : array on the GPU of shape (n_out,), or anything else that broadcasts, optional
    activation : {None, "relu", "sigmoid"}
    out : array on the GPU, optional
    stream : stream, optional

    Returns
    -------
    GPUArray of shape (..., n_out)
    """
    if activation not in list(_ACTIVATIONS):
        raise ValueError(f'activation must be None, "relu" or "sigmoid", not {activation!r}')
    with Call.on(stream) as call:
        factors = {"x": call.take_array("x", x), "weights": call.take_array("weights", weights)}
        if bias is None and activation is None:
            return product(call, factors, out).result
        linear = product(call, factors)
        terms = {"product": linear, "bias": False if bias is None else bias}
        return pointwise.apply(call, *_ACTIVATIONS[activation], terms, out, spare=linear).result


@gpu_lock
def dense_grad_input(weights: Any, grad: Any, out: Any = None, *, stream: Any = None) -> Any:
    """``grad @ weights.T``."""
    with Call.on(stream) as call:
        weights = call.take_array("weights", weights)
        if len(weights.shape) != 2:
            raise ValueError(f"weights must be a matrix, not of shape {weights.shape}")
        factors = {"grad": call.take_array("grad", grad), "weights.T": weights.arranged(1, 0)}
        return product(call, factors, out).result


@gpu_lock
def dense_grad_weights(x: Any, grad: Any, out: Any = None, *, stream: Any = None) -> Any:
    """``x.T @ grad``, which sums over the rows."""
    with Call.on(stream) as call:
        return _grad_weights(call, _rows(call, "x", x), _rows(call, "grad", grad), out).result


@gpu_lock
def dense_grad_bias(grad: Any, out: Any = None, *, stream: Any = None) -> Any:
    """The sum of the rows of `grad`."""
    with Call.on(stream) as call:
        return fold(call, "sum", _rows(call, "grad", grad), 0, out=out).result


@gpu_lock
def step_weights(
    weights: Any, x: Any, grad: Any, rate: Any, out: Any = None, *, stream: Any = None
) -> Any:
    """``weights - rate * x.T @ grad / rows``: a step down the examples' mean gradient."""
    with Call.on(stream) as call:
        grad = _rows(call, "grad", grad)
        total = _grad_weights(call, _rows(call, "x", x), grad)
        return _step(call, "weights", weights, total, rate, grad.shape[0], out)


@gpu_lock
def step_bias(bias: Any, grad: Any, rate: Any, out: Any = None, *, stream: Any = None) -> Any:
    """``bias - rate * grad.mean(axis=0)``."""
    with Call.on(stream) as call:
        grad, bias = _rows(call, "grad", grad), call.take_array("bias", bias)
        total = fold(call, "sum", grad, 0, keepdims=len(bias.shape) == 2)
        return _step(call, "bias", bias, total, rate, grad.shape[0], out)


def _rows(call: Call, name: str, value: Any) -> Tensor:
    array = call.take_array(name, value)
    if len(array.shape) not in (1, 2):
        raise ValueError(f"{name} must be a matrix or a single row, not of shape {array.shape}")
    return array.arranged(None, 0) if len(array.shape) == 1 else array


def _grad_weights(call: Call, x: Tensor, grad: Tensor, out: Any = None) -> Tensor:
    return product(call, {"x.T": x.arranged(1, 0), "grad": grad}, out)


def _step(call: Call, name: str, start: Any, total: Tensor, rate: Any, rows: int, out: Any) -> Any:
    start = call.take_array(name, start)
    if start.shape != total.shape:
        raise ValueError(
            f"{name} must have shape {total.shape}, like its gradient, not {start.shape}"
        )
    if not rows:
        raise ValueError("grad has no rows to average over")
    terms = {name: start, "total": total, "rate": rate, "share": 1 / rows}
    return pointwise.apply(call, "descend", pointwise.like(np.add), terms, out, spare=total).result
