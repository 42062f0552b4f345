"""``hf.gpu.GPUImageData`` against SciPy, and a whole net of its steps against the layer."""

import numpy as np
import pytest
from scipy import ndimage, special

import hessianfree as hf
from hessianfree import nn
from hessianfree.gpu import GPUImageData, get1dgridsize, get2dgridsize

IMAGE, DILATIONS, N_IN = (7, 9), [1, 6, 3], 2


def stack(channels, seed=0):
    values = np.random.default_rng(seed).standard_normal((channels, *IMAGE), np.float32)
    data = GPUImageData(values.shape, np.array(DILATIONS), N_IN)
    data.setimages(values)
    return data, values


def assert_close(found, expected):
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_grid_sizes():
    assert [get1dgridsize(n) for n in (0, 1024, 1025)] == [(0, 1024), (1, 1024), (2, 1024)]
    assert get1dgridsize(10, 3) == (4, 3)
    assert get2dgridsize((17, 8)) == ((3, 1), (8, 8))
    assert get2dgridsize((17, 8), threads=(4, 3)) == ((5, 3), (4, 3))


def test_contents(gpu):
    data, values = stack(5)
    data.setimages(values[4].astype(float))
    data.setscalars(np.array([2, 3])[:, None, None], start=2)
    data.fill(7, start=-1)
    values[0], values[2], values[3], values[4] = values[4], 2, 3, 7
    np.testing.assert_array_equal(data.copy(), values)
    np.testing.assert_array_equal(data.get(1, 3), values[1:3])
    assert data.get(2, 2).shape == (0, *IMAGE)
    data.fill(0)
    assert not data.get().any()


def test_pointwise(gpu):
    (data, values), (other, gates) = stack(4), stack(2, seed=1)
    gates[1, 0] = 0
    other.setimages(gates)
    data.add(0.5, 0)
    data.mult(-2, 1)
    data.relu(2)
    data.relu2(-1, other, 1)
    values = np.stack(
        [values[0] + 0.5, -2 * values[1], values[2].clip(0), values[3] * (gates[1] > 0)]
    )
    np.testing.assert_array_equal(data.get(), values)
    data.mult(100, 0)
    data.softmax()
    values[0] *= 100
    assert_close(data.get(), special.softmax(values, axis=0))


def test_sums_and_mixes(gpu):
    (data, values), (other, others) = stack(3), stack(2, seed=1)
    assert_close(data.sumall(), values.sum((1, 2)))
    assert_close(data.weightgradientall(other), np.einsum("lyx,kyx->lk", others, values))
    for source, old in [(data, values), (other, others)]:
        w = np.random.default_rng(2).standard_normal((len(old), 3)).T
        data.combine_all_all(source, w)
        values = values + np.tensordot(w, old, 1)
        assert_close(data.get(), values)


@pytest.mark.parametrize("dilations", [6, DILATIONS, None])
def test_a_correlation(dilations, thread_order):
    data, values = stack(5)
    filters = [np.random.default_rng(i).standard_normal((N_IN + i, 3, 3)) for i in range(3)]
    data.prepare_forw_conv(filters)
    data.forw_conv(1, 3, dilations)
    for channel, cells in enumerate(filters[1]):
        dilated = np.zeros((13, 13))
        dilated[::6, ::6] = cells
        values[3] += ndimage.correlate(values[channel], dilated, mode="mirror")
    assert_close(data.get(), values)


def test_a_whole_gradient_is_the_layers(gpu):
    depth = len(DILATIONS)
    net = hf.FFNet(
        [nn.Input(N_IN, *IMAGE), nn.MixedScaleDense(depth, DILATIONS), nn.Conv(2, 1)], rng=0
    )
    net.W += 0.05
    *blocks, (mix, offsets) = (net.get_weights(net.W, key) for key in net.offsets)
    filters = [matrix.reshape(-1, 3, 3) for matrix, _ in blocks]
    (ims, values), (out, _), (delta, _) = stack(N_IN + depth), stack(2), stack(depth)

    ims.setscalars([bias for _, bias in blocks], start=N_IN)
    ims.prepare_forw_conv(filters)
    for i, dilation in enumerate(DILATIONS):
        ims.forw_conv(i, N_IN + i, dilation)
        ims.relu(N_IN + i)
    out.setscalars(offsets)
    out.combine_all_all(ims, mix.T)
    assert_close(out.get(), net.predict(values[None, :N_IN])[0])

    delta.fill(0)
    delta.combine_all_all(out, mix[N_IN:])
    delta.prepare_back_conv(
        {i: [later[N_IN + i, ::-1, ::-1] for later in filters[i + 1 :]] for i in range(depth - 1)}
    )
    for i in reversed(range(depth)):
        delta.back_conv(i, DILATIONS)
        delta.relu2(i, ims, N_IN + i)
    delta.prepare_gradient()

    net.cache_minibatch(values[None, :N_IN], np.zeros((1, 2, *IMAGE)))
    gradient = net.calc_grad()
    *blocks, (mix, offsets) = (net.get_weights(gradient, key) for key in net.offsets)
    assert_close(delta.filtergradientfull(ims), np.concatenate([m for m, _ in blocks]).ravel())
    assert_close(delta.sumall(), np.concatenate([bias for _, bias in blocks]))
    assert_close(ims.weightgradientall(out), mix.T)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda _: GPUImageData((4, 4), [1], 1), ValueError, "channels, height, width"),
        (lambda _: GPUImageData((1, 4, 9), [4], 1), ValueError, "dilation of 4.*4x9"),
        (lambda data: data.setimages(np.zeros((4, *IMAGE))), ValueError, "do not fit"),
        (lambda data: data.setscalars([1, 2], 2), ValueError, "do not fit"),
        (lambda data: data.relu(3), IndexError, "3 channels"),
        (lambda data: data.add([1, 2], 0), ValueError, "one number"),
        (lambda data: data.relu2(0, data.get(), 0), TypeError, "other must be a GPUImageData"),
        (lambda data: data.weightgradientall(GPUImageData((1, 9, 7), [], 1)), ValueError, "delta"),
        (lambda data: data.combine_all_all(data, np.eye(2)), ValueError, r"shape \(3, 3\)"),
        (lambda data: data.prepare_forw_conv([np.eye(3)]), ValueError, r"filters\[0\]"),
        (lambda data: data.forw_conv(0, 2), ValueError, "prepare_forw_conv"),
        (lambda data: data.back_conv(0), ValueError, "prepare_back_conv"),
        (lambda data: data.filtergradientfull(data), ValueError, "at least 4 channels"),
        (lambda _: get2dgridsize(5), ValueError, "pairs"),
    ],
)
def test_bad_input(call, error, words, gpu):
    with pytest.raises(error, match=words):
        call(stack(3)[0])
