"""hessianfree.pytorch.HessianFree, against FFNet, dense matrices and known fits."""

import copy
import dataclasses
import io
import math
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

import hessianfree as hf
from hessianfree.demos.shock import gradient
from hessianfree.pytorch import HessianFree, from_torch, to_torch, tuning
from tests.demos.test_demos import is_picture, python

every_preconditioner = pytest.mark.parametrize(
    "preconditioner", [None, "diagonal", "sketch", "exact"]
)
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
# PyTorch says this once, when cuBLAS is first used from autograd's own thread.
pytestmark = pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS")


def normal(device, *shape, dtype=torch.float64):
    """The same numbers on either device."""
    return torch.randn(*shape, dtype=torch.float64).to(device, dtype)


def mlp(device, *middle, sizes=(3, 6, 2), dtype=torch.float64):
    layers = nn.Linear(*sizes[:2]), *middle, nn.Tanh(), nn.Linear(*sizes[1:])
    return nn.Sequential(*layers).to(device, dtype)


def parameter(device, values, dtype=torch.float64):
    return torch.tensor(values, device=device, dtype=dtype, requires_grad=True)


def flat(model):
    return parameters_to_vector(model.parameters()).detach()


def losses(optimizer, steps, *callables):
    return [optimizer.step(*callables).item() for _ in range(steps)]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def retune(monkeypatch, name, **values):
    monkeypatch.setattr(tuning, name, dataclasses.replace(getattr(tuning, name), **values))


# The step


