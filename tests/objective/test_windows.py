"""Long records in windows."""

import tracemalloc

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.objective.windows import Pieces, cut_windows, in_windows


@pytest.mark.parametrize(("size", "washout"), [(10, 0), (10, 3), (10, 9), (1, 0)])
def test_each_step_is_scored_once_and_after_a_washout(size, washout):
    lengths = [1, 9, 10, 11, 17, 40]
    records = [100 * index + np.arange(length)[:, None] for index, length in enumerate(lengths)]
    windows = cut_windows(lengths, size, washout)
    inputs, targets = ([*Pieces(records, windows, hides)] for hides in (False, True))

    scored = np.concatenate(targets)
    np.testing.assert_array_equal(scored[~np.isnan(scored)], np.concatenate(records).ravel())
    for window, x, y in zip(windows, inputs, targets, strict=True):
        assert len(x) == len(y) == min(size, lengths[window.record])
        assert x[-1] == y[-1]
        assert np.isnan(y).sum() >= washout or window.start == 0


def test_a_washout_must_be_shorter_than_its_window():
    with pytest.raises(ValueError, match="leaves nothing"):
        cut_windows([20], 5, 5)


def new_net(use_gpu=False):
    layers = [nn.Input(1), nn.Recurrent(3), nn.Dense(1)]
    return hf.RNNet(layers, rng=0, dtype=np.float64, use_gpu=use_gpu)


def records(*lengths):
    rng = np.random.default_rng(0)
    u = [rng.standard_normal((steps, 1)) for steps in lengths]
    return u, [np.tanh(x + np.roll(x, 1)) for x in u]


@pytest.mark.parametrize("lengths", [[26], [26, 5]])
def test_a_run_trains_on_the_windows(lengths, use_gpu):
    (u, y), net, by_hand = records(*lengths), new_net(use_gpu), new_net()
    history = net.run_epochs(u, y, max_epochs=2, print_period=None, window=10, washout=2)
    assert not np.isnan(y[0]).any()

    x, t = ([a[0][i : i + 10].copy() for i in (0, 8, 16)] + a[1:] for a in (u, y))
    for piece in t:
        piece[:2] = np.nan
    expected = by_hand.run_epochs(x, t, max_epochs=2, print_period=None)
    np.testing.assert_allclose(history.train_error, expected.train_error, rtol=1e-6)


def test_a_washout_leaves_the_first_targets_of_training_and_test_out():
    (u, y), net = records(30), new_net()
    y[0][:4] = 1e3
    history = net.run_epochs(u, y, max_epochs=1, test=(u, y), print_period=None, washout=4)
    expected = np.square(net.predict(u)[0] - y[0])[4:].sum() / 2
    assert [*history.train_error, *history.test_error] == pytest.approx([expected] * 2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"window": 0}, "window must be"),
        ({"window": "auto"}, "window must be"),
        ({"washout": -1}, "washout must be"),
        ({"washout": 8}, "nothing of sequence 1"),
        ({"window": 5, "washout": 5}, "nothing of a window"),
    ],
)
def test_bad_windows_are_refused(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        new_net().run_epochs(*records(20, 8), **options)


def test_only_sequences_have_windows():
    with pytest.raises(ValueError, match="RNNet"):
        hf.FFNet([1, 1]).run_epochs(np.zeros(9), np.zeros(9), window=3)


def test_a_short_record_leaves_the_others_their_washout():
    net = new_net()
    net.run_epochs(*records(36, 6), max_epochs=1, print_period=None, window=20)
    assert sorted(np.isnan(net.targets[:, :6, 0]).sum(axis=1)) == [1, 4, 4]


FORMS = {
    "array": lambda x: x[None],
    "list of one": lambda x: [x],
    "two lengths": lambda x: [x, x[:70_000]],
    "many": lambda x: x.reshape(100, -1, 8),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_memory_map_is_read_a_window_at_a_time(form):
    record = np.memmap("record", np.float64, "w+", shape=(100_000, 8))
    record[...] = np.random.default_rng(0).standard_normal(record.shape)
    net, found = hf.RNNet([8, 2, 8]), []
    for net.memory_limit in None, 2**23:
        learner = net._learner
        tracemalloc.start()
        data = learner.checked_data(form(record), form(record))
        found.append(in_windows(data, 200, 20, learner.format.most_copied))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < record.nbytes / 8
    copied, mapped = found
    np.testing.assert_array_equal(mapped.inputs[:], copied.inputs)
    np.testing.assert_array_equal(mapped.targets[:], copied.targets)

    record[12_345, 6] = np.inf
    with pytest.raises(ValueError, match=r"345, 6\] is inf"):
        net.run_epochs(form(record), form(record), window=200)
