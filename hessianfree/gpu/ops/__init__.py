"""Operations on arrays on the GPU, with NumPy's names, and its rules for shapes and types.

Arguments are ``GPUArray``s, other arrays with a ``__cuda_array_interface__``, or numbers. Each
function returns a new C-contiguous ``GPUArray``, or else `out`, which may be or overlap an input.
With ``stream=None`` the work is ordered with the default stream.
"""

from hessianfree.gpu.ops.channels import (
    dropout,
    dropout_backward,
    log_softmax,
    log_softmax_backward,
    lrn,
    lrn_backward,
    softmax,
    softmax_backward,
)
from hessianfree.gpu.ops.convolutions import (
    conv2d,
    conv2d_grad_bias,
    conv2d_grad_filters,
    conv2d_grad_input,
    pool2d,
    pool2d_backward,
)
from hessianfree.gpu.ops.dense_layer import (
    dense,
    dense_grad_bias,
    dense_grad_input,
    dense_grad_weights,
    step_bias,
    step_weights,
)
from hessianfree.gpu.ops.matrices import matmul, transpose
from hessianfree.gpu.ops.pointwise import (
    add,
    divide,
    log,
    logn,
    multiply,
    relu,
    relu_backward,
    relu_derivative,
    sigmoid,
    sigmoid_backward,
    sigmoid_derivative,
    subtract,
    tanh,
    tanh_backward,
)
from hessianfree.gpu.ops.recurrences import recurrent, recurrent_backward
from hessianfree.gpu.ops.reductions import prod, sum

__all__ = [
    "add",
    "conv2d",
    "conv2d_grad_bias",
    "conv2d_grad_filters",
    "conv2d_grad_input",
    "dense",
    "dense_grad_bias",
    "dense_grad_input",
    "dense_grad_weights",
    "divide",
    "dropout",
    "dropout_backward",
    "log",
    "log_softmax",
    "log_softmax_backward",
    "logn",
    "lrn",
    "lrn_backward",
    "matmul",
    "multiply",
    "pool2d",
    "pool2d_backward",
    "prod",
    "recurrent",
    "recurrent_backward",
    "relu",
    "relu_backward",
    "relu_derivative",
    "sigmoid",
    "sigmoid_backward",
    "sigmoid_derivative",
    "softmax",
    "softmax_backward",
    "step_bias",
    "step_weights",
    "subtract",
    "sum",
    "tanh",
    "tanh_backward",
    "transpose",
]