@pytest.mark.parametrize("classifies", [False, True], ids=["squares", "cross-entropy"])
@pytest.mark.parametrize(("damping", "CG_iter"), [(1.0, 250), (0.05, 8), (1e-4, 8)])
def test_plain_steps_are_those_of_ffnet(device, classifies, damping, CG_iter):
    """Long, weakly damped solves magnify rounding, until FFNet's own step depends on row order."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 4)), np.eye(3)[rng.integers(3, size=30)]
    last = hf.nn.Dense(3, "softmax" if classifies else "linear")
    loss_type = hf.loss_funcs.CrossEntropy() if classifies else hf.loss_funcs.SquaredError()
    layers = [hf.nn.Input(4), hf.nn.Dense(7, "tanh"), last]
    net, twin = (hf.FFNet(layers, loss_type=loss_type, dtype=np.float64, rng=0) for _ in range(2))
    net.optimizer = hf.opt.HessianFree(CG_iter, damping, preconditioner=None)
    net.cache_minibatch(x, y)

    model = nn.Sequential(to_torch(net, 1), nn.Tanh(), to_torch(net, 2)).to(device)
    optimizer = HessianFree(model.parameters(), CG_iter, damping, preconditioner=None)
    inputs, targets = torch.tensor(x, device=device), torch.tensor(y, device=device)

    def loss(out):
        return F.cross_entropy(out, targets) if classifies else (out - targets).square().sum() / 60

    for _ in range(3):
        before = optimizer.step(lambda: model(inputs), loss)
        assert before.item() == pytest.approx(net.error(None, x, y), abs=1e-8)
        update = net.optimizer.compute_update()
        net.W += update
        net.cache_minibatch(x, y)
        from_torch(twin, 1, model[0])
        from_torch(twin, 2, model[2])
        assert abs(update).max() > 1e-2
        np.testing.assert_allclose(twin.W, net.W, rtol=0, atol=1e-8)
        assert optimizer.damping == pytest.approx(net.optimizer.damping)


@every_preconditioner
@both_types
def test_a_fit_converges_and_further_steps_are_harmless(device, preconditioner, dtype):
    x, y = normal(device, 40, 3, dtype=dtype), normal(device, 40, dtype=dtype)
    w = parameter(device, [0.0, 0, 0], dtype)
    optimizer = HessianFree([w], preconditioner=preconditioner)
    history = losses(optimizer, 45, lambda: x @ w - y)
    assert history == sorted(history, reverse=True) and w.grad is None
    best = np.linalg.lstsq(x.cpu().double().numpy(), y.cpu().double().numpy())[0]
    np.testing.assert_allclose(
        w.detach().cpu().numpy(), best, atol=3 * torch.finfo(dtype).eps ** 0.5
    )
    # Nor has the damping run away: it follows new data at once.
    assert losses(optimizer, 25, lambda: x @ (w - 5))[-1] < 1e-6


@pytest.mark.parametrize("seed", range(8))
def test_steps_at_a_minimum_try_nothing_until_the_problem_changes(device, seed):
    torch.manual_seed(seed)
    x, y, calls = normal(device, 40, 3), normal(device, 40), []
    w = parameter(device, [0.0, 0, 0])
    optimizer = HessianFree([w])
    losses(optimizer, 30, lambda: x @ w - y)
    losses(optimizer, 3, lambda: calls.append(1) or x @ w - y)
    assert len(calls) == 3
    start = w.detach().clone()
    # The residuals stay as they are, but not their derivatives.
    before = optimizer.step(lambda: x @ w - y + y * (w - start).sum())
    assert optimizer.last_update.loss < 0.9 * before


@every_preconditioner
def test_an_exact_start_stays(device, preconditioner):
    x, w = normal(device, 5), parameter(device, 2.0)
    optimizer = HessianFree([w], preconditioner=preconditioner)
    assert losses(optimizer, 3, lambda: w * x - 2 * x) == [0, 0, 0] and w.item() == 2


@every_preconditioner
def test_identical_columns_without_damping(device, preconditioner):
    x = torch.tensor([[1.0, 1], [2, 2], [3, 3]], device=device)
    w = parameter(device, [0.0, 0], torch.float32)
    losses(HessianFree([w], 250, 0, preconditioner=preconditioner), 5, lambda: x @ w - x.sum(1))
    torch.testing.assert_close(x @ w, x.sum(1), rtol=0, atol=1e-5)


@pytest.mark.parametrize("penalty", [torch.square, torch.cosh], ids=["squares", "hessian"])
@both_types
def test_one_hot_columns_beside_a_bias_do_not_drift(device, penalty, dtype):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = np.c_[rng.normal(size=(300, 4)), np.eye(3)[rng.integers(3, size=300)], np.ones(300)]
        y = x @ rng.normal(size=8) + 0.3 * rng.normal(size=300)
        x, y = (torch.tensor(each, dtype=dtype, device=device) for each in (x, y))
        w = parameter(device, [0.1] * 8, dtype)
        optimizer = HessianFree([w])
        for _ in range(50):
            optimizer.step(lambda x=x, y=y, w=w: penalty(x @ w - y).mean())
        assert w.abs().max() < 10 and (x @ w - y).std() < 0.35


@pytest.mark.parametrize("preconditioner", ["diagonal", "exact", "auto"])
@both_types
def test_scales_ten_orders_apart(device, preconditioner, dtype):
    t = torch.linspace(0, 4e5, 50, device=device, dtype=dtype)
    true, b = (parameter(device, x, dtype) for x in ([2e5, 1e-5, 300], [5e4, 4e-5, 0]))

    def curve(b):
        return b[0] * torch.exp(-b[1] * t) + b[2]

    y = curve(true).detach()
    losses(HessianFree([b], preconditioner=preconditioner), 45, lambda: curve(b) - y)
    torch.testing.assert_close(b, true, rtol=1e-2 if dtype == torch.float32 else 1e-6, atol=0)


@pytest.mark.parametrize("preconditioner", ["diagonal", "exact"])
def test_steps_do_not_depend_on_units(device, preconditioner):
    t, ends = torch.linspace(0, 3, 30, device=device).double(), []
    for *units, height in ([1.0, 1.0, 1.0], [2.0**40, 2.0**-40, 2.0**-60]):
        units = torch.tensor(units, device=device).double()
        b = (0.3 * units).requires_grad_()

        def residuals(b=b, units=units, height=height):
            amplitude, rate = b / units
            return height * (amplitude * torch.exp(-rate * t) - 2 * torch.exp(-t))

        losses(HessianFree([b], preconditioner=preconditioner), 4, residuals)
        ends.append(b.detach() / units)
    torch.testing.assert_close(*ends)


def test_a_rate_that_hardly_matters_is_not_sent_to_infinity(device):
    t, b = torch.arange(1, 11, device=device).double() / 10, parameter(device, [0.0, 100, 200])

    def residuals():
        return (-t * b[0]).exp() - (-t * b[1]).exp() - b[2] * ((-t).exp() - (-10 * t).exp())

    assert losses(HessianFree([b]), 60, residuals)[-1] < 1e-15


@pytest.mark.parametrize("seed", [10, 17])
def test_the_weights_of_a_tiny_net_do_not_run_away(device, seed):
    torch.manual_seed(seed)
    net = mlp(device, sizes=(1, 8, 1))
    t = torch.linspace(0, 1, 30, device=device, dtype=torch.float64)[:, None].requires_grad_()
    losses(HessianFree(net.parameters()), 40, lambda: (gradient(u := net(t), t) - u, u[0] - 1))
    assert net(t)[-1].item() == pytest.approx(math.e, abs=1e-6)


def test_a_weight_that_starts_near_zero_leaves(device):
    x, w = normal(device, 30, 2), parameter(device, [1e-30, 5.0])
    assert losses(HessianFree([w]), 25, lambda: x @ (w - 1))[-1] < 1e-20


@pytest.mark.parametrize("preconditioner", ["diagonal", "exact"])
@both_types
def test_weights_that_only_rounding_feels_stay(device, preconditioner, dtype):
    """A batch norm cancels the bias before it, which would ruin the running mean if it jumped."""
    model, x = mlp(device, nn.BatchNorm1d(6), dtype=dtype), normal(device, 40, 3, dtype=dtype)
    model[0].bias.detach()[:3] = 0
    bias = model[0].bias.detach().clone()
    optimizer = HessianFree(model.parameters(), 10, preconditioner=preconditioner)
    history = losses(optimizer, 8, lambda: model(x) - x[:, :2].sin())
    assert history[-1] < history[0] / 5
    assert_same(model[0].bias, bias)


@pytest.mark.parametrize("preconditioner", ["diagonal", "exact"])
def test_a_layer_whose_inputs_are_ten_orders_apart(device, preconditioner):
    plain = normal(device, 60, 20)
    x, layer = plain * torch.logspace(-5, 5, 20).to(plain), nn.Linear(20, 1).to(plain)
    optimizer = HessianFree(layer.parameters(), 30, preconditioner=preconditioner)
    assert losses(optimizer, 45, lambda: layer(x)[:, 0] - plain.sum(1))[-1] < 1e-12


def test_auto_follows_the_sizes_and_the_batches(device, monkeypatch):
    def choices(sizes, rows, is_fixed, *middle, loss=None):
        model, found = mlp(device, *middle, sizes=sizes, dtype=torch.float32), []
        optimizer = HessianFree(model.parameters(), CG_iter=3)
        x = normal(device, 2, rows, 3, dtype=torch.float32)
        for batch in (x[0], x[0 if is_fixed else 1]):
            optimizer.step(lambda batch=batch: model(batch) - 1, loss)
            found.append(optimizer.last_choice.preconditioner)
        return found

    def mean(out):
        return out.square().mean()

    exact, kronecker = ["exact"] * 2, ["kronecker"] * 2
    assert choices((3, 4, 1), 50, False, loss=mean) == exact
    assert choices((3, 600, 1), 10, True, loss=mean) == choices((3, 600, 1), 10, False) == exact
    assert choices((3, 600, 1), 10, False, loss=mean) == ["exact", "kronecker"]
    assert choices((3, 600, 30), 70, True, loss=mean) == kronecker
    # Where each column takes a pass, the rows decide whether they can all be kept.
    retune(monkeypatch, "JACOBIAN", stored_values=1000)
    retune(monkeypatch, "SOLVES", exact_side=10)
    assert choices((3, 6, 1), 20, True, nn.Softmax(0)) == exact
    assert choices((3, 6, 1), 60, True, nn.Softmax(0)) == kronecker
    assert choices((3, 6, 1), 60, True) == exact


@both_types
@pytest.mark.parametrize("loss", [None, lambda out: out.exp().sum()], ids=["residuals", "loss"])
def test_auto_keeps_large_factors_for_precise_fits(device, dtype, loss):
    w = torch.ones(600, device=device, dtype=dtype, requires_grad=True)
    (optimizer := HessianFree([w])).step(lambda: 2 * w, loss)
    is_precise = loss is None or dtype == torch.float64
    assert optimizer.last_choice.preconditioner == ("exact" if is_precise else "diagonal")


def test_minibatches_train_a_classifier(device):
    x = normal(device, 1000, 3, dtype=torch.float32)
    labels = (x[:, 0] * x[:, 1] > 0).long()
    model = mlp(device, sizes=(3, 24, 2), dtype=torch.float32)
    optimizer = HessianFree(model.parameters(), CG_iter=10)
    for inputs, wanted in zip(x.split(25), labels.split(25), strict=True):
        optimizer.step(lambda x=inputs: model(x), lambda out, y=wanted: F.cross_entropy(out, y))
    assert (model(x).argmax(1) == labels).float().mean() > 0.9


@pytest.mark.parametrize("change", ["points", "weights"])
@pytest.mark.parametrize(("rows", "sizes"), [(200, (1, 12, 1)), (40, (1, 30, 1))])
def test_fresh_points_are_not_noise(device, change, rows, sizes):
    net, ends = mlp(device, sizes=sizes), torch.tensor([[0.0], [1]], device=device).double()
    optimizer, points = HessianFree(net.parameters()), torch.rand(70, rows, 1).to(ends)

    def residuals(t, weight):
        slope = gradient(net(t.requires_grad_()), t)
        return gradient(slope, t) + math.pi**2 * (math.pi * t).sin(), weight * net(ends)

    for step, t in enumerate(points):
        now = (t, 1) if change == "points" else (points[0], 1.001**step)
        optimizer.step(partial(residuals, *now))
    t = points.view(-1, 1)
    assert (net(t) - (math.pi * t).sin()).abs().max() < 1e-5


@pytest.mark.parametrize("preconditioner", ["diagonal", "exact"])
def test_small_batches_do_not_depend_on_units(device, preconditioner):
    batches, ends = normal(device, 20, 100), []
    for unit in (2.0**-10, 2.0**10):
        w = parameter(device, [0.0, 0.0])
        optimizer = HessianFree([w], preconditioner=preconditioner)
        for x in batches:
            optimizer.step(lambda x=x, w=w, unit=unit: unit * (w[0] * x + w[1] - (3 * x + 2)))
        ends.append(w.detach())
    torch.testing.assert_close(*ends)
    assert ends[0].tolist() == pytest.approx([3, 2])


@pytest.mark.parametrize(("offset", "most"), [(0, 0.11), (10, 0.14)], ids=["near", "far"])
def test_noisy_batches_with_fewer_rows_than_weights_are_not_fitted(device, offset, most):
    """From a far start the loss falls by orders of magnitude, and yet ends in the same noise."""
    model, x = mlp(device, sizes=(3, 80, 1)), normal(device, 120, 260, 3)
    optimizer, y, errors = HessianFree(model.parameters()), x[..., :1].sin() + offset, []
    for rows, noisy in zip(x[1:], y[1:] + 0.3 * normal(device, *y[1:].shape), strict=True):
        optimizer.step(lambda rows=rows, noisy=noisy: model(rows) - noisy)
        errors.append((model(x[0]) - y[0]).square().mean().sqrt().item())
    assert np.mean(errors[-20:]) < most


# What the callables may do


@every_preconditioner
def test_outputs_that_use_autograd(device, preconditioner):
    """u' = u and u(0) = 1, in a basis of polynomials."""
    t = torch.linspace(0, 1, 20, device=device).double().requires_grad_()
    c = parameter(device, [0.0] * 4)

    def residuals():
        u = c[0] + t * (c[1] + t * (c[2] + t * c[3]))
        return torch.autograd.grad(u.sum(), t, create_graph=True)[0] - u, u[0] - 1

    with torch.no_grad():
        losses(HessianFree([c], preconditioner=preconditioner), 20, residuals)
    assert c.sum().item() == pytest.approx(math.e, abs=5e-3) and t.grad is None


