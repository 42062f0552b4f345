"""Nets of every kind to pickle. Stored pickles name this module and its classes."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hessianfree as hf
from hessianfree import loss_funcs as losses
from hessianfree import nl, nn

FILE = Path(__file__).parent / "data" / "released" / "kinds.pkl"
ROWS = np.random.default_rng(0).uniform(-1, 1, (600, 2))
VALUES = 0.5 + np.sin(2 * ROWS[:, :1]) * ROWS[:, 1:] / 2
CLASSES = np.eye(2)[(VALUES[:, 0] > 0.5) * 1]
SEQUENCES = ROWS.reshape(100, 6, 2)[:20], VALUES.reshape(100, 6, 1)[:20]
IMAGES = ROWS[:360].reshape(20, 1, 6, 6), VALUES[:20]


class Sine(nl.Nonlinearity):
    def activation(self, x):
        return np.sin(x)

    def d_activation(self, x, a):
        return np.cos(x)


class Wide(nn.Dense):
    pass


class Decaying(hf.FFNet):
    def calc_G(self, v, damping=0, out=None):
        return super().calc_G(v, damping + 0.1, out)


class Momentum(hf.opt.Optimizer):
    velocity = 0

    def compute_update(self, printing=False):
        self.velocity = 0.5 * self.velocity - 0.1 * self.net.calc_grad()
        return self.velocity


class OwnSolver(hf.opt.HessianFree):
    def conjugate_gradient(self, *args, **kwargs):
        return super().conjugate_gradient(*args, **kwargs)


class DropsItsLog:
    """Pickles as the manual of `pickle` shows."""

    def __getstate__(self):
        state = vars(self).copy()
        del state["log"]
        return state

    def __setstate__(self, state):
        vars(self).update(state, log=print)


class LoggingNet(DropsItsLog, hf.FFNet):
    pass


class LoggingOptimizer(hf.opt.HessianFree):
    def __getstate__(self):
        return {key: value for key, value in super().__getstate__().items() if key != "log"}

    def __setstate__(self, state):
        vars(self).update(state, log=print)


class CopyingOptimizer(DropsItsLog, hf.opt.HessianFree):
    pass


def halve(vector):
    return vector / 2


class Kind(NamedTuple):
    build: Callable
    data: tuple = (ROWS, VALUES)
    minibatch_size: int | None = None
    #: The part that is pickled before the net.
    root: Callable = lambda net: net


def net_of(*layers, optimizer=None, kind=hf.FFNet, **options):
    layers = layers or (nn.Input(2), nn.Dense(4, "tanh"), nn.Dense(1))
    net = kind(list(layers), **{"rng": 0, "dtype": np.float64} | options)
    net.optimizer = optimizer or hf.opt.HessianFree(preconditioner="kronecker")
    return net


def solved_with(preconditioner, **options):
    return lambda: net_of(optimizer=hf.opt.HessianFree(5, preconditioner=preconditioner, **options))


def classifier(output, loss):
    return lambda: net_of(nn.Input(2), nn.Dense(3, "tanh"), nn.Dense(2, output), loss_type=loss())


def nonlinearities():
    kinds = nl.Logistic(), nl.Gaussian(), nl.SoftLIF(), nl.Formula("x * tanh(x)"), nl.Linear()
    loss = [losses.Formula("(y - t)**2"), losses.SparseL1(0.01), losses.SparseL2(0.01, [1], 0.1)]
    return net_of(nn.Input(2), *(nn.Dense(2, f) for f in kinds), nn.Dense(1), loss_type=loss)


def images():
    middle = nn.MixedScaleDense(2, 1), nn.Conv(2, 2, nl.ReLU(5)), nn.LRN(2), nn.MaxPool(2)
    layers = nn.Input(1, 6, 6), *middle, nn.Dropout(0.2), nn.AvgPool(2), nn.Dense(1)
    return net_of(*layers, optimizer=hf.opt.SGD(0.1, True), rng=np.random.default_rng(0))


def recurrent():
    optimizer = hf.opt.HessianFree(preconditioner="kronecker")
    middle = nn.LSTM(2, bidirectional=True), nn.GRU(2), nn.Recurrent(2, "tanh", skip_input=True)
    loss = [losses.SquaredError(), losses.StructuralDamping(0.03, optimizer=optimizer)]
    layers = nn.Input(2), *middle, nn.Dense(1)
    return net_of(*layers, optimizer=optimizer, kind=hf.RNNet, loss_type=loss)


def recurrent_input():
    options = {"layers": nl.Continuous(nl.Tanh(), 2), "rec_layers": [0, 1], "truncation": (3, 4)}
    return net_of(2, 3, 1, optimizer=hf.opt.HessianFree(4), kind=hf.RNNet, **options)


def own_parts():
    layers = nn.Input(2), Wide(3, Sine()), nn.Dense(1)
    net = net_of(*layers, optimizer=Momentum(), conns={0: [2, 1], 1: [2]}, memory_limit=2**26)
    net.mask, net.after, net.layers[1].net, net.wide = [0, 3], halve, net, layers[1]
    layers[1].net = net
    return net


def own_states():
    net = net_of(optimizer=LoggingOptimizer(preconditioner="kronecker"), kind=LoggingNet)
    net.log = net.optimizer.log = lambda words: None
    return net


KINDS = {
    "plain CG": Kind(solved_with(None)),
    "diagonal": Kind(solved_with("diagonal", curvature_batch=300)),
    "exact": Kind(solved_with("exact", weight_decay=1e-3), root=lambda net: net.optimizer),
    "K-FAC on minibatches": Kind(solved_with("kronecker"), minibatch_size=100),
    "own preconditioner": Kind(solved_with(halve)),
    "own solver": Kind(lambda: net_of(optimizer=OwnSolver(4))),
    "own product": Kind(lambda: net_of(optimizer=hf.opt.HessianFree(4), kind=Decaying)),
    "own nonlinearity first": Kind(own_parts, root=lambda net: net.layers[1]),
    "own layer first": Kind(own_parts, root=lambda net: net.wide),
    "own states": Kind(own_states, root=lambda net: net.optimizer),
    "softmax": Kind(classifier("softmax", losses.CrossEntropy), (ROWS, CLASSES)),
    "logistic": Kind(classifier("logistic", losses.BinaryCrossEntropy), (ROWS, CLASSES)),
    "likelihood": Kind(classifier(nl.LogSoftmax(), losses.NegativeLogLikelihood), (ROWS, CLASSES)),
    "nonlinearities": Kind(nonlinearities),
    "images": Kind(images, IMAGES, 10),
    "recurrent, loss first": Kind(recurrent, SEQUENCES, root=lambda net: net.loss),
    "recurrent input": Kind(recurrent_input, SEQUENCES),
}


def go_on(name, net, epochs):
    kind = KINDS[name]
    options = {"minibatch_size": kind.minibatch_size, "print_period": None, "target_err": 0}
    return net.run_epochs(*kind.data, max_epochs=epochs, **options)


def estimators():
    options = {"max_iter": 8, "early_stopping": True, "random_state": 0}
    yield hf.HFRegressor(3, **options).fit(ROWS, 10 * VALUES[:, 0])
    yield hf.HFClassifier(3, **options).fit(ROWS, CLASSES[:, 0])
