"""Closures that return the loss, against dense matrices and the explicit forms of a step."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from hessianfree.demos.shock import gradient
from hessianfree.pytorch import HessianFree, cuda_graphs
from hessianfree.pytorch.calls.closure import Closure
from hessianfree.pytorch.calls.problem import Problem
from hessianfree.pytorch.calls.replay import Replay
from hessianfree.pytorch.derivatives.linearization import Linearization
from hessianfree.pytorch.derivatives.planner import Planner
from tests.pytorch.test_optimizer import (  # noqa: F401
    both_types,
    flat,
    losses,
    mlp,
    normal,
    parameter,
    pytestmark,
)


class Data:
    """Targets for outputs of shape (6, 3)."""

    def __init__(self, device):
        self.y, self.weights = normal(device, 6, 3), normal(device, 6, 3).exp()
        self.chances, self.labels = self.y.softmax(1), self.y.argmax(1)
        self.tracked = self.weights.clone().requires_grad_() * 2


def filled(z, d):
    terms = z.new_zeros(2)
    terms[0], terms[1] = z[0].square().sum(), F.mse_loss(z, d.y)
    terms *= d.weights[0, :2]
    return terms.sum()


#: Losses that are convex in the outputs z and the weights w.
CONVEX = {
    "sum": lambda z, w, d: ((z - d.y) ** 2).sum() - 4,
    "means": lambda z, w, d: (z - d.y).square().mean(0).sum() / 3 + 10 * z[0].pow(2.0).mean(),
    "weighted": lambda z, w, d: (d.weights[:, :1] * (z - d.y) ** 2).mean(),
    "tracked weights": lambda z, w, d: (d.tracked * z**2).sum(),
    "masked": lambda z, w, d: (z**2)[d.y > 0].sum() + torch.where(d.y > 1, z**2, 0).sum(),
    "product": lambda z, w, d: ((r := z - d.y) * r).sum() + (d.weights * r * r / 2).sum(),
    "broadcast": lambda z, w, d: (d.weights * (r := z[:, :1]) * r).sum(),
    "switched off": lambda z, w, d: z.square().flip(0).sum() + 0 * z.cos().sum(),
    "distance": lambda z, w, d: torch.dist(z, d.y) ** 2 + torch.dist(z[0], z[1]).square(),
    "twice": lambda z, w, d: (0.5 * (z - d.y) * (z - d.y)).sum(),
    "dot": lambda z, w, d: 0.5 * (r := (z - d.y).flatten()) @ r + (r[None] @ r[:, None]).sum(),
    "einsum": lambda z, w, d: torch.einsum("ij,ij->i", z, z) @ d.weights[:, 0],
    "norms": lambda z, w, d: (z.norm() / 3) ** 2 + (z - 1).norm(dim=-1).square() @ d.weights[:, 0],
    "root": lambda z, w, d: z.square().sum().sqrt() ** 2,
    "modulus": lambda z, w, d: torch.complex(z[0], z[1]).abs().square().sum(),
    "stacked": lambda z, w, d: torch.stack([z[0].square().sum(), F.mse_loss(z, d.y)]).sum(),
    "filled": lambda z, w, d: filled(z, d),
    "in place": lambda z, w, d: (z - d.y).pow_(2).mean().mul_(3),
    "mse": lambda z, w, d: F.mse_loss(d.y, z) + F.mse_loss(z[0], z[1], reduction="sum"),
    "mse of rows": lambda z, w, d: (F.mse_loss(z, d.y, reduction="none") * d.weights).sum(),
    "decay": lambda z, w, d: F.mse_loss(z, d.y) + 0.1 * w.square().sum() + w.norm() ** 2,
    "linear term": lambda z, w, d: F.mse_loss(z, d.y) + w.sum(),
    "cross-entropy": lambda z, w, d: F.cross_entropy(z, d.labels) + (w * w).sum(),
    "its options": lambda z, w, d: F.cross_entropy(
        z, d.labels, d.weights[0], ignore_index=1, label_smoothing=0.1
    ),
    "soft targets": lambda z, w, d: F.cross_entropy(z, d.chances, reduction="sum"),
    "pixels": lambda z, w, d: F.cross_entropy(z.T.reshape(1, 3, 2, 3), d.labels.view(1, 2, 3)),
    "nll": lambda z, w, d: F.nll_loss(z.log_softmax(-1), d.labels),
    "ruled out": lambda z, w, d: F.cross_entropy(z.masked_fill(d.chances < 0.1, -1e30), d.labels),
    "kl": lambda z, w, d: F.kl_div(z.log_softmax(1), d.chances, reduction="batchmean"),
    "log of softmax": lambda z, w, d: -(d.chances * z.softmax(1).log()).sum(),
    "logsumexp": lambda z, w, d: (z.logsumexp(-1) - z[range(6), d.labels]).mean(),
    "logits": lambda z, w, d: F.binary_cross_entropy_with_logits(
        z, d.chances, d.weights, pos_weight=d.weights[0]
    ),
    "probabilities": lambda z, w, d: F.binary_cross_entropy(z.sigmoid(), d.chances, d.weights),
    "softplus": lambda z, w, d: (F.softplus(z) - d.chances * z).sum() - F.logsigmoid(z).mean(),
    "margin": lambda z, w, d: F.soft_margin_loss(z, d.y.sign()),
    "huber": lambda z, w, d: F.huber_loss(z, d.y, delta=0.7) + F.smooth_l1_loss(z, -d.y),
}
#: Those whose curvature is that of a bound from above.
REWEIGHTED = {
    "rmse": lambda z, w, d: F.mse_loss(z, d.y).sqrt(),
    "cauchy": lambda z, w, d: (z - d.y).square().log1p().sum(),
    "norm": lambda z, w, d: (z - d.y).norm(dim=1).sum() + w.norm(),
    "l1": lambda z, w, d: F.l1_loss(z, d.y) + w.norm(1),
}


def hooked(z, w, d):
    (squares := z**2).register_hook(lambda g: g * d.weights)
    return squares.sum()


#: Those that have no split, although some look as if they had.
OTHERS = {
    "cosines": lambda z, w, d: z.cos().sum(),
    "difference": lambda z, w, d: z[0].square().sum() - z[1].square().sum(),
    "signed weights": lambda z, w, d: (d.y * z**2).sum(),
    "learnt weights": lambda z, w, d: (w[0, 0].exp() * z**2).sum(),
    "two factors": lambda z, w, d: (z[0] * z[1]).sum(),
    "equal factors": lambda z, w, d: (z * (2 * z.detach() - z)).sum(),
    "outer product": lambda z, w, d: (z[:, :1] @ z[:, :1].T).sum(),
    "quotient": lambda z, w, d: 1 / z.square().sum(),
    "ascent": lambda z, w, d: -F.cross_entropy(z, d.labels),
    "learnt targets": lambda z, w, d: F.binary_cross_entropy_with_logits(z, z.sigmoid()),
    "linear": lambda z, w, d: w.sum(),
}


def linearized(device, loss):
    """A loss as a function of a net's outputs and weights, and what a step makes of it."""
    x, w, data = normal(device, 6, 2), normal(device, 2, 3).requires_grad_(), Data(device)

    def net(w):
        return (x @ w).sin() * 2

    with Replay(device) as replay:
        problem = Problem([w], Closure(lambda: loss(net(w), w, data), [w], {}), None, replay)
        linear = Linearization(problem, Planner())
    value = loss(net(w), w, data)
    assert problem.loss == value.item()
    torch.testing.assert_close(linear.gradient, torch.autograd.grad(value, w)[0].flatten())
    return problem, linear.product(torch.eye(6).to(w)), net, w.detach(), data


