"""Race hessianfree.pytorch.HessianFree on physics-informed nets, at equal time.

All methods have the same net, points and first weights, in float64. The clock includes their set-up
but not the measuring of errors. On the CPU it is the time of one thread, so other programs hardly
disturb it. A peer with settings gets the best of them, from shorter runs on another seed.

An error is the relative L2 error against an exact or a spectral solution.
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from profiling.pytorch import peers
from profiling.pytorch.equations import EQUATIONS, Equation
from profiling.support.measuring import report, spread

Method = Callable[[Equation], peers.Advance]
METHODS: dict[str, dict[str, Method]] = {
    "ours": {"ours": peers.ours},
    "broyden": {"self-scaled Broyden": peers.SelfScaledBroyden},
    "soap": {f"SOAP, rate {r}": partial(peers.soap, rate=r) for r in (0.003, 0.01, 0.03, 0.1)},
    "lbfgs": {f"L-BFGS, history {h}": partial(peers.lbfgs, history=h) for h in (50, 200)},
}
TUNING_SEED, LOOKS = 1000, 50


def clock(device: str) -> float:
    """In seconds."""
    if device == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def run(method: Method, equation: Equation, seconds: float) -> list[tuple[float, float]]:
    """Times and errors. A peer's last step counts if it began in time, and ours if it ended so."""
    device, curve = equation.parameters[0].device.type, [(0.0, equation.error())]
    began = clock(device)
    advance = method(equation)
    used = longest = clock(device) - began
    while used < seconds:
        began = clock(device)
        advance(used / seconds)
        used += (longest := clock(device) - began)
        if used > seconds and method is peers.ours:  # its steps are long, so that one cannot count
            break
        if used + 2 * longest > seconds or used > curve[-1][0] + seconds / LOOKS:
            curve.append((used, error if math.isfinite(error := equation.error()) else math.inf))
    return curve


def tuned(
    settings: dict[str, Method], make: Callable[[int], Equation], seconds: float
) -> tuple[str, Method]:
    """The best of a method's settings, with its name."""
    if len(settings) == 1:
        return next(iter(settings.items()))
    return min(settings.items(), key=lambda item: run(item[1], make(TUNING_SEED), seconds)[-1][1])


def main() -> None:
    """Run the race."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--equations", nargs="+", choices=EQUATIONS, default=list(EQUATIONS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=20, help="for each run")
    parser.add_argument("--tuning", type=float, default=5, help="seconds for each setting")
    parser.add_argument("--points", type=int, default=8000, help="inside the domain")
    parser.add_argument("--width", type=int, default=20, help="of the four hidden layers")
    parser.add_argument("--targets", type=float, nargs="*", default=[], help="errors to time")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("results/race_physics.json"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer of any kind imports much of PyTorch

    rows, device = [], "cuda" if args.gpu else "cpu"
    for equation in args.equations:
        make = partial(EQUATIONS[equation], device=device, points=args.points, width=args.width)
        for family in args.methods:
            name, method = tuned(METHODS[family], make, args.tuning)
            curves = []
            for seed in range(args.seeds):
                curves.append(run(method, make(seed), args.seconds))
                print(f"{equation}, {name}, seed {seed}: {curves[-1][-1][1]:.2e}", flush=True)
            row = {"equation": equation, "method": name, "_curves": curves}
            row["error"] = spread([curve[-1][1] for curve in curves])
            for target in args.targets:
                times = [min((t for t, e in c if e <= target), default=math.inf) for c in curves]
                row[f"s to {target:g}"] = spread(times)
            rows.append(row)
    report(rows, args.gpu, args.out)


if __name__ == "__main__":
    main()
