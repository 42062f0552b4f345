"""Controlling a simulated pendulum, round the closed loop."""

import numpy as np

from hessianfree import nn
from hessianfree.control import StepPlant
from hessianfree.demos.stored_pendulum import Pendulum as Pendulum  # where pickles look for it
from hessianfree.ffnet import FFNet
from hessianfree.support import pictures

INTERVAL, UPRIGHT = 0.1, np.pi


def swing(state: np.ndarray, torque: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One step of a damped pendulum, which hangs at an angle of 0."""
    angle, rate = state.T
    return angle + INTERVAL * rate, rate + INTERVAL * (torque[:, 0] - np.sin(angle) - 0.2 * rate)


def plant(plots: pictures.Destination = True, max_epochs: int = 60) -> FFNet:
    """Train a controller through a plant: swing a pendulum up, and hold it upright.

    Parameters
    ----------
    plots : bool or path
        Whether to show the picture, or where to save it.
    max_epochs : int

    Returns
    -------
    FFNet
        From the angle and its rate to the torque.
    """
    pictures.require(plots)
    starts, new_starts = np.split(np.random.default_rng(0).uniform(-1, 1, (76, 2)), [64])
    pendulum = StepPlant(swing, starts, steps=40, goal=[UPRIGHT, 0], settle=25)
    net = FFNet([nn.Input(2), nn.Dense(16, "tanh"), nn.Dense(1)], rng=0, dtype=np.float64)
    history = net.run_epochs(pendulum, None, max_epochs=max_epochs)

    angles = pendulum.simulate(net, new_starts, steps=60).states[..., 0]
    misses = abs(angles - UPRIGHT)
    worst = misses[:, pendulum.settle :].max()
    print(f"from new starts, it settles within {worst:.1e} rad of upright")
    if plots:
        figure = pictures.new_figure(12, 4)
        curve, paths, distances = figure.subplots(1, 3)
        curve.semilogy(history.train_error)
        curve.set(xlabel="epoch", title="Loss, in the closed loop")
        seconds = INTERVAL * np.arange(1, 1 + angles.shape[1])
        paths.plot(seconds, angles.T, color="C0", alpha=0.6)
        paths.axhline(UPRIGHT, color="black", linestyle="--", label="upright")
        paths.set(xlabel="seconds", title="Angle (rad), from new starts")
        distances.semilogy(seconds, misses.T, color="C0", alpha=0.6)
        counted = seconds[[pendulum.settle, pendulum.steps - 1]]
        distances.axvspan(*counted, color="0.9", label="in the loss")
        distances.set(xlabel="seconds", title="Distance from upright (rad)")
        for axes in paths, distances:
            axes.legend()
        figure.suptitle("Swinging a pendulum up", fontweight="bold")
        pictures.present(figure, plots, "plant")
    return net
