"""The layers' operations as functions, against PyTorch."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import hessianfree as hf
from hessianfree import nn
from hessianfree.cuda.driver import libraries
from hessianfree.gpu import ops
from hessianfree.pytorch import from_torch
from tests.cuda.test_sharing import OnGpu
from tests.strided import Twin


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


def with_gradients(function, *arrays):
    """A function's result, a cotangent for it, and the gradient for each array."""
    result, pull_back = torch.func.vjp(function, *map(torch.tensor, arrays))
    grad = np.random.default_rng(1).standard_normal(result.shape)
    return result.numpy(), grad, [each.numpy() for each in pull_back(torch.tensor(grad))]


def assert_blends(gpu, call, expected, tolerance=1e-11):
    np.testing.assert_allclose(call().get(), expected, tolerance, tolerance)
    dtype = call().dtype
    out = gpu.to_gpu(np.full(expected.shape, np.nan, dtype))
    assert call(out=out, alpha=2) is out
    call(out=out, alpha=-1, beta=3)
    np.testing.assert_allclose(out.get(), 5 * expected, 5 * tolerance, 5 * tolerance)


@pytest.mark.parametrize("settings", [(), ((2, 1), (1, 2), (1, 2))])
@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"), [("f8", "full", 1e-11), ("f4", "tf32", 0.05)]
)
def test_convolution(settings, dtype, precision, tolerance, gpu):
    arrays = normal((2, 3, 6, 5), (4, 3, 3, 2), 4)
    y, grad, gradients = with_gradients(
        lambda *given: functional.conv2d(*given, *settings), *arrays
    )
    x, filters, bias, grad = (gpu.to_gpu(each.astype(dtype)) for each in (*arrays, grad))
    for function, arguments, expected in [
        (ops.conv2d, (x, filters, bias), y),
        (ops.conv2d_grad_input, (x.shape, filters, grad), gradients[0]),
        (ops.conv2d_grad_filters, (x, filters.shape, grad), gradients[1]),
    ]:
        assert_blends(
            gpu, partial(function, *arguments, *settings, precision=precision), expected, tolerance
        )
    assert_blends(gpu, partial(ops.conv2d_grad_bias, grad), gradients[2], tolerance)


@pytest.mark.parametrize(
    ("name", "arguments", "twin"),
    [
        ("pool2d", ("max", (3, 2), 2, 1), lambda x: functional.max_pool2d(x, (3, 2), 2, 1)),
        ("pool2d", ("average", 2), lambda x: functional.avg_pool2d(x, 2)),
        ("softmax", (), lambda x: x.softmax(1)),
        ("log_softmax", (), lambda x: x.log_softmax(1)),
        ("lrn", (3, 0.7, 0.6, 1.5), lambda x: functional.local_response_norm(x, 3, 0.7, 0.6, 1.5)),
    ],
)
def test_both_forms_on_strided_images(name, arguments, twin, gpu):
    (base,) = normal((2, 5, 7, 4))
    y, grad, (gradient,) = with_gradients(twin, base.transpose(0, 3, 1, 2))
    x = OnGpu(gpu, base, lambda a: a.transpose(0, 3, 1, 2))
    assert_blends(gpu, partial(getattr(ops, name), x, *arguments), y)
    backward = getattr(ops, f"{name}_backward")
    assert_blends(gpu, partial(backward, x, gpu.to_gpu(grad), *arguments), gradient)


@pytest.mark.parametrize("kind", ["none", "pycuda", "foreign"])
def test_the_streams_of_arguments_are_honoured(kind, gpu):
    driver = libraries.cuda().driver
    theirs, ours = driver.Stream(1), driver.Stream(1)
    foreign = type("Stream", (), {"ptr": ours.handle})()
    stream = {"none": None, "pycuda": ours, "foreign": foreign}[kind]
    x = Twin(np.zeros((2, 3, 4, 4), "f4"), stream=theirs.handle)
    driver.memset_d8_async(x.memory.gpudata, 0x40, x.host.nbytes, theirs)
    found = ops.pool2d(x, "max", 2, stream=stream)
    driver.memset_d8_async(x.memory.gpudata, 0, x.host.nbytes, theirs)
    theirs.synchronize()
    ours.synchronize()
    np.testing.assert_array_equal(found.get(), np.full(4, 0x40, "u1").view("f4")[0])


