"""The Jacobian from few passes, and the matrices that are made of it, against dense autograd."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from hessianfree.demos.shock import gradient
from hessianfree.pytorch import HessianFree
from hessianfree.pytorch.calls.problem import Problem
from hessianfree.pytorch.calls.replay import Replay
from hessianfree.pytorch.derivatives.linearization import Linearization
from hessianfree.pytorch.derivatives.planner import Planner
from hessianfree.pytorch.derivatives.sites import Site
from hessianfree.pytorch.solves.gram import Sketch, TorchGram
from tests.pytorch.test_optimizer import normal, pytestmark, retune  # noqa: F401

ROWS = 24


class Bench:
    """Makes the parts of a problem, and keeps their parameters."""

    def __init__(self, device, dtype=torch.float64):
        self.kind, self.parameters = {"device": device, "dtype": dtype}, []
        self.x, self.y = self.points(ROWS), self.points(ROWS)

    def points(self, *count):
        return normal(self.kind["device"], *count, 2, dtype=self.kind["dtype"]).requires_grad_()

    def weight(self, *shape):
        self.parameters.append(torch.randn(shape).to(**self.kind).requires_grad_())
        return self.parameters[-1]

    def module(self, *layers):
        self.parameters += (module := nn.Sequential(*layers).to(**self.kind)).parameters()
        return module

    def net(self, *middle, inputs=2, outputs=1, wrap=lambda layer: layer):
        layers = nn.Linear(inputs, 6), *middle, nn.Tanh(), wrap(nn.Linear(6, 5)), nn.Tanh()
        return self.module(*layers, nn.Linear(5, outputs))

    def burgers(self, net, viscosity=0.1):
        u = net(self.x).flatten()
        u_t, u_x = gradient(u, self.x).unbind(1)
        return u_t + u * u_x - viscosity * gradient(u_x, self.x)[:, 1]

    def pinn(self, net):
        return lambda: (self.burgers(net), net(self.y.detach()) - 1)


def by_hand(product):
    def case(b):
        w, bias, v = b.weight(2, 12), b.weight(12), b.weight(12)
        return b.pinn(lambda x: (product(x, w) + bias).sin() @ v)

    return case


def system(join):
    def case(b):
        net = b.net(outputs=2)

        def residuals():
            u, v = net(b.x).unbind(1)
            return join([gradient(u, b.x)[:, 0] - v, gradient(v, b.x)[:, 1] + u * v, u + v])

        return residuals

    return case


def of_net(residuals, *middle, **options):
    def case(b):
        net = b.net(*(make() for make in middle), **options)
        return lambda: residuals(b, net)

    return case


def fourier(is_learnt):
    def case(b):
        waves, net = b.weight(2, 10) if is_learnt else b.points(10).detach().T, b.net(inputs=20)
        return b.pinn(lambda x: net(torch.cat([(x @ waves).sin(), (x @ waves).cos()], 1)))

    return case


def gated(b):
    u, v, first = (b.module(nn.Linear(2, 6), nn.Tanh()) for _ in range(3))
    gate, last, skip = (
        b.module(nn.Linear(6, 6), nn.Sigmoid()),
        b.module(nn.Linear(6, 1)),
        b.weight(),
    )
    return b.pinn(lambda x: last(torch.lerp(u(x), v(x), gate(first(x))) * skip + first(x)))


def factorised(b):
    scale, w, low, high = b.weight(9, 1), b.weight(9, 2), b.weight(9, 3), b.weight(3, 4)
    return b.pinn(lambda x: (F.linear(x, scale.exp() * w).tanh() @ (low @ high)).sin().sum(1))


def shared(b):
    w, slopes = b.weight(2, 10), b.weight(10)
    return b.pinn(lambda x: (((slopes * (x @ w)).tanh() @ w.T).sin() @ w).sum(1))


def one_vector(b):
    w = b.weight(40)
    return b.pinn(lambda x: (x @ w[:20].view(2, 10) + w[20:30]).tanh() @ w[30:])


def ensemble(b):
    w, bias, v = b.weight(3, 2, 4), b.weight(3, 1, 4), b.weight(3, 4, 1)
    return b.pinn(lambda x: (torch.baddbmm(bias, x.expand(3, -1, 2), w).tanh() @ v).sum(0))


def coefficients(b):
    net, log_viscosity, source = b.net(), b.weight(), b.weight(2)
    return lambda: b.burgers(net, log_viscosity.exp()) - source[0] - b.x[:, 0] / source[1]


def two_nets(b):
    net, viscosity = b.net(), b.net()
    return lambda: (b.burgers(net, viscosity(b.x)[:, 0]), net(b.y))


def third_derivative(b, net):
    u = derivative = net(b.x)[:, 0]
    for _ in range(3):
        derivative = gradient(derivative, b.x)[:, 1]
    return derivative + u * u


def one_call(b, net):
    points = torch.cat([b.x, b.y])
    u = net(points)[:, 0]
    return gradient(u, points)[:ROWS, 0], u[ROWS:].flip(0)


def quadrature(b):
    net, nodes = b.net(), b.points(ROWS, 3)
    return lambda: net(nodes).square().mean((1, 2)) - net(b.x)[:, 0]


def attention(b):
    layer = b.module(nn.TransformerEncoderLayer(2, 1, 8, 0.0, batch_first=True))
    net, x = b.net(), b.points(ROWS, 3)
    return lambda: net(layer(x)).sum((1, 2))


def convolution(b):
    front = b.module(nn.Conv1d(1, 2, 2), nn.Flatten())
    return b.pinn(nn.Sequential(nn.Unflatten(1, (1, 2)), front, b.net()))


def deep_operator(b):
    branch, trunk, places = b.net(outputs=3), b.net(outputs=3), b.points(4)
    return lambda: branch(b.x) @ trunk(places).T


def checkpointed(b):
    net = b.net()
    return lambda: checkpoint(net, b.x, use_reentrant=False)


def unrolled(b, net):
    states = [b.x]
    for _ in range(3):
        states.append(states[-1] + net(states[-1]))
    return torch.stack(states[1:], 1)


class Mixed(torch.autograd.Function):
    """It looks like any function of one row, but is not."""

    forward = staticmethod(lambda ctx, x: x + x.mean(0) / 1e6)
    backward = staticmethod(lambda ctx, g: g + g.mean(0) / 1e6)


class Mixer(nn.Module):
    forward = staticmethod(Mixed.apply)


#: With the passes that each takes. No parameter is left to the general route.
ONE_PASS = {
    "linear": (lambda b: b.pinn(b.net()), 2),
    "matmul": (by_hand(torch.matmul), 2),
    "columns": (by_hand(lambda x, w: (w.T @ x.T).T), 2),
    "einsum": (by_hand(lambda x, w: torch.einsum("ni,io->no", x, w)), 2),
    "reversed einsum": (by_hand(lambda x, w: torch.einsum("io,ni->no", w, x)), 2),
    "broadcast": (by_hand(lambda x, w: (x[:, :, None] * w).sum(1)), 2),
    "scaled": (by_hand(lambda x, w: torch.addmm(w[0], x, w, beta=2, alpha=-3)), 2),
    "expanded": (by_hand(lambda x, w: x[:, None].bmm(w.expand(ROWS, 2, 12))[:, 0]), 2),
    "tuple": (system(tuple), 3),
    "stacked columns": (system(lambda parts: torch.stack(parts, 1)), 3),
    "some stacked columns": (system(lambda parts: torch.stack(parts, 1)[5:]), 3),
    "stacked rows": (system(torch.stack), 3),
    "flattened": (system(lambda parts: torch.stack(parts, 1).flatten()), 3),
    "concatenated": (system(lambda parts: torch.cat([*parts[:2], parts[2][3:]]) / 5), 3),
    "complex": (system(lambda parts: torch.complex(*parts[:2])), 2),
    "with a boundary": (of_net(lambda b, net: torch.cat([b.burgers(net), net(b.y[:5])[:, 0]])), 1),
    "one call": (of_net(one_call), 2),
    "third derivative": (of_net(third_derivative), 1),
    "masked": (of_net(lambda b, net: b.burgers(net)[b.x[:, 0] > -1]), 1),
    "periodic": (of_net(lambda b, net: net(b.x) - net(b.y)), 1),
    "two rows of one call": (
        of_net(lambda b, net: torch.add(*net(torch.cat([b.x, b.y])).chunk(2))),
        1,
    ),
    "quadrature": (quadrature, 1),
    "fourier": (fourier(False), 2),
    "learnt fourier": (fourier(True), 2),
    "gated": (gated, 2),
    "weight norm": (lambda b: b.pinn(b.net(wrap=nn.utils.parametrizations.weight_norm)), 2),
    "factorised": (factorised, 2),
    "shared": (shared, 2),
    "one vector": (one_vector, 2),
    "ensemble": (ensemble, 2),
    "coefficients": (coefficients, 1),
    "two nets": (two_nets, 2),
    "relu and dropout": (of_net(lambda b, net: net(b.x), nn.ReLU, nn.Dropout), 1),
    "in place": (of_net(lambda b, net: net(b.x).mul_(3), lambda: nn.SiLU(inplace=True)), 1),
    "checkpoint": (checkpointed, 1),
}
#: With the outputs that must have a route without the general one, and those that must not.
GENERAL = {
    "batch norm": (of_net(Bench.burgers, lambda: nn.BatchNorm1d(6)), [], [0]),
    "layer norm": (of_net(Bench.burgers, lambda: nn.LayerNorm(6)), [], [0]),
    "centred": (of_net(lambda b, net: (b.burgers(net), (u := net(b.y)) - u.mean())), [0], [1]),
    "integral": (of_net(lambda b, net: (b.burgers(net), net(b.y).mean() - 1)), [0], [1]),
    "running integral": (of_net(lambda b, net: (net(b.x).cumsum(0), net(b.y))), [1], [0]),
    "cancelled bias": (
        of_net(lambda b, net: torch.sub(*net(torch.cat([b.x, b.y])).chunk(2))),
        [],
        [],
    ),
    "differences": (of_net(lambda b, net: net(b.x).diff(dim=0)), [], [0]),
    "spectral": (of_net(lambda b, net: torch.fft.rfft(net(b.x)[:, 0])), [], [0]),
    "one row for all": (of_net(lambda b, net: net(b.x) * net(b.y[:1])), [], []),
    "faintly mixed": (of_net(lambda b, net: net(b.x), Mixer), [], [0]),
    "weight decay": (of_net(lambda b, net: (b.burgers(net), *net.parameters())), [0], [1]),
    "convolution": (convolution, [], [0]),
    "attention": (attention, [], [0]),
    "operator": (deep_operator, [], []),
    "unrolled": (of_net(unrolled, outputs=2), [], []),
}


def linearized(parameters, forward, planner, loss=None):
    with Replay(parameters[0].device) as replay:
        linear = Linearization(Problem(parameters, forward, loss, replay), planner)
    with torch.no_grad():
        linear.store()
    return linear


def assert_right(bench, forward, planner):
    """It is compared with a backward pass for each row, in another call."""
    with torch.random.fork_rng([0] if bench.x.is_cuda else []), Replay(bench.x.device):
        outputs = [outputs] if torch.is_tensor(outputs := forward()) else outputs
    entries = torch.cat([(torch.view_as_real(t) if t.is_complex() else t).ravel() for t in outputs])
    rows = (
        torch.autograd.grad(e, bench.parameters, None, True, materialize_grads=True)
        for e in entries
    )
    dense = torch.stack([torch.cat([part.ravel() for part in row]) for row in rows]).double()

    jacobian = linearized(bench.parameters, forward, planner).jacobian
    u, v = (normal(dense.device, size) for size in dense.shape)
    tolerance = 300 * torch.finfo(bench.x.dtype).eps * dense.abs().max().item()
    with torch.no_grad():
        found = jacobian.rows(range(len(u))), jacobian.rows(range(5, 12))
        found += jacobian.vjp(u), jacobian.jvp(v)
    expected = dense, dense[5:12], u @ dense, dense @ v
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


@pytest.fixture
def small_chunks(monkeypatch):
    """So that products come from the factors. Nothing is too small to look for those."""
    retune(monkeypatch, "JACOBIAN", cpu_chunk_values=200, gpu_chunk_values=200, few_passes=2)
    retune(monkeypatch, "SOLVES", cpu_band=5, gpu_band=5)


@pytest.mark.parametrize("name", ONE_PASS)
@pytest.mark.usefixtures("small_chunks")
def test_few_passes_give_the_jacobian(device, name):
    (case, passes), bench, planner = ONE_PASS[name], Bench(device), Planner()
    forward = case(bench)
    assert_right(bench, forward, planner)
    assert [route.general for route in planner.routes] == [frozenset()] * passes
    routes, bench.x = planner.routes, bench.x if name == "masked" else bench.points(ROWS)
    assert_right(bench, forward, planner)
    assert planner.routes is routes


@pytest.mark.parametrize("name", GENERAL)
def test_what_does_not_qualify_takes_the_general_route(device, name):
    (case, quick, slow), bench, planner = GENERAL[name], Bench(device), Planner()
    forward = case(bench)
    for _ in range(2):
        assert_right(bench, forward, planner)
    without = {route.output for route in planner.routes if not route.general}
    assert without >= set(quick) and not without & set(slow)


@pytest.mark.parametrize("name", ["linear", "concatenated", "gated", "weight norm"])
def test_float32(device, name):
    (case, passes), bench, planner = ONE_PASS[name], Bench(device, torch.float32), Planner()
    assert_right(bench, case(bench), planner)
    assert [route.general for route in planner.routes] == [frozenset()] * passes


def test_routes_follow_changes_that_the_graph_does_not_show(device):
    bench, planner = Bench(device), Planner()
    net, order, coupling = bench.net(), torch.arange(ROWS, device=device), 0.0
    net[-1].weight.detach().zero_()

    def forward():
        u = net(bench.x)[order]
        return 1e8 * net(bench.y), u + coupling * u.mean()

    assert_right(bench, forward, planner)
    net[-1].weight.detach().fill_(1)
    assert_right(bench, forward, planner)
    for change in ("order", "coupling"):
        order, coupling = (order.roll(1), 0.0) if change == "order" else (order, 1e-3)
        assert_right(bench, forward, planner)
    assert [bool(route.general) for route in planner.routes] == [False, True]


def test_factors_that_are_wrong_are_not_used(device, monkeypatch):
    right, bench, planner = Site.factors, Bench(device), Planner()

    def wrong_for_biases(site, graph, gradient):
        return (2 * gradient,) if site.side is None else right(site, graph, gradient)

    monkeypatch.setattr(Site, "factors", wrong_for_biases)
    assert_right(bench, bench.pinn(bench.net()), planner)
    assert [route.general for route in planner.routes] == [{1, 3, 5}] * 2


LOSSES = {
    "none": None,
    "diagonal": lambda out: out.exp().sum(),
    "flat in places": lambda out: F.huber_loss(out, 0 * out, delta=0.5),
    "blocks": lambda out: out.logsumexp(1).sum(),
    "dense": lambda out: out.ravel().logsumexp(0),
}


@pytest.mark.parametrize("route", ["factors", "stored", "passes"])
@pytest.mark.parametrize("rows", [9, 20], ids=["residual space", "weight space"])
@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.usefixtures("small_chunks")
def test_exact_solves_agree_with_dense_matrices(device, kind, rows, route, monkeypatch):
    retune(monkeypatch, "JACOBIAN", stored_values=10**6 * (route != "passes"))
    x, w, loss = normal(device, rows, 10) / 3, normal(device, 30).requires_grad_(), LOSSES[kind]

    def outputs(w):
        out = (x @ w.view(10, 3)).tanh()
        return out if route == "factors" else out.cumsum(0) / 3

    jacobian = torch.autograd.functional.jacobian(outputs, w).reshape(-1, 30)
    expected = jacobian.T @ jacobian
    if loss:
        hessian = torch.autograd.functional.hessian(loss, outputs(w)).reshape(3 * rows, -1)
        expected = jacobian.T @ hessian @ jacobian

    linear = linearized([w], lambda: outputs(w), Planner(), loss)
    assert linear.has_factors == (route == "factors")
    (v, units), u = normal(device, 2, 30).exp(), normal(device, 3 * rows)
    damped = units[:, None] * expected * units + 0.1 * torch.eye(30, device=device).double()
    with torch.no_grad():
        torch.testing.assert_close(linear.product(v), expected @ v)
        torch.testing.assert_close((gram := TorchGram(linear)).diagonal, expected.diagonal())
        gram.rescale(units)
        gram.prepare(0.1)
        side = units * (u @ jacobian) + 0.1 * v
        torch.testing.assert_close(gram.newton_step(side, u, v), -torch.linalg.solve(damped, side))
        gram.apply(v, found := torch.empty_like(v))
    solution = torch.linalg.solve(damped, v)
    torch.testing.assert_close(found / found.norm(), solution / solution.norm())


@pytest.mark.usefixtures("small_chunks")
def test_a_factor_sees_below_the_rounding_of_the_gram_matrix(device):
    left, right = (torch.linalg.qr(normal(device, rows, 20)).Q for rows in (50, 20))
    values, w = torch.logspace(0, -10, 20).to(left), normal(device, 20).requires_grad_()
    x = left * values @ right
    with torch.no_grad():
        gram = TorchGram(linearized([w], lambda: x @ w, Planner()))
        gram.rescale(torch.ones_like(w))
        gram.prepare(1e-19)
    found = torch.linalg.svdvals(gram._cholesky)
    torch.testing.assert_close(found, (values**2 + 1e-19).sqrt(), rtol=1e-3, atol=0)


@pytest.mark.usefixtures("small_chunks")
def test_a_sketch_clusters_the_eigenvalues(device, monkeypatch):
    retune(monkeypatch, "SOLVES", sketch_rows=40)
    turn = torch.linalg.qr(normal(device, 100, 100)).Q
    x = normal(device, 330, 100) * 0.6 ** torch.arange(100, device=device) @ turn
    w = normal(device, 100).requires_grad_()
    damped = x.T @ x + 1e-7 * torch.eye(100, device=device).double()
    with torch.no_grad():
        sketch = Sketch(linearized([w], lambda: x @ w, Planner()), seed=0)
        sketch.rescale(torch.ones_like(w))
        sketch.damp(1e-7)
        for row, out in zip(damped, product := torch.empty_like(damped), strict=True):
            sketch.apply(row, out)
    values = torch.linalg.eigvals(product).real
    assert torch.linalg.cond(damped) > 1e9 and 0 < values.max() / values.min() < 100


def test_past_a_factor_auto_takes_a_sketch(device, monkeypatch):
    retune(monkeypatch, "SOLVES", precise_side=30, sketch_rows=30)
    bench = Bench(device)
    x, net = bench.points(200).detach() / 2, bench.net()
    optimizer = HessianFree(net.parameters())
    for _ in range(25):
        optimizer.step(lambda: net(x) - x[:, :1].sin() * x[:, 1:])
    assert optimizer.last_choice.preconditioner == "sketch" and optimizer.last_update.loss < 1e-4
