"""Time a new process from its import to the end of its first update on the GPU, twice.

The first has an empty compile cache, and the second a warm one. The import is timed apart.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from profiling.support.measuring import report

PROGRAM = """
import os, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])
started = time.perf_counter()
import hessianfree as hf
imported = time.perf_counter()
import numpy as np
from hessianfree import nn
rows, widths, random = {rows}, {widths}, np.random.default_rng(0).random
{net}
net.run_epochs(x, y, hf.opt.HessianFree(), 1, minibatch_size=None, print_period=None)
print(imported - started, time.perf_counter() - imported)
"""
_SEQUENCES = """x = y = random((rows // 10 + 1, 50, 2), np.float32)
net = hf.RNNet([nn.Input(2), nn.{}(64), nn.Dense(2)], use_gpu=True)"""
NETS = {
    "dense": """x = y = random((rows, widths[0]), np.float32)
net = hf.FFNet(widths, use_gpu=True)""",
    "recurrent": _SEQUENCES.format("Recurrent"),
    "gated": _SEQUENCES.format("LSTM"),
    "images": """x, y = random((rows, 1, 16, 16), np.float32), random((rows, 2), np.float32)
layers = [nn.Input((1, 16, 16)), nn.Conv(16, 3, "relu"), nn.MaxPool(2), nn.Dense(2)]
net = hf.FFNet(layers, use_gpu=True)""",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nets", nargs="+", choices=NETS, default=["dense"])
    parser.add_argument("--cores", type=int, help="the most that a process may use")
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--widths", type=int, nargs="+", default=[784, 400, 30, 400, 784])
    parser.add_argument("--json", type=Path, default=Path("results/start_up.json"))
    args, rows = parser.parse_args(), []
    for name in args.nets:
        command = [sys.executable, "-c", PROGRAM.format(net=NETS[name], **vars(args))]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            for state in ("empty", "warm"):
                environment = os.environ | {"PYCUDA_CACHE_DIR": cache}
                output = subprocess.check_output(command, env=environment)
                importing, updating = map(float, output.split())
                row = {"net": name, "compile cache": state}
                rows.append(row | {"import, s": importing, "then, s": updating})
    report(rows, True, args.json)