def test_other_forms_of_one_problem(device):
    x, y = normal(device, 12, 3), normal(device, 12)
    ridge = torch.linalg.solve(x.T @ x + torch.eye(3, device=device), x.T @ y)
    w = parameter(device, [0.0, 0, 0])
    forms = [
        (lambda: [x @ w - y, w],),
        (lambda: (x @ w - y, w, y),),
        (lambda: (torch.complex(*(x @ w - y).view(2, 6)), w.cpu()),),
        (lambda: (w, torch.complex(*(x @ w - y).view(2, 6)).conj()),),
        (lambda: (x @ w, w), lambda out: (out[0] - y).square().sum() + out[1] @ out[1]),
        (lambda: (x @ w, y, w), lambda fit, y, w: ((fit - y).square().sum() + w @ w)[None]),
        (lambda: {"fit": x @ w, "n": 3}, lambda out: out["fit"].sub_(y).square().sum() + w @ w),
        (lambda: (torch.cat([x @ w, w]), F.pad(y, (0, 3))), nn.MSELoss()),
        (lambda: ((r := x @ w - y)[r > 0], r[r <= 0], w),),
    ]
    for callables in forms:
        w.detach().zero_()
        losses(HessianFree([w]), 12, *callables)
        torch.testing.assert_close(w, ridge, rtol=0, atol=1e-6)


