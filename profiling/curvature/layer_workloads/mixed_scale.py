"""The mixed-scale dense net of Pelt and Sethian (2018): 100 layers, on four images of 256x256.

JAX gets the library's own method: one product mixes the channels for ten layers, and the shifts
come afterwards. It scans over rounds of the ten dilations, with all channels in one buffer, so that
only ten layers have to be compiled.
"""

from typing import Any

import numpy as np

import hessianfree as hf
from hessianfree import nn
from profiling.curvature.layer_workloads import LayerProblem

DILATIONS = range(1, 11)
TINY = {"depth": 10, "side": 12, "batch": 1}


def problem(depth: int = 100, side: int = 256, batch: int = 4) -> LayerProblem:
    """The depth is a multiple of the number of dilations."""
    layers = [nn.Input(1, side, side), nn.MixedScaleDense(depth, DILATIONS), nn.Conv(1, 1)]
    images = np.random.default_rng(0).standard_normal((batch, 1, side, side), np.float32)
    forms = {"jax": (_in_jax, images.transpose(1, 0, 2, 3))}
    return LayerProblem(hf.FFNet(layers, rng=0), images, forms)


def _in_jax(parts: list[Any], x: Any) -> Any:
    """The net, for images whose channels come first."""
    import jax
    import jax.numpy as jnp

    *hidden, mix, offset = parts
    width = -(-len(mix) // 8) * 8  # for tensor cores

    def widened(array: Any) -> Any:
        return jnp.pad(array, [(0, width - len(array))] + [(0, 0)] * (array.ndim - 1))

    filters = jnp.stack([widened(matrix.reshape(-1, 3, 3)) for matrix in hidden[::2]])
    biases = jnp.concatenate(hidden[1::2]).reshape(-1, len(DILATIONS))
    firsts = np.arange(1, len(mix), len(DILATIONS))
    channels, _ = jax.lax.scan(
        lambda channels, each: (_one_round(channels, *each), None),
        widened(x),
        (filters.reshape(*biases.shape, width, 3, 3), biases, firsts),
    )
    return jnp.tensordot(channels, widened(mix), (0, 0)) + offset


def _one_round(channels: Any, filters: Any, biases: Any, first: Any) -> Any:
    import jax
    import jax.numpy as jnp

    height, width = channels.shape[2:]
    mixes = jnp.tensordot(filters, channels, (1, 0))
    near = jax.lax.dynamic_slice_in_dim(filters, first, len(DILATIONS), 1)
    new: list[Any] = []
    for index, (apart, cells) in enumerate(zip(DILATIONS, jnp.unstack(mixes), strict=True)):
        if new:
            cells += jnp.tensordot(near[index, :index], jnp.stack(new), (0, 0))
        padded = jnp.pad(cells, 3 * [(0, 0)] + 2 * [(apart, apart)], "reflect")
        drive = sum(
            padded[y, x, :, y * apart : y * apart + height, x * apart : x * apart + width]
            for y, x in np.ndindex(3, 3)
        )
        new.append(jax.nn.relu(drive + biases[index]))
    return jax.lax.dynamic_update_slice_in_dim(channels, jnp.stack(new), first, 0)
