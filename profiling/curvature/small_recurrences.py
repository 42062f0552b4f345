"""Time a CG iteration of small recurrent nets on one CPU thread, beside jitted JAX.

JAX has the whole solve under ``jit``, and the faster of a plain scan and one unrolled 10 times.
"""

import argparse
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import hessianfree as hf
from hessianfree import nn
from profiling.curvature.contestants import Contestant, library
from profiling.curvature.layer_workloads import LayerProblem, lstm
from profiling.curvature.workloads import ITERATIONS
from profiling.support.measuring import report

NETS = [
    "Recurrent-8:1x87000",
    "Recurrent-4:1x5000",
    "Recurrent-32:1x5000",
    "Recurrent-8:30x300",
    "Recurrent-16:64x50",
    "Recurrent-32:200x30",
    "LSTM-8:1x5000",
    "LSTM-16:50x50",
    "GRU-8:1x5000",
    "GRU-16:50x50",
]


def _recurrent(unroll: int, parts: list[Any], x: Any) -> Any:
    import jax
    import jax.numpy as jnp

    w_in, b_in, w_out, b_out, w_loop, b_first = parts

    def step(last: Any, drive: Any) -> Any:
        output = jnp.tanh(drive + last @ w_loop)
        return output, output

    drives = (x @ w_in + b_in).at[0].add(b_first)
    return jax.lax.scan(step, jnp.zeros_like(drives[0]), drives, unroll=unroll)[1] @ w_out + b_out


def _gru(unroll: int, parts: list[Any], x: Any) -> Any:
    import jax
    import jax.numpy as jnp

    w_in, b_in, w_out, b_out, w_loop, b_loop = parts

    def step(last: Any, drive: Any) -> Any:
        given, own = jnp.split(drive, 3, axis=1), jnp.split(last @ w_loop + b_loop, 3, axis=1)
        r, z = jax.nn.sigmoid(given[0] + own[0]), jax.nn.sigmoid(given[1] + own[1])
        n = jnp.tanh(given[2] + r * own[2])
        output = n + z * (last - n)
        return output, output

    zeros = jnp.zeros((x.shape[1], len(w_loop)), x.dtype)
    return jax.lax.scan(step, zeros, x @ w_in + b_in, unroll=unroll)[1] @ w_out + b_out


IN_JAX = {"Recurrent": _recurrent, "LSTM": lstm.in_jax, "GRU": _gru}


def problem_of(name: str) -> LayerProblem:
    """That of a name like "LSTM-8:30x100", which has 8 units and 30 sequences of 100 steps."""
    layer, sizes = name.split(":")
    (kind, units), (count, steps) = layer.split("-"), map(int, sizes.split("x"))
    net = hf.RNNet([nn.Input(1), getattr(nn, kind)(int(units)), nn.Dense(1)], rng=0)
    inputs = np.random.default_rng(0).standard_normal((count, steps, 1), np.float32)
    time_major = np.ascontiguousarray(inputs.swapaxes(0, 1))
    forms = {str(unroll): (partial(IN_JAX[kind], unroll), time_major) for unroll in (1, 10)}
    return LayerProblem(net, inputs, forms)


def _ms(contestant: Contestant) -> float:
    started = time.process_time()
    contestant.solve()
    return 1000 * (time.process_time() - started) / ITERATIONS


def race(name: str, precision: str, with_jax: bool, repeats: int) -> dict[str, Any]:
    """One row of results. The contestants take turns, so that they meet the same machine."""
    problem = problem_of(name)
    ours = library(problem, precision, False)
    peers = [build(problem, precision, False) for build in problem.peers.values() if with_jax]
    for peer in peers:
        if not np.linalg.norm(peer.product - ours.product) < 1e-3 * np.linalg.norm(ours.product):
            raise SystemExit(f"the products differ on {name}")
    own, *others = np.median([[*map(_ms, [ours, *peers])] for _ in range(repeats)], axis=0).tolist()
    row = {"net": name, "ours ms": own}
    return row | {"JAX ms": min(others), "JAX / ours": min(others) / own} if others else row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nets", nargs="+", default=NETS, help="LAYER-UNITS:SEQUENCESxSTEPS")
    parser.add_argument("--precision", choices=["full", "float64"], default="full")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-jax", action="store_true")
    parser.add_argument("--json", type=Path, default=Path("results/small_recurrences.json"))
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # JAX starts a thread for each core that it may use
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    rows = [race(name, args.precision, not args.no_jax, args.repeats) for name in args.nets]
    report(rows, False, args.json)
