"""The one table of nets that the tests of derivatives share.

A case takes the package as an argument, so that hessianfree 0.4.0 can run it too.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

ROWS, SEQUENCES = 7, 5
SPARSE = {"init_type": "sparse"}


class Case(NamedTuple):
    shape: list
    options: Callable = lambda hf: {}
    targets: str = "real"
    #: Which results of 0.4.0 are right: "all", "no curvature" or "none".
    predecessor: str = "all"
    #: For an RNNet.
    steps: int | None = None
    #: Gives the layer objects that take the place of the sizes.
    objects: Callable | None = None

    def build(self, hf, **extra):
        options = {"rng": np.random.RandomState(3), "dtype": np.float64, **self.options(hf)}
        shape = self.objects(hf.nn) if self.objects else self.shape
        if isinstance(shape[0], int):  # as 0.4.0 starts
            options["W_init_params"] = SPARSE | options.get("W_init_params", {})
        if self.steps is None:
            return hf.FFNet(shape, **options | extra), *self.data()
        options = {"W_rec_params": {"coeff": 0.4, "biases": -0.2}} | options
        return hf.RNNet(shape, **options | extra), *self.data()

    def data(self):
        rng = np.random.default_rng(5)
        lead = (SEQUENCES, self.steps) if self.steps else (ROWS,)
        inputs = rng.standard_normal((*lead, self.shape[0]))
        targets = rng.random((*lead, self.shape[-1]))
        if "classes" in self.targets:
            targets = (targets == targets.max(axis=-1, keepdims=True)).astype(float)
        if "missing" in self.targets:
            targets[1] = targets[3, ..., 0] = np.nan
        return inputs, targets


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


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


def smoother(hf):
    """A stateful nonlinearity whose three derivatives are diagonal, and all differ."""

    class Smoother(hf.nl.Nonlinearity):
        def __init__(self):
            super().__init__(stateful=True)

        def reset(self, init=None):
            self.state = 0.0 if init is None else init

        def activation(self, x):
            self.before, self.state = self.state + 0 * x, np.sin(x) + 0.7 * np.tanh(self.state)
            return self.state + self.state**2 / 8

        def d_activation(self, x, a):
            return np.stack([np.cos(x), 0.7 / np.cosh(self.before) ** 2, 1 + self.state / 4], -1)

    return Smoother()


def mixer(hf):
    """A stateful nonlinearity whose three derivatives are full, and none symmetric."""

    class Mixer(hf.nl.Nonlinearity):
        def __init__(self):
            super().__init__(stateful=True)

        def reset(self, init=None):
            self.state = init

        def activation(self, x):
            before = 0 * x if self.state is None else self.state
            self.state = np.cumsum(np.tanh(x), axis=1) / 2 + np.roll(before, 1, axis=1) / 2
            return self.state + np.roll(self.state, -1, axis=1) / 4

        def d_activation(self, x, a):
            eye = np.eye(x.shape[1], dtype=x.dtype)
            into = np.tri(x.shape[1], dtype=x.dtype) / np.cosh(x[:, None, :]) ** 2 / 2
            parts = into, np.roll(eye, 1, axis=0) / 2, eye + np.roll(eye, -1, axis=0) / 4
            return np.stack(np.broadcast_arrays(*parts), axis=-1)

    return Mixer()


def cart(hf, batch=3, steps=5):
    """A plant: a position and a velocity, pushed by its first input, and observed as they are."""

    class Cart(hf.nl.Plant):
        def __init__(self):
            super().__init__()
            self.shape = [batch, steps, 2]
            self.calls = []

        def reset(self, init=None):
            self.calls.append(("reset", self.shape[0]))
            start = np.outer(np.linspace(-1, 1.7, self.shape[0]), [1, 0])
            self.state, self.observed = start if init is None else init, []

        def __call__(self, output):
            self.calls.append(("call", output.copy()))
            self.observed.append(self.state)
            return self.state

        def get_vecs(self):
            inputs = np.stack(self.observed, axis=1)
            return inputs, np.zeros_like(inputs)

        def activation(self, x):
            self.calls.append(("activation", None))
            self.state = self.state @ [[1, 0], [0.5, 0.9]] + x @ [[0, 0.5], [0, 0]]
            return self.state

        def d_activation(self, x, a):
            self.calls.append(("d_activation", None))
            parts = np.stack([[[0, 0], [0.5, 0]], [[1, 0.5], [0, 0.9]], np.eye(2)], axis=-1)
            return np.tile(parts, (len(x), 1, 1, 1))

    return Cart()


def continuous(base, tau):
    return lambda hf: hf.nl.Continuous(getattr(hf.nl, base)(), tau=np.array(tau), dt=0.5)


def one_continuous_twice(hf):
    shared = hf.nl.Continuous(hf.nl.Tanh(), tau=2)
    return {"layers": ["Linear", shared, shared]}


def one_smoother_twice(hf):
    return {"layers": ["Linear", *[smoother(hf)] * 2], "W_init_params": {"coeff": 0.5}}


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


def mish(hf):
    return hf.nl.Formula("x * tanh(log(1 + exp(x)))")


def formula_loss(f):
    return f.Formula("log(cosh(y - t))")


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
    "log-softmax likelihood": Case(
        [3, 5, 4],
        net_of("Linear", "log_softmax", "LogSoftmax", loss=lambda f: f.NegativeLogLikelihood()),
        "missing",
        "none",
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
    "formulas": Case(
        [3, 5, 2], net_of(mish, mish, mish, loss=formula_loss), "missing", predecessor="none"
    ),
    "user's own": Case([3, 4, 5, 2], net_of("Linear", sine, running_sum, sine, loss=log_cosh)),
}


def hidden_losses(f):
    return [f.SquaredError(), f.SparseL2(0.3, target=0.1), f.StructuralDamping(0.2)]


def rnn(shape, options, targets="real", predecessor="all", steps=6):
    return Case(shape, options, targets, predecessor, steps)


def truncated(n, k, predecessor="none", targets="real"):
    layers = "Linear", continuous("Tanh", 1.5), "Tanh", "Linear"
    options = net_of(*layers, loss=hidden_losses, truncation=(n, k))
    return rnn([2, 3, 2, 1], options, targets, predecessor)


CASES |= {
    "rnn": rnn([2, 17, 1], lambda hf: {}),
    "rnn of one step": rnn([2, 3, 1], net_of("Linear", "Tanh", "Linear"), steps=1),
    "rnn with skips": rnn(
        [2, 4, 3, 2], net_of("Linear", "Tanh", "ReLU", "Logistic", conns=SKIPS, loss=hidden_losses)
    ),
    "rnn recurring everywhere": rnn(
        [2, 3, 2], net_of("Linear", "SoftLIF", "Gaussian", rec_layers=[2, 1, 0]), predecessor="none"
    ),
    "rnn recurring at the output": rnn(
        [2, 3, 2], net_of("Linear", "Tanh", "Linear", rec_layers=[2])
    ),
    "rnn recurring nowhere": rnn([2, 3, 2], net_of("Linear", "Tanh", "Linear", rec_layers=[])),
    "rnn with missing targets": rnn(
        [2, 3, 2], net_of("Linear", "Tanh", "Linear"), "missing", "no curvature"
    ),
    "rnn with softmax": rnn([2, 3, 2], net_of("Linear", "Softmax", "Tanh")),
    "rnn with recurrent logits": rnn(
        [2, 3, 3],
        net_of("Linear", "Tanh", "Softmax", rec_layers=[1, 2], loss=lambda f: f.CrossEntropy()),
        "classes",
        "no curvature",
    ),
    "rnn with log-softmax": rnn(
        [2, 3, 3],
        net_of(
            *("Linear", "LogSoftmax", "LogSoftmax"),
            rec_layers=[1, 2],
            loss=lambda f: [f.NegativeLogLikelihood(), f.SquaredError()],
        ),
        "classes missing",
        "none",
    ),
    "continuous log-softmax": rnn(
        [2, 3, 3],
        net_of(
            *("Linear", "Tanh", continuous("LogSoftmax", 2)),
            loss=lambda f: f.NegativeLogLikelihood(),
        ),
        "classes",
        "none",
    ),
    "rnn with recurrent logits and output": rnn(
        [2, 2],
        net_of(
            "Linear",
            "Logistic",
            rec_layers=[1],
            loss=lambda f: [f.BinaryCrossEntropy(), f.SquaredError()],
        ),
        predecessor="none",
    ),
    "continuous": rnn(
        [2, 3, 2], net_of("Linear", continuous("Tanh", [1, 2, 4]), continuous("Linear", 2))
    ),
    "continuous input and softmax": rnn(
        [2, 3, 2],
        net_of(continuous("Tanh", 2), continuous("Softmax", 1), "Tanh"),
        predecessor="none",
    ),
    "rnn of formulas": rnn(
        [2, 3, 2],
        net_of("Linear", mish, lambda hf: hf.nl.Continuous(mish(hf), 2), loss=formula_loss),
        "missing",
        "none",
    ),
    "one continuous twice": rnn([2, 3, 3], one_continuous_twice, predecessor="none"),
    "one smoother twice": rnn([2, 3, 3], one_smoother_twice, predecessor="none"),
    "rnn of the user's own": rnn(
        [2, 3, 3, 2], net_of("Linear", sine, running_sum, "Tanh", loss=log_cosh)
    ),
    "stateful of the user's own": rnn([2, 3, 3, 3], net_of("Linear", smoother, mixer, mixer)),
    "one whole window": truncated(6, 6, "all"),
    "windows that tile": truncated(2, 2, "no curvature"),
    "a last partial window": truncated(4, 4),
    "overlapping windows": truncated(1, 3),
    "overlapping and partial windows": truncated(4, 5, targets="missing"),
    "windows of the user's own": rnn(
        [2, 3, 3], net_of("Linear", smoother, mixer, truncation=(2, 3)), predecessor="none"
    ),
}


def state_space(*middle, **options):
    def objects(nn):
        return [nn.Input(2), *(getattr(nn, name)(*arguments) for name, *arguments in middle)]

    options = {"W_init_params": {"coeff": 2, "biases": 0.1}} | options
    return Case([2, middle[-1][1]], lambda hf: options, "missing", "none", 6, objects)


CASES |= {
    "state space": state_space(("StateSpace", 2, 3, 4)),
    "linear state space": state_space(("StateSpace", 1, 2, 0)),
    "state space between layers, in windows": state_space(
        *[("Dense", 3, "tanh"), ("StateSpace", 2, 1, 3, "abs"), ("Dense", 2, "tanh")],
        conns={0: [1, 2], 1: [2, 3], 2: [3]},
        truncation=(2, 3),
    ),
}