@pytest.mark.parametrize("name", CONVEX)
def test_a_split_has_the_gauss_newton_matrix(device, name):
    problem, found, net, w, data = linearized(device, loss := CONVEX[name])

    def with_linear_net(v):
        z, slope = torch.autograd.functional.jvp(net, w, v - w, create_graph=True)
        return loss(z + slope, v, data)

    assert problem.has_split
    expected = torch.autograd.functional.hessian(with_linear_net, w)
    torch.testing.assert_close(found, expected.view(6, 6))


@pytest.mark.parametrize("name", REWEIGHTED)
def test_robust_losses_are_reweighted_squares(device, name):
    problem, found, *_ = linearized(device, REWEIGHTED[name])
    assert problem.has_split and torch.linalg.eigvalsh(found).min() > 0


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_loss_has_its_hessian(device, name):
    problem, found, net, w, data = linearized(device, loss := OTHERS[name])
    assert not problem.has_split
    expected = torch.autograd.functional.hessian(lambda v: loss(net(v), v, data), w)
    torch.testing.assert_close(found, expected.view(6, 6))


def test_a_split_that_autograd_contradicts_is_not_used(device):
    assert not linearized(device, hooked)[0].has_split


def usual(optimizer, compute, returned=lambda loss: loss):
    def closure():
        optimizer.zero_grad()
        (loss := compute()).backward()
        return returned(loss)

    return closure


