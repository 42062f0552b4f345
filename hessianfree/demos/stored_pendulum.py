"""The demo's earlier plant. It is the last layer of nets that users have stored, so it stays."""

from typing import Any

import numpy as np

from hessianfree.nonlinearities import Plant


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