def test_softmax_of_rows_in_place_on_a_stream(gpu):
    x, stream = (
        gpu.to_gpu(np.float32([[1000, 1000], [0, np.log(3)]])),
        libraries.cuda().driver.Stream(),
    )
    doubled = ops.multiply(
        ops.softmax(ops.add(x, 1, x, stream=stream), x, stream=stream), 2, stream=stream
    )
    stream.synchronize()
    np.testing.assert_allclose(doubled.get(), [[1, 1], [0.5, 1.5]], 1e-6)


def test_empty_batches(gpu):
    x, filters, bias, grad, sequences, h = map(
        gpu.to_gpu, normal((0, 3, 4, 4), (2, 3, 3, 3), 2, (0, 2, 2, 2), (0, 5, 2), (0, 2))
    )
    lstm = nn.LSTM(2)
    weights = gpu.to_gpu(hf.RNNet([nn.Input(2), lstm]).W.astype(float))
    y, (hidden,), (cells,) = ops.recurrent(lstm, sequences, weights, [h], [h])
    of_x, of_weights = ops.recurrent_backward(lstm, sequences, weights, y, [h], [h])
    for found, shape in [
        (ops.conv2d(x, filters, bias), grad.shape),
        (ops.conv2d_grad_input(x.shape, filters, grad), x.shape),
        (ops.conv2d_grad_filters(x, filters.shape, grad), filters.shape),
        (ops.conv2d_grad_bias(grad), bias.shape),
        (ops.pool2d_backward(x, ops.pool2d(x, "max", 2), "max", 2), x.shape),
        (ops.softmax_backward(x, ops.softmax(x)), x.shape),
        (ops.lrn_backward(x, ops.lrn(x)), x.shape),
        (ops.dropout(x, 0.5, 0), x.shape),
        (of_x, sequences.shape),
        (of_weights, weights.shape),
        (hidden, h.shape),
        (cells, h.shape),
    ]:
        np.testing.assert_array_equal(found.get(), np.zeros(shape), strict=True)


@pytest.mark.parametrize("shape", [(40, 5, 20), (4001,)])
def test_dropout(shape, gpu):
    ones = gpu.to_gpu(np.ones(shape, np.float32))
    mask = ops.dropout(ones, 0.75, seed=3).get()
    assert set(mask.flat) == {0, 4} and mask.mean() == pytest.approx(1, abs=0.1)
    np.testing.assert_array_equal(ops.dropout_backward(ones, 0.75, seed=3).get(), mask)
    assert (ops.dropout(ones, 0.75, seed=4).get() != mask).any()


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "Recurrent"])
@pytest.mark.parametrize("both_ways", [False, True])
def test_a_recurrent_stack(kind, both_ways, gpu):
    torch.manual_seed(0)
    ways, twin = 1 + both_ways, getattr(torch.nn, kind.replace("Recurrent", "RNN"))
    modules = [
        twin(n, 3, batch_first=True, bidirectional=both_ways).double() for n in (2, 3 * ways)
    ]
    layer = getattr(nn, kind)(3, bidirectional=both_ways)
    layers = [layer, nn.Dropout(), layer]
    net = hf.RNNet([nn.Input(2), *layers], dtype=np.float64)
    from_torch(net, 1, modules[0]), from_torch(net, 3, modules[1])

    x, grad, h, c = map(torch.tensor, normal((4, 5, 2), (4, 5, 3 * ways), *[(ways, 4, 3)] * 2))
    middle, end = modules[0](x.requires_grad_(), (h, c) if kind == "LSTM" else h)
    y = modules[1](middle)[0]
    y.backward(grad)

    def moved(tensor):
        return gpu.to_gpu(np.ascontiguousarray(tensor.detach()))

    start = [[moved(torch.cat(list(each), 1)), None, None] for each in (h, c)][
        : 1 + (kind == "LSTM")
    ]
    found, *ends = ops.recurrent(layers, moved(x), gpu.to_gpu(net.W), *start)
    np.testing.assert_allclose(found.get(), y.detach(), atol=1e-12)
    for ours, theirs in zip(ends, end if kind == "LSTM" else [end], strict=False):
        np.testing.assert_allclose(ours[0].get(), torch.cat(list(theirs), 1).detach(), atol=1e-12)
        assert ours[1] is None

    of_x, of_weights = ops.recurrent_backward(
        layers, moved(x), gpu.to_gpu(net.W), moved(grad), *start
    )
    np.testing.assert_allclose(of_x.get(), x.grad, atol=1e-12)
    for connection, name in [((0, 1), "weight_ih_l0"), ((1, 1), "weight_hh_l0")]:
        matrix = net.get_weights(of_weights.get(), connection)[0]
        np.testing.assert_allclose(matrix.T, getattr(modules[0], name).grad, atol=1e-12)