@pytest.mark.parametrize("returned", [lambda x: x, torch.detach, torch.Tensor.item, lambda x: None])
def test_a_closure_steps_as_its_residuals_do(device, monkeypatch, returned):
    monkeypatch.setattr(cuda_graphs, "can_record", lambda device: False)  # which spares calls
    net = mlp(device, sizes=(1, 12, 1))
    t = torch.linspace(0, 1, 60, device=device).double()[:, None].requires_grad_()
    twin, calls = copy.deepcopy(net), []

    def residuals(net):
        calls.append(net)
        return gradient(u := net(t), t) - u, u[0] - 1

    def loss():
        inside, edge = residuals(net)
        return inside.square().mean() + 10 * edge.square().mean()

    def scaled():
        inside, edge = residuals(twin)
        return inside / math.sqrt(30), edge * math.sqrt(20)

    optimizer = HessianFree(net.parameters())
    found = [optimizer.step(closure=usual(optimizer, loss, returned)).item() for _ in range(6)]
    assert found == pytest.approx(losses(HessianFree(twin.parameters()), 6, scaled), rel=1e-5)
    assert calls.count(net) == calls.count(twin) and optimizer._solver.planner.routes
    assert optimizer.last_choice.curvature == "gauss-newton"
    assert t.grad is None and net[0].weight.grad is None


def test_a_closure_steps_as_two_callables_do(device):
    net, x = mlp(device), normal(device, 40, 3)
    twin, labels = copy.deepcopy(net), (x[:, 0] * x[:, 1] > 0).long()

    def loss(out, net):
        return F.cross_entropy(out, labels) + 1e-3 * sum(p.square().sum() for p in net.parameters())

    optimizer, other = HessianFree(net.parameters()), HessianFree(twin.parameters())
    for _ in range(4):
        optimizer.step(usual(optimizer, lambda: loss(net(x), net)))
        other.step(forward=lambda: twin(x), loss=lambda out: loss(out, twin))
    torch.testing.assert_close(flat(net), flat(twin))


def test_a_lone_scalar_is_a_loss(device):
    for residual, best in [(lambda r: r, 3), (lambda r: r[None], 1), (lambda r: (r,), 1)]:
        v = parameter(device, [0.0])
        losses(HessianFree([v]), 15, lambda v=v, f=residual: f(((v - 3) ** 2).sum() - 4))
        assert v.item() == pytest.approx(best)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_what_backward_is_called_on_is_lowered(device):
    def in_parts(v):
        (first := (v - 1).square()).backward()
        torch.autograd.backward([(v - 4).square()], [v.new_tensor([2.0])])
        return first

    def ascent(v):
        (-1 * (gain := -(v - 3).square().sum())).backward()
        return gain

    def with_slope(v):
        t = v.new_tensor([2.0], requires_grad=True)
        (v * t * t).backward(inputs=[t], retain_graph=True, create_graph=True)
        return (t.grad - 12).square().sum()

    for closure in (in_parts, ascent, with_slope):
        v = parameter(device, [0.0])

        losses(HessianFree([v]), 12, lambda v=v, closure=closure: closure(v))
        assert v.item() == pytest.approx(3)


