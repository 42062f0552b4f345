"""The CPU's convolution and pooling in tiles and bands, against PyTorch and whole patches."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from hessianfree.backend import NumpyBackend, Precision, cpu_tuning
from hessianfree.backend.convolution import TiledConvolution
from hessianfree.backend.cpu_convolution import CpuConvolution
from hessianfree.backend.images import Stencil
from tests.conftest import tune

BACKEND, COUNT = NumpyBackend(np.float64), 5
STENCILS = {
    "same": Stencil((7, 6), (3, 3), (1, 1), (1, 1)),
    "dilated": Stencil((9, 8), (3, 2), (1, 1), (1, 3), (2, 3)),
    "strided": Stencil((9, 8), (3, 2), (2, 3), (1, 0)),
    "one window": Stencil((3, 4), (3, 4), (1, 1), (0, 0)),
    "wide padding": Stencil((4, 3), (2, 2), (1, 1), (3, 2)),
}


@pytest.fixture(params=["one thread", "threads"])
def either_way(request, monkeypatch):
    if request.param == "threads":
        request.getfixturevalue("threads")
    tune(monkeypatch, cpu_tuning, "THREADS", block=8)


def whole_numbers(*shapes):
    """So that no order of summing rounds."""
    rng = np.random.default_rng(0)
    return [rng.integers(-9, 10, shape).astype(float) for shape in shapes]


def products(new, stencil, increment):
    pixels, windows = (COUNT * np.prod(size) for size in (stencil.image, stencil.result))
    image, out, filters = whole_numbers((pixels, 3), (windows, 2), (stencil.cells * 3 + 1, 2))
    convolution, gradient = new(image), np.ones_like(filters)
    convolution.refresh()
    convolution.apply(filters[:-1], out, increment)
    convolution.gradient(out, gradient)
    convolution.transpose(out, filters[:-1], increment)
    return out, gradient, image


@pytest.mark.parametrize("stencil", STENCILS.values(), ids=STENCILS)
@pytest.mark.parametrize("rows", [2, 21, 100, 10_000], ids=["examples", "pixels", "lines", "all"])
@pytest.mark.parametrize(("narrow", "increment"), [(0, False), (99, True)])
def test_tiles_against_whole_patches(stencil, rows, narrow, increment, either_way, monkeypatch):
    whole = products(
        lambda image: TiledConvolution(BACKEND, stencil, image, 2, Precision.FULL),
        *(stencil, increment),
    )
    tiles = {"tile": 0, "shared_tile": 0, "least_rows": rows, "narrow": narrow}
    tune(monkeypatch, cpu_tuning, "CONVOLUTION", **tiles)
    tiled = products(lambda image: CpuConvolution(BACKEND, stencil, image, 2), stencil, increment)
    for found, expected in zip(tiled, whole, strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("stride", [(1, 1), (2, 3), (4, 2)])
def test_pooling_in_bands_against_torch(stride, either_way):
    stencil = Stencil((9, 8), (3, 2), stride, (1, 1))
    image, cotangent = whole_numbers((72 * COUNT, 3), (np.prod(stencil.result) * COUNT, 3))
    choices, pooled, again, back = *(np.ones_like(cotangent) for _ in range(3)), np.ones_like(image)
    BACKEND.max_pool(stencil, image, choices, pooled)
    BACKEND.pool(stencil, image, choices, again)
    BACKEND.unpool(stencil, cotangent, choices, back, False)

    x = torch.tensor(image, requires_grad=True)
    planes = functional.max_pool2d(x.reshape(9, 8, -1).permute(2, 0, 1), (3, 2), stride, 1)
    expected = planes.permute(1, 2, 0).reshape(pooled.shape)
    expected.backward(torch.tensor(cotangent))
    np.testing.assert_array_equal([pooled, again], [expected.detach()] * 2)
    np.testing.assert_array_equal(back, x.grad)


def test_on_real_threads(real_threads, monkeypatch):
    test_tiles_against_whole_patches(STENCILS["same"], 21, 0, True, None, monkeypatch)
