"""The epoch loop: what it records, writes and prints, and why it stops."""

import pickle
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.support.files import atomic_write

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((10, 3)), RNG.random((10, 2))


def run(net=None, optimizer=None, **options):
    net = net or hf.FFNet([3, 4, 2], rng=0)
    options = {"max_epochs": 3, "print_period": None} | options
    return net, net.run_epochs(X, Y, optimizer or hf.opt.SGD(0.1), **options)


class Scripted:
    """A test error that follows a script."""

    def __init__(self, errors):
        self.errors = iter(errors)

    def batch_loss(self, activities, targets):
        return next(self.errors)


def test_history(use_gpu):
    net, history = run(
        hf.FFNet([3, 4, 2], rng=0, use_gpu=use_gpu), test=(X[:4], 1 - Y[:4]), minibatch_size=4
    )
    assert history.stop_reason == "max_epochs" and net.epoch == 2
    assert history.train_error[-1] == pytest.approx(np.sum((net.predict(X) - Y) ** 2) / 20)
    assert history.test_error[-1] == pytest.approx(
        np.sum((net.predict(X[:4]) - 1 + Y[:4]) ** 2) / 8
    )
    assert len(history.train_error) == len(history.test_error) == len(history.seconds) == 3
    assert 0 < history.seconds[0] < history.seconds[1] < history.seconds[2]


@pytest.mark.parametrize(("size", "batches"), [(None, [10]), (0, [10]), (99, [10]), (4, [4, 4, 2])])
def test_batches_cover_the_rows_once_per_epoch(size, batches):
    seen = []

    class Watcher(hf.opt.Optimizer):
        def compute_update(self, printing=False):
            seen.append(self.net.inputs[:, 0])
            return np.zeros_like(self.net.W)

    run(optimizer=Watcher(), minibatch_size=size, max_epochs=1)
    assert [len(batch) for batch in seen] == batches
    np.testing.assert_array_equal(np.sort(np.concatenate(seen)), np.sort(np.float32(X[:, 0])))


def test_a_callback_sees_current_weights_through_an_old_view_and_can_stop(use_gpu):
    net, seen = hf.FFNet([3, 4, 2], rng=0, use_gpu=use_gpu), []
    view = net.W[:]

    def callback(trained, history):
        seen.append(view.copy())
        assert trained.error(view, X, Y) == pytest.approx(history.train_error[-1])
        return len(seen) == 2

    assert run(net, callback=callback)[1].stop_reason == "callback"
    assert len(seen) == 2 and not np.array_equal(*seen)


def test_max_time_is_checked_between_updates():
    optimizer = hf.opt.HessianFree()
    _, history = run(optimizer=optimizer, minibatch_size=2, max_time=0)
    assert history.stop_reason == "max_time" and len(optimizer.plots["learning rate"]) == 1


def test_target_err_applies_to_the_test_error():
    net, history = run(test_err=Scripted([3, 2, 0.5, 1]), target_err=1, max_epochs=9)
    assert history.stop_reason == "target_err" and net.epoch == 2


def test_a_rising_test_error_stops_only_with_test_data():
    assert run(test=(X, Y), test_err=Scripted(range(1, 99)), max_epochs=30)[0].epoch == 11
    assert run(test_err=Scripted(range(1, 99)), max_epochs=30)[1].stop_reason == "max_epochs"
    dip = [5] * 6 + [1] + [2] * 30
    net, history = run(test=(X, Y), test_err=Scripted(dip), max_epochs=30)
    assert history.stop_reason == "overfitting" and net.epoch == 15


def test_stalling_is_judged_on_the_training_objective(use_gpu):
    net = hf.FFNet([1, 1], "linear", rng=0, use_gpu=use_gpu)
    history = net.run_epochs([0, 0], [0, 1], max_epochs=10**6, target_err=0, print_period=None)
    assert history.stop_reason == "stalled" and net.epoch < 50
    assert net.predict([0]).item() == pytest.approx(0.5, abs=1e-4)
    assert run(test_err=Scripted([1] * 40), max_epochs=40)[1].stop_reason == "max_epochs"


def test_best_weights_survive_a_nan_first_error(use_gpu):
    seen = []
    net, _ = run(
        hf.FFNet([3, 4, 2], rng=0, use_gpu=use_gpu),
        test_err=Scripted([np.nan, 1, 2]),
        callback=lambda net, _: seen.append(net.W.copy()),
    )
    assert net.best_error == 1
    np.testing.assert_array_equal(net.best_W, seen[1])
    np.testing.assert_array_equal(net.W, seen[2])


def test_an_interrupt_leaves_the_latest_weights(use_gpu):
    class Interrupted(hf.opt.SGD):
        @property
        def plotting(self):  # which each step reads, on the fast path
            if self.net.epoch == 2:
                raise KeyboardInterrupt

        @plotting.setter
        def plotting(self, value):
            pass

    net = hf.FFNet([3, 4, 2], rng=0, use_gpu=use_gpu)
    view = net.W[:]
    with pytest.raises(KeyboardInterrupt):
        run(net, Interrupted(0.1))
    np.testing.assert_allclose(view, run(max_epochs=2)[0].W, rtol=1e-5)


def test_a_run_continues_exactly_after_pickling():
    whole = run(optimizer=hf.opt.HessianFree(), minibatch_size=4, max_epochs=10)[0]
    half = run(optimizer=hf.opt.HessianFree(), minibatch_size=4, max_epochs=5)[0]
    resumed = pickle.loads(pickle.dumps(half))
    run(resumed, resumed.optimizer, minibatch_size=4, max_epochs=5)
    np.testing.assert_array_equal(resumed.W, whole.W)


def test_the_gauss_newton_matrix_leaves_out_frozen_weights(use_gpu):
    net, frozen = hf.FFNet([3, 4, 2], rng=0, use_gpu=use_gpu), [0, 7, 25]
    eye = np.eye(net.W.size)
    expected = net.gauss_newton(X, Y) @ eye
    expected[frozen], expected[:, frozen] = 0, 0
    net.mask = frozen
    operator, net.mask = net.gauss_newton(X, Y, damping=0.5), None
    np.testing.assert_allclose(operator @ eye, expected + eye / 2, atol=1e-6)


def test_reports(capsys):
    run(optimizer=hf.opt.HessianFree())
    assert capsys.readouterr().out == ""
    run(optimizer=hf.opt.HessianFree(), print_period=2)
    lines = capsys.readouterr().out.splitlines()
    assert [line[:7] for line in lines] == ["epoch 0", "epoch 2", "stopped"]
    assert "damping" in lines[0] and "max_epochs" in lines[2]


def test_plot_and_weight_files():
    run(plotting=True)
    assert [path.name for path in Path().iterdir()] == ["HF_plots.pkl"]
    net, history = run(optimizer=hf.opt.HessianFree(), plotting=True, file_output=Path("run"))
    plots = pickle.loads(Path("run_plots.pkl").read_bytes())
    assert isinstance(plots, defaultdict) and plots["test error (log)"] == history.test_error
    assert plots["W norm"][-1] == pytest.approx(np.linalg.norm(net.W))
    assert plots["damping (log)"][-1] == net.optimizer.damping
    np.testing.assert_array_equal(hf.FFNet([3, 4, 2], load_weights="run_weights.npy").W, net.W)


def test_a_failed_write_leaves_the_old_file():
    Path("file").write_text("old")
    with pytest.raises(OSError), atomic_write("file") as file:
        file.write(b"half of the new")
        raise OSError
    assert [path.read_text() for path in Path().iterdir()] == ["old"]
