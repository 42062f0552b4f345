"""Where the optimizer's features meet."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from hessianfree.pytorch import HessianFree
from hessianfree.pytorch.backend import QueuedMatrices
from hessianfree.pytorch.state import note
from hessianfree.pytorch.whitening import whitened
from tests.pytorch.test_models import batches, net, started, train
from tests.pytorch.test_optimizer import assert_same, flat, losses, normal, parameter, retune

pytestmark = [
    pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS"),
    pytest.mark.usefixtures("no_lead_in"),
]


# Weight decay


@pytest.mark.parametrize("form", ["residuals", "closure", "hessian", "outputs", "parts"])
def test_decay_leaves_unused_parameters_alone(device, form):
    a, b, unused = (parameter(device, [1.0, 1]) for _ in range(3))
    callables = {
        "residuals": [lambda: (a - 4, b - 6)],
        "closure": [lambda: (a - 4).square().sum() / 2 + (b - 6).square().sum() / 2],
        "hessian": [lambda: ((a.square() + b.square()) / 2 - a * 4 - b * 6 + 26).relu().sum()],
        "outputs": [lambda: a - 4, lambda out: (out.square() + (b - 6).square()).sum() / 2],
        "parts": [[lambda: a - 4, lambda: b - 6]],
    }[form]
    history = losses(HessianFree([a, b, unused], weight_decay=1), 10, *callables)
    assert [*a.tolist(), *b.tolist(), *unused.tolist()] == pytest.approx([2, 2, 3, 3, 1, 1])
    assert [history[0], history[-1]] == pytest.approx([34, 13])


def test_decay_does_not_hide_a_loss_without_parameters(device):
    a = parameter(device, [1.0])
    with pytest.raises(ValueError, match="do not depend"):
        HessianFree([a], weight_decay=1).step(lambda: a.detach() - 3)


def with_automatic_decay(parameters, strength):
    """An optimizer that searches from a strength at once. A linear fit would never start to."""
    optimizer = HessianFree(parameters, weight_decay="auto")
    note(optimizer, decay={"strength": strength, "shown": strength})
    return optimizer


def test_a_complex_parameter_has_the_automatic_decay_of_two_real_ones(device):
    x, y = (torch.randn(12, n, dtype=torch.complex128).to(device) for n in (8, 1))
    y = y + x[:, :3].sum(1, keepdim=True)
    z, pairs = parameter(device, [[0j]] * 8, torch.complex128), parameter(device, [[[0, 0]]] * 8)
    one, other = (with_automatic_decay([each], 10.0) for each in (z, pairs))
    losses(one, 15, lambda: x @ z - y)
    losses(other, 15, lambda: x @ torch.view_as_complex(pairs) - y)
    assert one.automatic_decay == pytest.approx(other.automatic_decay, 1e-2)
    assert 0 < one.automatic_decay != 10


def test_only_steps_advance_buffers(device):
    model, some = net(device, nn.BatchNorm1d(4), width=4), batches(device, 1, 60, noise=0.2)
    optimizer, ((x, y),) = HessianFree(model.parameters(), weight_decay="auto"), some
    train(model, optimizer, some * 3)
    optimizer.covariance(lambda: model(x) - y)
    assert model[1].num_batches_tracked == 3


# Whitened steps


def test_a_parameter_that_is_frozen_later_is_seen_as_it_is(device):
    model, optimizer = started(device, steps=20)
    before, seen = flat(model[0].requires_grad_(False)), []
    model.register_forward_hook(lambda *_: seen.append(flat(model[0])))
    train(model, optimizer, batches(device, 2))
    assert_same(seen, [before] * 2)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("form", ["nothing", "a gain", "after a slope", "in place"])
def test_whitened_steps_follow_the_loss_that_other_steps_do(device, form):
    def closure():
        loss = F.mse_loss(twin(x), y)
        if form == "after a slope":
            twin(x).sum().backward(create_graph=True)
            return loss
        loss.backward()
        return -loss if form == "a gain" else None

    in_place = lambda: twin(x), lambda out: out.sub_(y).square().mean()
    twin = copy.deepcopy(model := net(device).append(nn.Tanh()))
    one, other = (HessianFree(m.parameters(), preconditioner="whitening") for m in (model, twin))
    for x, y in batches(device, 5):
        other.load_state_dict(other.state_dict())
        found = other.step(*in_place if form == "in place" else [closure])
        assert [found.item()] == pytest.approx(train(model, one, [(x, y)]), 1e-3)
    assert all(each.grad is None for each in twin.parameters())


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_whitened_steps_refuse_stale_graphs_and_hidden_weights(device, backward):
    def run(parameters, residuals):
        def closure():
            loss = residuals().square().sum()
            return loss.backward() if backward else loss

        losses(HessianFree(parameters, preconditioner="whitening"), 2, closure)

    a, b = parameter(device, 1.0), parameter(device, 0.0)
    stale, model, x = a + 1, net(device), normal(device, 9, 3).float()
    with pytest.raises(ValueError, match="stale graph"):
        run([a, b], lambda: b - stale)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        run(model.parameters(), lambda: model[2:](checkpoint(model[:2], x, use_reentrant=True)))


def test_a_state_dict_keeps_the_digits_of_the_widest_parameter(device):
    a, b = parameter(device, [1.0, 2], torch.float32), parameter(device, [0.1, 0.2])
    losses(optimizer := HessianFree([a, b], preconditioner="whitening"), 5, lambda: (a, b - 3))
    (c, d), loaded = copy.deepcopy(([a, b], optimizer))
    loaded.load_state_dict(optimizer.state_dict())
    assert losses(loaded, 3, lambda: (c, d - 3)) == losses(optimizer, 3, lambda: (a, b - 3))


def test_a_bad_batch_leaves_no_trace_if_the_host_does_not_wait(device, monkeypatch):
    monkeypatch.setattr(whitened, "TorchMatrices", QueuedMatrices)
    retune(monkeypatch, "WHITENED", decay_delay=0)
    model, optimizer = started(device, nn.BatchNorm1d(24), steps=8, weight_decay="auto")
    ((x, y),) = batches(device, 1)
    optimizer.step(lambda: (0 * model(x)).sqrt().sum())
    train(model, optimizer, batches(device, 30))
    train(model, optimizer, [(x * math.nan, y)])
    assert all(each.isfinite().all() for each in model.state_dict().values())
    stored = optimizer.state_dict()["state"][0]
    assert math.isfinite(optimizer.automatic_decay) and math.isfinite(stored["gap"])
