"""Data in any units trains as standard data does, and ``W`` stays in the user's units."""

import pickle

import numpy as np
import pandas as pd
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.loss_funcs import Formula, LossFunction, SquaredError, output_loss
from hessianfree.optimizers import HessianFree, tuning
from tests.conftest import tune

QUIET = {"print_period": None}
X = np.linspace(-3, 3, 200)[:, None]
Y = np.sin(X)
TABLE = np.random.default_rng(0).uniform(-1, 1, (120, 3))
COLUMNS = np.column_stack([np.sin(2 * TABLE[:, 0]) + TABLE[:, 1] * TABLE[:, 2], TABLE[:, 1] ** 2])
SEQUENCES = np.random.default_rng(0).standard_normal((30, 8, 1))
ECHOES = np.roll(SEQUENCES, 1, axis=1) / 2 + np.tanh(SEQUENCES) / 3
ECHOES[:, 0] = np.nan


def sine_net(inputs=1, outputs=1, width=16, **options):
    layers = [nn.Input(inputs), nn.Dense(width, "tanh"), nn.Dense(outputs)]
    return hf.FFNet(layers, **{"rng": 0} | options)


def relative_error(net, x, y):
    """The mean squared error over the variance, of the worst column."""
    errors, y = (net.predict(x) - y).reshape(-1, y.shape[-1]), y.reshape(-1, y.shape[-1])
    return (np.nanmean(errors**2, axis=0) / np.nanvar(y, axis=0)).max()


@pytest.mark.parametrize(
    ("x", "y"),
    [
        *[(X, Y * factor) for factor in (1e-10, 1e-4, 0.2, 1, 2, 5, 1e6, 1e12)],
        *[(X * factor, Y) for factor in (1e-8, 0.08, 2, 1e8)],
        *[(X + shift, Y) for shift in (3, 7, 100, -1e4)],
        (X, Y + 1000),
        (X * 1e3 + 1e5, Y * 1e-3 - 0.1),
    ],
    ids=lambda values: f"{values.mean():.2g}~{values.std():.2g}",
)
@pytest.mark.parametrize("seed", [0, 1])
def test_sine_in_any_units(x, y, seed):
    net = sine_net(rng=seed)
    history = net.run_epochs(x, y, **QUIET)
    assert relative_error(net, x, y) < 1e-4
    assert history.train_error[-1] == pytest.approx(net.error(None, x, y), rel=1e-4)


def test_columns_of_very_different_sizes(use_gpu):
    x, y = TABLE * [1e-5, 1, 1e7] + [0, 300, 0], COLUMNS * [1e3, 1e-3] + [1e4, 0]
    net = sine_net(3, 2, use_gpu=use_gpu)
    net.run_epochs(x, y, max_epochs=40, **QUIET)
    assert relative_error(net, x, y) < 1e-4


def images(scale, shift):
    x = np.random.default_rng(0).standard_normal((6, 2, 5, 5))
    return x * np.reshape(scale, (-1, 1, 1)) + np.reshape(shift, (-1, 1, 1)), x[:, :1] ** 2


def build(kind, **options):
    """A net, and a function that gives its data in some units."""
    options |= {"rng": 0, "dtype": np.float64}
    if kind in ("dense", "skip"):
        net = sine_net(3, 2, 4, conns={0: [1, 2], 1: [2]} if kind == "skip" else None, **options)
        return net, lambda a, b: (TABLE[:30] * a + b, COLUMNS[:30])
    if kind in ("convolution", "mixed scale"):
        first = nn.MixedScaleDense(2, 1) if kind == "mixed scale" else nn.Conv(2, 2, "tanh")
        middle = [first] if kind == "mixed scale" else [nn.MaxPool(2, 1), first]
        last = nn.Conv(1, 1) if kind == "mixed scale" else nn.Dense(25)
        return hf.FFNet([nn.Input(2, 5, 5), *middle, last], **options), lambda a, b: (
            images([a, a * 50], [b, -b * 50])[0],
            images(1, 0)[1].reshape(6, *[1, 5, 5] if kind == "mixed scale" else [25]),
        )
    layer = {"recurrent": nn.Recurrent(3), "lstm": nn.LSTM(2, True), "gru": nn.GRU(2)}[kind]
    lengths = [8, 3, 5, 8]
    return hf.RNNet([nn.Input(1), layer, nn.Dense(1)], **options), lambda a, b: (
        [x[:n] * a + b for x, n in zip(SEQUENCES, lengths, strict=False)],
        [y[:n] for y, n in zip(ECHOES, lengths, strict=False)],
    )


