"""Steps that replay a function, against steps that call it. On the CPU, a stand-in replays."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from hessianfree.demos.shock import gradient
from hessianfree.pytorch import HessianFree, cuda_graphs
from tests.pytorch.test_jacobian import GENERAL, ONE_PASS, Bench
from tests.pytorch.test_optimizer import flat, mlp, normal, pytestmark  # noqa: F401

STEPS = 9


def stand_in(work, device):
    """Like a graph, it writes to the same results each time."""
    results = [result.clone() for result in work()]

    def replay():
        torch._foreach_copy_(results, list(work()))
        return results

    return replay


@pytest.fixture(autouse=True)
def _replays(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(cuda_graphs, "can_record", lambda device: True)
        monkeypatch.setattr(cuda_graphs, "record", stand_in)


def compared(device, monkeypatch, make, steps=STEPS):
    """The captures of a run whose every step is that of a run without them."""
    runs = []
    for replays in (True, False):
        if not replays:
            monkeypatch.setattr(cuda_graphs, "can_record", lambda device: False)
        torch.manual_seed(0)
        parameters, for_step = make()
        optimizer, history = HessianFree(parameters), []
        for step in range(steps):
            history.append(optimizer.step(for_step(step)))
        runs.append((history, copy.deepcopy(parameters), optimizer._solver.captures))
    torch.testing.assert_close(runs[0][:2], runs[1][:2], rtol=1e-6, atol=1e-9)
    return runs[0][2]


@pytest.mark.parametrize(
    "name",
    ["linear", "einsum", "concatenated", "gated", "weight norm", "coefficients", "integral"],
)
def test_common_problems_are_replayed(device, monkeypatch, name):
    def make():
        forward = (ONE_PASS | GENERAL)[name][0](bench := Bench(device))
        return bench.parameters, lambda step: forward

    captures = compared(device, monkeypatch, make, steps=6)
    assert captures.failure is None and captures.replayed >= 3


class Doubled(torch.autograd.Function):
    """Its backward is not that of the operations in its forward."""

    forward = staticmethod(lambda ctx, x: 2 * x.detach())
    backward = staticmethod(lambda ctx, g: 2 * g)


def in_place(net, x, step):
    x.detach().mul_(0.99)
    return lambda: net(x) - 1


def hidden_number(net, x, step):
    """At the start of a step, neither the residuals nor their derivatives show the number."""
    start = net(x).detach()
    return lambda: net(x) - 1 + (step // 6) * (net(x) - start) ** 2


def fresh_points(net, x, step):
    x = normal(x.device, *x.shape).requires_grad_()
    return lambda: gradient(net(x), x) - x.sin()


def written(net, x, step):
    def forward():
        x[0] = 1
        return net(x.sin()) - 1

    return forward


def alias(net, x, step):
    bias = net[0].bias.detach()
    return lambda: net(x) - 1 + bias[0] / 100


#: How a function is made for each step, and whether any step is replayed.
CHANGES = {
    "fresh points": (fresh_points, True),
    "points changed in place": (in_place, True),
    "a number": (lambda net, x, step: lambda: net(x) - 1 - step // 6, True),
    "a hidden number": (hidden_number, True),
    "a branch": (lambda net, x, step: lambda: net(x.sin() if step < 6 else x.cos()) - 1, True),
    "fewer rows": (lambda net, x, step: lambda: net(x[step // 6 :]) - 1, True),
    "a number each step": (lambda net, x, step: lambda: net(x) - math.cos(step), False),
    "a value on the host": (lambda net, x, step: lambda: net(x) - int(net(x).max() < 9), False),
    "random numbers": (lambda net, x, step: lambda: F.dropout(net(x), 0.1) - 1, False),
    "a custom function": (lambda net, x, step: lambda: Doubled.apply(net(x)) - 1, False),
    "a write": (written, False),
    "an alias of a parameter": (alias, False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_count_at_once(device, monkeypatch, name):
    change, is_replayed = CHANGES[name]

    def make():
        net, x = mlp(device), normal(device, 60, 3)
        return list(net.parameters()), lambda step: change(net, x, step)

    assert bool(compared(device, monkeypatch, make).replayed) == is_replayed


def test_buffers_still_advance(device):
    net, x = mlp(device, norm := nn.BatchNorm1d(6), sizes=(3, 6, 5)), normal(device, 60, 3)
    optimizer = HessianFree(net.parameters())
    for _ in range(6):
        optimizer.step(lambda: net(x) - 1)
    assert norm.num_batches_tracked == 6 and not optimizer._solver.captures.replayed


def test_a_replayed_step_calls_the_function_once(device):
    net, x, calls = mlp(device), normal(device, 60, 3), []
    optimizer = HessianFree(net.parameters())
    for _ in range(5):
        calls.clear()
        before = flat(net)
        optimizer.step(lambda: calls.append(1) or net(x) - x[:, :2].sin())
    assert len(calls) == 1 and not torch.equal(flat(net), before)


def test_what_cannot_be_captured_is_called(device, monkeypatch):
    """A mask waits for the GPU. The stand-in has to be told to fail."""

    def fail(work, device):
        raise RuntimeError("it waits")

    def make():
        net, x = mlp(device), normal(device, 60, 3)
        return list(net.parameters()), lambda step: lambda: net(x)[x[:, 0] > -1] - 1

    if device.type == "cpu":
        monkeypatch.setattr(cuda_graphs, "record", fail)
    captures = compared(device, monkeypatch, make)
    assert isinstance(captures.failure, RuntimeError) and not captures.replayed


def test_the_gpu_works_on_after_a_capture_has_failed(device):
    if device.type == "cpu":
        pytest.skip("it needs real graphs")
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError):
        cuda_graphs.record(
            lambda: torch.cuda.is_current_stream_capturing() and x.sum().item(), device
        )
    assert torch.rand(3, device=device).max() < 1
    assert cuda_graphs.record(lambda: 2 * x, device)().tolist() == [2, 2, 2]


@pytest.mark.parametrize("calls_backward", [False, True])
def test_a_closure_is_replayed_with_its_present_weights(device, monkeypatch, calls_backward):
    def make():
        net, x = mlp(device), normal(device, 40, 3)
        optimizer = torch.optim.SGD(net.parameters())
        weights = list(normal(device, STEPS, 40, 1).exp())

        def closure(step):
            optimizer.zero_grad()
            loss = (weights[step] * (net(x) - x[:, :2].sin()) ** 2).mean() + 1
            loss = loss + F.mse_loss(net(2 * x), x[:, 1:])
            return loss.backward() if calls_backward else loss

        return list(net.parameters()), lambda step: lambda: closure(step)

    captures = compared(device, monkeypatch, make)
    assert captures.failure is None and captures.replayed == STEPS - 2
