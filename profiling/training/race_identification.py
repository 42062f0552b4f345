"""Free-running test errors on two measured systems: `StateSpaceModel` beside jax-sysid.

Both get the same seconds of CPU time, so set OMP_NUM_THREADS=1. jax-sysid pins its own JAX: install
it in another environment, and name that one's Python with --peer.

Both fit the official training records. The first 50 steps of a test record set the state, and the
rest run free. jax-sysid is told the order, 2, and has nets of 16 units; it was not tuned.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

import hessianfree as hf
from hessianfree.demos import datasets
from hessianfree.identification import search
from profiling.support.measuring import report, spread

#: The loader, the names of the test records, and the unit with its size in volts.
SYSTEMS: dict[str, tuple[Any, list[str], str, float]] = {
    "silverbox": (datasets.silverbox, ["multisine", "arrow"], "mV", 1e-3),
    "tanks": (datasets.cascaded_tanks, ["test"], "V", 1),
}
#: The steps of a test record that may set the initial state, and are not scored.
HEAD = 50
PEER = "from profiling.training.sysid_peer import serve; serve()"

Result = tuple[list[np.ndarray], float]


def ours(train: np.ndarray, tests: list[np.ndarray], seed: int, args: Any) -> Result:
    """The simulations of the tests, and the seconds of the fit."""
    clock = time.perf_counter if args.gpu else time.process_time
    model = hf.StateSpaceModel(
        args.order, max_time=args.seconds, random_state=seed, use_gpu=args.gpu
    )
    started = clock()
    with patch.object(search, "time", SimpleNamespace(perf_counter=clock)):
        model.fit(*train.T)
    seconds = clock() - started
    return [model.simulate(test[:, 0], test[:HEAD, 1]) for test in tests], seconds


def peer(train: np.ndarray, tests: list[np.ndarray], seed: int, args: Any) -> Result:
    """Likewise, from a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "records.npz")
        np.savez(path, train, *tests)
        settings = map(str, (path, args.order or 2, args.seconds, seed, HEAD))
        subprocess.run([args.peer, "-c", PEER, *settings], check=True, stdout=subprocess.DEVNULL)
        with np.load(path) as results:
            seconds, *simulations = results.values()
    return simulations, float(seconds)


def main() -> None:
    """Run the race, and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", default=list(SYSTEMS), choices=list(SYSTEMS))
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--order", type=int, help="by default ours chooses, and the peer is told 2")
    parser.add_argument("--peer", help="a Python that has jax-sysid")
    parser.add_argument("--only-peer", action="store_true")
    parser.add_argument("--gpu", action="store_true", help="for ours, which then goes by the wall")
    parser.add_argument("--output", type=Path, default=Path("results/race_identification.json"))
    args = parser.parse_args()

    methods = {} if args.only_peer else {"StateSpaceModel": ours}
    methods |= {"jax-sysid": peer} if args.peer else {}
    rows = []
    for system in args.systems:
        load, names, unit, volts = SYSTEMS[system]
        train, *tests = load()
        for method, run in methods.items():
            results = []
            for seed in range(args.seeds):
                simulations, seconds = run(train, tests, seed, args)
                errors = (
                    (y - test[:, 1])[HEAD:] for y, test in zip(simulations, tests, strict=True)
                )
                results.append([seconds, *(np.sqrt(np.mean(e**2)) / volts for e in errors)])
                print(system, method, f"seed {seed}:", np.round(results[-1], 3), flush=True)
            seconds, *columns = np.transpose(results).tolist()
            for name, rmse in zip(names, columns, strict=True):
                record = {"record": f"{system}, {name} ({unit})", "method": method}
                rows.append(record | {"RMSE": spread(rmse), "seconds": spread(seconds)})
    report(rows, args.gpu, args.output)


if __name__ == "__main__":
    main()
