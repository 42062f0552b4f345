"""Measure what ``checkpoint=`` costs a fast run: the MNIST autoencoder on the GPU."""

import argparse
import tempfile
import time
from pathlib import Path

import hessianfree as hf
from hessianfree.demos.autoencoders import TASKS
from profiling.support.measuring import report

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=1500)
    parser.add_argument("--data", choices=TASKS, default="mnist")
    parser.add_argument("--rows", type=int, help="use only so many images")
    parser.add_argument("--json", type=Path, default=Path("results/checkpoint_cost.json"))
    args = parser.parse_args()
    task = TASKS[args.data]
    images = task.load()[0].pixels[: args.rows]

    def train(epochs: int, checkpoint: Path | None) -> dict[str, float]:
        """The time of the whole call, and what the run had reached."""
        net, started = task.new_net(True, 0), time.perf_counter()
        history = net.run_epochs(
            *(images, images, hf.opt.HessianFree(weight_decay=task.weight_decay), epochs, "auto"),
            test_err=hf.loss_funcs.SquaredError(),
            print_period=None,
            checkpoint=checkpoint,
        )
        seconds = time.perf_counter() - started
        return {
            "seconds": seconds,
            "of those, after the last epoch": seconds - history.seconds[-1],
            "train error": 2 * history.test_error[-1],
        }

    train(1, None)  # compiles
    with tempfile.TemporaryDirectory(dir=".") as folder:
        path = Path(folder, "run.npz")
        rows = [train(args.epochs, None), train(args.epochs, path)]
        rows[1]["MiB"] = path.stat().st_size / 2**20
    rows[1]["with / without"] = rows[1]["seconds"] / rows[0]["seconds"]
    report(rows, True, args.json)
