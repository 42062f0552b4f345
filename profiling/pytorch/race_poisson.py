"""Race hessianfree.pytorch.HessianFree against tuned Adam and L-BFGS on the Poisson demo.

All have the same net, points and first weights, in float64 on one thread. The clock is the
process's CPU time, without the measuring of errors, so other programs hardly disturb it.
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from hessianfree.demos.physics import Poisson
from hessianfree.pytorch import HessianFree
from profiling.support.measuring import report, spread

TARGET = 1e-6
#: Given a problem, it makes the function that does some steps when a share of the time is used.
Method = Callable[[Poisson], Callable[[float], object]]


def ours(problem: Poisson) -> Callable[[float], object]:
    """With the default settings."""
    optimizer = HessianFree(problem.model.parameters())
    return lambda _: optimizer.step(problem.residuals)


def adam(problem: Poisson, rate: float) -> Callable[[float], object]:
    """With a rate that falls to zero along a cosine."""
    optimizer = torch.optim.Adam(problem.model.parameters(), rate, betas=(0.99, 0.999), fused=True)

    def advance(used: float) -> None:
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * used)) / 2
        for _ in range(50):
            optimizer.step(partial(_backward, problem, 1))

    return advance


def lbfgs(problem: Poisson, history: int) -> Callable[[float], object]:
    """With a line search. The loss is magnified, or PyTorch's absolute thresholds would stop it."""
    optimizer = torch.optim.LBFGS(
        problem.model.parameters(),
        max_iter=50,
        tolerance_grad=0,
        tolerance_change=0,
        history_size=history,
        line_search_fn="strong_wolfe",
    )
    return lambda _: optimizer.step(partial(_backward, problem, 1e10))


def _backward(problem: Poisson, scale: float) -> torch.Tensor:
    problem.model.zero_grad()
    loss = sum(part.square().sum() for part in problem.residuals()) * (scale / 2)
    loss.backward(inputs=list(problem.model.parameters()))
    return loss


def run(method: Method, seed: int, seconds: float) -> tuple[float, float]:
    """The last error within the time, and when the error first fell below `TARGET`."""
    problem = Poisson(seed)
    advance, used, reached, error = method(problem), 0.0, math.inf, problem.error()
    while True:
        began = time.process_time()
        advance(used / seconds)
        used += time.process_time() - began
        if used > seconds:
            return error, reached
        if (error := problem.error()) < TARGET:
            reached = min(reached, used)


def main() -> None:
    """Tune the peers on the first seed, and run the race."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--tuning", type=float, default=15, help="seconds for each setting")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("results/race_poisson.json"))
    args = parser.parse_args()
    torch.set_num_threads(1)

    families: list[dict[str, Method]] = [
        {f"Adam, rate {r}": partial(adam, rate=r) for r in (0.003, 0.01, 0.03, 0.1, 0.3, 1)},
        {f"L-BFGS, history {h}": partial(lbfgs, history=h) for h in (30, 100, 300)},
    ]
    methods: dict[str, Method] = {"ours": ours}
    for family in families:
        errors = {name: run(method, 0, args.tuning)[0] for name, method in family.items()}
        print(errors, flush=True)
        best = min(errors, key=errors.__getitem__)
        methods[best] = family[best]

    rows = []
    for name, method in methods.items():
        runs = [run(method, seed, args.seconds) for seed in range(args.seeds)]
        final, times = map(list, zip(*runs, strict=True))
        rows.append({"method": name, "error": spread(final), f"s to {TARGET}": spread(times)})
        print(rows[-1], flush=True)
    report(rows, False, args.out)


if __name__ == "__main__":
    main()
