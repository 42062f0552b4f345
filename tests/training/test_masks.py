"""Every form of `net.mask` freezes the weights that it names, or is refused."""

import numpy as np
import pandas as pd
import pytest

import hessianfree as hf

FLAGS = np.arange(13) % 3 == 0
INDICES = np.flatnonzero(FLAGS)


def frozen_by(mask, shape=(2, 3, 1), use_gpu=False):
    """The indices of the weights that an epoch leaves as they are."""
    net = hf.FFNet(list(shape), "tanh", rng=0, use_gpu=use_gpu)
    x = np.random.default_rng(0).uniform(-1, 1, (9, shape[0]))
    net.mask, start = mask, net.W.copy()
    net.run_epochs(x, x[:, 0] ** 2, max_epochs=1, print_period=None)
    return np.flatnonzero(start == net.W).tolist()


@pytest.mark.parametrize("kind", [bool, int, np.uint8, float, object])
@pytest.mark.parametrize(
    "form", [np.asarray, list, tuple, np.ndarray.tolist, pd.Series, pd.DataFrame, pd.array]
)
def test_zeros_and_ones_are_booleans(form, kind):
    assert frozen_by(form(FLAGS.astype(kind))) == INDICES.tolist()


def test_zeros_and_ones_on_either_device_and_in_a_file(use_gpu):
    assert frozen_by(FLAGS * 1, use_gpu=use_gpu) == INDICES.tolist()
    net = hf.FFNet([2, 3, 1])
    net.mask = FLAGS * 1
    net.save("net.npz")
    np.testing.assert_array_equal(hf.load("net.npz").mask, FLAGS)


@pytest.mark.parametrize(
    "mask",
    [INDICES, INDICES - 13, tuple(INDICES), set(INDICES), pd.Series(INDICES), np.where(FLAGS)],
)
def test_indices(mask):
    assert frozen_by(mask) == INDICES.tolist()


@pytest.mark.parametrize(
    ("mask", "shape", "frozen"),
    [
        ((), (2, 3, 1), []),
        (1, (2, 3, 1), [1]),
        ([0, 1], (2, 3, 1), [0, 1]),
        (range(3), (2, 3, 1), [0, 1, 2]),
        (slice(11, None), (2, 3, 1), [11, 12]),
        ([0, 1], (2, 1), [0, 1]),
        ([0, 0, 1], (2, 1), [2]),
        ([0, 0], (1, 1), []),
        ([0], (1, 1), [0]),
        ([0.0, 1.0], (1, 1), [1]),
        ([False, True], (1, 1), [1]),
    ],
)
def test_short_masks(mask, shape, frozen):
    assert frozen_by(mask, shape) == frozen


@pytest.mark.parametrize(
    ("mask", "shape", "message"),
    [
        ([0, 1], (1, 1), "could mean either, so give True and False"),
        ([1, 0], (1, 1), "could mean either"),
        (FLAGS[:-1] * 1, (2, 3, 1), "mask must be 13 booleans"),
        (FLAGS / 2, (2, 3, 1), "mask must be 13 booleans"),
        (pd.array([pd.NA, *FLAGS[1:]]), (2, 3, 1), "mask must be 13 booleans"),
        ("all", (2, 3, 1), "mask must be 13 booleans"),
        (np.ones(13, int), (2, 3, 1), "freezes every weight"),
        (slice(None), (2, 3, 1), "freezes every weight"),
    ],
)
def test_refused_masks(mask, shape, message):
    with pytest.raises(ValueError, match=message):
        frozen_by(mask, shape)
