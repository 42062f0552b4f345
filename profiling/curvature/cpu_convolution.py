"""Time a Gauss-Newton product of convolutional nets on the CPU, beside PyTorch's.

PyTorch gets the faster of two forms, each with images in either layout: double backward through a
retained graph, and forward mode before a retained backward pass.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

import hessianfree as hf
from hessianfree import nn
from hessianfree.pytorch import to_torch
from profiling.curvature.layer_workloads import lenet
from profiling.support.measuring import median_ms, report

_SAME = partial(nn.Conv, size=3, activation="tanh", padding=1)
_DOWN = partial(nn.Conv, size=3, activation="tanh", stride=2)
#: The layers, and the batch.
NETS: dict[str, tuple[list[nn.Layer], int]] = {
    "lenet": (lenet.LAYERS, 256),
    "wide": (
        [nn.Input(3, 32, 32), _SAME(32), _SAME(32), nn.MaxPool(2), _SAME(64), nn.Dense(10)],
        64,
    ),
    "odd": ([nn.Input(5, 37, 23), _DOWN(7), _DOWN(13), nn.Dense(3)], 99),
    "large": ([nn.Input(1, 128, 128), _SAME(8), _SAME(8), _SAME(1)], 8),
}


def peers(net: hf.FFNet, images: np.ndarray) -> Iterator[Callable[[], object]]:
    """The ways to a product in PyTorch."""
    for layout in torch.contiguous_format, torch.channels_last:
        module = to_torch(net).to(memory_format=layout)
        yield from _forms(module, torch.tensor(images).contiguous(memory_format=layout))


def _forms(module: torch.nn.Module, x: Tensor) -> list[Callable[[], object]]:
    named = dict(module.named_parameters())
    weights, vector = list(named.values()), {k: torch.randn_like(w) for k, w in named.items()}
    pull = partial(torch.autograd.grad, output := module(x), weights, retain_graph=True)
    pulled = pull(u := torch.zeros_like(output, requires_grad=True), create_graph=True)

    def forward_mode() -> Tensor:
        with torch.no_grad():
            call = partial(torch.func.functional_call, module, args=(x,))
            return torch.func.jvp(call, (named,), (vector,))[1]

    return [
        lambda: pull(torch.autograd.grad(pulled, u, list(vector.values()), retain_graph=True)),
        lambda: pull(forward_mode()),
    ]


def _best_ms(forms: list[Callable[[], object]], repeats: int) -> float:
    time.sleep(0.15)  # until the other library's threads have stopped spinning
    return min(median_ms(form, repeats) for form in forms)


def main() -> None:
    """Measure, and print a table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nets", nargs="+", choices=NETS, default=list(NETS))
    parser.add_argument("--threads", type=int, nargs="+", default=[torch.get_num_threads()])
    parser.add_argument("--batch", type=int, help="in place of each net's own")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path("results/cpu_convolution.json"))
    args = parser.parse_args()

    rows, rng = [], np.random.default_rng(0)
    for name in args.nets:
        layers, batch = NETS[name]
        net = hf.FFNet(layers, rng=0)
        images = rng.random((args.batch or batch, layers[0].size, *layers[0].image), np.float32)
        net.cache_minibatch(images, net.predict(images))
        product = partial(net.calc_G, rng.standard_normal(net.W.size, np.float32))
        forms = list(peers(net, images))
        for threads in args.threads:
            torch.set_num_threads(threads)
            with threadpool_limits(threads):
                ours, theirs = _best_ms([product], args.repeats), _best_ms(forms, args.repeats)
            times = {"ours, ms": ours, "PyTorch, ms": theirs, "ratio": ours / theirs}
            rows.append({"net": name, "threads": threads} | times)
    report(rows, False, args.out)


if __name__ == "__main__":
    main()
