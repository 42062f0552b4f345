"""Ordinary models: K-FAC on a batch that stays, whitened steps on those that change, and decay."""

import copy
import io
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from hessianfree.backend import NumpyBackend, Precision
from hessianfree.curvature.whitening import Whitening, WhiteningSettings
from hessianfree.nn.parameters import Block
from hessianfree.pytorch import HessianFree
from hessianfree.pytorch.backend import QueuedMatrices, RecordedMatrices, TorchMatrices
from hessianfree.pytorch.calls.problem import Problem
from hessianfree.pytorch.calls.replay import Replay
from hessianfree.pytorch.derivatives.linearization import Linearization
from hessianfree.pytorch.derivatives.planner import Planner
from hessianfree.pytorch.layout import Layout
from hessianfree.pytorch.solves.kfac import TorchKFAC
from hessianfree.pytorch.whitening import whitened
from tests.pytorch.test_optimizer import assert_same, flat, losses, parameter, retune

pytestmark = [
    pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS"),
    pytest.mark.usefixtures("no_lead_in"),
]


def net(device, *middle, width=24):
    """It has too many weights for exact steps on small batches."""
    layers = nn.Linear(3, width), *middle, nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(width, 1)).to(device)


def batches(device, count, rows=32, noise=0.0):
    x = torch.rand(count, rows, 3) * 2 - 1
    y = (2 * x[..., :1]).sin() * x[..., 1:2] + noise * torch.randn(count, rows, 1)
    return list(zip(x.to(device), y.to(device), strict=True))


def train(model, optimizer, some):
    return [optimizer.step(lambda x=x, y=y: F.mse_loss(model(x), y)).item() for x, y in some]


@torch.no_grad()
def error(model):
    ((x, y),) = batches(next(model.parameters()).device, 1, 2000)
    return F.mse_loss(model(x), y).sqrt().item()


def started(device, *middle, steps=6, **options):
    optimizer = HessianFree((model := net(device, *middle)).parameters(), **options)
    train(model, optimizer, batches(device, steps))
    assert optimizer.last_choice.preconditioner == "whitening"
    return model, optimizer


# Factors


def test_a_bias_joins_its_layer_and_a_norm_does_not():
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Linear(4, 5), nn.LayerNorm(5)
    parameters = [*nn.Sequential(*layers).parameters(), torch.zeros(1, 7, 3)]
    layout = Layout(parameters)
    assert [layer.block[1:] for layer in layout.layers] == [(18, 4, 0), (4, 5, 1), (3, 7, 0)]
    views = layout.views(torch.arange(layout.size))
    assert [view.shape for view in views] == [parameter.shape for parameter in parameters]
    assert torch.cat([view.flatten() for view in views]).sort()[0].equal(torch.arange(layout.size))


LAYERS = {
    "linear": (partial(nn.Linear, 4, 3), (2, 9, 4)),
    "1d": (partial(nn.Conv1d, 2, 3, 3, padding=2, dilation=2), (4, 2, 9)),
    "2d": (partial(nn.Conv2d, 2, 3, (3, 2), (2, 1), (1, 0)), (4, 2, 7, 6)),
    "3d": (partial(nn.Conv3d, 1, 3, 2, bias=False), (2, 1, 3, 4, 5)),
}


def factors_of(layer, x):
    with Replay(x.device) as replay:
        problem = Problem(list(layer.parameters()), lambda: layer(x), None, replay)
        with torch.no_grad():
            factors = TorchKFAC(problem, Linearization(problem, Planner()), 0).factors
    (found,) = factors.layers.values()
    return [factor / factors.weight for factor in found]


@pytest.mark.parametrize("name", LAYERS)
def test_the_factor_of_the_inputs_is_one_units_curvature(device, name):
    build, shape = LAYERS[name]
    layer, x = build().to(device).double(), torch.randn(shape).to(device).double()
    outputs = layer(x).select(-1 if name == "linear" else 1, 0).flatten()
    rows = (torch.autograd.grad(out, list(layer.parameters()), None, True) for out in outputs)
    jacobian = torch.stack([torch.cat([part[0].flatten() for part in row]) for row in rows])
    torch.testing.assert_close(factors_of(layer, x)[0], 3 * jacobian.T @ jacobian)


