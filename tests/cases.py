"""The one table of nets that the tests of derivatives share.

A case takes the package as an argument, so that hessianfree 0.4.0 can run it too.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

ROWS = 7


class Case(NamedTuple):
    shape: list
    options: Callable = lambda hf: {}
    targets: str = "real"
    #: Which results of 0.4.0 are right: "all", "no curvature" or "none".
    predecessor: str = "all"

    def build(self, hf, **extra):
        options = {"rng": np.random.RandomState(3), "dtype": np.float64, **self.options(hf)}
        net = hf.FFNet(self.shape, **options | extra)
        return net, *self.data()

    def data(self):
        rng = np.random.default_rng(5)
        inputs = rng.standard_normal((ROWS, self.shape[0]))
        targets = rng.random((ROWS, self.shape[-1]))
        if "classes" in self.targets:
            targets = (targets == targets.max(axis=-1, keepdims=True)).astype(float)
        if "missing" in self.targets:
            targets[1] = targets[3, ..., 0] = np.nan
        return inputs, targets


def direction(net):
    return np.random.default_rng(7).standard_normal(net.W.size).astype(net.W.dtype)


def sine(hf):
    class Sine(hf.nl.Nonlinearity):
        def activation(self, x):
            return np.sin(x)

        def d_activation(self, x, a):
            return np.cos(x)

    return Sine()


def running_sum(hf):
    """A nonlinearity whose Jacobian is neither diagonal nor symmetric."""

    class RunningSum(hf.nl.Nonlinearity):
        def activation(self, x):
            return np.cumsum(np.tanh(x), axis=1) / 2

        def d_activation(self, x, a):
            return np.tri(x.shape[1], dtype=x.dtype) / np.cosh(x[:, None, :]) ** 2 / 2

    return RunningSum()


def log_cosh(hf):
    class LogCosh(hf.loss_funcs.LossFunction):
        @hf.loss_funcs.output_loss
        def loss(self, output, targets):
            return np.log(np.cosh(output - targets))

        @hf.loss_funcs.output_loss
        def d_loss(self, output, targets):
            return np.tanh(output - targets)

        @hf.loss_funcs.output_loss
        def d2_loss(self, output, targets):
            return np.cosh(output - targets) ** -2

    return LogCosh()


def net_of(*layers, loss=None, **options):
    """Options whose nonlinearities and losses are names, or functions of the package."""

    def make(hf):
        made = {"layers": [each if isinstance(each, str) else each(hf) for each in layers]}
        if loss:
            made["loss_type"] = loss(hf) if loss is log_cosh else loss(hf.loss_funcs)
        return {"W_init_params": {"coeff": 0.6, "biases": 0.1}} | made | options

    return make


SKIPS = {0: [2, 1, 3], 1: [3, 2], 2: [3]}

CASES = {
    "defaults": Case([20, 6, 2]),
    "uniform": Case([3, 4, 2], lambda hf: {"W_init_params": {"init_type": "uniform", "coeff": 2}}),
    "mixed init": Case(
        [3, 4, 2],
        lambda hf: {"W_init_params": {"init_type": ["gaussian", "sparse"], "biases": [0.5, -1]}},
    ),
    "one connection": Case([1, 1], net_of("Linear", "Linear")),
    "pointwise": Case(
        [3, 9, 5, 4, 6, 2],
        net_of("Tanh", lambda hf: hf.nl.ReLU(1.0), "Gaussian", "Linear", "SoftLIF", "Logistic"),
    ),
    "skips": Case([3, 4, 5, 2], net_of("Linear", "Tanh", "Logistic", "Linear", conns=SKIPS)),
    "unfed layer": Case(
        [3, 4, 2, 2],
        net_of("Linear", "Tanh", "Logistic", "Tanh", conns={0: [1], 1: [3], 2: [3]}),
        predecessor="none",
    ),
    "dead end": Case(
        [3, 4, 5, 2],
        net_of("Linear", "Tanh", "Tanh", "Tanh", conns={0: [1], 1: [2, 3]}),
        predecessor="none",
    ),
    "hidden softmax": Case([3, 4, 3], net_of("Linear", "Softmax", "Softmax")),
    "missing targets": Case([3, 4, 2], targets="missing", predecessor="no curvature"),
    "softmax cross-entropy": Case(
        [3, 5, 4],
        net_of("Linear", "Tanh", "Softmax", loss=lambda f: f.CrossEntropy()),
        "classes missing",
        "no curvature",
    ),
    "logistic cross-entropy": Case(
        [3, 5, 4], net_of("Linear", "Tanh", "Logistic", loss=lambda f: f.CrossEntropy())
    ),
    "gaussian cross-entropy": Case(
        [3, 5, 2],
        net_of("Linear", "Tanh", "Gaussian", loss=lambda f: f.CrossEntropy()),
        predecessor="none",
    ),
    "binary cross-entropy": Case(
        [3, 5, 2],
        net_of("Linear", "Tanh", "Logistic", loss=lambda f: f.BinaryCrossEntropy()),
        "missing",
        "none",
    ),
    "softmax binary cross-entropy": Case(
        [3, 3],
        net_of("Linear", "Softmax", loss=lambda f: f.BinaryCrossEntropy()),
        predecessor="none",
    ),
    "hidden losses": Case(
        [3, 4, 5, 2],
        net_of(
            *("Linear", "Tanh", "Logistic", "Linear"),
            conns=SKIPS,
            loss=lambda f: [
                f.SquaredError(),
                f.SparseL1(0.1, target=0.2),
                f.SparseL2(0.3, layers=[0, 2], target=0.1),
                f.StructuralDamping(0.2, layers=[1]),
            ],
        ),
    ),
    "losses on logits and output": Case(
        [3, 4, 3],
        net_of(
            *("Linear", "Tanh", "Softmax"),
            loss=lambda f: [f.CrossEntropy(), f.SquaredError(), f.SparseL2(0.5, layers=[-1])],
        ),
        predecessor="none",
    ),
    "user's own": Case([3, 4, 5, 2], net_of("Linear", sine, running_sum, sine, loss=log_cosh)),
}
