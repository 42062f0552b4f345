"""Each preconditioner against dense matrices from PyTorch, over the shared table of nets."""

import numpy as np
import pytest
from scipy.sparse.linalg import aslinearoperator

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import Precision
from hessianfree.curvature.kfac import KFACSettings
from hessianfree.optimizers import preconditioners
from hessianfree.optimizers.preconditioners.base import Point
from tests.cases import CASES
from tests.internals import learner_of
from tests.oracles.torch_oracle import oracle

SHIFT = 0.03
every_case = pytest.mark.parametrize("name", CASES)


def cached(name, use_gpu=False, rows=slice(None)):
    net, inputs, targets = CASES[name].build(hf, use_gpu=use_gpu)
    net.cache_minibatch(inputs[rows], targets[rows])
    return net, oracle(net, inputs[rows], targets[rows])[2]


def fitted(net, kind, *options, number=0, precision=Precision.FULL):
    objective, free = learner_of(net).problem()
    preconditioner = kind(objective.backend, net.W.size, *options)
    preconditioner.fit(Point(objective, precision, free, number), SHIFT)
    return preconditioner


def applied(preconditioner, vector):
    backend = preconditioner.backend
    out = backend.vector(len(vector))
    preconditioner.apply(backend.to_device(vector.astype(backend.dtype)), out)
    return backend.download(out)


def unit(vector):
    return vector / np.linalg.norm(vector)


@every_case
@pytest.mark.parametrize("rows", [slice(None), slice(2, 3)], ids=["all rows", "one row"])
@pytest.mark.parametrize("masked", [False, True], ids=["free", "masked"])
def test_exact_is_a_multiple_of_the_inverse(name, rows, masked, use_gpu):
    net, matrix = cached(name, use_gpu, rows)
    free = np.arange(net.W.size) % 3 != 1 if masked else np.ones(net.W.size, bool)
    net.mask = ~free if masked else None
    vector = np.random.default_rng(0).standard_normal(net.W.size) * free
    expected = np.linalg.solve((matrix + SHIFT * np.eye(len(free)))[free][:, free], vector[free])
    found = applied(fitted(net, preconditioners.Exact), vector)[free]
    np.testing.assert_allclose(unit(found), unit(expected), atol=1e-8)


@every_case
@pytest.mark.parametrize("preconditioner", ["kronecker", "exact", "diagonal"])
def test_the_devices_train_alike(name, preconditioner, gpu):
    def train(use_gpu):
        net, inputs, targets = CASES[name].build(hf, use_gpu=use_gpu)
        net.optimizer = hf.opt.HessianFree(2, preconditioner=preconditioner, weight_decay=0.01)
        for rows in [slice(4), slice(4, None)] * 2:
            net.cache_minibatch(inputs, targets, rows)
            net.W += net.optimizer.compute_update()
        return net.W

    np.testing.assert_allclose(train(True), train(False), atol=1e-7)


def as_matrix(preconditioner):
    return np.stack([applied(preconditioner, row) for row in np.eye(preconditioner.size)])


@every_case
def test_kronecker_is_symmetric_and_positive(name):
    matrix = as_matrix(fitted(cached(name)[0], preconditioners.Kronecker))
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-9)
    assert np.linalg.eigvalsh(matrix).min() > 0


def test_kronecker_is_the_inverse_where_the_curvature_is_one_product(use_gpu):
    x = np.random.default_rng(0).standard_normal((50, 3)) * [1, 3, 0.5] + 1
    net = hf.FFNet([3, 1], "linear", dtype=np.float64, rng=0, use_gpu=use_gpu)
    net.cache_minibatch(x, x[:, 0])
    objective, _ = learner_of(net).problem()
    kronecker = preconditioners.Kronecker(objective.backend, 4)
    kronecker.fit(Point(objective, Precision.FULL, None, 0), 1e-12)
    sources = np.column_stack([x, np.ones(50)])
    np.testing.assert_allclose(as_matrix(kronecker) @ sources.T @ sources / 50, np.eye(4), atol=0.1)


def test_kronecker_keeps_the_diagonal_blocks_of_a_wide_factor(use_gpu):
    x = np.random.default_rng(0).standard_normal((50, 6)) + 0.5
    net = hf.FFNet([6, 1], "linear", dtype=np.float64, rng=0, use_gpu=use_gpu)
    net.cache_minibatch(x, x[:, 0])
    objective, _ = learner_of(net).problem()
    kronecker = preconditioners.Kronecker(objective.backend, 7, KFACSettings(largest_side=4))
    kronecker.fit(Point(objective, Precision.FULL, None, 0), 1e-12)
    sources, block = np.column_stack([x, np.ones(50)]), np.arange(7) // 4
    blocks = sources.T @ sources / 50 * (block[:, None] == block)
    np.testing.assert_allclose(as_matrix(kronecker) @ blocks, np.eye(7), atol=0.02)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.steps])
def test_diagonal_is_a_power_of_the_mean_squared_gradient(name, use_gpu):
    net, inputs, targets = CASES[name].build(hf, use_gpu=use_gpu)
    gradients = [oracle(net, inputs[[row]], targets[[row]])[1] for row in range(len(inputs))]
    net.cache_minibatch(inputs, targets)
    found = applied(fitted(net, preconditioners.FisherDiagonal), np.ones(net.W.size))
    np.testing.assert_allclose(found, (np.mean(np.square(gradients), 0) + SHIFT) ** -0.75, 1e-8)


@pytest.mark.parametrize("form", [np.asarray, aslinearoperator, lambda m: m.dot])
def test_a_users_inverse_solves_in_one_iteration(form, use_gpu):
    x = np.random.default_rng(0).standard_normal((30, 3)) * [1, 30, 0.03]
    sources, y = np.column_stack([x, np.ones(30)]), x @ [1, 2, 3]
    net = hf.FFNet([nn.Input(3), nn.Dense(1)], rng=0, dtype=np.float64, use_gpu=use_gpu)
    operator = form(np.linalg.inv(sources.T @ sources / 30))
    optimizer = hf.opt.HessianFree(1, 0, preconditioner=operator)
    history = net.run_epochs(x, y, optimizer, 1, print_period=None)
    np.testing.assert_allclose(net.W, [1, 2, 3, 0], atol=1e-8)
    assert history.preconditioner == ["user"]


@pytest.mark.parametrize("result", [np.nan, np.inf, 0, -1])
def test_a_broken_operator_never_reaches_the_weights_or_the_warm_start(result, use_gpu):
    net = hf.FFNet([1, 3, 1], rng=0, use_gpu=use_gpu)
    before = net.error(None, [0, 1], [1, 0])
    optimizer = hf.opt.HessianFree(5, preconditioner=lambda r: np.where(r, r, 1) * result)
    with pytest.warns(RuntimeWarning, match="positive definite"):
        history = net.run_epochs([0, 1], [1, 0], optimizer, 3, print_period=None)
    assert history.train_error[-1] <= before and np.isfinite(optimizer.init_delta).all()


@pytest.mark.parametrize(
    ("operator", "error", "words"),
    [
        ("kfac", ValueError, "preconditioner must be None, 'auto'"),
        (3, TypeError, "preconditioner must be"),
        (np.eye(3), ValueError, r"shape \(2, 2\)"),
        (lambda r: r[:1], ValueError, "the result of the preconditioner"),
    ],
)
def test_a_wrong_preconditioner_is_refused(operator, error, words):
    with pytest.raises(error, match=words):
        hf.FFNet([1, 1]).run_epochs([0, 1], [1, 0], hf.opt.HessianFree(preconditioner=operator))