def test_the_factor_of_an_embeddings_rows_counts_their_uses(device):
    rows = torch.tensor([[0, 3, 3], [1, 3, 0]], device=device)
    found = factors_of(nn.Embedding(5, 2).to(device), rows)[1]
    torch.testing.assert_close(found, 2 * rows.flatten().bincount(minlength=5).float().diag())


def test_kfac_beats_a_diagonal_and_never_raises_the_loss(device):
    model, ((x, y),), ends = net(device, nn.LayerNorm(24)), batches(device, 1, 600), {}
    for name in ("auto", "diagonal"):
        optimizer = HessianFree((twin := copy.deepcopy(model)).parameters(), 5, preconditioner=name)
        step = partial(optimizer.step, partial(twin, x), partial(F.mse_loss, target=y))
        history = [step().item() for _ in range(15)]
        assert history == sorted(history, reverse=True)
        ends[optimizer.last_choice.preconditioner] = history[-1]
    assert ends["kronecker"] < ends["diagonal"] / 3


@pytest.mark.parametrize("kind", [TorchMatrices, QueuedMatrices])
def test_whitening_is_that_of_numpy(device, kind):
    gradients, results = np.random.default_rng(0).standard_normal((12, 25)), []
    gradients[0], gradients[5, [3, -1]] = 0, math.nan
    for backend in (NumpyBackend(np.float64), kind(torch.float64, device)):
        whitening = Whitening(backend, 25, [Block(0, 3, 5)])
        for gradient in gradients:
            backend.upload(gradient, whitening.vector)
            whitening.apply(Precision.FULL)
        results.append(backend.download(whitening.vector))
    np.testing.assert_allclose(*results, 1e-9, equal_nan=False)


def test_replays_of_whitening_are_its_calls(device):
    if device.type == "cpu":
        pytest.skip("it needs real graphs")
    gradients, results = torch.randn(40, 130, dtype=torch.float64).to(device), []
    blocks = [Block(20 * layer, 3, 5) for layer in range(6)]  # more than there are streams
    for kind in (QueuedMatrices, RecordedMatrices):
        backend = kind(torch.float64, gradients.device)
        whitening = Whitening(backend, 130, blocks, WhiteningSettings(ramp=5, halvings=(20,)))
        for gradient in gradients:
            whitening.vector.copy_(gradient)
            whitening.apply(Precision.FULL)
            torch.cuda.empty_cache()  # a graph that has been dropped must take nothing with it
        results.append(whitening.vector)
    assert backend._recorder.failure is None
    torch.testing.assert_close(*results)


# Whitened steps


def test_a_data_loader_trains_a_model_with_one_call_a_step(device):
    model, calls, ((x, y),) = net(device, nn.BatchNorm1d(24)), [], batches(device, 1, 6400)
    model.register_forward_hook(lambda *_: calls.append(1))
    optimizer = HessianFree(model.parameters())
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 64, shuffle=True)
    train(model, optimizer, loader)
    calls.clear()
    train(model, optimizer, [*loader, *loader])
    assert len(calls) == 200 and model[1].num_batches_tracked == 300
    assert error(model.eval()) < 0.05  # the targets have 0.45


def test_all_forms_take_the_same_steps(device):
    def with_backward(model, x, y):
        model.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        return loss

    forms = [
        lambda model, x, y: [lambda: F.mse_loss(model(x), y)],
        lambda model, x, y: [partial(with_backward, model, x, y)],
        lambda model, x, y: [lambda: model(x), lambda out: F.mse_loss(out, y)],
        lambda model, x, y: [lambda: (model(x) - y) / 4],
    ]
    start, some, ends = net(device), batches(device, 5), []
    for form in forms:
        model = copy.deepcopy(start)
        optimizer = HessianFree(model.parameters(), preconditioner="whitening")
        losses = torch.stack([optimizer.step(*form(model, *batch)) for batch in some])
        ends.append((losses, flat(model)))
        assert all(each.grad is None for each in model.parameters())
    torch.testing.assert_close(ends[1:], ends[:1] * 3)


