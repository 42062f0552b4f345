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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where 0.4.0 is installed")
    parser.add_argument("--json", type=Path, default=Path("results/predecessor.json"))
    args = parser.parse_args()
    versions = hessianfree, import_predecessor(args.folder)
    rows = []
    for name, workload in WORKLOADS.items():
        problem = Problem(workload)
        ours, theirs = (
            partial(problem.cached_net(hf, False).calc_G, problem.vector) for hf in versions
        )
        if np.linalg.norm(ours() - theirs()) > 1e-4 * np.linalg.norm(theirs()):
            raise SystemExit(f"the products differ on {name}")
        new, old = median_ms(ours, repeats=101), median_ms(theirs, repeats=101)
        rows.append({"workload": name, "ours ms": new, "0.4.0 ms": old, "0.4.0 / ours": old / new})
    report(rows, False, args.json)
