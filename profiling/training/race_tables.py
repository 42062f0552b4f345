"""`HFRegressor` beside a Gaussian process, boosting and an MLP: errors, error bars and CPU time.

A simulator's RMSE is against its noiseless function, and "+20" has so many useless columns. A row
is the mean of three draws, or of three of five folds. The peers are scikit-learn's, on standardised
data. The Gaussian process has an RBF kernel with a length scale per input, and the likelier of two
starts; the others have their defaults.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from joblib import Memory
from scipy import stats
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import StandardScaler

import hessianfree as hf
from profiling.support.measuring import print_table, report
from profiling.training.tables import TABLES, Split

PEERS = "GP", "boosting", "MLP"
# The values of `max_iter` with which ours tries to reach the MLP's error.
BUDGETS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 300


class Score(NamedTuple):
    """Of one fit, or the mean of several. Without error bars, the last two are NaN."""

    rmse: float
    seconds: float
    log_likelihood: float
    coverage: float


def score(split: Split, seconds: float, mean: np.ndarray, std: Any = np.nan) -> Score:
    """The RMSE is against the truth, and error bars are judged by noisy observations."""
    rmse = np.sqrt(np.mean((mean - split.truth) ** 2))
    is_inside = np.heaviside(stats.norm.ppf(0.975) * std - abs(split.y_test - mean), 1)
    return Score(rmse, seconds, stats.norm.logpdf(split.y_test, mean, std).mean(), is_inside.mean())


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and its CPU time."""
    start = time.process_time()
    return work(), time.process_time() - start


def ours(split: Split, **options: Any) -> Score:
    """On raw units. The time includes that of the posterior."""
    model, seconds = timed(lambda: hf.HFRegressor(**options).fit(split.x, split.y))
    return score(split, seconds, *model.predict(split.x_test, return_std=True))


def gaussian_process(x: np.ndarray, y: np.ndarray) -> GaussianProcessRegressor:
    """With a length scale per input; the likelier of two starts, since one may find only noise."""
    fits = []
    for length in (1, np.sqrt(x.shape[1])):
        signal = kernels.ConstantKernel() * kernels.RBF(np.full(x.shape[1], length), (1e-2, 1e5))
        kernel = signal + kernels.WhiteKernel(0.1, (1e-8, 10))
        fits.append(GaussianProcessRegressor(kernel).fit(x, y))
    return max(fits, key=lambda fit: fit.log_marginal_likelihood_value_)


def peer(name: str, split: Split, seed: int) -> tuple[float, ...]:
    """The `Score` on standardised inputs and targets."""
    scaler, centre, spread = StandardScaler().fit(split.x), split.y.mean(), split.y.std()
    fit = {
        "GP": gaussian_process,
        "boosting": HistGradientBoostingRegressor(random_state=seed).fit,
        "MLP": MLPRegressor(random_state=seed).fit,
    }[name]
    x, x_test = scaler.transform(split.x), scaler.transform(split.x_test)
    model, seconds = timed(lambda: fit(x, (split.y - centre) / spread))
    mean, std = model.predict(x_test, True) if name == "GP" else (model.predict(x_test), np.nan)
    return tuple(score(split, seconds, centre + spread * mean, spread * std))


def averaged(scores: list[Any]) -> Score:
    """Over a table's splits."""
    return Score(*np.mean(scores, axis=0).tolist())


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    """One row."""
    splits = [
        split._replace(x=split.x[: options.rows], y=split.y[: options.rows])
        for split in islice(TABLES[name](options.seed), options.splits)
    ]

    def ours_with(**more: Any) -> Score:
        given = {"random_state": options.seed, "use_gpu": options.gpu, **more}
        return averaged([ours(split, **given) for split in splits])

    found = {"ours": ours_with()}
    for label in PEERS:
        run = Memory(options.cache if label == "GP" else None, verbose=0).cache(peer)
        found[label] = averaged([run(label, split, options.seed) for split in splits])
    own, process, mlp = found["ours"], found["GP"], found["MLP"]
    short_fits = (ours_with(max_iter=budget) for budget in BUDGETS)
    reached = next((fit.seconds for fit in short_fits if fit.rmse <= mlp.rmse), np.inf)
    return {
        "table": name,
        "size": "{:,} x {}".format(*splits[0].x.shape),
        **{label: each.rmse for label, each in found.items()},
        "log-likelihood (GP)": f"{own.log_likelihood:.2f} ({process.log_likelihood:.2f})",
        "coverage (GP)": f"{own.coverage:.1%} ({process.coverage:.1%})",
        "time to MLP's error": reached / mlp.seconds,
        "whole fit": own.seconds / mlp.seconds,
        "_scores": {label: each._asdict() for label, each in found.items()},
    }


def summary(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each model's mean ranks, and the seconds of a fit on each table together."""
    labels = "ours", *PEERS
    rmse, seconds, likelihood, _ = np.transpose(
        [[list(row["_scores"][label].values()) for label in labels] for row in rows], (2, 0, 1)
    )
    columns = {
        "rank in RMSE": stats.rankdata(rmse, axis=1).mean(axis=0),
        "rank in log-likelihood": stats.rankdata(-likelihood, axis=1, nan_policy="omit").mean(0),
        "seconds": seconds.sum(axis=0),
    }
    return [
        {"model": label, **{name: values[index] for name, values in columns.items()}}
        for index, label in enumerate(labels)
    ]


def main() -> None:
    """Print the tables. Times in the first are multiples of the MLP's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, help="train on only so many of each table")
    parser.add_argument("--splits", type=int, default=3, help="use only so many of each table")
    parser.add_argument("--cache", type=Path, help="a folder for the Gaussian process's scores")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("results/race_tables.json"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)  # the peers keep their default budgets
    rows = [measure(name, options) for name in options.tables]
    report(rows, options.gpu, options.out)
    print()
    print_table(summary(rows))


if __name__ == "__main__":
    main()
