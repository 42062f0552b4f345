"""Files of format version 2, which has the layers beyond dense ones, go on opening."""

import shutil
from pathlib import Path

import numpy as np

import hessianfree as hf
from hessianfree import nn

DATA = Path(__file__).parents[1] / "data"
IMAGES = np.random.default_rng(0).random((6, 1, 5, 5))


def train(epochs):
    middle = nn.MixedScaleDense(3, [1, 2]), nn.Conv(2, 2, "tanh"), nn.LRN(2), nn.MaxPool(2)
    layers = [nn.Input(1, 5, 5), *middle, nn.Dropout(0.1), nn.AvgPool(2), nn.Dense(1)]
    net = hf.FFNet(layers, rng=0, dtype=np.float64)
    options = {"minibatch_size": 3, "print_period": None, "checkpoint": "run.npz"}
    return net, net.run_epochs(IMAGES, IMAGES[:, 0, 2, 2], max_epochs=epochs, **options)


def test_a_net_opens():
    net = hf.load(DATA / "net-version-2.npz")
    assert net.shape == [2, 6, 6, 2, 2] and "bidirectional=True" in repr(net)
    expected = [-0.6921421, -0.6894781, -0.6870652]
    np.testing.assert_allclose(net.predict(np.ones((1, 3, 2)))[0, :, 0], expected, 1e-5)


def test_a_checkpoint_goes_on():
    shutil.copy(DATA / "checkpoint-version-2.npz", "run.npz")
    errors = train(3)[1].train_error
    np.testing.assert_allclose(errors[:2], [0.0467730331, 0.0363374079])
    assert len(errors) == 3 and errors[2] < errors[0]
