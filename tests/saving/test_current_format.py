"""Stored files of version 3, which later versions have to open too."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd

import hessianfree as hf

DATA = Path(__file__).parents[1] / "data"
TABLE = pd.DataFrame({"kelvin": np.linspace(280, 350, 30), "pascal": 1e5 + 3e4 * np.sin(range(30))})
VOLUME = pd.DataFrame({"litres": 8314 * TABLE.kelvin / TABLE.pascal})


def train(epochs):
    net = hf.FFNet([hf.nn.Input(2), hf.nn.Dense(4, "tanh"), hf.nn.Dense(1)], rng=0, dtype="f8")
    options = {"test": (TABLE[1::2], VOLUME[1::2]), "print_period": None, "checkpoint": "run.npz"}
    return net, net.run_epochs(TABLE[::2], VOLUME[::2], max_epochs=epochs, **options)


def train_whitened(epochs, **options):
    rng = np.random.default_rng(4)
    x = rng.standard_normal((4000, 2))
    y = np.sin(x[:, :1]) + rng.standard_normal((4000, 1))
    layers = [hf.nn.Input(2), hf.nn.Dense(4, "tanh"), hf.nn.Dropout(0.1), hf.nn.Dense(1)]
    net = hf.FFNet(layers, rng=0, dtype="f8")
    return net, net.run_epochs(x, y, max_epochs=epochs, print_period=None, **options)


def test_a_net_opens_with_its_columns():
    net = hf.load(DATA / "net-version-3.npz")
    assert (net.input_columns, net.target_columns) == (("kelvin", "pascal"), ("litres",))
    outputs = net.predict(TABLE[["pascal", "kelvin"]][:2])
    np.testing.assert_allclose(outputs[:, 0], [24.963548, 20.2656134])


def test_a_checkpoint_goes_on():
    shutil.copy(DATA / "checkpoint-version-3.npz", "run.npz")
    errors = train(4)[1].train_error
    np.testing.assert_allclose(errors[:2], [4.8789316, 1.45309832])
    assert len(errors) == 4 and errors[3] < errors[1]


def test_a_checkpoint_of_whitened_steps_goes_on():
    shutil.copy(DATA / "whitened-version-3.npz", "run.npz")
    history = train_whitened(8, checkpoint="run.npz")[1]
    np.testing.assert_allclose(history.held_out_error[5], 0.56675522)
    assert history.preconditioner == ["whitening"] * 8 and history.weight_decay[6] > 0
    np.testing.assert_allclose(history.train_error[6:], history.train_error[5], rtol=0.02)
