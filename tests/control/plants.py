"""One plant with everything, as formulas, in NumPy and in PyTorch; and nets to control it."""

import numpy as np

import hessianfree as hf
from hessianfree import nn

COUNT, STEPS, EFFORT = 3, 6, 0.3
_RNG = np.random.default_rng(0)
STARTS = _RNG.uniform(-1, 1, (COUNT, 2))
SIGNALS = {"r": _RNG.uniform(-1, 1, (COUNT, STEPS)), "M": 1 + _RNG.random((COUNT, 1))}
TASK = {"goal": [0.5, np.nan, 0], "settle": 2, "effort": EFFORT, "signals": SIGNALS}


def step(x, u, w, xp=np):
    (p, v), (a, b), (_, mass) = x.T, u.T, w.T
    return p + 0.3 * v + 0.1 * b, v + 0.3 * (a.clip(-0.2, 0.4) - xp.sin(p) - v * abs(v)) / mass


def observe(x, w, xp=np):
    return x[:, 0] - w[:, 0], xp.sin(x[:, 1]), w[:, 1]


def output(x, w, xp=np):
    return x[:, 0] * w[:, 1], x[:, 0], x[:, 0] * x[:, 1]


def in_numpy():
    return hf.StepPlant(step, STARTS, STEPS, observe=observe, output=output, **TASK)


def in_formulas():
    return hf.StepPlant(
        {"p": "p + dt * v + 0.1 * b", "v": "v + dt * (m - sin(p) - v * abs(v)) / M"},
        STARTS,
        STEPS,
        commands=["a", "b"],
        define={"dt": 0.3, "m": "min(max(a, -0.2), 0.4)"},
        observe=["p - r", "sin(v)", "M"],
        output=["p * M", "p", "p * v"],
        **TASK,
    )


def pendulum(count=16, seed=0, **options):
    equations = {"angle": "angle + 0.2 * rate", "rate": "rate + 0.2 * (u - sin(angle))"}
    starts = np.random.default_rng(seed).uniform(-1, 1, (count, 2))
    settings = {"starts": starts, "steps": 14, "goal": [np.pi, 0], "settle": 9}
    return hf.StepPlant(equations, **settings | options)


def controller(*hidden, inputs=3, outputs=2, kind=None, **options):
    kind = kind or (hf.RNNet if any(layer.remembers for layer in hidden) else hf.FFNet)
    layers = [nn.Input(inputs), *hidden, nn.Dense(outputs)]
    return kind(layers, **{"rng": 0, "dtype": np.float64} | options)
