"""Controlling a simulated pendulum, which is a plant."""

from typing import Any

import numpy as np

from hessianfree import nn
from hessianfree.nonlinearities import Plant
from hessianfree.optimizers import HessianFree
from hessianfree.rnnet import RNNet
from hessianfree.support import pictures
from hessianfree.training import History


class Pendulum(Plant):
    """A damped pendulum that is to be held level, at a quarter turn.

    Its state, the angle and its rate, is both the net's input and the last layer's output. The
    first of that layer's two inputs is the torque; the second does nothing.
    """

    DT, FRICTION, GOAL, SETTLED = 0.1, 0.2, np.pi / 2, 25

    def __init__(self, starts: np.ndarray, steps: int) -> None:
        super().__init__()
        self.shape = [len(starts), steps, 2]
        self._starts = starts
        self.reset()

    def reset(self, init: Any = None) -> None:
        self.state = np.array(self._starts[: self.shape[0]] if init is None else init)
        self._seen: list[np.ndarray] = []

    def __call__(self, x: np.ndarray | None) -> np.ndarray:
        self._seen.append(self.state)
        return self.state

    def get_vecs(self) -> tuple[np.ndarray, np.ndarray]:
        inputs = np.stack(self._seen, axis=1)
        targets = np.full_like(inputs, np.nan)
        targets[:, self.SETTLED :] = self.GOAL, 0
        return inputs, targets

    def activation(self, x: np.ndarray) -> np.ndarray:
        self._angle, rate = self.state.T
        acceleration = x[:, 0] - np.sin(self._angle) - self.FRICTION * rate
        self.state = self.state + self.DT * np.stack([rate, acceleration], axis=1)
        return self.state

    def d_activation(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        derivatives = np.zeros((len(x), 2, 2, 3))
        by_input, by_state, output_by_state = np.moveaxis(derivatives, -1, 0)
        by_input[:, 1, 0] = self.DT
        by_state[:] = [[1, self.DT], [0, 1 - self.DT * self.FRICTION]]
        by_state[:, 1, 0] = -self.DT * np.cos(self._angle)
        output_by_state[:] = np.eye(2)
        return derivatives


def plant(plots: pictures.Destination = True, max_epochs: int = 150) -> RNNet:
    """Train a controller through a plant: swing a pendulum up to level, and hold it there.

    Parameters
    ----------
    plots : bool or path
        Whether to show the picture, or where to save it.
    max_epochs : int

    Returns
    -------
    RNNet
    """
    pictures.require(plots)
    rng, steps = np.random.default_rng(0), 40
    train, test = (Pendulum(rng.uniform(-1, 1, (count, 2)), steps) for count in (64, 12))
    net = RNNet([nn.Input(2), nn.Recurrent(16), nn.Dense(2, train)], rng=rng)
    optimizer = HessianFree(CG_iter=20, init_damping=10)

    def keep_steps_short(net: RNNet, history: History) -> None:
        # An update is judged on the recorded inputs, and a long one changes them too much.
        optimizer.damping = max(optimizer.damping, 0.3)

    history = net.run_epochs(
        train, None, optimizer, max_epochs, print_period=25, callback=keep_steps_short
    )

    net.layers[-1] = test
    angles = net.predict(test)[..., 0]
    print(
        f"from new starts, the last angle is within {abs(angles[:, -1] - test.GOAL).max():.3f} rad"
    )
    if plots:
        figure = pictures.new_figure(9, 4)
        curve, paths = figure.subplots(1, 2)
        curve.semilogy(history.train_error)
        curve.set(xlabel="epoch", ylabel="loss in the closed loop")
        seconds = test.DT * np.arange(1, steps + 1)
        paths.plot(seconds, angles.T, color="C0", alpha=0.6)
        paths.hlines(test.GOAL, seconds[test.SETTLED], seconds[-1], "black", "--", label="target")
        paths.set(xlabel="seconds", ylabel="angle (rad), from new starts")
        paths.legend()
        figure.suptitle("Holding a pendulum level")
        pictures.present(figure, plots, "plant")
    return net
