"""Each preconditioner against dense matrices from PyTorch, over the shared table of nets."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.backend import Precision
from hessianfree.optimizers import preconditioners
from hessianfree.optimizers.preconditioners.base import Point
from tests.cases import CASES
from tests.torch_oracle import oracle

SHIFT = 0.03
every_case = pytest.mark.parametrize("name", CASES)


def cached(name, use_gpu=False, rows=slice(None)):
    net, inputs, targets = CASES[name].build(hf, use_gpu=use_gpu)
    net.cache_minibatch(inputs[rows], targets[rows])
    return net, oracle(net, inputs[rows], targets[rows])[2]


def fitted(net, kind, *options, number=0, precision=Precision.FULL):
    objective, free = net._learner.problem()
    preconditioner = kind(objective.backend, net.W.size, *options)
    preconditioner.fit(Point(objective, precision, free, number), SHIFT)
    return preconditioner


def applied(preconditioner, vector):
    backend = preconditioner.backend
    out = backend.vector(len(vector))
    preconditioner.apply(backend.to_device(vector.astype(backend.dtype)), out)
    return backend.download(out)


def unit(vector):
    return vector / np.linalg.norm(vector)


@every_case
@pytest.mark.parametrize("rows", [slice(None), slice(2, 3)], ids=["all rows", "one row"])
@pytest.mark.parametrize("masked", [False, True], ids=["free", "masked"])
def test_exact_is_a_multiple_of_the_inverse(name, rows, masked, use_gpu):
    net, matrix = cached(name, use_gpu, rows)
    free = np.arange(net.W.size) % 3 != 1 if masked else np.ones(net.W.size, bool)
    net.mask = ~free if masked else None
    vector = np.random.default_rng(0).standard_normal(net.W.size) * free
    expected = np.linalg.solve((matrix + SHIFT * np.eye(len(free)))[free][:, free], vector[free])
    found = applied(fitted(net, preconditioners.Exact), vector)[free]
    np.testing.assert_allclose(unit(found), unit(expected), atol=1e-8)


@every_case
@pytest.mark.parametrize("preconditioner", ["kronecker", "exact", "diagonal"])
def test_the_devices_train_alike(name, preconditioner, gpu):
    def train(use_gpu):
        net, inputs, targets = CASES[name].build(hf, use_gpu=use_gpu)
        optimizer = hf.opt.HessianFree(2, preconditioner=preconditioner, weight_decay=0.01)
        net.run_epochs(inputs, targets, optimizer, 2, 4, print_period=None)
        return net.W

    np.testing.assert_allclose(train(True), train(False), atol=1e-7)
