"""Time a new process from its import to the end of its first update on the GPU, twice."""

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
x = np.random.default_rng(0).random((5000, 784), np.float32)
net = hf.FFNet([784, 400, 30, 400, 784], use_gpu=True)
net.run_epochs(x, x, hf.opt.HessianFree(), max_epochs=1, print_period=None)
print(imported - started, time.perf_counter() - imported)
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("results/start_up.json"))
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "warm"):
            environment = os.environ | {"PYCUDA_CACHE_DIR": cache}
            output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment)
            importing, updating = map(float, output.split())
            rows.append({"compile cache": state, "import, s": importing, "then, s": updating})
    report(rows, True, args.json)
