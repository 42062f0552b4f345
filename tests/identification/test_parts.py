"""The parts of an identification, against dense matrices and finite differences."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import signal
from scipy.optimize import approx_fprime

import hessianfree as hf
from hessianfree.backend import NumpyBackend
from hessianfree.identification import linear, shooting
from hessianfree.identification.consensus import Consensus
from hessianfree.identification.fitting import Errors, Fit
from hessianfree.identification.records import Records
from hessianfree.identification.shooting import Prior, Shooting
from hessianfree.identification.simulator import Simulator
from hessianfree.identification.states import initial_states
from hessianfree.identification.system import System
from tests.internals import backend_of

CPU = NumpyBackend(np.float64)


def system_of(activation="tanh", seed=0):
    """With two inputs, two states, two outputs and three hidden units."""
    rng = np.random.default_rng(seed)
    return System(rng.normal(0, 0.3, (5, 7)), rng.normal(0, 0.3, (3, 4)), 2, activation)


def records_of(*lengths):
    rng = np.random.default_rng(1)
    records = Records(*([rng.standard_normal((n, 2)) for n in lengths] for _ in range(2)))
    records.outputs[0][1, 0] = np.nan
    return records


@pytest.mark.parametrize("activation", ["tanh", "abs"])
def test_the_jacobian_is_that_of_finite_differences(activation, use_gpu):
    system, windows = system_of(activation), records_of(4, 3).windows(4)
    device = backend_of(hf.FFNet([1, 1], dtype=np.float64, use_gpu=use_gpu))
    simulator, plain = (Simulator(each, system, windows.inputs) for each in (device, CPU))
    factors, first = windows.known * [1.0, 3.0], np.array([[0.5, -1], [2, 0]])

    def outputs(vector):
        moved = plain.run(system.with_vector(vector), first + vector[-2:])
        return (moved * factors).swapaxes(0, 1).ravel()

    expected = approx_fprime(np.append(system.vector, [0, 0]), outputs, 1e-7)
    simulator.run(system, first)
    found = np.concatenate([*simulator.jacobians(factors)])
    np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-5)


@pytest.mark.parametrize("transition", [None, [[0.9, 0.8], [-0.7, 1]], [[1.1, 0.3], [0, 0.2]]])
def test_the_objective_its_inverse_and_its_evidence(transition):
    system = system_of()
    if transition:
        system.transition[...] = transition
    objective = Shooting(CPU, records_of(11, 4).windows(6), system, np.ones((3, 2)))
    size, precision = len(objective.weights), np.linspace(1, 2, len(system.vector))
    objective.weigh(np.array([0.5, 2]), Prior(0 * precision + 0.1, precision))
    expected = approx_fprime(objective.weights, objective.value_at, 1e-8)
    np.testing.assert_allclose(objective.gradient(), expected, 1e-4, 1e-3)

    matrix = np.zeros((size, size))
    for axis, out in zip(np.eye(size), matrix, strict=True):
        objective.gram.apply(axis, out)
    inverse, solved = shooting._Inverse(objective), np.zeros(size)
    inverse.fit(SimpleNamespace(objective=objective), 0.3)
    inverse.apply(expected, solved)
    np.testing.assert_allclose(matrix @ solved + 0.3 * solved, expected, 1e-6, 1e-6)
    variances = np.diag(np.linalg.inv(matrix))[: len(precision)]
    np.testing.assert_allclose(objective.posterior()[0], 1 - variances * precision, atol=1e-8)


def test_new_coordinates_units_and_states_change_no_output():
    system, inputs, rng = system_of(), records_of(9).windows(9).inputs, np.random.default_rng(0)
    centre, basis, first = rng.random(2), rng.random((2, 2)), np.ones((1, 2))
    expected = Simulator(CPU, system, inputs).run(system, centre + first @ basis)
    other = system.in_coordinates(centre, basis).with_more_hidden(2, 1, rng)
    other = other.with_another_state(0.5, rng)
    other = System.of(other.layer, other.weights())
    np.testing.assert_allclose(Simulator(CPU, other, inputs).run(other, np.ones((1, 3))), expected)


def test_initial_states_are_recovered():
    system, windows, first = system_of(), records_of(9, 9).windows(9), np.array([[1, 2.0], [-1, 0]])
    windows = windows._replace(targets=Simulator(CPU, system, windows.inputs).run(system, first))
    found = initial_states(CPU, system, windows, np.full(2, 1e-5), np.zeros((1, 2)))
    np.testing.assert_allclose(found, first, atol=1e-3)


def test_windows_hold_each_measurement_once_and_little_padding():
    records = records_of(2500, *[7] * 300)
    windows = records.windows(1024)
    assert windows.known.sum() == 2 * records.steps - 1
    assert windows.targets.sum() == pytest.approx(sum(map(np.nansum, records.outputs)))
    assert windows.known.size <= 2 * 2 * records.steps


def test_subspace_identification_and_dead_times():
    u = np.random.default_rng(0).standard_normal((1500, 2))
    y = signal.lfilter([0] * 8 + [1], [1, -1.2, 0.7], u[:, 0] + np.roll(u[:, 1], 5))
    records = Records([u], [y[:, None] + np.random.default_rng(1).normal(0, 0.01, (1500, 1))])
    delays = linear.dead_times(records)
    assert delays.tolist() == [7, 12]
    system = linear.Subspace(records.delayed(delays), 10, 1e-9).system(2, None)
    np.testing.assert_allclose(np.poly(system.transition), [1, -1.2, 0.7], atol=0.01)


def test_the_span_of_errors_is_that_of_their_process():
    errors = np.random.default_rng(0).standard_normal((200, 100, 2))
    errors[..., 1] = signal.lfilter([1], [1, -0.8], errors[..., 1], axis=0)
    found = Errors.of(errors, np.ones(errors.shape, bool))
    np.testing.assert_allclose(found.span, [1, (1 + 0.8**2) / (1 - 0.8**2)], rtol=0.15)


def test_a_consensus_outvotes_a_system_that_runs_away():
    good, wild, records = system_of(), system_of(), records_of(1200)
    wild.transition[...] = 2 * np.eye(2)
    fits = [Fit(system, None) for system in (wild, good, good)]
    found = Consensus.of(CPU, fits, records, np.random.default_rng(0))
    assert found.nearest.system is good and found.disagreement == 0
    for inputs in found.records.inputs:
        np.testing.assert_array_equal(np.sort(inputs, 0), np.sort(records.inputs[0], 0))
