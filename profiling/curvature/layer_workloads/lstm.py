"""An LSTM of 128 units between 32 inputs and 32 outputs, on 256 sequences of 100 steps."""

from functools import partial
from typing import Any

import numpy as np

import hessianfree as hf
from hessianfree import nn
from profiling.curvature.layer_workloads import LayerProblem

FEATURES, UNITS = 32, 128
TINY = {"batch": 2, "steps": 3}


def problem(batch: int = 256, steps: int = 100) -> LayerProblem:
    """The net, beside JAX's scan of it: plain, and unrolled."""
    net = hf.RNNet([nn.Input(FEATURES), nn.LSTM(UNITS), nn.Dense(FEATURES)], rng=0)
    inputs = np.random.default_rng(0).standard_normal((batch, steps, FEATURES), np.float32)
    time_major = np.ascontiguousarray(inputs.swapaxes(0, 1))
    unrolls = {"jax": 1, "jax-unrolled": 10}
    forms = {name: (partial(in_jax, unroll), time_major) for name, unroll in unrolls.items()}
    return LayerProblem(net, inputs, forms)


def in_jax(unroll: int, parts: list[Any], x: Any) -> Any:
    """Only the recurrent product is inside the scan."""
    import jax
    import jax.numpy as jnp

    w_in, b_in, w_out, b_out, w_loop, b_loop = parts

    def step(last: Any, drive: Any) -> Any:
        output, memory = last
        i, f, g, o = jnp.split(drive + output @ w_loop, 4, axis=1)
        memory = jax.nn.sigmoid(f) * memory + jax.nn.sigmoid(i) * jnp.tanh(g)
        output = jax.nn.sigmoid(o) * jnp.tanh(memory)
        return (output, memory), output

    zeros = jnp.zeros((x.shape[1], len(w_loop)), x.dtype)
    drives = x @ w_in + (b_in + b_loop)
    return jax.lax.scan(step, (zeros, zeros), drives, unroll=unroll)[1] @ w_out + b_out
