"""Wherever no correction applies, the results are those of hessianfree 0.4.0."""

import numpy as np
import pytest

import hessianfree as hf
from tests.cases import CASES, cart, direction
from tests.record_predecessor import RECORD, continued, long_run, results, with_plant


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
