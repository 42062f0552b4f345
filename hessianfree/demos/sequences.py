"""Recurrent nets on made-up signals: an integrator, and the addition task."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hessianfree import nn
from hessianfree.ffnet import FFNet
from hessianfree.rnnet import RNNet
from hessianfree.support import pictures, validation
from hessianfree.training import History


def integrator(
    model_args: Mapping[str, Any] | None = None,
    run_args: Mapping[str, Any] | None = None,
    n_inputs: int = 15,
    sig_len: int = 10,
    plots: pictures.Destination = True,
) -> RNNet:
    """Learn to integrate a constant input.

    Parameters
    ----------
    model_args : dict, optional
        Keywords of `RNNet`.
    run_args : dict, optional
        Keywords of `RNNet.run_epochs`, such as ``optimizer``.
    n_inputs, sig_len : int
        The number of sequences, and their length.
    plots : bool or path
        Whether to show the picture, or where to save it.

    Returns
    -------
    RNNet
    """
    pictures.require(plots)
    levels = np.linspace(0.1, 0.9, validation.whole_number("n_inputs", n_inputs, 1))
    inputs = np.tile(levels[:, None, None], (1, validation.whole_number("sig_len", sig_len, 1), 1))
    targets = np.cumsum(inputs, axis=1) / sig_len
    defaults: dict[str, Any] = {"shape": [1, 10, 1], "rng": 0}
    net = RNNet(**defaults | dict(model_args or {}))
    options: dict[str, Any] = {"print_period": 20}
    net.run_epochs(inputs, targets, **options | dict(run_args or {}))
    if plots:
        figure = pictures.new_figure(7, 4.5)
        axes = figure.subplots()
        wanted = axes.plot(targets[..., 0].T, color="lightgray", linewidth=5)
        found = axes.plot(net.predict(inputs)[..., 0].T, color="C0")
        axes.legend([wanted[0], found[0]], ["integral of the input", "output"])
        axes.set(xlabel="step", title="Integrating constant inputs from 0.1 to 0.9")
        pictures.present(figure, plots, "integrator")
    return net


def addition_task(
    rng: np.random.Generator, count: int, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sequences of values of which two are marked, and at the last step the mean of those two.

    One mark is in the first tenth, and one in the rest of the first half (Martens and Sutskever
    2011).
    """
    inputs = np.zeros((count, steps, 2), np.float32)
    inputs[..., 0] = rng.random((count, steps))
    tenth = max(steps // 10, 1)
    for start, stop in [(0, tenth), (tenth, max(steps // 2, tenth + 1))]:
        inputs[np.arange(count), rng.integers(start, stop, count), 1] = 1
    targets = np.full((count, steps, 1), np.nan, np.float32)
    targets[:, -1, 0] = inputs.prod(axis=2).sum(axis=1) / 2
    return inputs, targets


def adding(
    T: int = 50,
    plots: pictures.Destination = True,
    use_gpu: bool = False,
    seconds: float = 300,
    seed: int = 0,
) -> RNNet:
    """Learn the addition task, until under 1% of fresh sequences are off by more than 0.04.

    Parameters
    ----------
    T : int
        The length of the sequences.
    plots : bool or path
        Whether to show the picture, or where to save it.
    use_gpu : bool
    seconds : float
        When to give up.
    seed : int

    Returns
    -------
    RNNet
    """
    pictures.require(plots)
    rng, steps = np.random.default_rng(seed), validation.whole_number("T", T, 2)
    inputs, targets = addition_task(rng, 5000, steps)
    fresh, answers = addition_task(rng, 1000, steps)
    net = RNNet([nn.Input(2), nn.Recurrent(32), nn.Dense(1)], use_gpu=use_gpu, rng=rng)

    def is_solved(net: FFNet, history: History) -> bool:
        wrong = np.mean(abs(net.predict(fresh) - answers)[:, -1] > 0.04)
        print(f"{history.seconds[-1]:5.1f} s  {wrong:.1%} of fresh sequences are wrong")
        return bool(wrong < 0.01)

    run = net.run_epochs(inputs, targets, print_period=None, max_time=seconds, callback=is_solved)
    if plots:
        figure = pictures.new_figure(9, 4)
        curve, scatter = figure.subplots(1, 2)
        curve.semilogy(run.train_error)
        curve.set(xlabel="epoch", ylabel="training loss")
        scatter.plot(answers[:, -1], net.predict(fresh)[:, -1], ".", markersize=3)
        scatter.set(xlabel="mean of the two marked values", ylabel="output on fresh sequences")
        figure.suptitle(f"The addition task with {steps} steps")
        pictures.present(figure, plots, "adding")
    return net
