"""A checkpoint goes on with its own data, in any form, and refuses any other."""

import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.objective.formats import Weighted
from hessianfree.support import archive
from tests.cases import cart
from tests.cuda.test_sharing import OnGpu
from tests.oracles import record_released

X = np.random.default_rng(0).uniform(-1, 1, (200, 2))
Y = np.sin(3 * X[:, :1])


def new_net(**options):
    return hf.FFNet([nn.Input(2), nn.Dense(3, "tanh"), nn.Dense(1)], rng=0, **options)


def train(net, x, y, epochs=1, checkpoint="run.npz", **options):
    options = {"print_period": None, "checkpoint": checkpoint} | options
    return net.run_epochs(x, y, hf.opt.SGD(1e-3), epochs, **options)


def assert_goes_on(net, x, y, **options):
    assert len(train(net, x, y, 0, **options).seconds) > 0


def assert_refused(net, x, y, words="training data", **options):
    before = Path("run.npz").read_bytes(), pickle.dumps(net)
    with pytest.raises(ValueError, match=rf"another run: its {words} differs.*hf\.load\("):
        train(net, x, y, 5, **options)
    assert (Path("run.npz").read_bytes(), pickle.dumps(net)) == before


def edited(array, place, value):
    array = array.copy()
    array[place] = value
    return array


def test_any_other_row_is_refused():
    net = new_net()
    train(net, X, Y)
    for row in range(0, 200, 7):
        assert_refused(net, edited(X, (row, 1), np.nextafter(np.float32(X[row, 1]), 2)), Y)
        assert_refused(net, X, edited(Y, row, np.nan))
        assert_refused(net, X, edited(Y, [row, row + 1], Y[[row + 1, row]]))
    for other in [(X[:, ::-1], Y), (X[:-1], Y[:-1]), (X, Weighted(Y, np.arange(200)))]:
        assert_refused(net, *other)


def test_the_refusal_says_how_to_go_on():
    net = new_net()
    train(net, X, Y)
    loaded = hf.load("run.npz")
    for each, path in (net, None), (loaded, "other.npz"):
        train(each, X, -Y, checkpoint=path)
    np.testing.assert_allclose(loaded.W, net.W)


def test_other_sample_weights_are_refused():
    train(new_net(), X, Weighted(Y, np.ones(200)))
    assert_goes_on(new_net(), X, Weighted(Y, [1] * 200))
    assert_refused(new_net(), X, Weighted(Y, edited(np.ones(200), 5, 2)))


def test_the_same_rows_are_known_in_any_form():
    x, y = edited(X, (5, 0), 0), edited(Y, 3, np.nan)
    train(new_net(), x, y)
    assert_goes_on(new_net(), x[::-1], y[::-1])
    assert_goes_on(new_net(memory_limit=2**17), np.asfortranarray(x), y.ravel().tolist())
    assert_goes_on(new_net(), edited(x, (5, 0), -0.0), edited(y, 3, -np.nan))


def test_another_test_is_refused():
    train(new_net(), X, Y, test=(X, Y))
    assert_refused(new_net(), X, Y, "test data", test=(X, edited(Y, 5, 0)))
    assert_refused(new_net(), X, Y, "test data")
    measure = hf.loss_funcs.Formula("abs(y - t)")
    assert_refused(new_net(), X, Y, "test_err", test=(X, Y), test_err=measure)


@pytest.mark.parametrize("kind", [int, object])
def test_other_labels_for_a_users_measure_are_refused(kind):
    class Any(hf.loss_funcs.LossFunction):
        def batch_loss(self, activities, targets):
            return 1

    labels = np.arange(600).reshape(200, 3).astype(kind)
    train(new_net(), X, Y, test=(X, labels), test_err=Any())
    assert_goes_on(new_net(), X, Y, test=(X, labels.copy()), test_err=Any())
    assert_refused(new_net(), X, Y, "test data", test=(X, edited(labels, 5, 7)), test_err=Any())


def test_other_lengths_are_refused():
    def sequences(length):
        lengths = edited(np.full(40, 4), 1, length)
        return [np.zeros((n, 1)) for n in lengths], [
            edited(np.zeros(n), slice(1, 9), np.nan) for n in lengths
        ]

    net = hf.RNNet([1, 2, 1], rng=0)
    train(net, *sequences(2))
    assert_refused(net, *sequences(3))


def test_data_on_the_gpu(gpu):
    train(new_net(), X, Y)
    assert_goes_on(new_net(use_gpu=True), OnGpu(gpu, X), OnGpu(gpu, Y))
    assert_refused(new_net(use_gpu=True), OnGpu(gpu, edited(X, 5, 0)), OnGpu(gpu, Y))


def test_data_on_disk_is_read_within_the_limit():
    np.save("x.npy", np.random.default_rng(0).integers(0, 2, (4000, 500), np.uint8))
    x, limit = np.load("x.npy", "r+"), 2**20
    net = hf.FFNet([500, 1], rng=0, memory_limit=limit)
    train(net, x, x[:, :1])
    x[1234, 400] ^= 1
    tracemalloc.start()
    assert_refused(net, x, x[:, :1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < limit


def test_a_plant_is_known_by_its_first_or_its_latest_shape():
    def with_plant(batch, steps):
        plant = cart(hf)
        plant.shape[:2] = batch, steps
        return hf.RNNet([plant.shape[2], 3, 2], rng=0), plant, None

    def curriculum(net, history):
        plant.shape[:2] = plant.shape[0] + 1, plant.shape[1] + 2

    net, plant, _ = with_plant(3, 4)
    train(net, plant, None, 2, callback=curriculum)
    assert_goes_on(*with_plant(3, 4))
    assert_goes_on(*with_plant(5, 8))
    for shape in (3, 5), (4, 4):
        with pytest.raises(ValueError, match="its training data differs"):
            train(*with_plant(*shape))


def test_an_older_file_is_judged_by_its_own_fingerprint():
    def go_on(y):
        net = record_released.new_nets(hf)["kronecker"]
        return net.run_epochs(record_released.ROWS, y, None, 5, 300, **options)

    shutil.copy(record_released.FOLDER / "kronecker-checkpoint.npz", "run.npz")
    y, options = record_released.VALUES, {"checkpoint": "run.npz", "print_period": None}
    with pytest.raises(ValueError, match="its training data differs"):
        go_on(-y)
    assert len(go_on(y).seconds) == 5
    with pytest.raises(ValueError, match="its training data differs"):
        go_on(edited(y, 1, 0))  # which only the new fingerprint sees


def test_an_older_file_of_several_processes_knows_its_rows_in_any_order():
    def go_on(x, y):
        net = record_released.new_nets(hf)["kronecker"]
        return net.run_epochs(x, y, None, 0, checkpoint="run.npz", print_period=None)

    x, y = record_released.ROWS, record_released.VALUES
    content = archive.read(record_released.FOLDER / "kronecker-checkpoint.npz")
    content["run"]["contents"] = [[600, 989319577436901], None]  # as commit 0255b6f summed them
    archive.write("run.npz", content)
    assert len(go_on(x[::-1], y[::-1]).seconds) == 4
    with pytest.raises(ValueError, match="its training data differs"):
        go_on(x, edited(y, 1, 0))
