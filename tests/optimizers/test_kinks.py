"""Training goes on along the kinks of a loss."""

import copy
import pickle

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import hessianfree as hf
from hessianfree import nn, pytorch
from hessianfree.optimizers import HessianFree

QUIET = {"print_period": None}


def data(rows=40):
    x = np.random.default_rng(0).standard_normal((rows, 3))
    return x, np.sin(x[:, :1] * x[:, 1:2])


def relu_net(seed=0, **options):
    net = hf.FFNet([nn.Input(3), nn.Dense(16, "relu"), nn.Dense(1)], rng=seed, **options)
    net.optimizer = HessianFree(weight_decay=0)
    return net


def assert_fitted(losses_of_seeds):
    """As with L-BFGS, some starts end in a true local minimum."""
    errors = [2 * losses[-1] / data()[1].var() for losses in losses_of_seeds]
    assert np.median(errors) < 1e-4 and max(errors) < 1e-3
    assert all((np.diff(losses) <= 1e-6 * np.array(losses[1:])).all() for losses in losses_of_seeds)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_relu_net_fits_its_rows(dtype):
    nets = [relu_net(seed, dtype=dtype) for seed in range(6)]
    assert_fitted([net.run_epochs(*data(), **QUIET).train_error for net in nets])


def test_by_default_it_fits_so_few_rows_less_closely_and_new_ones_far_better():
    plain, default = relu_net(), relu_net()
    plain.run_epochs(*data(), **QUIET)
    default.run_epochs(*data(), HessianFree(), **QUIET)
    assert default.error(None, *data(1000)) < plain.error(None, *data(1000)) / 2


@pytest.mark.parametrize("preconditioner", ["exact", "kronecker", None])
def test_where_it_ends_lbfgs_gains_little(preconditioner):
    (x, y), net = data(100), relu_net(dtype=np.float64)
    net.mask, frozen = [0, 50], net.W[[0, 50]]
    optimizer = HessianFree(40, preconditioner=preconditioner, weight_decay=1e-4)
    net.run_epochs(x, y, optimizer, 150, **QUIET)
    np.testing.assert_array_equal(net.W[[0, 50]], frozen)
    net.cache_minibatch(x, y)

    def value_and_gradient(w):
        net.W = w.copy()
        gradient = net.calc_grad() + 1e-4 * w
        gradient[[0, 50]] = 0
        return net.error() + 1e-4 * w @ w / 2, gradient

    ours = value_and_gradient(net.W.copy())[0]
    assert minimize(value_and_gradient, net.W.copy(), jac=True, method="L-BFGS-B").fun > 0.95 * ours


def test_it_goes_on_exactly_and_on_either_device(gpu):
    net = relu_net(dtype=np.float64)
    net.run_epochs(*data(100), max_epochs=30, checkpoint="run.npz", **QUIET)
    assert net.optimizer.last_update.iterations > 3  # it has met some kinks
    stored, moved, resumed = (
        pickle.loads(pickle.dumps(net)),
        copy.deepcopy(net),
        relu_net(dtype=np.float64),
    )
    moved.use_gpu = True
    for each in net, stored, moved:
        each.run_epochs(*data(100), max_epochs=3, **QUIET)
    resumed.run_epochs(*data(100), max_epochs=33, checkpoint="run.npz", **QUIET)
    np.testing.assert_array_equal([stored.W, resumed.W], [net.W] * 2)
    np.testing.assert_allclose(moved.W, net.W, atol=1e-5)


def torch_problem(seed):
    net, (x, y) = relu_net(seed), (torch.tensor(a, dtype=torch.float32) for a in data())
    model = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
    for layer, link in zip(model[::2], [(0, 1), (1, 2)], strict=True):
        layer.weight.data, layer.bias.data = (
            torch.tensor(w.T.copy()) for w in net.get_weights(net.W, link)
        )
    return model, pytorch.HessianFree(model.parameters()), lambda: model(x) - y


def test_a_pytorch_model_fits_its_rows():
    problems = map(torch_problem, range(6))
    assert_fitted([[o.step(f).item() / 40 for _ in range(150)] for _, o, f in problems])


def test_a_state_dict_goes_on_along_the_kinks():
    (model, optimizer, residuals), (twin, second, same) = torch_problem(0), torch_problem(0)
    for _ in range(100):
        optimizer.step(residuals)
        if optimizer.last_update.iterations > 5:  # it has met some kinks
            break
    assert optimizer.last_update.iterations > 5
    twin.load_state_dict(model.state_dict())
    second.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert [second.step(same) for _ in range(4)] == [optimizer.step(residuals) for _ in range(4)]