@pytest.mark.parametrize("preconditioner", ["exact", "kronecker", "diagonal", None])
@pytest.mark.parametrize(
    "kind", ["dense", "skip", "convolution", "mixed scale", "recurrent", "lstm", "gru"]
)
def test_the_units_do_not_change_the_path(kind, preconditioner, use_gpu):
    def errors(x_scale, x_shift, y_scale, y_shift, **options):
        net, data = build(kind, **options)
        x, y = data(x_scale, x_shift)
        y = [each * y_scale + y_shift for each in y]
        optimizer = HessianFree(3, preconditioner=preconditioner)
        return np.array(net.run_epochs(x, y, optimizer, 3, **QUIET).train_error) / y_scale**2

    found = errors(1e-3, 0.1, 1e5, -1e7, use_gpu=use_gpu)
    np.testing.assert_allclose(found, errors(20, -500, 1e-4, 0), 1e-5)


@pytest.mark.parametrize("preconditioner", ["exact", "kronecker", None])
def test_weight_decay_is_that_of_w(preconditioner, use_gpu):
    x, y = TABLE * [0.01, 1, 50] + [0, 20, 0], COLUMNS * [100, 0.1] + 30
    net = hf.FFNet([nn.Input(3), nn.Dense(2)], rng=0, dtype=np.float64, use_gpu=use_gpu)
    optimizer = HessianFree(preconditioner=preconditioner, weight_decay=0.003)
    net.run_epochs(x, y, optimizer, 20 if preconditioner == "exact" else 45, **QUIET)
    sources = np.column_stack([x, np.ones(len(x))])
    ridge = np.linalg.solve(sources.T @ sources + 0.003 * len(x) * np.eye(4), sources.T @ y)
    np.testing.assert_allclose(net.W, ridge.ravel(), 1e-4, 1e-4)


def test_columns_of_a_like_size_keep_their_shares_of_the_loss():
    y = (TABLE - TABLE.mean(axis=0))[:, :2] * [3e4, 1e4]
    net = hf.FFNet([nn.Input(3), nn.Dense(1), nn.Dense(2)], rng=0, dtype=np.float64)
    history = net.run_epochs(TABLE, y, **QUIET)
    least = np.linalg.svd(y, compute_uv=False)[1] ** 2 / 2 / len(y)
    assert history.train_error[-1] == pytest.approx(least, rel=1e-6)


class OwnSquares(LossFunction):
    @output_loss
    def loss(self, output, targets):
        return (output - targets) ** 2 / 2

    @output_loss
    def d_loss(self, output, targets):
        return output - targets

    @output_loss
    def d2_loss(self, output, targets):
        return np.ones_like(output)


@pytest.mark.parametrize("factor", [1e-4, 1e6])
@pytest.mark.parametrize("loss", [OwnSquares(), Formula("3 * (y - t)**2")], ids=repr)
def test_other_losses_of_the_distance(loss, factor):
    net = sine_net(loss_type=loss)
    net.run_epochs(X + 100, Y * factor, max_epochs=50, **QUIET)
    assert relative_error(net, X + 100, Y * factor) < 1e-4


def test_outputs_that_are_logarithms_are_not_given_the_targets_units():
    counts, net = np.exp(2 * Y + 3), sine_net(loss_type=Formula("exp(y) - t * y"))
    history = net.run_epochs(X, counts, max_epochs=60, **QUIET)
    assert history.train_error[0] < 0 and len(history.seconds) > 20
    np.testing.assert_allclose(np.exp(net.predict(X)), counts, 0.05)


