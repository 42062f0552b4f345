"""Whitening against SciPy's matrix roots, and the GPU against NumPy."""

from functools import partial

import numpy as np
import pytest
from scipy import linalg, stats

from hessianfree.backend import NumpyBackend, Precision
from hessianfree.backend.whitening import Adaptation
from hessianfree.cuda.backend import GpuBackend
from hessianfree.curvature import whitening
from hessianfree.nn.parameters import Block


def tuned(monkeypatch, **fields):
    settings = partial(whitening.WhiteningSettings, **fields)
    monkeypatch.setattr(whitening, "WhiteningSettings", settings)


def whiten(backend, blocks, gradients):
    """The result for each gradient, and the last state."""
    found, results = whitening.Whitening(backend, blocks[-1].stop, blocks), []
    for gradient in gradients:
        backend.upload(gradient.ravel(), found.vector)
        found.apply(Precision.FULL)
        results.append(backend.download(found.vector))
    return np.array(results), found.state_dict()["arrays"]


def test_the_factors_are_the_inverse_roots_of_a_kronecker_covariance(monkeypatch):
    tuned(monkeypatch, adaptation=Adaptation(0.003, 0.6, 1e4), period=1, scale_rate=0.002)
    rng = np.random.default_rng(0)
    covariances = []
    for side in 12, 9:
        basis = stats.ortho_group.rvs(side, random_state=rng)
        covariances.append(basis * np.geomspace(1, 1e-3, side) @ basis.T)
    left, right = map(linalg.sqrtm, covariances)
    gradients = left @ rng.standard_normal((2000, 12, 9)) @ right
    _, (_, _, _, rows, _, columns) = whiten(NumpyBackend(float), [Block(0, 11, 9)], gradients)
    for factor, root in (rows, left), (columns, right):
        values = linalg.eigvalsh(linalg.sqrtm(root) @ factor @ linalg.sqrtm(root))
        assert values.max() / values.min() < 1.35  # of 32 without a factor
    assert np.mean((rows @ gradients @ columns) ** 2) == pytest.approx(gradients.var(), rel=0.15)


def test_the_size_of_the_gradients_does_not_matter():
    gradients, backend = np.random.default_rng(0).standard_normal((30, 20)), NumpyBackend("f")
    usual, tiny, huge = (
        whiten(backend, [Block(0, 4, 4)], gradients * x)[0] for x in (1, 1e-15, 1e15)
    )
    np.testing.assert_allclose([tiny, huge], [usual, usual], atol=1e-5)


def test_a_direction_without_gradients_gets_a_bounded_factor():
    gradients = np.random.default_rng(0).standard_normal((900, 5, 4))
    gradients[:, 0] = 0
    results, arrays = whiten(NumpyBackend("f"), [Block(0, 4, 4)], gradients)
    assert not results[:, :4].any()
    assert 50 < arrays[3][0, 0] <= whitening.WhiteningSettings().adaptation.largest


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_gpu_agrees_on_odd_tiles_and_after_an_overflow(thread_order, monkeypatch, dtype):
    tuned(monkeypatch, largest_side=21, ramp=3, usual_width=9)
    blocks = [Block(0, 36, 5), Block(185, 0, 7), Block(192, 2, 1)]
    gradients = np.random.default_rng(0).standard_normal((8, 195)) + 2
    gradients[0, 185:192], gradients[2, 3], gradients[3, 193] = 0, np.inf, np.nan
    with np.errstate(all="ignore"):
        expected, found = (
            whiten(kind(dtype), blocks, gradients) for kind in (NumpyBackend, GpuBackend)
        )
    assert np.isfinite(found[0]).all()
    tolerance = 1e-4 if dtype == np.float32 else 1e-11
    for ours, theirs in zip([found[0], *found[1]], [expected[0], *expected[1]], strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


def test_a_unit_that_wakes_up_takes_no_leap():
    gradients = np.random.default_rng(0).standard_normal((908, 5, 4))
    gradients[:900, 0] = gradients[:900, :, 0] = 0
    results, _ = whiten(NumpyBackend("f"), [Block(0, 4, 4)], gradients)
    assert np.abs(results[900:]).max() < 1
