"""Bounds, covariances and complex parameters, against SciPy and NIST's certified values."""

import copy

import numpy as np
import pytest
import torch
from scipy import optimize
from torch.nn import functional as F

from hessianfree.pytorch import HessianFree
from profiling.pytorch import fits
from tests.pytorch.test_optimizer import every_preconditioner, flat, losses, mlp, normal, parameter

pytestmark = pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS")
NIST = {fit.name: fit for fit in fits.nist()}


def line(device):
    """Its best slope is -1. With a slope of 0, the best offset is 1.5."""
    t = torch.linspace(1, 2, 21, dtype=torch.float64, device=device)
    p = parameter(device, [1.0, 1.0])
    return p, lambda: p[0] * t + p[1] - (3 - t)


def correlated(device, rows, weights):
    """A linear fit in a narrow valley."""
    return normal(device, rows, weights) + 3 * normal(device, rows, 1), normal(device, rows)


# The ends of a fit


def test_an_exact_fit_rests_although_one_weight_could_go_on(device):
    """The first two differ by their last digit, and the third could make up for some of that."""
    t = torch.arange(1, 11, device=device).double() / 10
    b, calls = parameter(device, [3.0, 3 + 1e-15, 0]), []

    def residuals():
        calls.append(1)
        return (-t * b[0] / 7).exp() - (-t * b[1] / 7).exp() - b[2] * (-t).exp() + 1e-17 * t.sin()

    losses(optimizer := HessianFree([b]), 25, residuals)
    calls.clear()
    assert losses(optimizer, 5, residuals)[-1] < 1e-30 and len(calls) == 5


def test_rounding_does_not_drive_the_damping_up(device):
    model = mlp(device, sizes=(1, 6, 1), dtype=torch.float32)
    x = torch.linspace(-1, 1, 50, device=device)[:, None]
    optimizer = HessianFree(model.parameters())
    assert losses(optimizer, 100, lambda: model(x) - x.exp())[-1] < 1e-6
    assert optimizer.damping < 1e-2


def test_the_rounding_of_a_huge_residual_does_not_halt_the_others(device):
    b = parameter(device, [1e20, -1.2, 1])

    def residuals():
        return torch.stack([b[0] - 1e20, 100 * (b[2] - b[1] ** 2).atan(), 1 - b[1]])

    assert losses(HessianFree([b]), 80, residuals)[-1] < 1e-20


def test_a_few_weights_get_the_digits_that_the_gram_matrix_lacks(device):
    x = torch.vander(torch.linspace(0, 1, 60, dtype=torch.float64, device=device), 15)
    w = parameter(device, [0.0] * 15)
    y = x @ (true := normal(device, 15))
    losses(HessianFree([w]), 50, lambda: x @ w - y)
    assert (w - true).norm() < 1e-3 * true.norm()


def test_a_start_with_huge_outputs_is_forgotten(device):
    t, b = torch.linspace(0, 1, 10, dtype=torch.float64, device=device), parameter(device, [80.0])
    losses(HessianFree([b]), 140, lambda: (b * t).exp() - t.exp())
    assert b.item() == pytest.approx(1)


def test_weights_do_not_leap_for_no_gain(device):
    """The peak starts so far from the data that no step changes the loss."""
    fit = NIST["Eckerle4"]
    x, y = (torch.tensor(values, device=device) for values in (fit.x, fit.y))
    for start in fit.random_starts(10, seed=1)[-3:]:
        b = parameter(device, start)
        losses(HessianFree([b]), 2, lambda b=b: fit.model(torch, b, *x) - y)
        assert b.abs().max() < 100 * max(start)


# Bounds


@every_preconditioner
def test_a_weight_ends_on_its_bound_and_the_others_adapt(device, preconditioner):
    p, residuals = line(device)
    optimizer = HessianFree([p], preconditioner=preconditioner, bounds=(0, None))
    history = losses(optimizer, 25, residuals)
    assert history == sorted(history, reverse=True)
    assert p[0] == 0 and p[1].item() == pytest.approx(1.5)
    optimizer.param_groups[0]["bounds"] = -0.5, None
    losses(optimizer, 25, residuals)
    assert p.tolist() == pytest.approx([-0.5, 2.25])


@pytest.mark.parametrize("shape", [(60, 30), (20, 40)], ids=["tall", "wide"])
@pytest.mark.parametrize("preconditioner", ["auto", "sketch"])
def test_many_bounds_give_the_fit_of_scipy(device, shape, preconditioner):
    x, y = correlated(device, *shape)
    w, high = parameter(device, [0.0] * shape[1]), np.linspace(0.01, 0.3, shape[1])
    seen = []

    def residuals():
        seen.append(w.detach().cpu().numpy().copy())
        return x @ w - y

    optimizer = HessianFree([w], preconditioner=preconditioner, bounds=(-0.05, high))
    best = optimize.lsq_linear(x.cpu(), y.cpu(), (-0.05, high), method="bvls")
    assert losses(optimizer, 25, residuals)[-1] == pytest.approx(best.cost, rel=1e-8)
    assert np.abs(best.active_mask).sum() > 10
    assert (np.array(seen) >= -0.05).all() and (np.array(seen) <= high).all()