def test_gradients_may_be_read_and_rescaled_but_not_changed(device):
    v, seen = parameter(device, [0.0, 0.0]), []
    optimizer, scaler = HessianFree([v]), torch.amp.GradScaler(device.type)

    def closure(after=lambda: torch.nn.utils.clip_grad_norm_([v], 0.1), scale=lambda x: x):
        optimizer.zero_grad()
        scale(loss := (v[0] - 3) ** 2 + (v[1] - 1) ** 2).backward()
        seen.append(v.grad.tolist())
        after()
        return loss

    with pytest.raises(ValueError, match="changes the gradients"):
        optimizer.step(lambda: closure(lambda: torch.nn.utils.clip_grad_value_([v], 3)))
    assert optimizer.step(lambda: closure(scale=scaler.scale)) == 10
    losses(optimizer, 10, closure)
    assert seen[0] == [-6, -2] and v.tolist() == pytest.approx([3, 1])


def test_trials_make_no_pass_and_other_optimizers_get_their_gradients(device):
    v, other, passes = parameter(device, [0.0]), nn.Parameter(normal(device, 1).exp()), []
    other.register_hook(passes.append)

    def closure(reads):
        v.grad = other.grad = None
        (other * (v.exp() - 3) ** 2).backward()
        assert not reads or v.grad.item() == pytest.approx(-4 * other.item())

    for reads in (False, True):
        v.detach().zero_()
        passes.clear()
        HessianFree([v]).step(lambda reads=reads: closure(reads))
        assert len(passes) == 1 and other.grad.item() == 4 and v.grad is None and v.item() > 0


def test_loops_that_rely_on_grad_or_a_rate_are_told(device):
    v = parameter(device, [1.0])
    optimizer = HessianFree([v])
    v.square().backward()
    with pytest.raises(TypeError, match="needs one closure"):
        optimizer.step()
    with pytest.raises(ValueError, match="from outside the closure"):
        optimizer.step(lambda: v.square().backward())
    (loaded := HessianFree([v])).load_state_dict(optimizer.state_dict())
    schedulers = torch.optim.lr_scheduler
    for each in (optimizer, loaded, pickle.loads(pickle.dumps(optimizer))):
        for use in (
            lambda o: schedulers.CosineAnnealingLR(o, 10),
            schedulers.ReduceLROnPlateau,
            lambda o: schedulers.OneCycleLR(o, 1, 10, cycle_momentum=False),
            lambda o: o.param_groups[0].__setitem__("lr", 0.1),
        ):
            with pytest.raises(KeyError, match="no learning rate"):
                use(each)


# The true Hessian


def rosenbrock(v):
    x, y = v[:-1], v[1:]
    return (100 * y**2 - 200 * y * x**2 + 100 * x**4 + x**2 - 2 * x + 1).sum()


#: A function, a start and the least value that is to be reached.
FUNCTIONS = {
    "rosenbrock": (rosenbrock, [-1.2, 1], 0),
    "a saddle": (lambda v: v[0] * v[1] + (v**4).sum() / 4, [0.0, 0], -0.5),
    "on the way to a saddle": (lambda v: v[0] ** 2 - v[1] ** 2 + v[1] ** 4, [1.0, 0], -0.25),
    "a maximum": (lambda v: v.cos().sum(), [0.0] * 30, -30),
    "an inflection": (lambda v: v.sin().sum(), [0.0, 1, 2], -3),
}


@pytest.mark.parametrize("preconditioner", ["auto", "diagonal", None])
@both_types
@pytest.mark.parametrize("name", FUNCTIONS)
def test_negative_curvature_leads_down(device, name, dtype, preconditioner):
    function, start, least = FUNCTIONS[name]
    v = parameter(device, start, dtype)
    optimizer = HessianFree([v], preconditioner=preconditioner)
    history = losses(optimizer, 45 if name == "rosenbrock" else 20, lambda: function(v))
    assert history == sorted(history, reverse=True) and optimizer.last_choice.curvature == "hessian"
    assert history[-1] == pytest.approx(least, abs=1e-10 if dtype == torch.float64 else 3e-3)


