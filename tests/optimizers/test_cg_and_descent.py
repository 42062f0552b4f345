"""Conjugate gradient, the step that is made of it, and gradient descent."""

import math
import weakref
from functools import partial

import numpy as np
import pytest
from scipy.sparse.linalg import cg

import hessianfree as hf
from hessianfree.backend.cpu import NumpyBackend
from hessianfree.objective import Curvature
from hessianfree.optimizers import step_control
from hessianfree.optimizers.cg import ConjugateGradient, LinearSystem
from tests.cases import CASES
from tests.oracles.torch_oracle import oracle

XOR = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
QUIET = {"print_period": None}


def prepared(use_gpu=False, **options):
    net, inputs, targets = CASES["skips"].build(hf, use_gpu=use_gpu)
    net.optimizer = hf.opt.HessianFree(**options)
    net.cache_minibatch(inputs, targets)
    return net, *oracle(net, inputs, targets)[1:]


def test_iterates_are_scipys(use_gpu):
    net, gradient, matrix = prepared(use_gpu, init_damping=0.2, weight_decay=0.1)
    start, iterates = np.linspace(-1, 1, gradient.size), []
    system = matrix + 0.3 * np.eye(gradient.size)
    cg(system, -gradient, start, rtol=0, maxiter=9, callback=lambda x: iterates.append(x.copy()))
    found = net.optimizer.conjugate_gradient(start, gradient, iters=9)
    assert [i for i, _ in found] == [5, 6, 7, 8]
    for i, delta in found:
        np.testing.assert_allclose(delta, iterates[i], atol=1e-8)


def ill_conditioned(use_gpu, size, **options):
    """A linear net whose Gauss-Newton matrix is diagonal, bias aside."""
    net = hf.FFNet([size, 1], "linear", dtype=np.float64, rng=0, use_gpu=use_gpu)
    net.optimizer = hf.opt.HessianFree(init_damping=0, **options)
    net.mask = [size]
    inputs = np.diag(np.geomspace(0.01, 30, size))
    net.cache_minibatch(inputs, np.ones(size))
    return net, np.append(np.diag(inputs) ** 2 / size, 0), np.append(np.ones(size), 0)


def test_the_progress_test(use_gpu):
    net, diagonal, gradient = ill_conditioned(use_gpu, 300, CG_tol=0.04)
    values = []
    cg(
        *(np.diag(diagonal), -gradient),
        maxiter=100,
        callback=lambda x: values.append(x @ gradient + x @ (diagonal * x) / 2),
    )
    expected = next(i for i in range(11, 100) if 1 - values[i - 10] / values[i] < 0.04 * 10)
    assert net.optimizer.conjugate_gradient(0 * gradient, gradient)[-1][0] == expected


def test_a_long_solve_without_the_progress_test(use_gpu):
    net, diagonal, gradient = ill_conditioned(use_gpu, 45, CG_tol=0)
    iteration, delta = net.optimizer.conjugate_gradient(0 * gradient, gradient, 10**9)[-1]
    assert 256 < iteration < 2000
    np.testing.assert_allclose(delta[:-1], -1 / diagonal[:-1], rtol=1e-6)


def test_the_mask_acts_inside_the_solve(use_gpu):
    net, gradient, matrix = prepared(use_gpu, init_damping=1, CG_tol=0)
    net.mask = frozen = np.arange(gradient.size) % 3 == 0
    delta = net.optimizer.conjugate_gradient(np.ones_like(gradient), gradient)[-1][1]
    reduced = (matrix + np.eye(gradient.size))[~frozen][:, ~frozen]
    np.testing.assert_allclose(
        delta[~frozen], np.linalg.solve(reduced, -gradient[~frozen]), atol=1e-9
    )
    assert not delta[frozen].any()


@pytest.mark.parametrize(
    "optimizer", [lambda: hf.opt.HessianFree(weight_decay=0), lambda: hf.opt.SGD(np.float64(0.01))]
)
def test_masked_weights_stay_and_the_loss_never_rises(optimizer):
    net, inputs, targets = CASES["skips"].build(hf)
    net.mask, before = list(range(0, net.W.size, 2)), net.W.copy()
    first = net.error(net.W, inputs, targets)
    errors = net.run_epochs(inputs, targets, optimizer(), 15, **QUIET).train_error
    assert np.all(np.diff([first, *errors]) <= 0) and errors[-1] < first
    np.testing.assert_array_equal(net.W[::2], before[::2])


def test_weight_decay_gives_ridge_regression(use_gpu):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((30, 3)), rng.standard_normal(30)
    net = hf.FFNet([3, 1], "linear", dtype=np.float64, rng=0, use_gpu=use_gpu)
    history = net.run_epochs(
        x, y, hf.opt.HessianFree(init_damping=1e-3, weight_decay=0.5), 5, **QUIET
    )
    design = np.column_stack([x, np.ones(30)])
    ridge = np.linalg.solve(design.T @ design / 30 + 0.5 * np.eye(4), design.T @ y / 30)
    np.testing.assert_allclose(net.W, ridge, atol=1e-7)
    assert history.train_error[-1] == pytest.approx(np.mean((design @ ridge - y) ** 2) / 2)


