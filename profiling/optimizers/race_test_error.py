"""Race `run_epochs` at its defaults against tuned AdamW, Muon and SOAP, on test error.

Each peer is tuned on validation rows, and the best is then run on all the training rows. Results
are added to a JSON file as they come. `--draw` makes the table and the picture from such files.

Ours has no setting but `max_time`. A peer has a batch size and a decay that were set by hand, and
tries three rates with a tenth of the rows held out; the table shows the other peers' test errors
from those runs. Our clock covers all of `run_epochs` but compiling, and a peer's only its steps.
The tasks "noisy" and "cluttered" run only if `--tasks` names them.
"""

import argparse
import sys
import traceback
from functools import partial
from pathlib import Path

from profiling.optimizers.descent import DEVICE
from profiling.optimizers.generalization import results
from profiling.optimizers.generalization.results import OURS, PEERS, Log
from profiling.optimizers.generalization.runs import Runs
from profiling.optimizers.generalization.tasks import TASKS, USUAL
from profiling.support.measuring import device_name, print_table

_WARM_UP_SHARE = 0.1


def race(name: str, args: argparse.Namespace, log: Log) -> None:
    """Make all the runs of one task."""
    task = TASKS[name]
    runs, budget = Runs(task, args.rows), args.seconds or task.seconds
    record = partial(log.record, task=name, budget=budget)

    def ours(seed: int, share: float) -> None:
        record(partial(runs.ours, share * budget, seed), method=OURS, seed=seed, share=share)

    def peer(method: str, rate: float, seed: int = 0, validates: bool = True) -> results.Result:
        run = partial(runs.peer, budget, seed, method, rate, validates)
        return record(run, method=method, rate=rate, seed=seed, validates=validates)

    if args.seeds and not args.only_peers:
        try:
            runs.ours(_WARM_UP_SHARE * budget, 0)  # compiles
        except Exception:
            traceback.print_exc()
        for seed in range(args.seeds):
            ours(seed, 1)
        for seed in range(args.longer_seeds):
            ours(seed, args.longer)
        for share in args.shorter:
            ours(0, share)
    if not args.no_peers:
        rates = args.rates or task.peers.rates
        best = results.best_trial([peer(method, rate) for method in args.peers for rate in rates])
        for seed in range(args.seeds if args.peer_seeds is None else args.peer_seeds):
            peer(best["method"], best["rate"], seed, validates=False)


def arguments() -> argparse.Namespace:
    """Those of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="+", choices=TASKS, default=list(USUAL))
    add("--seeds", type=int, default=5)
    add("--longer", type=float, default=3, help="the time of our longer runs, in budgets")
    add("--longer-seeds", type=int, default=1)
    shorter = [0.04, 0.1, 0.2, 1 / 3, 0.6]
    add(
        "--shorter", type=float, nargs="*", default=shorter, help="the budget's shares in our curve"
    )
    add("--peers", nargs="+", choices=PEERS, default=PEERS)
    add("--rates", type=float, nargs="+", help="instead of each task's three")
    add("--peer-seeds", type=int, help="of the best peer, instead of --seeds")
    add("--no-peers", action="store_true")
    add("--only-peers", action="store_true")
    add("--seconds", type=float, help="instead of each task's budget")
    add("--rows", type=int, default=sys.maxsize, help="the most rows of a data set")
    add("--json", type=Path, default=Path("results/race_test_error.json"))
    add("--draw", type=Path, nargs="+", metavar="JSON", help="run nothing, and show these results")
    add("--picture", type=Path, default=Path("results/race_test_error.png"))
    return parser.parse_args()


if __name__ == "__main__":
    args = arguments()
    if args.draw:
        found = results.read(args.draw)
        results.draw(found, args.picture)
    else:
        log = Log(args.json, device_name(DEVICE == "cuda"))
        for name in args.tasks:
            race(name, args, log)
        found = log.results
    print()
    print_table(results.table(found))