def test_structural_damping_does_not_depend_on_the_units():
    def error(factor):
        optimizer = HessianFree()
        losses = [SquaredError(), hf.loss_funcs.StructuralDamping(0.03, optimizer=optimizer)]
        net = hf.RNNet([1, 4, 1], layers=["linear", "tanh", "linear"], loss_type=losses, rng=0)
        return net.run_epochs(SEQUENCES, ECHOES * factor, optimizer, 4, **QUIET).train_error[-1]

    assert error(1e-4) / 1e-8 == pytest.approx(error(1e4) / 1e8, rel=0.01)


def test_a_classifier_of_raw_columns():
    x, labels = TABLE * [1e-3, 1e4, 1] + [0, 0, 2000], COLUMNS[:, 0] > 0
    layers = [nn.Input(3), nn.Dense(8, "relu"), nn.Dense(2, "softmax")]
    net = hf.FFNet(layers, loss_type=hf.loss_funcs.CrossEntropy(), rng=0)
    net.run_epochs(x, np.eye(2)[labels.astype(int)], max_epochs=30, **QUIET)
    assert (net.predict(x).argmax(axis=1) == labels).all()


def test_a_column_that_rarely_varies_is_not_magnified():
    x, net = np.column_stack([X / 2, np.arange(200) == 7]) * [1, 1e-3], sine_net(2)
    net.run_epochs(x, Y, **QUIET)
    assert abs(net.predict([0, 0.01]) - net.predict([0, 0])) < 0.1


def test_chunks_and_minibatches(use_gpu):
    def train(**options):
        net = sine_net(3, 2, 4, dtype=np.float64, use_gpu=use_gpu, **options)
        x, y = np.tile(TABLE, (20, 1)) * 1e3, np.tile(COLUMNS, (20, 1)) * [1e-3, 1e3]
        net.run_epochs(x, y, HessianFree(preconditioner="exact"), 2, 1200, **QUIET)
        return net.W

    np.testing.assert_allclose(train(memory_limit=2**23 if use_gpu else 2**19), train(), 1e-6)


def test_rounding_is_kept_from_inputs_that_are_far_from_zero(gpu, monkeypatch):
    tune(monkeypatch, tuning, "SOLVER", rounding_flops=0)
    for x, expected in [(X * 1e3, "bf16"), (X + 100, "full")]:
        net = sine_net(use_gpu=True)
        history = net.run_epochs(x, Y * 1e4, HessianFree(preconditioner="kronecker"), 6, **QUIET)
        assert net.optimizer.last_update.precision == expected
        assert history.train_error[-1] < 0.05 * np.var(Y * 1e4)


def test_weights_that_a_user_set_or_trained_are_where_training_starts():
    x, y, barely = X + 100, Y * 1e3, {"init_damping": 1e12, "preconditioner": None}
    edited, trained = sine_net(), sine_net()
    edited.W[0] = 0.5
    trained.run_epochs(X, Y, max_epochs=2, **QUIET)
    for net in (
        edited,
        trained,
        sine_net(load_weights=sine_net().W),
        sine_net(W_init_params={"coeff": 2}),
    ):
        before = net.W.copy()
        net.run_epochs(x, y, HessianFree(**barely), 1, **QUIET)
        np.testing.assert_allclose(net.W, before, atol=1e-4)


@pytest.mark.parametrize("frozen", [slice(0, 5), slice(16, 20), slice(40, None)])
def test_frozen_weights_stay(frozen, use_gpu):
    net = sine_net(use_gpu=use_gpu)
    net.mask, before = np.arange(net.W.size)[frozen], net.W.copy()
    history = net.run_epochs(X + 10, Y * 30, max_epochs=4, **QUIET)
    np.testing.assert_array_equal(net.W[frozen], before[frozen])
    assert history.train_error[-1] < history.train_error[0]


def test_a_net_that_was_stored_untrained_starts_as_it_would_have():
    net = sine_net()
    net.save("net.npz")
    nets = [hf.load("net.npz"), pickle.loads(pickle.dumps(net)), net]
    for each in nets:
        each.run_epochs(X + 100, Y * 3, max_epochs=3, **QUIET)
    np.testing.assert_array_equal([each.W for each in nets], [net.W] * 3)