@pytest.mark.parametrize("name", ["Misra1a", "Gauss1", "Thurber", "MGH09"])
def test_a_curved_fit_with_a_bound_in_its_way(name):
    fit = NIST[name]
    start = fit.published_starts[1]
    bounds = np.full((2, len(start)), [[-np.inf], [np.inf]])
    bounds[int(start[0] < fit.solution[0]), 0] = (start[0] + fit.solution[0]) / 2
    best = optimize.least_squares(
        lambda b: fit.model(np, b, *fit.x) - fit.y, start, "cs", bounds, x_scale="jac", ftol=1e-14
    )
    b, x, y = parameter("cpu", start), torch.tensor(fit.x), torch.tensor(fit.y)
    history = losses(HessianFree([b], bounds=bounds), 30, lambda: fit.model(torch, b, *x) - y)
    assert history[-1] == pytest.approx(best.cost, rel=1e-7) and b[0].item() in bounds


def test_groups_have_their_own_bounds_and_a_state_dict_keeps_them(device, tmp_path):
    def start(**bounds):
        a, b = parameter(device, [0.0, 0], torch.float32), parameter(device, 0.0, torch.float32)
        return a, b, HessianFree([{"params": [a], **bounds}, {"params": [b]}])

    *_, saved = start(bounds=(np.array([-0.1, 0]), torch.tensor([1, 0])))
    torch.save(saved.state_dict(), tmp_path / "state.pt")
    a, b, optimizer = start()
    optimizer.load_state_dict(torch.load(tmp_path / "state.pt"))
    losses(optimizer, 12, lambda: (a + 3, b + 3))
    assert a.tolist() == [np.float32(-0.1), 0] and b.item() == pytest.approx(-3)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        (0, "must be .low, high."),
        ([(0, 1), (0, 1), (0, 1)], "must be .low, high."),
        (("low", 1), "must be .low, high."),
        ((1, 0), "at most its upper"),
        ((np.nan, 1), "neither NaN"),
        (([0, 0, 0], 1), r"do not fit a parameter of shape \(2,\)"),
        ((2, 3), "is 1, which is outside its bounds of 2 and 3"),
    ],
)
def test_bad_bounds_are_refused(bounds, message):
    p, residuals = line("cpu")
    with pytest.raises(ValueError, match=message):
        HessianFree([p], bounds=bounds).step(residuals)
    assert p.tolist() == [1, 1]


@every_preconditioner
def test_a_clamp_after_each_step_acts_as_a_bound_while_it_lasts(device, preconditioner):
    p, residuals = line(device)
    optimizer = HessianFree([p], preconditioner=preconditioner)
    for low, expected in [(0, [0, 1.5]), (-2, [-1, 3])]:
        for _ in range(40):
            optimizer.step(residuals)
            p.data.clamp_(min=low)
        assert p.tolist() == pytest.approx(expected, abs=1e-6)


def test_many_clamps_give_the_fit_of_scipy(device):
    x, y = correlated(device, 40, 12)
    w = parameter(device, [0.0] * 12)
    optimizer = HessianFree([w])
    for _ in range(40):
        optimizer.step(lambda: x @ w - y)
        w.data.clamp_(min=0)
    np.testing.assert_allclose(w.detach().cpu(), optimize.nnls(x.cpu(), y.cpu())[0], atol=1e-7)


def test_another_projection_that_halts_the_steps_is_refused(device):
    p, residuals = line(device)
    optimizer = HessianFree([p])
    with pytest.raises(ValueError, match="moved back after each step"):
        for _ in range(60):
            optimizer.step(residuals)
            p.data /= p.data.norm()


def test_a_step_that_is_taken_back_is_no_clamp(device):
    model, x = mlp(device), normal(device, 30, 3)
    optimizer, first = HessianFree(model.parameters()), copy.deepcopy(model)
    for _ in range(3):
        model.load_state_dict(first.state_dict())
        optimizer.step(lambda: model(x) - 1)
        assert (flat(model) - flat(first)).abs().min() > 1e-12


# Covariance


@pytest.mark.parametrize("name", [name for name in NIST if name != "Lanczos1"])
def test_deviations_are_the_certified_ones(name):
    """Lanczos1's residuals are the rounding of its data, which is finer than its solution's."""
    fit = NIST[name]
    b, x, y = parameter("cpu", fit.solution), torch.tensor(fit.x), torch.tensor(fit.y)
    covariance = HessianFree([b]).covariance(lambda: fit.model(torch, b, *x) - y)
    np.testing.assert_allclose(covariance.diagonal().sqrt(), fit.deviations, rtol=1e-6)


