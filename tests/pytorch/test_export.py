"""Whole models as modules of PyTorch, and from there in ONNX."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import hessianfree as hf
from hessianfree import nn
from hessianfree.pytorch import from_torch, to_torch
from tests import every_layer
from tests.cases import CASES, sine
from tests.nn.test_own_layers import Affine

# PyTorch's exporter warns of its own use of PyTorch.
exports = pytest.mark.filterwarnings("ignore")
OWN = [name for name in CASES if "user's own" in name or "smoother" in name]


def run(module, x):
    return module(torch.tensor(x)).detach().numpy()


def in_onnx(module, example, free):
    """A function that onnxruntime computes, with the leading axes named by `free`."""
    import onnxruntime

    axes = [dict(enumerate(free))]
    arguments = (torch.tensor(example),)
    torch.onnx.export(module, arguments, "model.onnx", dynamic_shapes=axes, input_names=["x"])
    session = onnxruntime.InferenceSession("model.onnx")
    assert session.get_outputs()[0].shape[: len(free)] == free
    return lambda x: session.run(None, {"x": x})[0]


@pytest.mark.parametrize("name", [name for name in CASES if name not in OWN])
def test_the_table_of_nets(name):
    net, x, _ = CASES[name].build(hf)
    np.testing.assert_allclose(run(to_torch(net), x), net.predict(x), atol=1e-12, strict=True)


@pytest.mark.parametrize("name", every_layer.NETS)
def test_every_layer(name):
    net, random_state = every_layer.build(name), torch.get_rng_state()
    x, module = every_layer.inputs_for(net), to_torch(net)
    expected = net.predict(x)
    net.W[:] = 0
    assert torch.equal(random_state, torch.get_rng_state())
    np.testing.assert_allclose(run(module, x), expected, atol=1e-12, strict=True)
    single = run(pickle.loads(pickle.dumps(module)).float(), x.astype(np.float32))
    np.testing.assert_allclose(single, expected.astype(np.float32), atol=1e-4, strict=True)


@pytest.mark.parametrize("name", ["dense", "images"])
def test_the_pickle_of_a_net_without_loops_names_only_pytorch(name):
    assert b"hessianfree" not in pickle.dumps(to_torch(every_layer.build(name)))


@exports
@pytest.mark.parametrize("name", every_layer.NETS)
def test_onnx_takes_any_batch_and_any_steps(name):
    net = every_layer.build(name, np.float32)
    free = ["batch", "steps"][: 1 + isinstance(net, hf.RNNet)]
    exported = in_onnx(to_torch(net), every_layer.inputs_for(net), free)
    for x in every_layer.inputs_for(net, 1, 1), every_layer.inputs_for(net, 5, 9):
        np.testing.assert_allclose(exported(x), net.predict(x), atol=1e-4, strict=True)


@exports
def test_an_exported_program_runs_without_the_library():
    net = hf.RNNet([2, 3, 1], rng=0)
    example, x = (torch.tensor(every_layer.inputs_for(net, n, n + 1)) for n in (2, 5))
    free = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)]
    torch.export.save(torch.export.export(to_torch(net), (example,), dynamic_shapes=free), "m.pt2")
    torch.save(x, "x.pt")
    program = """import sys, torch; sys.modules["hessianfree"] = None
