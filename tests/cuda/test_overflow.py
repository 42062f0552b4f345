"""An overflow shows in the loss, and leaves nothing behind in the GPU's matrices."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import Precision
from hessianfree.cuda.backend import convolution
from hessianfree.objective.summed import Summed
from hessianfree.optimizers.cg import ConjugateGradient, LinearSystem
from hessianfree.optimizers.preconditioners import Kronecker, Point
from hessianfree.training.learner import Request
from tests.internals import backend_of, learner_of, objective_of

IMAGES = nn.Input(2, 4, 3), nn.Conv(3, 3, "tanh", padding=1), nn.LRN(3), nn.Conv(3, 1)
POOLED = *IMAGES, nn.MaxPool(2), nn.Dropout(0.2), nn.Conv(3, 2, padding=1), nn.AvgPool(2)
BOTH_WAYS = nn.LSTM(3, bidirectional=True), nn.Recurrent(2, bidirectional=True)
# The layers, and the shape of an example. No size is a multiple of 8, so all have padding.
NETS = {
    "dense": ([nn.Input(3), nn.Dense(5, "tanh"), nn.Dense(3)], (3,)),
    "dropout": ([nn.Input(3), nn.Dense(5), nn.Dropout(0.2), nn.LRN(3), nn.Dense(3)], (3,)),
    "images": ([*POOLED, nn.Dense(3)], (2, 4, 3)),
    "stored patches": ([*IMAGES, nn.Conv(2, 3)], (2, 4, 3)),
    "recurrent": ([nn.Input(3), nn.Recurrent(5), nn.Recurrent(3)], (3, 3)),
    "gated": ([nn.Input(3), nn.GRU(3), nn.Dropout(0.2), nn.LSTM(3)], (3, 3)),
    "both ways": ([nn.Input(3), *BOTH_WAYS, nn.Dense(3)], (3, 3)),
}


class SumOfOne(Summed):
    def __init__(self, term):
        super().__init__(term.backend, term.weights)
        self.term = term

    def terms(self):
        yield self.term

    def part(self, count, seed):
        return self


@pytest.fixture(params=[Precision.TF32, Precision.BF16])
def level(request):
    return request.param


@pytest.fixture(params=NETS)
def net(request, level, gpu, monkeypatch):
    if request.param == "stored patches":
        monkeypatch.setattr(convolution, "MOST_CHANNELS", 0)
    layers, example = NETS[request.param]
    net = (hf.RNNet if len(example) == 2 else hf.FFNet)(layers, rng=0, use_gpu=True)
    if level not in backend_of(net).precisions():
        pytest.skip("this card has only full precision")
    inputs = np.random.default_rng(0).standard_normal((3, *example))
    net.cache_minibatch(inputs, net.predict(inputs) + 1)
    return net


def test_an_overflow_does_not_reach_the_next_update(net, level):
    learner, backend, weights = learner_of(net), backend_of(net), net.W.copy()

    def results_at(point):
        net.W = point.copy()
        objective, product = learner.objective(Request(level)), backend.vector(point.size)
        gradient = backend.download(objective.gradient())
        objective.curvature(level).apply(backend.to_device(weights), product)
        return objective.value(), gradient, backend.download(product)

    before = results_at(weights)
    assert all(np.isfinite(each).all() for each in before)
    assert results_at(weights * np.nan)[0] == np.inf
    np.testing.assert_equal(results_at(weights), before)


@pytest.mark.parametrize("how", ["whole", "summed", "preconditioned"])
def test_a_warm_start_that_overflows_does_not_spoil_the_solve(net, level, how):
    backend, objective = backend_of(net), objective_of(net, Request(level))
    objective = SumOfOne(objective) if how == "summed" else objective
    system = LinearSystem(objective.curvature(level), objective.gradient(), 1.0, None)
    if how == "preconditioned":
        system = system._replace(preconditioner=Kronecker(backend, net.W.size))
        system.preconditioner.fit(Point(objective, level, None, 0), 1.0)
    solver = ConjugateGradient(backend, net.W.size)

    def solution_from(value):
        start = backend.to_device(np.full(net.W.size, value, net.W.dtype))
        return backend.download(solver.solve(system, start, 2, 0)[-1].vector)

    clean = solution_from(0)
    assert np.isfinite(clean).all() and clean.any()
    np.testing.assert_array_equal(solution_from(np.inf), clean)
