"""Finding where the GPU pays, and where its time goes.

Run one with ``python -m hessianfree.gpu.profiling NAME [ARG | KEY=ARG]...``. With
``cprofile=False``, run that under ``ncu --profile-from-start off`` or ``nsys profile -c
cudaProfilerApi``.
"""

import math
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hessianfree import nn
from hessianfree.backend import Precision
from hessianfree.cuda.driver.device import current_device, init_kernels
from hessianfree.cuda.driver.libraries import cuda
from hessianfree.cuda.driver.profiler import profiled
from hessianfree.ffnet import FFNet
from hessianfree.gpu.kernel_wrappers import cublas_dot, shared_dot
from hessianfree.optimizers.cg import ConjugateGradient, LinearSystem
from hessianfree.rnnet import RNNet
from hessianfree.support import pictures
from hessianfree.support.commands import run_named

__all__ = [
    "profile_calc_G",
    "profile_dot",
    "profile_rnn_calc_G",
    "threshold_calc_G",
    "threshold_rnn_calc_G",
]


def threshold_calc_G(
    widths: Sequence[int] = (4, 16, 64, 256, 1024),
    batches: Sequence[int] = (4, 32, 256, 2048),
    plots: pictures.Destination = True,
) -> np.ndarray:
    """Print and plot where the GPU overtakes the CPU, for nets with two hidden layers.

    It times curvature products as training runs them, inside CG, at full precision.

    Parameters
    ----------
    widths, batches : list of int
        The sizes of all layers, and of the batch.
    plots : bool or path
        Whether to show the picture, or where to save it.

    Returns
    -------
    ndarray of shape (widths, batches)
        How many times as fast the GPU is.
    """
    return _sweep("threshold_calc_G", _feed_forward, widths, batches, plots)


def threshold_rnn_calc_G(
    widths: Sequence[int] = (4, 16, 64, 256),
    batches: Sequence[int] = (1, 8, 64, 512),
    steps: int = 50,
    plots: pictures.Destination = True,
) -> np.ndarray:
    """Like `threshold_calc_G`, for a net with one recurrent layer and sequences of `steps`."""
    return _sweep("threshold_rnn_calc_G", partial(_recurrent, steps), widths, batches, plots)


def profile_calc_G(cprofile: bool = True, width: int = 1024, batch: int = 2048) -> None:
    """Profile ``GPU_calc_G`` on a net with two hidden layers.

    Parameters
    ----------
    cprofile : bool
        Whether to print cProfile's table, or else to bracket the work for a CUDA profiler.
    width, batch : int
        The sizes of all layers, and of the batch.
    """
    _profile_product("calc_G", _feed_forward(width, batch, use_gpu=True), cprofile)


def profile_rnn_calc_G(
    cprofile: bool = True, width: int = 100, batch: int = 1000, steps: int = 100
) -> None:
    """Like `profile_calc_G`, for a net with one recurrent layer and sequences of `steps`."""
    _profile_product("rnn_calc_G", _recurrent(steps, width, batch, use_gpu=True), cprofile)


def profile_dot(cprofile: bool = True, size: int = 2048) -> None:
    """Like `profile_calc_G`, for `cublas_dot` and `shared_dot` on square matrices of `size`."""
    init_kernels()
    values = np.random.default_rng(0).standard_normal((3, size, size), np.float32)
    a, b, out = map(cuda().gpuarray.to_gpu, values)

    def both() -> None:
        cublas_dot(a, b, out)
        shared_dot(a, b, out)

    _profile("dot", both, cprofile)


def _feed_forward(width: int, batch: int, use_gpu: bool) -> FFNet:
    layers = [nn.Input(width), nn.Dense(width, "tanh"), nn.Dense(width, "tanh"), nn.Dense(width)]
    net = FFNet(layers, use_gpu=use_gpu, rng=0)
    net.cache_minibatch(*net.rng.standard_normal((2, batch, width)))
    return net


def _recurrent(steps: int, width: int, batch: int, use_gpu: bool) -> FFNet:
    net = RNNet([nn.Input(1), nn.Recurrent(width), nn.Dense(1)], use_gpu=use_gpu, rng=0)
    net.cache_minibatch(*net.rng.standard_normal((2, batch, steps, 1)))
    return net


def _profile_product(name: str, net: FFNet, cprofile: bool) -> None:
    v, out = (cuda().gpuarray.to_gpu(net.calc_grad()) for _ in range(2))
    _profile(name, partial(net.GPU_calc_G, v, out=out), cprofile)


def _profile(name: str, work: Callable[[], object], cprofile: bool) -> None:
    work()  # compiles and allocates
    with profiled(name, cprofile):
        # A CUDA profiler replays each kernel many times by itself.
        for _ in range(20 if cprofile else 1):
            work()
        current_device().context.synchronize()


def _seconds_per_product(net: FFNet) -> float:
    objective = net._learner.objective()
    solver = ConjugateGradient(objective.backend, net.W.size)
    system = LinearSystem(objective.curvature(Precision.FULL), objective.gradient(), 1e-3, None)
    start, best = objective.backend.vector(net.W.size), math.inf
    for _ in range(4):  # the first two solves compile, and capture the graph
        began = time.perf_counter()
        last = solver.solve(system, start, max_iterations=8, tolerance=0)[-1]
        best = min(best, (time.perf_counter() - began) / (last.iteration + 2))
    return best


def _sweep(
    name: str,
    build: Callable[..., FFNet],
    widths: Sequence[int],
    batches: Sequence[int],
    plots: pictures.Destination,
) -> np.ndarray:
    print(f"Speed of {current_device().name} as a multiple of the CPU's")
    print("width \\ batch" + "".join(f"{batch:9}" for batch in batches) + "   GPU is faster")
    ratios = np.empty((len(widths), len(batches)))
    for row, width in zip(ratios, widths, strict=True):
        for column, batch in enumerate(batches):
            cpu, gpu = (_seconds_per_product(build(width, batch, flag)) for flag in (False, True))
            row[column] = cpu / gpu
        wins = (f"from batch {batch}" for i, batch in enumerate(batches) if (row[i:] > 1).all())
        print(f"{width:13}" + "".join(f"{x:9.2f}" for x in row) + f"   {next(wins, 'nowhere')}")
    if plots:
        figure = pictures.new_figure(8, 4.5)
        axes = figure.subplots()
        for row, width in zip(ratios, widths, strict=True):
            axes.loglog(batches, row, marker="o", label=f"width {width}")
        axes.axhline(1, color="black", linestyle="--", label="equal speed")
        axes.set(xlabel="batch", ylabel="GPU speed / CPU speed", title=name)
        figure.legend(loc="outside right upper")
        pictures.present(figure, plots, name)
    return ratios


if __name__ == "__main__":
    run_named(
        "hessianfree.gpu.profiling", {name: globals()[name] for name in __all__}, sys.argv[1:]
    )