torch.save(torch.export.load("m.pt2").module()(torch.load("x.pt")).detach(), "y.pt")"""
    subprocess.run([sys.executable, "-c", program], check=True)
    np.testing.assert_allclose(torch.load("y.pt"), net.predict(x.numpy()), atol=1e-5)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_a_recurrent_layer_keeps_its_start_and_the_ways_of_an_rnn(activation):
    net, twin = (
        hf.RNNet([nn.Input(2), nn.Recurrent(3, activation)], dtype=np.float64, rng=seed)
        for seed in (0, 1)
    )
    net.W += 0.3
    x, module = every_layer.inputs_for(net), to_torch(net, 1)
    head, state = module(torch.tensor(x[0, :2]))
    tail, _ = module(torch.tensor(x[0, 2:]), state)
    np.testing.assert_allclose(torch.cat([head, tail]).detach(), net.predict(x)[0])
    from_torch(twin, 1, module)
    np.testing.assert_array_equal(twin.W, net.W)


def test_a_subclass_that_only_fills_in_arguments():
    class Hidden(nn.Dense):
        def __init__(self):
            super().__init__(3, "tanh")

    net, x = hf.FFNet([nn.Input(2), Hidden()]), np.ones((1, 2), np.float32)
    np.testing.assert_allclose(run(to_torch(net), x), net.predict(x), atol=1e-6)


class Doubled(hf.FFNet):
    def predict(self, x):
        return 2 * super().predict(x)


class Silent(nn.Dense):
    def drive(self, backend, wiring, state, rows):
        backend.fill(state.logits[rows], 0)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: hf.FFNet([2, 1], sine(hf)), "layer 1.*nonlinearity of your own"),
        (lambda: hf.RNNet([2, 1], layers=hf.nl.Continuous(sine(hf))), "nonlinearity of your own"),
        (lambda: hf.FFNet([nn.Input(2), Affine(1)]), "layer 1.*class of your own"),
        (lambda: hf.FFNet([nn.Input(2), Silent(1)]), "layer 1.*class of your own"),
        (lambda: Doubled([2, 1]), "Doubled replaces predict"),
        (lambda: torch.nn.Tanh(), "not a Tanh"),
    ],
)
def test_code_of_the_users_own_is_refused(make, words):
    with pytest.raises(TypeError, match=words):
        to_torch(make())


# Estimators


def fitted(kind):
    """An estimator in odd units with a constant input, the method that ships, and its inputs."""
    rng = np.random.default_rng(0)
    z = rng.standard_normal((40, 3))
    x = z * [0.01, 300, 0] + [5, -2000, 7]
    if kind == "system":
        x, late = np.vstack([x, x[::-1], x]), np.vstack([z, z[::-1], z])
        model = hf.StateSpaceModel(1, hidden=0, random_state=0).fit(x, 50 + 9 * late[:, 0])
        model.delays_ = np.array([2, 0, 1])
        return model, lambda records: np.stack(model.simulate(list(records))), x.reshape(3, 40, 3)
    targets = {
        "one target": 1e3 + 40 * z[:, 0],
        "three targets": z * [1e-3, 40, 0] + 3,
        "two classes": np.where(z[:, 0] > 0, "a", "b"),
        "three classes": z.argmax(axis=1),
    }
    is_regressor = "target" in kind
    estimator = hf.HFRegressor if is_regressor else hf.HFClassifier
    model = estimator(4, alpha=0.1, max_iter=3, random_state=0).fit(x, targets[kind])
    return model, model.predict if is_regressor else model.predict_proba, x


every_estimator = pytest.mark.parametrize(
    "kind", ["one target", "three targets", "two classes", "three classes", "system"]
)


@every_estimator
def test_an_estimator_keeps_its_units(kind):
    model, predict, x = fitted(kind)
    module = to_torch(model)
    np.testing.assert_allclose(run(module, x + 0.01), predict(x + 0.01), rtol=1e-9, strict=True)
    assert kind == "system" or b"hessianfree" not in pickle.dumps(module)


@exports
@pytest.mark.parametrize("kind", ["one target", "two classes", "system"])
def test_an_estimator_in_onnx(kind):
    model, predict, x = fitted(kind)
    exported = in_onnx(to_torch(model), x, ["batch", "steps"][: x.ndim - 1])
    for part in x[:1], x[:2, :17]:
        np.testing.assert_allclose(exported(part), predict(part), rtol=1e-9, strict=True)


def test_estimators_that_cannot_ship():
    class Logarithmic(hf.HFRegressor):
        def predict(self, X):
            return np.exp(super().predict(X))

    with pytest.raises(TypeError, match="Logarithmic replaces predict"):
        to_torch(Logarithmic())
    for model in hf.HFClassifier(), hf.StateSpaceModel():
        with pytest.raises(ValueError, match="not fitted"):
            to_torch(model)
    with pytest.raises(TypeError, match="only a net has layers"):
        to_torch(hf.HFRegressor(), 1)
