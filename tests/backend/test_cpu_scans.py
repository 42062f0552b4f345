"""The compiled scans against NumPy's step-by-step loops."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nl, nn
from hessianfree.backend import cpu_cell_scans, cpu_scans

LAYERS = {
    **{
        name: lambda size, name=name: nn.Recurrent(size, name)
        for name in ["linear", "tanh", "logistic", "gaussian", "softlif"]
    },
    "relu": lambda size: nn.Recurrent(size, nl.ReLU(0.8)),
    "both ways": lambda size: nn.Recurrent(size, bidirectional=True),
    "leaky": lambda size: nn.Recurrent(size, nl.Continuous("tanh", np.linspace(1, 4, size))),
    "only leaky": lambda size: nn.Dense(size, nl.Continuous("linear", 3)),
    "lstm": nn.LSTM,
    "gru": nn.GRU,
}


def results(name, size, count):
    rng = np.random.default_rng(0)
    net = hf.RNNet([nn.Input(2), LAYERS[name](size), nn.Dense(2)], rng=0, dtype=np.float64)
    net.W = net.W + 0.02 * rng.standard_normal(net.W.size)
    x, y = rng.standard_normal((2, count, 6, 2))
    net.cache_minibatch(x, y)
    found = [net.error(), net.calc_grad(), net.calc_G(rng.standard_normal(net.W.size))]
    activations, memories = net.final_state(x)
    return [*found, net.forward(x, init_activations=activations, init_state=memories)[-1]]


@pytest.mark.parametrize(("size", "count"), [(1, 1), (3, 1), (4, 1), (5, 3), (40, 1), (17, 9)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_scan_gives_what_the_steps_give(name, size, count, monkeypatch, request):
    module, called = cpu_cell_scans if name in ("lstm", "gru") else cpu_scans, set()
    loops = {"_forward", "_linear", "_jvp", "_vjp"} & set(vars(module))
    if count == 1 and size <= 4 and module is cpu_scans and not name.endswith(("leaky", "linear")):
        loops = {"_forward", "_linear_in_registers"}
    for each in loops:
        loop = getattr(module, each)
        monkeypatch.setattr(module, each, lambda *a, n=each, f=loop: (called.add(n), f(*a)))
    compiled = results(name, size, count)
    assert called == loops

    called.clear()
    request.getfixturevalue("cpu_steps")
    for found, expected in zip(compiled, results(name, size, count), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11)
    assert not called


@pytest.mark.parametrize("name", ["tanh", "lstm"])
def test_a_live_step_compiles_nothing(name, monkeypatch):
    for module in cpu_scans, cpu_cell_scans:
        monkeypatch.delattr(module, "_forward")
    net = hf.RNNet([nn.Input(2), LAYERS[name](4), nn.Dense(1)], rng=0)
    assert net.step([1, 2], net.step([0, 1])[1])[0].shape == (1,)
