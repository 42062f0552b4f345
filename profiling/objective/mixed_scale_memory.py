"""The GPU memory that training a mixed-scale dense net takes, against its depth."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import hessianfree as hf
from hessianfree import nn
from hessianfree.cuda.driver.device import current_device
from profiling.support.measuring import report


def measure(depth: int, side: int, batch: int) -> dict[str, Any]:
    """What the net and a default optimizer hold after some updates, with the errors' buffers."""
    hf.gpu.free_memory()
    pool = current_device().pool
    before = pool.active_bytes
    layers = [nn.Input(1, side, side), nn.MixedScaleDense(depth), nn.Conv(1, 1)]
    net = hf.FFNet(layers, rng=0, use_gpu=True)
    images = np.random.default_rng(0).standard_normal((2 * batch, 1, side, side), np.float32)
    net.run_epochs(images, abs(images), hf.opt.HessianFree(), 2, batch, print_period=None)
    mib = (pool.active_bytes - before) / 2**20
    return {"depth": depth, "weights": net.W.size, "MiB": round(mib), "MiB per layer": mib / depth}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[25, 50, 100, 200])
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--json", type=Path, default=Path("results/mixed_scale_memory.json"))
    args = parser.parse_args()
    report([measure(depth, args.side, args.batch) for depth in args.depths], True, args.json)