def test_a_queued_step_reads_nothing_from_the_device(device, monkeypatch):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            assert not isinstance(result, bool | int | float), func
            return result

    model, some, ends = net(device, nn.BatchNorm1d(24)), batches(device, 10), []
    for kind in (TorchMatrices, QueuedMatrices):
        monkeypatch.setattr(whitened, "TorchMatrices", kind)
        optimizer = HessianFree(
            (twin := copy.deepcopy(model)).parameters(),
            preconditioner="whitening",
            bounds=(-1, 1),
            weight_decay=1e-3,
        )
        train(twin, optimizer, some[:2])
        for x, y in some[2:]:
            with Reads() if kind.runs_ahead else torch.enable_grad():
                optimizer.step(lambda x=x, y=y, twin=twin: F.mse_loss(twin(x), y))
        ends.append(twin[3].weight)
    torch.testing.assert_close(*ends, rtol=0, atol=1e-3)


def test_a_batch_that_comes_again_gets_checked_steps():
    model, optimizer = started("cpu")
    history = train(model, optimizer, batches("cpu", 1) * 8)[1:]
    assert history == sorted(history, reverse=True) and history[-1] < history[0] / 3
    train(model, optimizer, batches("cpu", 4))
    assert optimizer.last_choice.preconditioner == "whitening"


def test_queued_steps_notice_such_a_batch_at_their_next_check(device, monkeypatch):
    monkeypatch.setattr(whitened, "TorchMatrices", QueuedMatrices)
    model, optimizer = started(device)
    train(model, optimizer, batches(device, 1) * 32)
    assert optimizer.last_choice.preconditioner != "whitening"


def test_a_narrower_parameter_steps_as_the_others_do(device):
    ends = []
    for dtype in (torch.float32, torch.float64):
        a, b = parameter(device, [1.0, 2], dtype), parameter(device, [0.1, 0.2])
        losses(HessianFree([a, b], preconditioner="whitening"), 20, lambda a=a, b=b: (a, b - 3))
        ends.append(a.double())
    torch.testing.assert_close(*ends, rtol=0, atol=1e-4)


