"""Cross-validated scores and fit times of the scikit-learn estimators, beside their peers.

An error is 1 - R², or the share of wrong labels, from five shuffled folds, or from one split of 80
to 20 for a large table. The peers have scikit-learn's defaults, on standardised data.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn import datasets
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import KFold, ShuffleSplit, StratifiedKFold, cross_validate
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import resample

import hessianfree as hf
from hessianfree import nn
from profiling.support.measuring import report

Tables = dict[str, Callable[[], tuple[np.ndarray, np.ndarray]]]

REGRESSIONS: Tables = {
    "diabetes": partial(datasets.load_diabetes, return_X_y=True),
    "friedman1-noisy": partial(datasets.make_friedman1, 500, noise=1, random_state=0),
    "friedman2-noisy": partial(datasets.make_friedman2, 500, noise=125, random_state=0),
    "friedman3-noisy": partial(datasets.make_friedman3, 500, noise=0.1, random_state=0),
    "friedman1": partial(datasets.make_friedman1, 1000, random_state=0),
    "friedman2": partial(datasets.make_friedman2, 500, random_state=0),
    "friedman3": partial(datasets.make_friedman3, 500, random_state=0),
    "friedman1-large": partial(datasets.make_friedman1, 100_000, noise=1, random_state=0),
}
CLASSIFICATIONS: Tables = {
    "iris": partial(datasets.load_iris, return_X_y=True),
    "wine": partial(datasets.load_wine, return_X_y=True),
    "breast-cancer": partial(datasets.load_breast_cancer, return_X_y=True),
    "digits": partial(datasets.load_digits, return_X_y=True),
    "clusters-large": partial(
        datasets.make_classification, 40_000, 50, n_informative=15, n_classes=5, random_state=0
    ),
}
# A table with more rows than this is split once, instead of five ways.
LARGE = 10_000


class PlainNet(BaseEstimator):
    """An `FFNet` of the estimators' shape, trained on raw units with no settings."""

    def __init__(self, seed: int, use_gpu: bool) -> None:
        self.seed, self.use_gpu = seed, use_gpu

    def _train(self, x: np.ndarray, y: np.ndarray, output: nn.Dense, loss: Any) -> Self:
        layers = [nn.Input(x.shape[1]), nn.Dense(32, "tanh"), output]
        self.net_ = hf.FFNet(layers, loss_type=loss, rng=self.seed, use_gpu=self.use_gpu)
        self.net_.run_epochs(x, y, print_period=None)
        return self


class PlainRegressor(RegressorMixin, PlainNet):
    """With a linear output."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> Self:
        """Train a new net."""
        return self._train(x, y, nn.Dense(1), hf.loss_funcs.SquaredError())

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The targets."""
        return self.net_.predict(x)[:, 0]


class PlainClassifier(ClassifierMixin, PlainNet):
    """With a softmax, for classes that are numbered from 0."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> Self:
        """Train a new net."""
        one_hot = np.eye(y.max() + 1)[y]
        output = nn.Dense(one_hot.shape[1], "softmax")
        return self._train(x, one_hot, output, hf.loss_funcs.CrossEntropy())

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The most probable classes."""
        return self.net_.predict(x).argmax(axis=1)


def models(is_regression: bool, alphas: list[float], seed: int, use_gpu: bool) -> dict[str, Any]:
    """Ours by default, as a plain net and with fixed alphas; then peers on standardised data."""
    kind = hf.HFRegressor if is_regression else hf.HFClassifier
    ours = partial(kind, random_state=seed, use_gpu=use_gpu)
    if is_regression:
        linear = RidgeCV(np.logspace(-3, 3, 13))
        mlp = TransformedTargetRegressor(
            MLPRegressor(random_state=seed), transformer=StandardScaler()
        )
    else:
        linear, mlp = LogisticRegression(max_iter=1000), MLPClassifier(random_state=seed)
    return {
        "default": ours(),
        "FFNet": (PlainRegressor if is_regression else PlainClassifier)(seed, use_gpu),
        **{f"alpha={alpha:g}": ours(alpha=alpha) for alpha in alphas},
        "linear": make_pipeline(StandardScaler(), linear),
        "MLP": make_pipeline(StandardScaler(), mlp),
    }


def measure(
    name: str, alphas: list[float], seed: int, use_gpu: bool, rows: int | None
) -> dict[str, Any]:
    """One row: for each model 1 - R², or the share of wrong labels, and the seconds of a fit."""
    x, y = (REGRESSIONS | CLASSIFICATIONS)[name]()
    if rows and rows < len(x):
        x, y = resample(x, y, replace=False, n_samples=rows, random_state=seed)
    folds = (KFold if name in REGRESSIONS else StratifiedKFold)(5, shuffle=True, random_state=seed)
    if len(x) > LARGE:
        folds = ShuffleSplit(1, test_size=0.2, random_state=seed)
    row: dict[str, Any] = {"table": name, "size": f"{len(x):,} x {x.shape[1]}"}
    for label, model in models(name in REGRESSIONS, alphas, seed, use_gpu).items():
        result = cross_validate(model, x, y, cv=folds, error_score="raise")
        row[label] = f"{1 - result['test_score'].mean():.3g} ({result['fit_time'].mean():.1f} s)"
        row[f"_{label}"] = {key: values.tolist() for key, values in result.items()}
    return row


def main() -> None:
    """Print the table."""
    names = [*REGRESSIONS, *CLASSIFICATIONS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=names, default=names)
    parser.add_argument("--alphas", nargs="*", type=float, default=[1e-4, 1])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, help="use only so many of each table")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("results/estimators.json"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)  # the peers keep their default budgets
    rows = [
        measure(name, options.alphas, options.seed, options.gpu, options.rows)
        for name in options.tables
    ]
    report(rows, options.gpu, options.out)


if __name__ == "__main__":
    main()
