"""A fit with its error bars."""

import numpy as np

from hessianfree import nn
from hessianfree.ffnet import FFNet
from hessianfree.support import pictures

_NOISE = 0.15
_Z = 1.96  # standard deviations in half of a 95% interval


def error_bars(plots: pictures.Destination = True, use_gpu: bool = False, seed: int = 0) -> float:
    """Fit a noisy curve that was measured in two stretches, and draw the fit's 95% bands.

    Parameters
    ----------
    plots : bool or path
        Whether to show the picture, or where to save it.
    use_gpu : bool
    seed : int

    Returns
    -------
    float
        The share of new measurements from those stretches that lie within their intervals.
    """
    pictures.require(plots)
    rng = np.random.default_rng(seed)
    (x, y), (new_x, new_y) = _measured(rng, 120), _measured(rng, 2000)

    net = FFNet([nn.Input(1), nn.Dense(32, "tanh"), nn.Dense(1)], use_gpu=use_gpu, rng=seed)
    net.run_epochs(x, y, print_period=None)
    net.fit_posterior(x, y)
    mean, std = net.predict(new_x, return_std=True)

    covered = float(np.mean(abs(new_y - mean) < _Z * std))
    print(f"the 95% intervals hold {covered:.1%} of new measurements")
    if plots:
        _draw(net, x, y, plots)
    return covered


def _curve(x: np.ndarray) -> np.ndarray:
    return np.sin(2 * x) + x / 3


def _measured(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    x = rng.choice([-1, 1], (count, 1)) * rng.uniform(0.8, 3, (count, 1))
    return x, _curve(x) + rng.normal(0, _NOISE, x.shape)


def _draw(net: FFNet, x: np.ndarray, y: np.ndarray, plots: pictures.Destination) -> None:
    figure, grid = pictures.new_figure(9, 4.6), np.linspace(-4.2, 4.2, 400)
    axes = figure.subplots()
    for include_noise, opacity, name in (
        (True, 0.15, "a measurement"),
        (False, 0.3, "the curve"),
    ):
        mean, std = map(np.ravel, net.predict(grid, return_std=True, include_noise=include_noise))
        band = mean - _Z * std, mean + _Z * std
        axes.fill_between(grid, *band, color="C0", alpha=opacity, lw=0, label=f"95% for {name}")
    axes.plot(grid, mean, color="C0", label="fit")
    axes.plot(grid, _curve(grid), "--", color="black", linewidth=1, label="true curve")
    axes.plot(x, y, ".", color="gray", markersize=5, label="measured")
    axes.set(xlabel="input", ylabel="target", title="The bands widen where nothing was measured")
    axes.margins(x=0)
    axes.legend(loc="upper left", ncols=2)
    pictures.present(figure, plots, "error_bars")