@every_preconditioner
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_shared_parameters_and_sparse_gradients(device, preconditioner):
    table, head = nn.Embedding(3, 1, sparse=True), nn.Linear(1, 3, bias=False)
    head.weight = table.weight
    model, rows = nn.ModuleList([table, head]).to(device), torch.arange(3, device=device)
    optimizer = HessianFree(model.parameters(), preconditioner=preconditioner)
    one = torch.ones(1, device=device)
    losses(optimizer, 12, lambda: (table(rows)[:, 0] - rows, head(one) - 3 * rows))
    assert table.weight[:, 0].tolist() == pytest.approx([0, 2, 4], abs=1e-2)


def test_mixed_types(device):
    x = normal(device, 10, 2)
    a, b = parameter(device, 0.0, torch.float32), parameter(device, 0.0)
    losses(HessianFree([a, b]), 10, lambda: (a - 2) * x[:, 0] + (b - 3) * x[:, 1])
    assert (a.dtype, a.item(), b.item()) == (torch.float32, pytest.approx(2), pytest.approx(3))


def test_a_loss_that_starts_without_curvature(device):
    x, w = normal(device, 30, 2).abs() + 1, parameter(device, [9.0, 9.0])
    history = losses(HessianFree([w]), 25, lambda: x @ w, lambda out: F.huber_loss(out, x.sum(1)))
    assert history[-1] < 1e-10