def test_the_hessian_with_units_far_apart_and_with_bounds(device):
    units = torch.tensor([1e6, 1e-6], device=device).double()
    v = (units * units.new_tensor([-1.2, 1])).requires_grad_()
    assert losses(HessianFree([v]), 50, lambda: rosenbrock(v / units))[-1] < 1e-10
    v = parameter(device, [-1.2, 1])
    losses(HessianFree([v], bounds=(None, [0.5, 2])), 50, lambda: rosenbrock(v))
    assert v.tolist() == pytest.approx([0.5, 0.25])


def test_the_covariance_of_a_closure(device):
    x, y, w = normal(device, 30, 2), normal(device, 30), parameter(device, [0.1, 0.2])
    optimizer = HessianFree([w])
    found = optimizer.covariance(lambda: F.mse_loss(x @ w, y) + 1)
    torch.testing.assert_close(found, optimizer.covariance(lambda: x @ w - y))

    def cauchy(w):
        return ((x @ w - y) / 3).square().log1p().sum()

    found = optimizer.covariance(lambda: cauchy(w), absolute_sigma=True)
    torch.testing.assert_close(found, torch.autograd.functional.hessian(cauchy, w).inverse())


# What would silently go wrong


def test_a_stale_graph_is_refused(device):
    a, b = parameter(device, 1.0), parameter(device, 0.0)
    s, optimizer = 2 * a, HessianFree([a, b])
    optimizer.step(lambda: (b - 2 * a, b - 6))
    before = a.item(), b.item()
    for callables in [
        [lambda: (b - s, b - 6)],
        [lambda: (b - s) ** 2 + (b - 6) ** 2],
        [lambda: (b + s).cosh()],
        [lambda: (b - 6) ** 2 + s],
        [lambda: b - 6, lambda out: out**2 + s],
    ]:
        with pytest.raises(ValueError, match="stale graph"):
            optimizer.step(*callables)
    assert (a.item(), b.item()) == before


def test_views_and_foreign_graphs_may_be_made_once(device):
    w, other = parameter(device, [0.0] * 4), parameter(device, 1.0)
    column, target = w.view(2, 2).T[0], 3 * other
    losses(HessianFree([w]), 10, lambda: column - target)
    assert w.tolist() == pytest.approx([3, 0, 3, 0])


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_weights_that_a_checkpoint_hides_are_refused(device):
    net, x = mlp(device), normal(device, 20, 3)
    optimizer, start = HessianFree(net.parameters()), flat(net)
    for forward in [
        lambda: net[2](checkpoint(net[:2], x, use_reentrant=True)),
        lambda: checkpoint(net[1:], net[0](x), use_reentrant=True),
        lambda: net[2](checkpoint(net[:2], x, use_reentrant=True)) + net(x),
    ]:
        for closure in (forward, usual(optimizer, lambda f=forward: f().square().mean())):
            with pytest.raises(ValueError, match="use_reentrant=False"):
                optimizer.step(closure)
    optimizer.step(
        usual(optimizer, lambda: checkpoint(lambda: net(x).square().mean(), use_reentrant=False))
    )
    assert (flat(net) != start).all()
    optimizer.step(lambda: net[2](torch.no_grad()(net[:2])(x)) - 1)  # which is meant


def test_groups_can_be_added_to_a_loaded_or_copied_optimizer(device):
    optimizer = HessianFree([a := parameter(device, [1.0])])
    optimizer.step(lambda: a - 2)
    (loaded := HessianFree([a])).load_state_dict(optimizer.state_dict())
    for each in (loaded, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        each.add_param_group({"params": [b := parameter(device, [1.0])]})
        losses(each, 10, lambda b=b: b - 5)
        assert b.item() == pytest.approx(5)
