"""Time one curvature product on the CPU beside hessianfree 0.4.0.

pip install --no-deps --target old hessianfree==0.4.0
python -m profiling.curvature.predecessor old
"""

import argparse
import importlib
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np

import hessianfree
from profiling.curvature.workloads import Problem, Workload
from profiling.support.measuring import median_ms, report

WORKLOADS = {
    "1-16-1, 64 × 50 steps": Workload((1, 16, 1), 64, 50),
    "784-400-100-10, 1,000 rows": Workload((784, 400, 100, 10), 1000),
}


def import_predecessor(folder: Path) -> ModuleType:
    """Import the package of the same name from `folder`, and then put this version back."""
    ours = {name: sys.modules.pop(name) for name in list(sys.modules) if "hessianfree" in name}
    sys.path.insert(0, str(folder))
    try:
        old = importlib.import_module("hessianfree")
    finally:
        sys.path.pop(0)
        sys.modules.update(ours)
    if old.__version__ != "0.4.0":
        raise SystemExit(f"hessianfree 0.4.0 is not installed in {folder}")
    return old


def compare(name: str, predecessor: ModuleType | None, repeats: int) -> dict[str, object]:
    """One row of the table."""
    problem = Problem(WORKLOADS[name])
    ours = partial(problem.cached_net(hessianfree, False).calc_G, problem.vector)
    if predecessor is None:
        return {"workload": name, "ours ms": median_ms(ours, repeats)}
    theirs = partial(problem.cached_net(predecessor, False).calc_G, problem.vector)
    if np.linalg.norm(ours() - theirs()) > 1e-4 * np.linalg.norm(theirs()):
        raise SystemExit(f"the products differ on {name}")
    new, old = median_ms(ours, repeats), median_ms(theirs, repeats)
    return {"workload": name, "ours ms": new, "0.4.0 ms": old, "0.4.0 / ours": old / new}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="of 0.4.0, which is else left out")
    parser.add_argument("--repeats", type=int, default=101)
    parser.add_argument("--json", type=Path, default=Path("results/predecessor.json"))
    args = parser.parse_args()
    predecessor = import_predecessor(args.folder) if args.folder else None
    report([compare(name, predecessor, args.repeats) for name in WORKLOADS], False, args.json)