def test_compute_update_proposes_without_moving(use_gpu, capsys):
    net, *_ = prepared(use_gpu, CG_iter=4, preconditioner=None)
    before, error = net.W.copy(), net.error()
    update = net.optimizer.compute_update(printing=True)
    assert net.error(net.W + update) < error and "4 CG iterations" in capsys.readouterr().out
    np.testing.assert_array_equal(net.W, before)
    np.testing.assert_array_equal(net.optimizer.init_delta, update)


def test_a_warm_start_that_is_not_finite_is_dropped():
    clean, spoiled = prepared()[0], prepared()[0]
    spoiled.optimizer.init_delta = np.full(spoiled.W.size, np.nan)
    np.testing.assert_array_equal(
        spoiled.optimizer.compute_update(), clean.optimizer.compute_update()
    )


def test_one_optimizer_serves_nets_of_different_sizes():
    optimizer = hf.opt.HessianFree()
    for hidden in (5, 8):
        net = hf.FFNet([2, hidden, 1], rng=0)
        assert net.run_epochs(*XOR, optimizer, **QUIET).stop_reason == "target_err"


def test_xor_stays_finite_long_after_it_has_converged():
    net = hf.FFNet([2, 5, 1], rng=0)
    net.optimizer, errors = hf.opt.HessianFree(), []
    for _ in range(500):
        net.run_epochs(*XOR, max_epochs=1, target_err=None, **QUIET)
        errors.append(net.error())
    assert np.isfinite(net.W).all() and np.all(np.diff(errors) <= 0) and errors[-1] < 1e-10
    assert 0 < net.optimizer.damping < math.inf


def test_a_net_at_its_optimum_takes_a_zero_step(use_gpu):
    net = hf.FFNet([1, 1], "linear", load_weights=np.float32([2, 0]), use_gpu=use_gpu)
    net.run_epochs([1, 2, 3], [2, 4, 6], hf.opt.HessianFree(), 2, target_err=0, **QUIET)
    assert net.W.tolist() == [2, 0]


def test_a_singular_matrix_without_damping(use_gpu):
    net = hf.FFNet([2, 1], "linear", load_weights=np.zeros(3, np.float32), use_gpu=use_gpu)
    x = [[1, 1], [2, 2], [3, 3]]
    net.run_epochs(x, [2, 4, 6], hf.opt.HessianFree(init_damping=0), 5, target_err=0, **QUIET)
    np.testing.assert_allclose(net.predict(x)[:, 0], [2, 4, 6], atol=1e-5)


class Exp(hf.nl.Nonlinearity):
    def activation(self, x):
        return np.exp(x)

    def d_activation(self, x, a):
        return a


def test_overflow_in_a_trial_step_backs_off(use_gpu):
    net = hf.FFNet([1, 1], Exp(), load_weights=np.float32([-3, -3]), use_gpu=use_gpu)
    optimizer = hf.opt.HessianFree(init_damping=1e-9, preconditioner=None)
    history = net.run_epochs([1], [5], optimizer, 12, **QUIET)
    assert optimizer.plots["learning rate"][0] < 0.01 and history.stop_reason == "target_err"


@pytest.mark.parametrize("preconditioner", [None, "diagonal", "kronecker", "exact"])
def test_overflow_in_a_trial_never_reaches_the_weights(preconditioner, use_gpu):
    net = hf.FFNet([1, 1], Exp(), load_weights=np.float32([-3, -3]), use_gpu=use_gpu)
    optimizer = hf.opt.HessianFree(3, 1e-9, preconditioner=preconditioner)
    history = net.run_epochs([1], [5], optimizer, 30, print_period=None)
    assert history.stop_reason == "target_err" and max(history.train_error) <= 12.5


def test_diverging_descent_keeps_the_last_finite_weights(use_gpu):
    net = hf.FFNet([1, 1], "linear", rng=0, use_gpu=use_gpu)
    with pytest.raises(OverflowError, match="diverged"):
        net.run_epochs([1, 2, 3], [2, 4, 6], hf.opt.SGD(1000), minibatch_size=2, **QUIET)
    assert abs(net.W[0]) > 1e9 and np.isfinite(net.W).all()


def test_damping_is_bounded():
    float32 = np.dtype(np.float32)
    assert 0 < step_control.bounded(0, float32) < 1e-13
    assert 1e13 < step_control.bounded(1e300, float32) < 1e14


def test_a_solver_keeps_only_its_last_two_systems_alive():
    backend = NumpyBackend(np.float64)
    solver, alive = ConjugateGradient(backend, 3), weakref.WeakSet()
    for _ in range(5):
        alive.add(product := partial(backend.copy))
        solver.solve(LinearSystem(Curvature(product), np.ones(3), 1.0, None), np.zeros(3), 2, 0)
    assert len(alive) == 2
