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
import time
started = time.perf_counter()
import hessianfree as hf
imported = time.perf_counter()
import numpy as np
x = np.random.default_rng(0).random(({rows}, {widths[0]}), np.float32)
net = hf.FFNet({widths}, use_gpu=True)
net.run_epochs(x, x, hf.opt.HessianFree(), 1, minibatch_size=None, print_period=None)
print(imported - started, time.perf_counter() - imported)
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--widths", type=int, nargs="+", default=[784, 400, 30, 400, 784])
    parser.add_argument("--json", type=Path, default=Path("results/start_up.json"))
    args = parser.parse_args()
    program, rows = PROGRAM.format(rows=args.rows, widths=args.widths), []
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "warm"):
            environment = os.environ | {"PYCUDA_CACHE_DIR": cache}
            output = subprocess.check_output([sys.executable, "-c", program], env=environment)
            importing, updating = map(float, output.split())
            rows.append({"compile cache": state, "import, s": importing, "then, s": updating})
    report(rows, True, args.json)
