"""Large arrays are checked and uploaded in blocks, with the results of one piece."""

from concurrent.futures import thread
from unittest.mock import Mock

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.cuda.backend import GpuBackend
from hessianfree.cuda.driver import uploads
from hessianfree.objective import formats, large
from hessianfree.objective.data import Dataset
from hessianfree.support import host_memory
from tests.emulator import driver

X = np.random.default_rng(0).random((37, 3), np.float32)


@pytest.fixture(autouse=True, params=["1", "3"], ids=["one thread", "three threads"])
def _small_blocks(request, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", request.param)
    monkeypatch.setattr(host_memory, "usable_cores", lambda: 16)
    monkeypatch.setattr(large, "_LEAST", 20)
    monkeypatch.setattr(large, "_BLOCK", 8)
    for name, size in {"_LEAST": 100, "_BUFFER": 50, "_PIECE": 16}.items():
        monkeypatch.setattr(uploads, name, size)


def edited(row, value):
    x = X.copy()
    x[row, 2] = value
    return x


def check(inputs, targets):
    loss = hf.loss_funcs.BinaryCrossEntropy()
    net = hf.FFNet([3, 3], layers=["linear", "logistic"], loss_type=loss)
    net.run_epochs(inputs, targets, max_epochs=0, print_period=None)


@pytest.mark.parametrize("row", [0, 20, 36])
def test_one_bad_value_is_found_in_any_block(row):
    for value in np.nan, -np.inf:
        with pytest.raises(ValueError, match=rf"inputs\[{row}, 2\] is {value}"):
            check(edited(row, value), X)
    for value in -0.5, 1.5:
        with pytest.raises(ValueError, match=f"from 0 to 1 for BinaryCrossEntropy, not {value}"):
            check(X, edited(row, value))


def test_the_checks_go_on_after_the_main_thread_has_ended(monkeypatch):
    monkeypatch.setattr(thread, "_shutdown", True)
    assert large.is_surely_finite(X) and not large.is_surely_finite(edited(36, np.nan))


def test_missing_targets_may_fill_a_block():
    targets = X.copy()
    targets[:10] = np.nan
    check(X, targets)
    targets[10, 0] = 2
    with pytest.raises(ValueError, match="from 0 to 1"):
        check(X, targets)


def test_an_autoencoders_rows_are_copied_once_but_shown_apart():
    rows = Dataset(X, X).rows(np.array([3, 1]))
    subset, shown = rows.subset(), rows.examples
    assert subset.targets is subset.inputs and not np.shares_memory(shown.inputs, shown.targets)
    np.testing.assert_array_equal([subset.targets, shown.targets], [X[[3, 1]]] * 2)


def test_a_large_upload_arrives_whole(fresh_device):
    backend = GpuBackend(np.float32)
    given = [X.copy(), 2 * X[:25]]
    arrays = [backend.to_device(values) for values in given]
    given[0][...] = given[1][...] = 0
    np.testing.assert_array_equal(backend.download(arrays[0]), X)
    np.testing.assert_array_equal(backend.download(arrays[1]), 2 * X[:25])


@pytest.mark.parametrize("can_pin", [True, False])
def test_it_is_pinned_if_it_can_be(can_pin, machine, fresh_device, monkeypatch):
    if not can_pin:
        monkeypatch.setattr(driver, "pagelocked_empty", Mock(side_effect=driver.MemoryError))
    backend, before = GpuBackend(np.float32), machine.counts["pinned bytes"]
    np.testing.assert_array_equal(backend.download(backend.to_device(X)), X)
    assert machine.counts["pinned bytes"] - before == X.nbytes * can_pin


def test_data_that_is_read_where_it_lies_is_checked_too(monkeypatch):
    monkeypatch.setattr(formats, "_MOST_COPIED", 200)
    check(X, X)
    with pytest.raises(ValueError, match=r"inputs\[36, 2\] is inf"):
        check(edited(36, np.inf), X)
