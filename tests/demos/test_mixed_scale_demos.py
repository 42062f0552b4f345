"""The mixed-scale demos and their data, at small sizes."""

from functools import partialmethod

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.demos import noisy_images
from tests.demos.test_demos import is_picture


@pytest.fixture
def few_epochs(monkeypatch):
    monkeypatch.setattr(hf.FFNet, "run_epochs", partialmethod(hf.FFNet.run_epochs, max_epochs=10))


def test_the_shapes():
    noisy, clean, labels = noisy_images.shapes(3)
    assert noisy.shape == clean.shape == (3, 1, 256, 256)
    assert np.std(noisy - clean) == pytest.approx(1, abs=0.01)
    assert (labels.sum(axis=1) == 1).all() and labels.any(axis=(0, 2, 3)).all()
    np.testing.assert_array_equal(clean[:, 0] >= 0.2, labels[:, 0] == 0)


def test_photographs_that_are_too_large():
    with pytest.raises(ValueError, match="side must be at most 256"):
        noisy_images.photographs(1, 300, 0.1, for_test=True)


def test_denoising(few_epochs):
    assert hf.demos.denoise(depth=4, side=12, plots="denoise.png") > 24
    assert is_picture("denoise.png")


def test_segmenting(few_epochs):
    background = noisy_images.shapes(32, 24, 0.1, seed=1).labels[:, 0].mean()
    assert hf.demos.segment(depth=3, side=24, plots="segment.png") > background + 0.1
    assert is_picture("segment.png")