@pytest.mark.parametrize("minibatch_size", [None, 50])
def test_a_run_goes_on_exactly(minibatch_size):
    def train(net, epochs, **options):
        net.run_epochs(X * 2, Y * 1e4, None, epochs, minibatch_size, **QUIET, **options)
        return net

    whole = train(sine_net(), 6).W
    train(sine_net(), 3, checkpoint="run.npz")
    np.testing.assert_array_equal(train(sine_net(), 6, checkpoint="run.npz").W, whole)
    np.testing.assert_array_equal(
        train(pickle.loads(pickle.dumps(train(sine_net(), 3))), 3).W, whole
    )


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, pd.DataFrame])
@pytest.mark.parametrize(
    ("x", "y"), [(X + 1e6, Y), (X + 1.7e9, Y), (X, Y + 1e9), (X, Y * 1e-30), (X * 1e-60, Y)]
)
def test_what_float32_cannot_hold_is_refused(x, y, form):
    net = sine_net()
    with pytest.raises(ValueError, match=r"column 0 .* dtype=np\.float64"):
        net.run_epochs(form(x), form(y), **QUIET)
    np.testing.assert_array_equal(net.W, sine_net().W)
    wide = sine_net(dtype=np.float64)
    wide.run_epochs(form(x), form(y), **QUIET)
    assert relative_error(wide, x, y) < 1e-4


def test_constant_columns_of_any_size_are_harmless():
    x, net = np.column_stack([X, 0 * X, 0 * X + 1.7e9]), sine_net(3)
    net.run_epochs(x, Y, **QUIET)
    assert relative_error(net, x, Y) < 1e-4


@pytest.mark.parametrize("factor", [1e-4, 1, 1e4])
def test_the_default_stop_is_relative_and_a_number_is_absolute(factor):
    history = sine_net().run_epochs(X, Y * factor, **QUIET)
    assert history.stop_reason == "target_err"
    assert history.train_error[-1] < 1e-6 * np.var(Y * factor) < history.train_error[-2]
    errors = sine_net().run_epochs(X, Y * factor, target_err=factor**2 / 100, **QUIET).train_error
    assert errors[-1] < factor**2 / 100 < errors[-2]


def test_the_reported_loss_of_an_update_is_in_the_users_units():
    net = sine_net()
    history = net.run_epochs(X, Y * 1e4, max_epochs=3, **QUIET)
    assert net.optimizer.last_update.loss == pytest.approx(history.train_error[-1], rel=1e-4)


@pytest.mark.parametrize("preconditioner", ["exact", "kronecker", None])
@pytest.mark.parametrize("decay", [0, 1e-12])
def test_a_subclass_that_only_watches_sees_the_users_loss(preconditioner, decay, use_gpu):
    class Watching(HessianFree):
        def compute_update(self, printing=False):
            assert self.net.error() == pytest.approx(
                self.net.error(None, self.net.inputs, self.net.targets)
            )
            return super().compute_update(printing)

    nets = [sine_net(3, 1, 12, dtype=np.float64, use_gpu=use_gpu) for _ in range(2)]
    for net, kind in zip(nets, [HessianFree, Watching], strict=True):
        optimizer = kind(5, preconditioner=preconditioner, weight_decay=decay)
        net.run_epochs(TABLE[:50] + 100, COLUMNS[:50, 0] * 1e-4, optimizer, 4, **QUIET)
    np.testing.assert_allclose(nets[1].W, nets[0].W, 1e-5)


def test_a_forward_that_standardises_is_not_second_guessed():
    class Standardising(hf.FFNet):
        def forward(self, inputs, params=None, deriv=False):
            return super().forward(np.asarray(inputs) / 1e4, params, deriv)

    net = Standardising([nn.Input(1), nn.Dense(16, "tanh"), nn.Dense(1)], rng=0)
    net.run_epochs(X * 1e4, Y, max_epochs=40, **QUIET)
    assert relative_error(net, X * 1e4, Y) < 0.01
