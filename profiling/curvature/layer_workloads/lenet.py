"""LeNet-5 with tanh units and max pooling, on 1,024 images of 28 by 28 pixels."""

from functools import partial
from typing import Any

import numpy as np

import hessianfree as hf
from hessianfree import nn
from profiling.curvature.layer_workloads import LayerProblem

LAYERS = [
    nn.Input(1, 28, 28),
    nn.Conv(6, 5, "tanh", padding=2),
    nn.MaxPool(2),
    nn.Conv(16, 5, "tanh"),
    nn.MaxPool(2),
    nn.Dense(120, "tanh"),
    nn.Dense(84, "tanh"),
    nn.Dense(10),
]
TINY = {"batch": 4}


def problem(batch: int = 1024) -> LayerProblem:
    """JAX has its channels last, for cuDNN, and pools in either of the two usual ways."""
    inputs = np.random.default_rng(0).random((batch, 1, 28, 28), np.float32)
    channels_last = inputs.transpose(0, 2, 3, 1)
    forms = {
        "jax": (partial(_in_jax, _pooled_by_window), channels_last),
        "jax-reshaped": (partial(_in_jax, _pooled_by_reshape), channels_last),
    }
    return LayerProblem(hf.FFNet(LAYERS, rng=0), inputs, forms)


def _in_jax(pooled: Any, parts: list[Any], x: Any) -> Any:
    from jax import lax
    from jax.numpy import tanh

    for matrix, bias, edge in zip(parts[0:4:2], parts[1:4:2], (2, 0), strict=True):
        filters, layouts = matrix.reshape(5, 5, -1, len(bias)), ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, filters, (1, 1), [(edge, edge)] * 2, None, None, layouts)
        x = pooled(tanh(x + bias))
    x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
    for matrix, bias in zip(parts[4:-2:2], parts[5:-2:2], strict=True):
        x = tanh(x @ matrix + bias)
    return x @ parts[-2] + parts[-1]


def _pooled_by_window(x: Any) -> Any:
    from jax import lax

    return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def _pooled_by_reshape(x: Any) -> Any:
    count, height, width, channels = x.shape
    return x.reshape(count, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))
