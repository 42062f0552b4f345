"""Race the autoencoder of `make demo` with scikit-learn's MLP of the same sizes, on test error.

The MLP gets each of several settings for the demo's time, and counts with the best test error that
it has after any tenth of that. Its code is no linear layer, for it has one nonlinearity for all.
"""

import argparse
import contextlib
import io
import time
from itertools import product
from pathlib import Path

import numpy as np
from sklearn.neural_network import MLPRegressor

from hessianfree.demos.autoencoders import TASKS, autoencoder
from profiling.support.measuring import report

LOOKS = 10


def peer(activation: str, rate: float, seconds: float, seed: int) -> float:
    """The least squared error per test image, with outputs clipped to the range of pixels."""
    task = TASKS["digits"]
    train, test = (part.pixels for part in task.load())
    sizes = [*task.encoder[1:], *task.encoder[-2:0:-1]]
    rng = np.random.RandomState(seed)  # a number would give every pass the same order
    mlp = MLPRegressor(
        hidden_layer_sizes=sizes, activation=activation, learning_rate_init=rate, random_state=rng
    )
    used, errors = 0.0, []
    while used < seconds:
        began = time.perf_counter()
        mlp.partial_fit(train, train)
        used += time.perf_counter() - began
        if used >= seconds * (1 + len(errors)) / LOOKS:
            errors.append(np.square(mlp.predict(test).clip(0, 1) - test).sum() / len(test))
    return float(min(errors))


def main() -> None:
    """Run the race."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=TASKS["digits"].seconds)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("results/race_demo.json"))
    args = parser.parse_args()

    with contextlib.redirect_stdout(io.StringIO()):
        ours = autoencoder(seconds=args.seconds, seed=args.seed, plots=False)
    rows = [{"method": "ours", "test error": ours.test_error[-1], "seconds": ours.seconds[-1]}]
    for activation, rate in product(["relu", "tanh"], args.rates):
        error = peer(activation, rate, args.seconds, args.seed)
        rows.append({"method": f"MLP, {activation}, {rate}", "test error": error})
    report(rows, False, args.out)


if __name__ == "__main__":
    main()