def test_trials_outside_the_domain_are_turned_down(device):
    w = parameter(device, [50.0])
    losses(HessianFree([w], init_damping=1e-3), 25, lambda: w.log() + 3)
    assert w.item() == pytest.approx(math.exp(-3))


class Sequences(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


MODULES = {
    "lstm": lambda: Sequences(nn.LSTM(4, 4, 2, dropout=0.3)),
    "gru": lambda: Sequences(nn.GRU(4, 4)),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0),
    "convolution": lambda: nn.Sequential(nn.Conv1d(3, 3, 3, padding=1), nn.BatchNorm1d(3)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("preconditioner", ["diagonal", "exact"])
@pytest.mark.parametrize("name", MODULES)
def test_common_modules_train(device, name, preconditioner):
    model, x = MODULES[name]().to(device), normal(device, 5, 3, 4, dtype=torch.float32)
    optimizer = HessianFree(model.parameters(), CG_iter=5, preconditioner=preconditioner)
    for _ in range(2):
        before = optimizer.step(lambda: model(x), lambda out: F.mse_loss(out, x.flip(2) / 3))
        assert optimizer.last_update.loss < before
    assert torch.backends.cudnn.enabled


class Cube(torch.autograd.Function):
    """Its backward cannot be batched, and may hide from autograd."""

    @staticmethod
    def forward(ctx, x, is_opaque):
        ctx.slope, ctx.is_opaque = 3 * x**2, is_opaque
        return x**3

    @staticmethod
    def backward(ctx, cotangent):
        assert math.isfinite(cotangent.sum().item())
        return ctx.slope * (cotangent.detach() if ctx.is_opaque else cotangent), None


def test_custom_functions(device):
    w = parameter(device, [1.0, 3.0])
    with pytest.raises(ValueError, match="backward has no derivative"):
        HessianFree([w]).step(lambda: Cube.apply(w, True) + w)
    losses(HessianFree([w]), 15, lambda: Cube.apply(w, False) - 8)
    assert w.tolist() == pytest.approx([2, 2])


@every_preconditioner
def test_a_step_has_one_mask_and_updates_statistics_once(device, preconditioner):
    model, x = mlp(device, nn.BatchNorm1d(6), nn.Dropout()), normal(device, 30, 3)
    mean, variance = normal(device, 3), normal(device, 3).exp()
    twin, calls = copy.deepcopy((model, mean, variance)), []

    def run(model, mean, variance):
        draws = random.random(), np.random.rand(), torch.rand(1).item()  # noqa: NPY002
        mask = F.dropout(torch.ones_like(x)).tolist()
        calls.append((draws, mask, model[1].running_mean.tolist(), mean.tolist()))
        return model(F.batch_norm(x + 1, mean, variance, training=True)) - 1

    optimizer = HessianFree(model.parameters(), preconditioner=preconditioner)
    torch.manual_seed(1)
    loss = optimizer.step(lambda: run(model, mean, variance))
    following = torch.rand(3, device=device)
    assert len(calls) > 2 and all(call == calls[0] for call in calls)

    torch.manual_seed(1)
    torch.testing.assert_close(loss, run(*twin).square().sum() / 2)
    assert_same(torch.rand(3, device=device), following)
    torch.testing.assert_close([*model.buffers(), mean], [*twin[0].buffers(), twin[1]])


def test_a_buffer_that_is_replaced_advances_once(device):
    class Counter(nn.Identity):
        def forward(self, x):
            self.calls = self.calls + 1
            return x * self.calls

    (counter := Counter()).register_buffer("calls", torch.zeros(()))
    model, x = mlp(device, counter), normal(device, 30, 3)
    losses(HessianFree(model.parameters()), 2, lambda: model(x))
    assert counter.calls == 2


# Parameters and state


@every_preconditioner
def test_frozen_unused_and_added_parameters(device, preconditioner):
    model, x, unused = mlp(device), normal(device, 30, 3), parameter(device, [7.0])
    model[0].requires_grad_(False)
    groups = [{"params": model[0].parameters(), "name": "body"}, {"params": [unused]}]
    optimizer = HessianFree([*groups, {"params": model[2].weight}], preconditioner=preconditioner)

    def moved():
        before = [p.detach().clone() for p in model.parameters()]
        optimizer.step(lambda: model(x) - 1)
        return [not torch.equal(*pair) for pair in zip(before, model.parameters(), strict=True)]

    assert moved() == [False, False, True, False]
    optimizer.add_param_group({"params": model[2].bias})
    model[0].weight.requires_grad_()
    assert moved() == [True, False, True, True] and unused.item() == 7


@every_preconditioner
@both_types
def test_a_state_dict_continues_exactly(device, preconditioner, dtype):
    x = normal(device, 6, 20, 3, dtype=dtype)

    def train(model, optimizer, batches):
        for batch in batches:
            optimizer.step(lambda batch=batch: model(batch) - batch[:, :2].sin())

    model, resumed = mlp(device, dtype=dtype), mlp(device, dtype=dtype)
    optimizer = HessianFree(model.parameters(), 8, preconditioner=preconditioner)
    train(model, optimizer, x[:3])
    state, weights = optimizer.state_dict(), copy.deepcopy(model.state_dict())
    copies = copy.deepcopy((model, optimizer))
    train(model, optimizer, x[3:])  # which must leave `state` alone

    torch.save(state, file := io.BytesIO())
    file.seek(0)
    resumed.load_state_dict(weights)
    other = HessianFree(resumed.parameters())
    other.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    for twin, its_optimizer in [(resumed, other), copies]:
        train(twin, its_optimizer, x[3:])
        assert_same(flat(twin), flat(model))
        assert its_optimizer.damping == optimizer.damping


def test_autograd_knows_that_the_parameters_have_changed(device):
    w = parameter(device, [1.0])
    stale = w * w
    HessianFree([w]).step(lambda: w - 3)
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


# Bad input


def freed(out):
    torch.autograd.grad(out.sum(), out.grad_fn.next_functions[0][0].variable)
    return out


def clipped(out):
    out.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return out


BAD_STEPS = {
    "freed": (lambda f: [lambda: freed(f())], ValueError, "freed.*create_graph"),
    "clipped": (lambda f: [lambda: clipped(f())], ValueError, "not linear"),
    "detached": (lambda f: [lambda: f().detach()], ValueError, "do not depend"),
    "foreign": (lambda f: [lambda: f().detach().requires_grad_() * 2], ValueError, "do not depend"),
    "no tensor": (lambda f: [lambda: f().tolist()], TypeError, "tuple of tensors, not float"),
    "no rows": (lambda f: [lambda: f()[:0]], ValueError, "empty"),
    "nan": (lambda f: [lambda: f() * math.nan], ValueError, "not finite.*not all finite"),
    "inf": (lambda f: [f, lambda out: out.sum() + math.inf], ValueError, "not finite.*are finite"),
    "vector": (lambda f: [f, lambda out: out.sum(1)], ValueError, r"scalar, not of shape \(9,\)"),
    "number": (lambda f: [f, lambda out: out.sum().item()], TypeError, "scalar tensor, not float"),
    "constant": (lambda f: [f, lambda out: out.detach().sum()], ValueError, "loss does not depend"),
    "slope": (lambda f: [lambda: (f() * 0).sqrt()], ValueError, "gradient is not finite"),
    "no callable": (lambda f: [f, 0.5], TypeError, "takes callables.*not float"),
}


@pytest.mark.parametrize("name", BAD_STEPS)
def test_a_bad_step_is_refused_and_changes_nothing(device, name):
    callables, error, message = BAD_STEPS[name]
    model, x = mlp(device, nn.BatchNorm1d(6)), normal(device, 9, 3)
    optimizer, before = HessianFree(model.parameters()), copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        optimizer.step(*callables(lambda: model(x)))
    assert_same(model.state_dict(), before)
    assert not optimizer.state and optimizer.damping == 1


@every_preconditioner
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("is_in_loss", [False, True])
def test_an_exception_in_a_trial_leaves_no_trace(device, preconditioner, error, is_in_loss):
    model, x = mlp(device, nn.BatchNorm1d(6), nn.Dropout(0.1)), normal(device, 30, 3)
    optimizer = HessianFree(model.parameters(), 5, preconditioner=preconditioner)
    optimizer.step(lambda: model(x))
    start, before = flat(model), copy.deepcopy((model.state_dict(), optimizer.state_dict()))

    def fragile(out):
        if not torch.equal(flat(model), start):
            raise error
        return out.square().sum() if is_in_loss else out

    with pytest.raises(error):
        optimizer.step(*[lambda: model(x), fragile] if is_in_loss else [lambda: fragile(model(x))])
    assert_same(model.state_dict(), before[0])
    assert optimizer.state_dict()["param_groups"] == before[1]["param_groups"]
    assert repr(optimizer.state_dict()["state"]) == repr(before[1]["state"])


def test_callables_that_are_not_functions_of_the_parameters(device):
    w = parameter(device, [1.0, 2.0])
    out, batches = w * 2, iter(range(1, 1000))
    with pytest.raises(ValueError, match="same tensors twice"):
        HessianFree([w]).step(lambda: out)
    assert w.tolist() == [1, 2]
    with pytest.warns(RuntimeWarning, match="choose the batch outside"):
        HessianFree([w]).step(lambda: w * next(batches))
    with pytest.warns(RuntimeWarning, match="choose the batch outside"):
        HessianFree([w]).step(lambda: w + 1e-4 * next(batches))


@both_types
@pytest.mark.parametrize("mistake", ["create_graph", "detach"])
def test_a_halt_at_a_slope_that_autograd_cannot_see_is_told(device, dtype, mistake):
    model = mlp(device, sizes=(1, 6, 1), dtype=dtype)
    x = normal(device, 20, 1, dtype=dtype).requires_grad_()

    def closure():
        keeps = mistake != "create_graph"
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=keeps)
        loss = (slope - x.cos()).square().mean() + model(0 * x).square().mean()
        return loss / loss.detach() if keeps else loss

    with pytest.warns(RuntimeWarning, match="autograd cannot see") as caught:
        losses(HessianFree(model.parameters()), 30, closure)
    assert [each.filename for each in caught if each.category is RuntimeWarning] == [__file__]


def test_mixed_devices(device):
    elsewhere = "meta" if device.type == "cpu" else "cpu"
    a, b = nn.Linear(1, 1).to(device), nn.Linear(1, 1, device=elsewhere)
    with pytest.raises(ValueError, match=r"one device, not on .* and "):
        HessianFree([a.weight, b.weight])
    optimizer = HessianFree([a.weight, b.weight.requires_grad_(False)])
    b.weight.requires_grad_()
    with pytest.raises(ValueError, match="one device"):
        optimizer.step(lambda: a.weight)


def test_bad_settings():
    a, b = parameter("cpu", [1.0]), parameter("cpu", [1.0])
    bad = {"CG_iter": 0, "init_damping": -1, "CG_tol": -1, "preconditioner": "kfac"}
    for name, value in bad.items():
        with pytest.raises(ValueError, match=name):
            HessianFree([a], **{name: value})
    with pytest.raises(TypeError, match=r"float32 or float64, not torch\.float16"):
        HessianFree([parameter("cpu", [1.0], torch.float16)])
    optimizer = HessianFree([a])
    for setting, message in [({"CG_iter": 3}, "same CG_iter"), ({"lr": 0.1}, "no setting 'lr'")]:
        with pytest.raises(ValueError, match=message):
            optimizer.add_param_group({"params": [b], **setting})
    assert len(optimizer.param_groups) == 1
    optimizer.step(lambda: a)
    with pytest.raises(ValueError, match="another optimizer"):
        optimizer.load_state_dict(torch.optim.Adam([a]).state_dict())
    other = HessianFree([wide := parameter("cpu", [1.0, 2.0])])
    other.load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="another model"):
        other.step(lambda: wide)
    a.requires_grad_(False)
    with pytest.raises(ValueError, match="frozen"):
        optimizer.step(lambda: a)


def test_too_large_an_exact_matrix_is_refused():
    w = torch.ones(20_000, requires_grad=True)
    with pytest.raises(ValueError, match="20,000 by 20,000"):
        HessianFree([w], preconditioner="exact").step(lambda: 2 * w)


def test_pytorch_is_an_extra():
    program = """
import sys, hessianfree.pytorch
assert "torch" not in sys.modules
sys.modules["torch"] = None
from hessianfree.pytorch import HessianFree
"""
    assert (
        "ImportError: hessianfree.pytorch.HessianFree needs PyTorch" in python("-c", program).stderr
    )


# The demos


def test_the_poisson_demo(device):
    assert hf.demos.poisson(30, use_gpu=device.type == "cuda") < 1e-2 and is_picture("poisson.png")


def test_the_burgers_demo(device):
    error = hf.demos.burgers(65, use_gpu=device.type == "cuda", points=2400, width=12)
    assert error < 1e-2 and is_picture("burgers.png")


def test_the_controller_demo(device):
    assert hf.demos.controller(15, use_gpu=device.type == "cuda") < 0.2
    assert is_picture("controller.png")