def test_a_seed_drops_the_same_values_both_ways(gpu):
    layers = [nn.Dropout(), nn.GRU(3, skip_input=True)]
    x, weights = (
        gpu.to_gpu(np.ones((4, 1, 3))),
        gpu.to_gpu(hf.RNNet([nn.Input(3), *layers]).W.astype(float)),
    )
    is_dropped = ops.recurrent(layers, x, weights, seed=1)[0].get() == 0
    assert 0 < is_dropped.mean() < 1
    np.testing.assert_array_equal(
        ops.recurrent_backward(layers, x, weights, x, seed=1)[0].get() == 0, is_dropped
    )


def test_bad_input(gpu):
    x, filters = (gpu.to_gpu(each) for each in normal((2, 3, 4, 4), (1, 2, 3, 3)))
    gru, state = [nn.Dropout(), nn.GRU(4)], x[0, 0]
    run = partial(
        ops.recurrent, gru, x[0], gpu.to_gpu(hf.RNNet([nn.Input(4), *gru]).W.astype(float))
    )
    runner = hf.gpu.BatchRunner()
    runner.append(np.ones((2, 3)))
    for call, words in [
        (
            lambda: ops.conv2d(x, filters),
            r"\(2, 3, 4, 4\).*\(1, 2, 3, 3\) differ in their channels",
        ),
        (lambda: ops.conv2d(filters, filters, dilation=2), "too small.*spans 5x5"),
        (lambda: ops.conv2d(x, x, bias=x), r"bias must have shape \(2,\)"),
        (lambda: ops.conv2d(x, x, precision="half"), "precision"),
        (lambda: ops.conv2d(x, gpu.to_gpu(np.ones(x.shape, "f4"))), "filters must be float64"),
        (lambda: ops.conv2d_grad_input((2, 3), filters, x), "four numbers"),
        (lambda: ops.pool2d(x, "min", 2), "kind"),
        (lambda: ops.pool2d_backward(x, x, "max", 2), r"grad must have shape \(2, 3, 2, 2\)"),
        (lambda: ops.softmax(gpu.to_gpu(np.ones(3))), r"x must have shape \(N, C, ...\)"),
        (lambda: ops.softmax(gpu.to_gpu(np.ones((2, 2), int))), "float32 or float64"),
        (lambda: ops.softmax(x, beta=1), "beta needs an out"),
        (lambda: ops.dropout(x, 1, 0), "probability"),
        (lambda: ops.recurrent("lstm", x, x), "layer objects"),
        (lambda: run([state, None]), r"hidden\[0\] must be None, since Dropout"),
        (lambda: run(cells=[None, state]), r"cells\[1\] must be None, since GRU"),
        (lambda: ops.softmax(x[:, :0]), "no empty axis but N"),
        (lambda: ops.softmax(x, gpu.to_gpu(np.ones(x.shape, "c16"))), "out must be float64"),
        (lambda: ops.dropout_backward(np.ones(3), 0.5, 0), "grad must be an array"),
        (runner.softmax, "whole batches"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            call()