@pytest.mark.parametrize("how", ["twice each", "dropout", "edited", "edited, without modules"])
def test_a_loss_may_change_although_the_batch_does_not(device, how):
    model = net(device, nn.Dropout(0.2 * (how == "dropout")), width=50)
    optimizer, some = HessianFree(model.parameters()), batches(device, 3, 600)
    for step in range(6):
        x, y = some[step // 2 if how == "twice each" else 0]
        if how.endswith("modules"):
            optimizer.step(
                lambda x=x, y=y: F.mse_loss(model[0].forward(x) @ model[3].weight, y.expand(-1, 50))
            )
        else:
            train(model, optimizer, [(x, y)])
        assert optimizer.last_choice.preconditioner == "kronecker"
        if how.startswith("edited"):
            model[3].weight.data.mul_(0.9)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_a_large_table_with_sparse_gradients(device):
    model = nn.Sequential(nn.Embedding(5000, 16, sparse=True), nn.Linear(16, 1)).to(device)
    optimizer, rows = HessianFree(model.parameters()), torch.randint(50, (60, 64)).to(device)
    history = train(model, optimizer, [(each, each[:, None] % 2.0) for each in rows])
    assert history[-1] < history[0] / 5 and optimizer.last_choice.preconditioner == "whitening"


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_compiled_code_is_not_compiled_again_and_again():
    model, graphs = net("cpu"), []
    compiled = torch.compile(lambda x: model(x), backend=lambda g, _: graphs.append(g) or g)
    train(compiled, HessianFree(model.parameters()), batches("cpu", 10))
    assert 1 <= len(graphs) <= 2


def test_a_relu_net_on_changing_batches_is_no_precise_fit(device):
    for activation, expected in [(nn.ReLU(), "whitening"), (nn.Tanh(), "exact")]:
        model = net(device, activation).double()
        optimizer = HessianFree(model.parameters())
        for x, y in batches(device, 4):
            optimizer.step(lambda x=x, y=y, model=model: model(x.double()) - y)
        assert optimizer.last_choice.preconditioner == expected


def test_a_closure_with_derivatives_is_a_precise_fit_on_fresh_points(device):
    def closure():
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return (slope - x).square().mean()

    optimizer = HessianFree((model := net(device)).parameters())
    for x, _ in batches(device, 4):  # noqa: B007
        optimizer.step(closure)
    assert optimizer.last_choice.preconditioner == "exact"


def test_edits_between_steps_hold(device):
    model, optimizer = started(device, steps=60)
    model.load_state_dict((other := net(device)).state_dict())
    ((x, y),) = some = batches(device, 1)
    assert train(model, optimizer, some) == pytest.approx([F.mse_loss(other(x), y).item()])
    for batch in batches(device, 150):  # an average would hardly move under this
        train(model, optimizer, [batch])
        model[2].weight.data.mul_(0.9999)[:, ::2] = 0
    assert error(model) < 0.15


def test_frozen_unused_and_bounded_parameters(device):
    model, unused = net(device), nn.Linear(2, 2).to(device)
    optimizer = HessianFree([*model[:4].parameters(), *unused.parameters()], bounds=(-0.71, 0.71))
    before = flat(unused)
    train(model, optimizer, batches(device, 60))
    assert flat(model[:4]).abs().max() <= 0.71 and optimizer.last_choice.curvature == "gradients"
    first, last = flat(model[0].requires_grad_(False)), flat(model[4])
    optimizer.add_param_group({"params": model[4].parameters()})
    train(model, optimizer, batches(device, 3))
    assert_same([flat(model[0]), flat(unused)], [first, before])
    assert not flat(model[4]).equal(last)


def test_a_bad_batch_is_refused_and_changes_nothing():
    model, optimizer = started("cpu", nn.BatchNorm1d(24))
    twin, its_optimizer = copy.deepcopy((model, optimizer))
    ((x, y), *others) = batches("cpu", 3)
    with pytest.raises(ValueError, match="loss is not finite"):
        train(model, optimizer, [(x * math.nan, y)])
    with pytest.raises(ValueError, match="gradient is not finite"):
        optimizer.step(lambda: (0 * model(x)).sqrt().sum())
    with pytest.raises(ValueError, match="does not depend"):
        optimizer.step(lambda: model(x).detach().sum())
    assert train(model, optimizer, others) == train(twin, its_optimizer, others)
    assert_same(model.state_dict(), twin.state_dict())


def test_a_trained_model_is_not_ruined(device):
    model, ((x, y),) = net(device), batches(device, 1, 1000)
    optimizer = HessianFree(model.parameters())
    for _ in range(25):
        optimizer.step(lambda: model(x), lambda out: F.mse_loss(out, y))
    before = error(model)
    train(model, HessianFree(model.parameters()), batches(device, 20, 128))
    assert error(model) < 3 * before < 0.03


def test_first_steps_that_do_harm_are_taken_back(device):
    model = nn.Linear(3, 1).to(device)
    some = [(1000 * x, model(1000 * x).detach() + y) for x, y in batches(device, 33)]
    before = flat(model)
    optimizer = HessianFree(model.parameters(), preconditioner="whitening")
    train(model, optimizer, some[:1])
    first_size = optimizer.last_update.rate
    train(model, optimizer, some[1:])
    assert_same(flat(model), before)
    train(model, optimizer, some[:1])
    assert optimizer.last_update.rate == first_size / 4


@pytest.mark.parametrize("stop", [1, 2, 5, 45])
def test_a_state_dict_continues_whitened_steps_exactly(device, monkeypatch, stop):
    retune(monkeypatch, "WHITENED", decay_delay=0, usual_gain=0)
    model, resumed = (net(device, nn.BatchNorm1d(24)) for _ in range(2))
    optimizer, some = HessianFree(model.parameters(), weight_decay="auto"), batches(device, 70)
    train(model, optimizer, some[:stop])
    state, weights = optimizer.state_dict(), copy.deepcopy(model.state_dict())
    train(model, optimizer, some[stop:])  # which must leave `state` alone
    resumed.load_state_dict(weights)
    train(resumed, reloaded(state, resumed), some[stop:])
    assert_same(resumed.state_dict(), model.state_dict())
    assert optimizer.automatic_decay > 0


def reloaded(state, model):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    optimizer = HessianFree(model.parameters())
    optimizer.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    return optimizer


# Weight decay


@pytest.mark.parametrize("form", ["residuals", "closure", "huber", "outputs", "parts", "whitened"])
def test_a_number_is_ridge_regression(device, form):
    x, y = torch.randn(20, 3).to(device).double(), torch.randn(20, 1).to(device).double()
    layer = nn.Linear(3, 1).to(device).double()
    groups = [{"params": layer.weight}, {"params": layer.bias, "weight_decay": 0}]
    name, steps, tolerance = ("whitening", 300, 1e-2) if form == "whitened" else ("auto", 12, 1e-6)
    optimizer = HessianFree(groups, preconditioner=name, weight_decay=7)
    callables = {
        "closure": [lambda: (layer(x) - y).square().sum() / 2],
        "huber": [lambda: F.huber_loss(layer(x), y, "sum", 99)],
        "outputs": [lambda: layer(x), lambda out: (out - y).square().sum() / 2],
        "parts": [[lambda: layer(x[:9]) - y[:9], lambda: layer(x[9:]) - y[9:]]],
    }.get(form, [lambda: layer(x) - y])
    loss = [optimizer.step(*callables) for _ in range(steps)][-1]
    ones = F.pad(x, (0, 1), value=1)
    ridge = torch.linalg.solve(ones.T @ ones + x.new_tensor([7, 7, 7, 0]).diag(), ones.T @ y)
    torch.testing.assert_close(flat(layer), ridge[:, 0], rtol=0, atol=tolerance)
    assert loss.item() == pytest.approx((ones @ ridge - y).square().sum().item() / 2, 2 * tolerance)


def test_the_evidence_keeps_a_net_from_fitting_noise_and_resumes(device):
    model, some = net(device, width=10), batches(device, 1, 80, noise=0.2)
    plain, resumed = copy.deepcopy(model), copy.deepcopy(model)
    train(plain, HessianFree(plain.parameters()), some * 40)
    optimizer = HessianFree(model.parameters(), weight_decay="auto")
    train(model, optimizer, some * 22)
    resumed.load_state_dict(model.state_dict())
    train(resumed, reloaded(optimizer.state_dict(), resumed), some * 18)
    train(model, optimizer, some * 18)
    assert error(model) < 0.7 * error(plain) and optimizer.automatic_decay > 0
    torch.testing.assert_close(flat(resumed), flat(model))


def test_the_gap_keeps_a_classifier_from_memorising(device):
    x = torch.randn(1256, 20).to(device)
    labels = (x[:, 0] + torch.randn(1256).to(device) > 0).long()
    start, losses = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 2)).to(device), []
    for decay in (0, "auto"):
        optimizer = HessianFree((model := copy.deepcopy(start)).parameters(), weight_decay=decay)
        for rows in torch.randint(256, (450, 64)):
            optimizer.step(lambda r=rows, model=model: F.cross_entropy(model(x[r]), labels[r]))
        losses.append(F.cross_entropy(model(x[256:]), labels[256:]).item())
    assert losses[1] < 0.8 * losses[0]


@pytest.mark.parametrize("decay", [-1, "yes", math.nan, None])
def test_a_bad_decay_is_refused(decay):
    with pytest.raises((TypeError, ValueError), match="weight_decay"):
        HessianFree([torch.ones(1, requires_grad=True)], weight_decay=decay)