@pytest.mark.parametrize("absolute_sigma", [False, True])
def test_covariance_is_that_of_curve_fit(device, absolute_sigma):
    t = torch.linspace(0, 3, 30, dtype=torch.float64, device=device)
    sigma = 0.02 + 0.02 * t
    y = 2 * torch.exp(-t) + sigma * normal(device, 30)
    *data, deviations = torch.stack([t, y, sigma]).cpu().numpy()
    best, expected = optimize.curve_fit(
        lambda t, a, k: a * np.exp(-k * t), *data, [1, 1], deviations, absolute_sigma
    )
    a, k = (parameter(device, value) for value in best)
    forms = [
        [lambda: (a * torch.exp(-k * t) - y) / sigma],
        [lambda: a * torch.exp(-k * t), lambda out: ((out - y) / sigma).square().sum() / 2],
    ]
    if not absolute_sigma:
        forms.append([forms[0][0], lambda out: F.mse_loss(out, 0 * y)])
    for form in forms:
        found = HessianFree([a, k]).covariance(*form, absolute_sigma=absolute_sigma)
        np.testing.assert_allclose(found.cpu(), expected, rtol=1e-4)


def test_the_covariance_of_a_likelihood_is_its_inverse_hessian(device):
    x, w = normal(device, 50, 3), parameter(device, [0.5, -1, 0])
    labels = (normal(device, 50) > 0).double()

    def loss(logits):
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")

    found = HessianFree([w]).covariance(lambda: x @ w, loss, absolute_sigma=True)
    hessian = torch.autograd.functional.hessian(lambda w: loss(x @ w), w)
    torch.testing.assert_close(found, hessian.inverse())
    with pytest.raises(ValueError, match="not a sum of squares"):
        HessianFree([w]).covariance(lambda: x @ w, loss)


def test_parameters_that_the_data_leave_open_have_infinite_variance(device):
    t, y = normal(device, 20), normal(device, 20)
    unused, b = parameter(device, 1.0), parameter(device, [2.0, 3, 1])
    found = HessianFree([unused, b]).covariance(lambda: b[0] * b[1] * t + b[2] - y)
    known = HessianFree([b]).covariance(lambda: b[0] * 3 * t + b[2] - y)
    assert found.diagonal().isinf().tolist() == [True, True, True, False]
    assert found[3, 3].item() == pytest.approx(known[2, 2].item())
    with pytest.raises(ValueError, match="3 residuals tell no level of noise"):
        HessianFree([b]).covariance(lambda: b - 1)


# Complex parameters


@every_preconditioner
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=["c64", "c128"])
def test_a_complex_fit_is_that_of_lstsq(device, preconditioner, dtype):
    x, y = (torch.randn(40, n, dtype=dtype).to(device) for n in (10, 1))
    scale, w = parameter(device, 1.0, dtype.to_real()), parameter(device, [[0j]] * 10, dtype)
    optimizer = HessianFree([scale, w], preconditioner=preconditioner)
    losses(optimizer, 25, lambda: (x @ w.conj() - y, scale - 2))
    best = torch.linalg.lstsq(x, y).solution.conj()
    tolerance = 10 * torch.finfo(dtype).eps ** 0.5
    torch.testing.assert_close(w.detach(), best, rtol=0, atol=tolerance)
    assert scale.item() == pytest.approx(2, abs=tolerance)


def test_a_complex_parameter_steps_and_resumes_as_two_real_ones(device):
    t = torch.linspace(0, 3, 30, dtype=torch.float64, device=device)
    y = (2 - 1j) * torch.exp((-0.5 + 2j) * t) + 0.01 * normal(device, 30)
    z = parameter(device, [1, -1 + 1.5j], torch.complex128)
    pairs = torch.view_as_real(z).detach().flatten().clone().requires_grad_()

    def residuals(b):
        return b[0] * torch.exp(b[1] * t) - y

    real, optimizer = HessianFree([pairs]), HessianFree([z])
    for _ in range(15):
        real.step(of_pairs := lambda: residuals(torch.view_as_complex(pairs.view(2, 2))))
        state, optimizer = optimizer.state_dict(), HessianFree([z])
        optimizer.load_state_dict(state)
        optimizer.step(lambda: residuals(z))
        torch.testing.assert_close(torch.view_as_real(z).flatten(), pairs)
    assert z.tolist() == pytest.approx([2 - 1j, -0.5 + 2j], abs=0.03)
    found = optimizer.covariance(lambda: residuals(z))
    torch.testing.assert_close(found, real.covariance(of_pairs))
