"""Sequences in groups of about one length give what they give padded to the longest."""

import tracemalloc

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import loss_funcs, nl, nn
from hessianfree.objective import grouping
from hessianfree.objective.chunked import Grouped
from hessianfree.objective.data import Dataset
from hessianfree.processes.shards import _padded
from hessianfree.support.ragged import Ragged
from hessianfree.support.stored import Stored
from tests.conftest import tune

LENGTHS = [3, 31, 1, 4, 10, 3, 2, 9, 3]


class Quartic(loss_funcs.LossFunction):
    """Not a sum over the examples."""

    def batch_loss(self, activities, targets):
        return np.mean((activities[-1] - targets) ** 2) ** 2

    def d_loss(self, activities, targets):
        errors = activities[-1] - targets
        return [None, None, errors * np.mean(errors**2)]

    def d2_loss(self, activities, targets):
        return [None, None, np.ones_like(targets)]


HIDDEN_LOSSES = [loss_funcs.SparseL2(0.1, target=0.2), loss_funcs.StructuralDamping(0.3)]
NETS = {
    "plain": ([nn.Recurrent(4)], {}),
    "both ways": ([nn.GRU(3, bidirectional=True), nn.Dropout(0.3)], {}),
    "leaky": ([nn.Recurrent(4, nl.Continuous("tanh", 2))], {}),
    "truncated": ([nn.Recurrent(4)], {"truncation": (4, 6)}),
    "hidden losses": (
        [nn.Recurrent(4)],
        {"loss_type": [loss_funcs.SquaredError(), *HIDDEN_LOSSES]},
    ),
    "own loss": ([nn.Recurrent(4)], {"loss_type": Quartic()}),
    "limited": ([nn.Recurrent(4)], {"memory_limit": 2**26}),
}


def group(monkeypatch, wanted):
    whole = (1, 0) if wanted else (np.inf, 0)
    options = {"whole_on_cpu": whole, "whole_on_gpu": whole, "within_group": (1.25, 0)}
    tune(monkeypatch, grouping, "GROUPS", **options)


def sequences(lengths):
    rng = np.random.default_rng(0)
    x = [rng.standard_normal((steps, 2)) for steps in lengths]
    return x, [np.tanh(each[:, :1] + np.roll(each[:, 1:], 1, axis=0)) for each in x]


def new_net(name, **more):
    layers, options = NETS[name]
    return hf.RNNet([nn.Input(2), *layers, nn.Dense(1)], rng=0, dtype=np.float64, **options, **more)


def results(name, use_gpu, is_grouped):
    net, (x, y) = new_net(name, use_gpu=use_gpu), sequences(LENGTHS)
    v = np.random.default_rng(1).standard_normal(net.W.size)
    net.cache_minibatch(x, y)
    assert isinstance(net._learner.own_objective(), Grouped) == is_grouped
    found = [net.error(), net.error(net.W + v), net.calc_grad(), net.calc_G(v)]
    found += [row[:steps] for row, steps in zip(net.activations[1], LENGTHS, strict=True)]
    found += [net.error(inputs=x, targets=y), *net.predict(x)]
    outputs, derivatives = net.forward(x, deriv=True)
    return [*found, *outputs[1], *derivatives[1]]


@pytest.mark.parametrize("name", NETS)
def test_groups_change_no_result(name, use_gpu, monkeypatch):
    group(monkeypatch, False)
    padded = results(name, False, False)
    group(monkeypatch, True)
    for found, expected in zip(results(name, use_gpu, True), padded, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11, strict=True)


@pytest.mark.parametrize("preconditioner", [None, "exact"])
def test_groups_change_no_update(preconditioner, use_gpu, monkeypatch):
    def trained(wanted, use_gpu):
        group(monkeypatch, wanted)
        net = new_net("plain", use_gpu=use_gpu)
        optimizer = hf.opt.HessianFree(CG_iter=3, preconditioner=preconditioner, weight_decay=0)
        net.run_epochs(*sequences(LENGTHS), optimizer, 1, minibatch_size=5, print_period=None)
        return net.W

    np.testing.assert_allclose(trained(True, use_gpu), trained(False, False), atol=1e-6)


def test_one_long_sequence_takes_no_more_than_twice_the_memory():
    def peak(longest):
        net, (x, y) = hf.RNNet([2, 24, 1], rng=0), sequences([20] * 299 + [longest])
        tracemalloc.start()
        history = net.run_epochs(x, [each / 2 + 0.5 for each in y], max_epochs=3, print_period=None)
        net.predict(x)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert history.train_error[-1] < history.train_error[0]
        return size

    peak(50)  # which may compile
    assert peak(1200) < 2 * peak(20)


def test_a_cached_batch_does_not_follow_edits():
    net, (x, y) = new_net("plain"), sequences([2] * 99 + [200])
    net.cache_minibatch(x, y)
    before = net.error(net.W)
    y[0] += 1
    assert net.error(net.W) == before
    assert net.inputs.shape == (100, 200, 2)


def test_groups_go_with_a_truncation_that_skips_steps(monkeypatch):
    x, y = sequences([4, 8, 4, 32])
    for each in y:
        each[np.arange(len(each)) % 4 < 2] = np.nan

    def gradient(wanted):
        group(monkeypatch, wanted)
        net = new_net("plain", truncation=(4, 2))
        net.cache_minibatch(x, y)
        return net.calc_grad()

    np.testing.assert_allclose(gradient(True), gradient(False))


@pytest.mark.parametrize("limit", [None, 2**20])
@pytest.mark.parametrize("name", ["cache_minibatch", "error"])
def test_a_replaced_method_is_given_the_sequences(name, limit):
    def trained(replaces):
        net = new_net("plain", memory_limit=limit)
        if replaces:
            setattr(net, name, lambda *a, **k: getattr(hf.RNNet, name)(net, *a, **k))
        optimizer = hf.opt.HessianFree(2, preconditioner=None, weight_decay=0)
        return net.run_epochs(*sequences(LENGTHS), optimizer, 1, print_period=None).train_error

    assert trained(True) == pytest.approx(trained(False))


@pytest.mark.parametrize("form", ["padded", "ragged", "stored"])
def test_a_shard_keeps_no_padding_for_the_longest_of_another_process(form):
    lengths = {"padded": [3, 4, 2], "ragged": LENGTHS, "stored": [3, 3, 3]}[form]
    x, y = sequences(lengths)
    shard = new_net("plain")._learner.checked_data(x, y)
    if form == "stored":
        shard = Dataset(*(Stored(np.array(each), np.dtype(float), 100) for each in (x, y)))
    longer = _padded(shard, 50)
    assert isinstance(longer.inputs, Ragged)
    found = longer.rows(np.array([2, 0])).subset().rows(np.array([1])).examples
    np.testing.assert_array_equal(found.inputs[0], np.pad(x[0], [(0, 47), (0, 0)]))
    np.testing.assert_array_equal(found.targets[0], [*y[0], *[[np.nan]] * 47])
