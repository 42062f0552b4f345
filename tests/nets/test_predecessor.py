"""Wherever no correction applies, the results are those of hessianfree 0.4.0."""

import importlib

import numpy as np
import pytest

import hessianfree as hf
from tests.cases import CASES, cart, direction
from tests.oracles.record_predecessor import RECORD, continued, long_run, results, with_plant


def assert_matches(run, found, tolerance):
    with np.load(RECORD) as record:
        expected = {key.split("/")[1]: record[key] for key in record if key.split("/")[0] == run}
    assert set(found) == set(expected)
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, tolerance, tolerance, err_msg=key)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].predecessor != "none"])
def test_seeded_results(name, use_gpu):
    assert_matches(name, results(hf, CASES[name], direction, use_GPU=use_gpu), 1e-9)


def test_stopping_backtracking_and_line_search(use_gpu):
    found = long_run(hf, use_GPU=use_gpu)
    assert min(found["learning rate"]) < 1 and max(found["backtracked steps"]) > 0
    # Many iterations with little damping amplify rounding, in either version.
    assert_matches("long run", found, 1e-7)


def test_initial_activations_and_state(use_gpu):
    assert_matches("continued", continued(hf, CASES["continuous"], use_GPU=use_gpu), 1e-9)


def test_a_plant(use_gpu):
    assert_matches("plant", with_plant(hf, cart(hf), use_GPU=use_gpu), 1e-9)


def test_a_weight_file_that_it_wrote():
    net = hf.FFNet([2, 5, 1], load_weights=RECORD.with_name("xor-0.4.0-weights.npy"))
    logged = hf.dataplotter.read(RECORD.with_name("xor-0.4.0-plots.pkl"))["test error (log)"][-1]
    error = net.error(None, [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0])
    assert error == pytest.approx(logged, rel=1e-6)


def test_its_names_are_all_there():
    names = {
        "": "FFNet RNNet nonlinearities nl optimizers opt loss_funcs dataplotter demos gpu",
        ".ffnet": "FFNet",
        ".rnnet": "RNNet",
        ".version": "__version__",
        ".dataplotter": "run run_thread",
        ".demos": "xor crossentropy connections mnist integrator adding plant profile",
        ".gpu": "init_kernels dot cublas_dot J_dot sum_cols iadd multiply kernel_wrappers "
        "profiling",
        ".gpu.kernel_wrappers": "cublas_dot shared_dot J_dot sum_cols iadd multiply debug_wrapper",
        ".gpu.profiling": "threshold_calc_G threshold_rnn_calc_G profile_calc_G "
        "profile_rnn_calc_G profile_dot",
    }
    for module, expected in names.items():
        found = importlib.import_module(f"hessianfree{module}")
        assert [name for name in expected.split() if not hasattr(found, name)] == []
