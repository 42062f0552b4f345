"""Measure the error, the time and the device memory of the MNIST autoencoder on the GPU."""

import argparse
from pathlib import Path

from measuring import report

from hessianfree import demos
from hessianfree.gpu.libraries import cuda

GOAL = 4.0

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", default=False, help="where to save the demo's picture")
    parser.add_argument("--json", type=Path, default=Path("results/mnist_autoencoder.json"))
    args = parser.parse_args()

    result = demos.autoencoder("mnist", True, args.seconds, args.precision, args.seed, args.picture)
    # The pool keeps what it has ever held, so this is the peak, the CUDA context included.
    free, total = cuda().driver.mem_get_info()
    reached = (
        t for t, error in zip(result.seconds, result.train_error, strict=True) if error < GOAL
    )
    row = {
        "precision": args.precision,
        "seconds": result.seconds[-1],
        "train error": result.train_error[-1],
        "test error": result.test_error[-1],
        f"seconds to {GOAL}": next(reached, None),
        "device GiB": (total - free) / 2**30,
    }
    report([row], True, args.json)
