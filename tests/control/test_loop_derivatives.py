"""Derivatives round the loop, against PyTorch and finite differences."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import NumpyBackend, Precision
from hessianfree.control import differences
from hessianfree.control.formula_map import ColumnProgram
from hessianfree.curvature.gram import Gram
from hessianfree.formulas.systems import translate_system
from tests.cases import direction, smoother
from tests.control import plants
from tests.control.plants import COUNT, STEPS, controller
from tests.internals import objective_of


def with_torch(net, cut=None):
    """The loss, its gradient and G, for one tanh layer. `cut` is the length of the windows."""
    torch = pytest.importorskip("torch")
    signals = torch.tensor(np.stack(np.broadcast_arrays(*plants.SIGNALS.values()), axis=-1))

    def residuals(weights):
        (w, b), (v, c), loop = (net.get_weights(weights, key) for key in [(0, 1), (1, 2), (1, 1)])
        x, h, found = torch.tensor(plants.STARTS), None, []
        for t in range(STEPS):
            if cut and t and t % cut == 0:
                x, h = x.detach(), h.detach()
            drive = torch.stack(plants.observe(x, signals[:, t], torch), 1) @ w + b
            h = torch.tanh(drive + (0 if not loop else h @ loop[0] if t else loop[1]))
            u = h @ v + c
            x = torch.stack(plants.step(x, u, signals[:, t], torch), 1)
            first, _, third = plants.output(x, signals[:, t])
            found += [plants.EFFORT**0.5 * u.ravel(), *([first - 0.5, third] if t >= 2 else [])]
        return torch.cat(found) / COUNT**0.5

    weights = torch.tensor(net.W)
    r, jacobian = residuals(weights).numpy(), torch.func.jacrev(residuals)(weights).numpy()
    return r @ r / 2, r @ jacobian, jacobian.T @ jacobian


@pytest.mark.parametrize("make", [plants.in_formulas, plants.in_numpy])
@pytest.mark.parametrize(
    ("kind", "cut"), [(nn.Dense, None), (nn.Recurrent, None), (nn.Dense, 3), (nn.Recurrent, 3)]
)
def test_against_pytorch(make, kind, cut, use_gpu):
    options = {"kind": hf.RNNet, "truncation": (cut, cut)} if cut else {}
    net, plant = controller(kind(4, "tanh"), use_gpu=use_gpu, **options), make()
    net.cache_minibatch(plant, None)
    (loss, gradient, matrix), v = with_torch(net, cut), direction(net)
    assert net.error() == pytest.approx(loss, rel=1e-12) == net.error(inputs=plant)
    np.testing.assert_allclose(net.calc_grad(), gradient, atol=2e-9)
    np.testing.assert_allclose(net.calc_G(v), matrix @ v, atol=2e-9)
    assert net.error(net.W + v) == pytest.approx(net.error(net.W + v, plant), rel=1e-12)


@pytest.mark.parametrize("kind", [nn.Dense, nn.Recurrent])
def test_the_exact_matrix_is_that_of_the_closed_loop(kind):
    net = controller(kind(4, "tanh"))
    net.cache_minibatch(plants.in_formulas(), None)
    objective = objective_of(net)
    gram = Gram(objective.backend, net.W.size)
    gram.form(objective)
    np.testing.assert_allclose(gram.matrix, with_torch(net)[2], atol=1e-11)


NETS = {
    "linear": list,
    "dropout": lambda: [nn.Dense(3, "tanh"), nn.Dropout(0.3)],
    "lstm": lambda: [nn.LSTM(2)],
    "gru": lambda: [nn.GRU(2), nn.Dense(2, "tanh")],
    "leaky": lambda: [nn.Dense(2, hf.nl.Continuous("tanh", 2))],
    "own state": lambda: [nn.Dense(2, smoother(hf))],
}


@pytest.mark.parametrize("name", NETS)
def test_any_layers_and_losses_on_them_against_finite_differences(name, use_gpu):
    losses = [hf.loss_funcs.SquaredError(), hf.loss_funcs.SparseL2(0.2, layers=[0, 1], target=1)]
    net = controller(*NETS[name](), loss_type=losses, use_gpu=use_gpu)
    net.cache_minibatch(plants.in_formulas(), None)
    v = direction(net)
    slope = (net.error(net.W + 1e-6 * v) - net.error(net.W - 1e-6 * v)) / 2e-6
    assert net.calc_grad() @ v == pytest.approx(slope, rel=1e-7)
    assert net.calc_G(v) @ net.W == pytest.approx(net.calc_G(net.W) @ v, rel=1e-10)
    if not use_gpu:
        net.check_G(net.calc_G(v), v)


def test_products_are_never_rounded(gpu):
    net = controller(use_gpu=True, dtype=np.float32)
    net.cache_minibatch(plants.in_formulas(), None)
    objective, v = objective_of(net), direction(net).astype(np.float32)
    backend = objective.backend
    objective.curvature(Precision.BF16).apply(backend.to_device(v), out := backend.vector(v.size))
    np.testing.assert_array_equal(backend.download(out), net.calc_G(v))


def test_formulas_from_primitives_equal_numpys():
    texts = (
        "sqrt(max(a, 0)) * b",
        "where(a > 0, log(a), b**5) / (2 + b)",
        "a / 3 - exp(b)**1.5",
        "2",
    )
    system = translate_system(texts, (("a", "b"),), 1)
    points = np.random.default_rng(0).uniform(-1, 1, (9, 2))
    for columns, is_derivative in (system.values, False), (system.jacobians[0], True):
        out = np.zeros((9, len(columns.results)))
        ColumnProgram(NumpyBackend(float), columns, 9, is_derivative)([points], out)
        assert np.isfinite(out).all()
        np.testing.assert_allclose(out, columns(points), rtol=1e-14)


@pytest.mark.parametrize(
    ("function", "slope", "points"),
    [
        (np.sin, np.cos, [0, 1, 30]),
        (np.sin, np.cos, [1e4, 1e4 + 1]),
        (lambda x: np.tanh(1e6 * x), lambda x: 1e6 / np.cosh(1e6 * x) ** 2, [0, 1e-6]),
        (abs, np.sign, [-1, -1e-7, 0, 1e-5]),
        (lambda x: x.clip(-1, 1), lambda x: abs(x) < 1, [0, 1 - 1e-6, 1 + 1e-6, 3]),
        (lambda x: x % 1, np.ones_like, [0, 1e-13, 0.5, 1, 2 - 1e-6]),
        (lambda x: x + np.sign(x), np.ones_like, [-1e-14, 1e-14, 1]),
        (lambda x: np.sqrt(x) ** 2, np.ones_like, [0, 1]),
    ],
    ids=["smooth", "far out", "tiny", "abs", "clip", "wrapped", "friction", "an edge"],
)
def test_differences_find_slopes_beside_kinks_and_jumps(function, slope, points):
    x = np.array(points, float)[:, None]
    found = differences.jacobian(function, [x], function(x), 0)[..., 0]
    np.testing.assert_allclose(found, slope(x), rtol=1e-6, atol=1e-9)


def test_differences_of_a_function_in_float32():
    def rounded(x):
        return np.sin(x).astype(np.float32)

    x = np.linspace(-2, 2, 50)[:, None]
    found = differences.jacobian(rounded, [x], rounded(x), 0)[..., 0]
    np.testing.assert_allclose(found, np.cos(x), atol=1e-3)
