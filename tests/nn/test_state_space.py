"""`nn.StateSpace`. Its derivatives are tested with the table of cases."""

import numpy as np
import pytest
from scipy import signal

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import NumpyBackend
from hessianfree.backend.state_space import StateSpacePrimitives, System
from hessianfree.nonlinearities.base import formula_of

TANH = formula_of(hf.nl.Tanh())
U = np.random.default_rng(0).standard_normal((3, 9, 2))


def net_of(hidden=4, **options):
    layers = [nn.Input(2), nn.StateSpace(1, order=3, hidden=hidden)]
    return hf.RNNet(layers, rng=0, dtype=np.float64, **options)


def test_without_hidden_units_it_is_scipys_linear_system(use_gpu):
    net, start = net_of(0, use_gpu=use_gpu), np.array([1.0, -2, 3])
    (b, d), (a, c) = (np.vsplit(net.get_weights(net.W, (pre, 1))[0].T, [3]) for pre in (0, 1))
    expected = signal.dlsim((a, b, c, d, 1), U[0], x0=start)[1]
    np.testing.assert_allclose(net.forward(U, init_state=[None, start])[1][0], expected)
    net.get_weights(net.W, (1, 1, 2))[1][:] = start
    np.testing.assert_allclose(net.predict(U)[0], expected)


def test_sequences_go_on_from_their_state(use_gpu):
    net = net_of(use_gpu=use_gpu)
    end = net.final_state([U[0, :4], U[1, :2]])
    assert end.memories[1].shape == (2, 3)
    output, _ = net.step([U[0, 4], U[1, 2]], end)
    np.testing.assert_allclose(output, net.predict(U)[[0, 1], [4, 2]])


@pytest.mark.parametrize(
    ("scan", "units"), [("", [TANH]), ("", [None]), ("_jvp", []), ("_vjp", [])]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-4)])
def test_the_compiled_loops_equal_the_plain_ones(scan, units, dtype, tolerance):
    def results(kind):
        rng, shapes = np.random.default_rng(0), [(2, 22), (19, 3), (12, 19), (3, 2), (12, 22)]
        *system, first, rows = (rng.normal(0, 0.4, shape).astype(dtype) for shape in shapes)
        rows[-1, 3:9] = [0, 1e-9, -7, 19, -25, 1e30 * (TANH in units)]
        method = getattr(kind, f"scan_state_space{scan}")
        method(NumpyBackend(dtype), *units, System(*system), first, rows)
        return system[2], first, rows

    for found, expected in zip(results(NumpyBackend), results(StateSpacePrimitives), strict=True):
        np.testing.assert_allclose(found, expected, tolerance, tolerance)


@pytest.mark.parametrize("memory_limit", [None, 1_500_000])
def test_it_learns_a_resonance_at_the_defaults(memory_limit):
    u = np.random.default_rng(0).standard_normal((40, 50, 1))
    y = signal.lfilter([0, 0.3], [1, -1.6, 0.9], u, axis=1)
    net = hf.RNNet([nn.Input(1), nn.StateSpace(1, 3, 2)], rng=0, memory_limit=memory_limit)
    net.run_epochs(u[:30], y[:30], max_epochs=40, print_period=None)
    assert np.std(net.predict(u[30:]) - y[30:]) < 0.1 * y.std()


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_it_trains_at_reduced_precision(precision, gpu):
    def error(precision):
        net = hf.RNNet([nn.Input(2), nn.StateSpace(2, 3, 4)], rng=0, use_gpu=True)
        options = {"preconditioner": "kronecker", "precision": precision, "weight_decay": 0}
        optimizer = hf.opt.HessianFree(2, **options)
        return net.run_epochs(U, U, optimizer, 2, print_period=None).train_error[-1]

    assert error(precision) == pytest.approx(error("full"), rel=0.2)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="order must be"):
        nn.StateSpace(1, 0)
    with pytest.raises(ValueError, match="'tanh' or 'abs'"):
        nn.StateSpace(1, 2, 3, "relu")
    with pytest.raises(ValueError, match="use an RNNet"):
        hf.FFNet([nn.Input(1), nn.StateSpace(1, 2)])
    with pytest.raises(ValueError, match=r"initial state of layer 1 must have shape \(3, 3\)"):
        net_of().forward(U, init_state=[None, np.zeros((3, 1))])
