"""What commit 0255b6f stored opens, whole, and goes on as it would have."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import hessianfree as hf
from tests.oracles.record_released import (
    FOLDER,
    LABELS,
    ROWS,
    VALUES,
    go_on,
    inputs_of,
    new_nets,
    torch_problem,
)

with np.load(FOLDER / "expected.npz") as file:
    EXPECTED = dict(file)
NAMES = ["exact", "kronecker", "plain", "descent", "recurrent"]


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pkl").read_bytes())


def assert_close(found, key):
    np.testing.assert_allclose(found, EXPECTED[key], 1e-5, 1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_net_goes_on(name):
    stored = unpickled(name)
    net, history = stored["net"], stored["history"]
    assert_close(net.predict(inputs_of(name)), f"{name} outputs")
    assert_close(net.best_W, f"{name} best")
    assert net.best_error == min(history.test_error) and net.epoch == 3
    go_on(name, net, 2)
    assert_close(net.W, f"{name} later")


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_net_is_the_pickled_one(name):
    loaded, net = hf.load(FOLDER / f"{name}.npz"), unpickled(name)["net"]
    assert loaded.summary() == net.summary()
    assert_close(loaded.predict(inputs_of(name)), f"{name} outputs")


@pytest.mark.parametrize(
    "read", [lambda n: unpickled(n)["net"], lambda n: hf.load(FOLDER / f"{n}.npz")]
)
def test_settings_are_kept(read):
    exact, plain, recurrent = map(read, ["exact", "plain", "recurrent"])
    assert exact.note == "the user's own"
    assert np.arange(exact.W.size)[exact.mask].tolist() == [0, 3]
    assert (exact.optimizer.preconditioner, exact.optimizer.CG_iter) == ("auto", 250)
    assert (plain.optimizer.preconditioner, plain.optimizer.CG_iter) == (None, 4)
    assert read("kronecker").optimizer.weight_decay == 1e-4
    assert recurrent.loss.set[1].opt is recurrent.optimizer and recurrent.truncation == (5, 6)


@pytest.mark.parametrize("name", ["kronecker", "plain"])
def test_a_checkpoint_goes_on(name):
    shutil.copy(FOLDER / f"{name}-checkpoint.npz", "run.npz")
    net = new_nets(hf)[name]
    assert len(go_on(name, net, 6, checkpoint="run.npz").seconds) == 6
    assert_close(net.W, f"{name} later")


def test_weight_and_plot_files():
    net, history = unpickled("exact").values()
    same = hf.FFNet([2, 6, 1], load_weights=FOLDER / "exact_weights.npy", dtype=np.float64)
    np.testing.assert_array_equal(same.W, net.W)
    assert hf.dataplotter.read(FOLDER / "exact_plots.pkl")["test error (log)"] == history.test_error


def test_the_regressor():
    regressor = unpickled("regressor")
    table = pd.DataFrame(ROWS * [1, 50] + [0, 100], columns=["a", "b"])
    assert_close(regressor.predict(table[:5]), "regressor")
    before = regressor.score(table, 10 * VALUES)
    regressor.set_params(warm_start=True).fit(table, 10 * VALUES[:, 0])
    assert regressor.score(table, 10 * VALUES) > before


def test_the_classifier():
    classifier = unpickled("classifier")
    assert_close(classifier.predict_proba(ROWS[:5]), "classifier")
    assert classifier.score(ROWS, LABELS) > 0.8


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, torch.Tensor) else value


def test_the_state_of_the_optimizer_for_pytorch():
    model, optimizer, residuals = torch_problem()
    state = torch.load(FOLDER / "state_dict.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    loaded, stored = optimizer.state_dict(), torch.load(FOLDER / "state_dict.pt")["optimizer"]
    assert loaded["param_groups"] == stored["param_groups"]
    np.testing.assert_equal(plain(loaded["state"]), plain(stored["state"]))

    # It goes on from the stored damping and sensitivities, by today's rules.
    losses = [optimizer.step(residuals).item() for _ in range(3)]
    np.testing.assert_allclose(losses[0], EXPECTED["torch losses"][0], 1e-9)
    assert losses[1] < losses[0] and losses[2] <= EXPECTED["torch losses"][2]
    assert optimizer.state_dict()["state"][0]["updates"] == stored["state"][0]["updates"] + 3


@pytest.mark.parametrize("name", ["damping", "sensitivity"])
def test_the_stored_state_decides_the_next_step_in_pytorch(name):
    ends = []
    for factor in (1, 2):
        model, optimizer, residuals = torch_problem()
        state = torch.load(FOLDER / "state_dict.pt")
        for entry in [*state["optimizer"]["state"].values(), *state["optimizer"]["param_groups"]]:
            if name in entry:
                entry[name] = factor * entry[name]
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        optimizer.step(residuals)
        ends.append(optimizer.last_update.loss)
    assert ends[0] != pytest.approx(ends[1], rel=1e-3)
