"""A batch in chunks is the same batch, and a net keeps to its `memory_limit`."""

import copy
import gc
import pickle
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import loss_funcs, nn
from hessianfree.backend import NumpyBackend, Precision
from hessianfree.cuda.driver import bounded
from hessianfree.demos import autoencoders
from hessianfree.objective.batch import Moment
from hessianfree.objective.chunked import Layout
from hessianfree.objective.memory import budget
from hessianfree.objective.memory.budget import Budget, MemoryPlan
from hessianfree.support import host_memory
from tests.cases import cart
from tests.internals import backend_of, learner_of

QUIET = {"print_period": None, "target_err": None}
RNG = np.random.default_rng(0)


def plain_cg(iterations, **settings):
    return hf.opt.HessianFree(iterations, preconditioner=None, **settings)


def normal(*shape):
    return RNG.standard_normal(shape)


X, SEQUENCES, IMAGES = normal(23, 3), normal(11, 5, 2), normal(7, 1, 5, 5)
Y, SUMS = np.sin(X[:, :2]), np.cumsum(SEQUENCES[..., :1], axis=1) / 3
RAGGED = [x[: 2 + index % 4] for index, x in enumerate(SEQUENCES)]


class Cube(hf.nl.Nonlinearity):
    def activation(self, x):
        return x + x**3 / 10

    def d_activation(self, x, a):
        return 1 + 0.3 * x**2


class Quartic(loss_funcs.LossFunction):
    @loss_funcs.output_loss
    def loss(self, output, targets):
        return np.sum((output - targets) ** 4 + (output - targets) ** 2, axis=-1)

    @loss_funcs.output_loss
    def d_loss(self, output, targets):
        return 4 * (output - targets) ** 3 + 2 * (output - targets)

    @loss_funcs.output_loss
    def d2_loss(self, output, targets):
        return 12 * (output - targets) ** 2 + 2


class Centred(Quartic):
    @loss_funcs.output_loss
    def loss(self, output, targets):
        return np.sum((output - output.mean(axis=0) - targets) ** 2, axis=-1)


def dense(middle="tanh", last="linear", **options):
    layers = [nn.Input(3), nn.Dense(5, middle), nn.Dense(2, last)]
    return hf.FFNet(layers, **{"rng": 0, "dtype": np.float64} | options)


def recurrent(layer=None, **options):
    layers = [nn.Input(2), layer or nn.Recurrent(3, "tanh"), nn.Dense(1)]
    return hf.RNNet(layers, rng=0, dtype=np.float64, **options)


def stack(*layers, **options):
    return hf.FFNet(list(layers), rng=0, dtype=np.float64, **options)


CASES = {
    "dense": (dense, X, Y),
    "softmax": (
        lambda **o: dense(last="softmax", loss_type=loss_funcs.CrossEntropy(), **o),
        X,
        np.eye(2)[(X[:, 0] > 0) * 1],
    ),
    "weighted": (dense, X, hf.objective.formats.Weighted(Y, np.arange(23) / 10)),
    "autoencoder": (lambda **o: stack(nn.Input(3), nn.Dense(2, "tanh"), nn.Dense(3), **o), X, X),
    "dropout": (
        lambda **o: stack(nn.Input(3), nn.Dense(5, "tanh"), nn.Dropout(0.3), nn.Dense(2), **o),
        X,
        Y,
    ),
    "own nonlinearity": (lambda **o: dense(Cube(), **o), X, Y),
    "own loss": (lambda **o: dense(loss_type=Quartic(), **o), X, Y),
    "recurrent": (recurrent, SEQUENCES, SUMS),
    "truncated": (lambda **o: recurrent(truncation=(2, 3), **o), SEQUENCES, SUMS),
    "ragged": (
        lambda **o: recurrent(
            nn.LSTM(2, bidirectional=True),
            loss_type=[loss_funcs.SquaredError(), loss_funcs.SparseL2(0.1)],
            **o,
        ),
        RAGGED,
        [x[:, :1] for x in RAGGED],
    ),
    "gru": (lambda **o: recurrent(nn.GRU(2), **o), SEQUENCES, SUMS),
    "images": (
        lambda **o: stack(
            nn.Input(1, 5, 5), nn.Conv(2, 2, activation="tanh"), nn.MaxPool(2), nn.Dense(2), **o
        ),
        IMAGES,
        Y[:7],
    ),
    "mixed-scale": (
        lambda **o: stack(nn.Input(1, 5, 5), nn.MixedScaleDense(2), nn.Conv(1, 1), **o),
        IMAGES,
        abs(IMAGES),
    ),
}


@contextmanager
def laid_out(size, slots=1, streams=True):
    """Whatever they would need, batches are worked in such chunks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Budget, "is_ample", lambda *_: False)
        patch.setattr(Budget, "plan", lambda *_: MemoryPlan(Layout(size, slots), streams))
        yield


def least_limit(net, *arguments, **options):
    """What the error asks for."""
    net.memory_limit = 1
    with pytest.raises(MemoryError, match=r"memory_limit is .* needs") as caught:
        net.run_epochs(*arguments, **options, **QUIET)
    return caught.value.needed


def is_split(net):
    return learner_of(net).own_objective().is_split


def measured(net, x, y):
    net.cache_minibatch(x, y)
    v = np.cos(np.arange(net.W.size))
    return [net.error(), net.error(net.W + v / 10), net.calc_grad(), net.calc_G(v, 0.5)]


@pytest.mark.parametrize("case", CASES)
def test_chunks_give_the_same_value_and_derivatives(case, use_gpu):
    build, x, y = CASES[case]
    whole = build()
    expected = measured(whole, x, y)
    for layout in [(3, 2, True), (2, 1, False)]:
        with laid_out(*layout):
            net = build(use_gpu=use_gpu)
            for found, wanted in zip(measured(net, x, y), expected, strict=True):
                np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-12)
            assert is_split(net)
            np.testing.assert_allclose(net.activations[-1], whole.activations[-1], atol=1e-12)


def test_a_product_in_chunks_of_two_rows_and_one(use_gpu):
    with laid_out(2):
        net = hf.FFNet([1, 3], "linear", use_gpu=use_gpu, dtype=np.float64)
        net.cache_minibatch([[1], [2], [3]], np.zeros((3, 3)))
        assert net.calc_G(np.eye(6)[0])[0] == pytest.approx(14 / 3) and is_split(net)


@pytest.mark.parametrize("preconditioner", [None, "exact"])
@pytest.mark.parametrize("case", ["dense", "recurrent"])
def test_five_updates_under_a_limit(case, preconditioner, use_gpu):
    build, x, _ = CASES[case]
    x = np.random.default_rng(1).standard_normal((101 if case == "dense" else 53, *x.shape[1:]))
    y = np.sin(x[..., : build().shape[-1]])
    whole, net = build(), build(use_gpu=use_gpu)

    def arguments():
        return x, y, hf.opt.HessianFree(7, preconditioner=preconditioner), 5

    net.memory_limit = least_limit(net, *arguments()) + 30_000
    errors = [each.run_epochs(*arguments(), **QUIET).train_error for each in (whole, net)]
    assert is_split(net) and not is_split(whole) and errors[0][-1] < errors[0][0]
    np.testing.assert_allclose(net.W, whole.W, rtol=0, atol=1e-8)
    np.testing.assert_allclose(*errors, rtol=0, atol=1e-8)


@pytest.mark.parametrize("case", ["dropout", "images"])
def test_whitened_steps_in_chunks(case):
    build, *data = CASES[case]
    x, y = (np.resize(part, (96, *part.shape[1:])) for part in data)
    whole, net = build(), build()
    whole.run_epochs(x, y, None, 2, 8, **QUIET)
    with laid_out(3, 2):
        assert net.run_epochs(x, y, None, 2, 8, **QUIET).preconditioner == ["whitening"] * 2
        assert is_split(net)
    np.testing.assert_allclose(net.W, whole.W, rtol=0, atol=1e-9)


@pytest.mark.parametrize("preconditioner", ["kronecker", "diagonal"])
@pytest.mark.parametrize("case", ["dense", "recurrent"])
def test_sampled_preconditioners_converge_alike(case, preconditioner, use_gpu):
    build, x, y = CASES[case]

    def errors(**options):
        optimizer = hf.opt.HessianFree(5, preconditioner=preconditioner)
        return build(**options).run_epochs(x, y, optimizer, 10, **QUIET).train_error

    whole = errors()
    with laid_out(len(x) // 2 - 1):
        chunked = errors(use_gpu=use_gpu)
    assert chunked[-1] < chunked[0] / 3 and 0.5 < chunked[-1] / whole[-1] < 2


@pytest.mark.parametrize(
    ("first", "second"), [(None, "exact"), ("diagonal", "kronecker"), ("kronecker", "exact")]
)
def test_the_preconditioner_may_change_under_a_limit(first, second):
    free, limited = dense(), dense(memory_limit=2**24)
    for net in free, limited:
        optimizer = hf.opt.HessianFree(5, preconditioner=first)
        net.run_epochs(X, Y, optimizer, 4, **QUIET)
        optimizer.preconditioner = second
        net.run_epochs(X, Y, optimizer, 4, **QUIET)
    np.testing.assert_array_equal(limited.W, free.W)


def test_minibatches_and_curvature_batches_in_chunks(use_gpu):
    def trained(**options):
        net = CASES["dropout"][0](**options)
        net.mask = [0, 5]
        net.run_epochs(X, Y, plain_cg(3, curvature_batch=7), 2, 13, **QUIET)
        return net.W

    expected = trained()
    with laid_out(4, 2):
        np.testing.assert_allclose(trained(use_gpu=use_gpu), expected, atol=1e-9)


def test_one_iteration_on_tensor_cores(gpu):
    def trained(precision):
        net = dense(use_gpu=True, dtype=np.float32)
        optimizer = hf.opt.HessianFree(1, preconditioner="kronecker", precision=precision)
        with laid_out(8, 2):
            return net.run_epochs(X, Y, optimizer, 3, **QUIET).train_error

    np.testing.assert_allclose(trained("bf16"), trained("full"), rtol=0.1)


def test_activations_that_fit_are_kept():
    class Counting(Cube):
        rows = 0

        def activation(self, x):
            self.rows += len(x)
            return super().activation(x)

    with laid_out(4, 3):
        net = dense(middle := Counting())
        measured(net, X, Y)
        before = middle.rows
        net.calc_G(net.W)
        assert middle.rows - before == 12  # not the first two chunks, nor the last three rows


@contextmanager
def peak_bytes(request, use_gpu):
    """A list that gets the most that was allocated inside, by a count that is not the library's."""
    peak = []
    gc.collect()
    if use_gpu:
        machine = request.getfixturevalue("machine")
        machine.peak_bytes = start = machine.allocated_bytes
        yield peak
        peak.append(machine.peak_bytes - start)
        return
    tracemalloc.start()
    try:
        yield peak
        peak.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


def test_working_memory_is_the_same_at_many_times_the_rows(request):
    limit, peaks = 16 * 2**20, []
    for rows in (2_000, 64_000):
        x = np.random.default_rng(0).standard_normal((rows, 20), np.float32)
        y = np.tanh(x[:, :1]) ** 2
        with peak_bytes(request, use_gpu=False) as peak:
            net = hf.FFNet([20, 256, 256, 1], rng=0, memory_limit=limit)
            net.run_epochs(x, y, hf.opt.HessianFree(1, preconditioner=None), 1, **QUIET)
            net.predict(x)
        peaks.append(peak[0])
    assert max(peaks) < limit and max(peaks) < 1.2 * min(peaks)


@pytest.mark.parametrize(
    ("case", "preconditioner", "minibatch"),
    [
        ("dense", None, None),
        ("dense", "exact", 10),
        ("softmax", "kronecker", 10),
        ("own loss", "diagonal", None),
        ("ragged", "kronecker", None),
        ("images", "kronecker", 4),
        ("mixed-scale", "kronecker", None),
    ],
)
def test_the_limit_that_the_error_names_is_enough(case, preconditioner, minibatch, gpu, request):
    build, x, y = CASES[case]
    arguments = x, y, hf.opt.HessianFree(2, preconditioner=preconditioner), 1, minibatch, (x, y)
    limit = least_limit(build(use_gpu=True), *arguments)
    with peak_bytes(request, use_gpu=True) as peak:
        net = build(use_gpu=True, memory_limit=limit)
        net.run_epochs(*arguments, **QUIET)
        net.predict(x)
    assert limit / 10 < peak[0] <= limit


@pytest.mark.parametrize(("mib", "fits_minibatches"), [(512, False), (768, True)])
def test_the_mnist_autoencoder_keeps_to_a_limit(
    machine, monkeypatch, request, mib, fits_minibatches
):
    monkeypatch.setattr(machine, "computes", False)
    images, limit = np.broadcast_to(np.float32(0.5), (60_000, 784)), mib * 2**20
    with peak_bytes(request, use_gpu=True) as peak:
        net = autoencoders.TASKS["mnist"].new_net(use_gpu=True, seed=0)
        net.memory_limit = limit
        history = net.run_epochs(images, images, None, 1, **QUIET)
    assert (history.minibatch_size != [60_000]) == fits_minibatches
    assert fits_minibatches or history.preconditioner == ["kronecker"]
    assert limit / 2 < peak[0] <= limit
    learner_of(net).let_go()


def test_kronecker_factors_of_a_deep_net_keep_to_the_plan(machine, monkeypatch):
    monkeypatch.setattr(machine, "computes", False)
    x = np.zeros((16_000, 8), np.float32)
    net = hf.FFNet([8, *[32] * 20, 8], "relu", rng=0, use_gpu=True, memory_limit=2**24)
    monkeypatch.setattr(budget, "_PARTS", 64)  # little slack
    monkeypatch.setattr(bounded, "_STREAMS_SHARE", 128)
    net.run_epochs(x, x, hf.opt.HessianFree(2, preconditioner="kronecker"), 2, **QUIET)
    assert is_split(net)


def test_long_solves_run_under_a_limit_that_leaves_one_lane(gpu):
    free, limited = (
        hf.FFNet([3, 8, 2], rng=0, use_gpu=True, dtype=np.float64, memory_limit=limit)
        for limit in (None, 2**26)
    )
    for net in free, limited:
        net.run_epochs(X, np.tanh(Y) ** 2, hf.opt.HessianFree(20, preconditioner=None), 2, **QUIET)
    assert not is_split(limited) and not backend_of(limited)._sides
    np.testing.assert_allclose(limited.W, free.W, rtol=0, atol=1e-8)


def test_a_lower_limit_frees_what_the_higher_one_allowed(machine, monkeypatch, request):
    monkeypatch.setattr(machine, "computes", False)
    x = np.zeros((4000, 8), np.float32)
    gc.collect()
    before = machine.allocated_bytes
    net = hf.FFNet([8, 200, 8], rng=0, use_gpu=True, memory_limit=2**26)
    net.run_epochs(x, x, hf.opt.HessianFree(2, preconditioner=None), 1, None, **QUIET)
    assert machine.allocated_bytes - before > 2**24
    net.memory_limit = 2**22
    net.predict(x)
    assert machine.allocated_bytes - before <= 2**22


def test_a_limit_too_small_changes_nothing(use_gpu):
    net = dense(use_gpu=use_gpu)
    net.run_epochs(X, Y, None, 1, **QUIET)
    before = net.W.copy(), net.best_W.copy(), net.rng.get_state()[1].copy()
    needed = least_limit(net, X, Y)
    for kept, now in zip(before, (net.W, net.best_W, net.rng.get_state()[1]), strict=True):
        np.testing.assert_array_equal(kept, now)
    with pytest.raises(MemoryError, match="evaluating one example at a time needs"):
        net.predict(X)
    net.memory_limit = needed * 3 // 4
    with pytest.raises(MemoryError, match=f"{needed:,} bytes.*for the weights and the optimizer"):
        net.run_epochs(X, Y, None, 1, **QUIET)
    net.memory_limit = needed
    start = net.error(None, X, Y)
    assert net.run_epochs(X, Y, None, 1, **QUIET).train_error[-1] < start


@pytest.mark.parametrize("limit", [0, -1, 1.5, "1 GiB", float("inf")])
def test_bad_limits(limit):
    with pytest.raises((TypeError, ValueError), match="memory_limit must be a whole number"):
        dense(memory_limit=limit)


def test_a_batch_that_fits_takes_the_usual_path(machine):
    counts = []
    for limit in (None, 2**33):
        net = dense(use_gpu=True, memory_limit=limit, dtype=np.float32)
        before = machine.counts.copy()
        net.run_epochs(X, Y, hf.opt.HessianFree(preconditioner="kronecker"), 3, 12, **QUIET)
        spent = machine.counts - before
        counts.append([spent[name] for name in ("launches", "graph launches", "uploaded bytes")])
    assert counts[0] == counts[1]


def test_minibatches_that_fit_need_no_plan_for_the_whole_data(monkeypatch):
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 2**21)
    monkeypatch.delattr(Budget, "plan")
    x = np.tile(X, (100, 1))
    assert (
        dense()
        .run_epochs(x, x[:, :2], hf.opt.HessianFree(1, preconditioner=None), 1, 230, **QUIET)
        .train_error
    )


def test_the_default_limit_follows_the_free_memory(use_gpu, monkeypatch):
    x = np.random.default_rng(1).standard_normal((1500, 3))
    whole, net = dense(), dense(use_gpu=use_gpu)
    expected = measured(whole, x, x[:, :2])
    free = 300_000 + backend_of(net).least_overhead() * 3 // 2 * 65 // 64
    monkeypatch.setattr(type(backend_of(net)), "free_bytes", lambda _: free)
    np.testing.assert_allclose(measured(net, x, x[:, :2])[-1], expected[-1])
    assert is_split(net) and not is_split(whole)


def test_free_memory_is_known():
    assert 2**20 < NumpyBackend(np.float32).free_bytes() < 2**50


def test_a_batch_job_has_only_its_own_memory(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\n")
    monkeypatch.setattr(host_memory, "_control_groups", lambda: [tmp_path / "none", tmp_path])
    assert host_memory.free_bytes() == 4000


def test_a_loss_that_couples_examples_is_refused():
    with laid_out(5), pytest.raises(ValueError, match="Centred is not a sum over the examples"):
        dense(loss_type=Centred()).run_epochs(X, Y, None, 1, **QUIET)
    x, net = np.tile(X, (400, 1)), dense(loss_type=Centred(), memory_limit=2**18)
    assert net.error(None, X, Y) == dense(loss_type=Centred()).error(None, X, Y)
    with pytest.raises(ValueError, match="Centred is not a sum over the examples"):
        net.error(None, x, x[:, :2])


def test_a_loss_may_run_the_net_at_other_weights_between_chunks():
    class Peeking(Quartic):
        def batch_loss(self, activities, targets):
            net.forward(X[:1], np.zeros_like(net.W))
            return super().batch_loss(activities, targets)

    x, y = np.tile(X, (100, 1)), np.tile(Y, (100, 1))
    net = dense(loss_type=Peeking(), memory_limit=2**18)
    residuals = net.predict(X) - Y
    assert net.error(None, x, y) == pytest.approx(np.sum(residuals**4 + residuals**2) / len(X))


def test_a_plant_works_if_it_fits_and_is_refused_if_not():
    class Noise(hf.nl.Plant):
        def reset(self, init=None):
            self.inputs = []

        def __call__(self, output):
            self.inputs.append(np.full((len(output), 2), 0.1) + output)
            return self.inputs[-1]

        def get_vecs(self):
            inputs = np.stack(self.inputs, axis=1)
            return inputs, np.ones((*inputs.shape[:2], 1))

    net, plant = recurrent(memory_limit=200_000), Noise()
    plant.shape = [400, 5, 2]
    with pytest.raises(MemoryError, match="plant's rollout cannot be worked in chunks") as caught:
        net.run_epochs(plant, None, hf.opt.HessianFree(3, preconditioner=None), 1, **QUIET)
    net.memory_limit = caught.value.needed
    errors = net.run_epochs(
        plant, None, hf.opt.HessianFree(3, preconditioner=None), 3, **QUIET
    ).train_error
    assert errors[-1] < errors[0]


@pytest.mark.parametrize("limit", [None, 2**20])
def test_a_plant_is_not_run_to_make_a_plan(limit, monkeypatch):
    def calls(**options):
        plant = cart(hf)
        layers = ["linear", "tanh", plant]
        net = hf.RNNet([2, 4, 2], [1], {"coeff": 0.3}, layers=layers, rng=0, **options)
        net.run_epochs(plant, None, hf.opt.HessianFree(2, preconditioner=None), 2, **QUIET)
        return [name for name, _ in plant.calls]

    expected = calls()
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 20_000)
    assert calls(memory_limit=limit) == expected


def test_files_forget_the_limit_and_copies_keep_it():
    net = dense(memory_limit=2**20)
    net.save("net.npz")
    assert hf.load("net.npz").memory_limit is None
    assert hf.load("net.npz", memory_limit=2**21).memory_limit == 2**21
    for twin in (pickle.loads(pickle.dumps(net)), copy.copy(net), copy.deepcopy(net)):
        assert twin.memory_limit == 2**20


def test_a_run_goes_on_exactly_under_another_limit(use_gpu):
    def train(net, epochs):
        optimizer = net.optimizer or hf.opt.HessianFree(preconditioner="kronecker")
        net.run_epochs(X, Y, optimizer, epochs, 12, **QUIET)

    plain, net = dense(use_gpu=use_gpu), dense(use_gpu=use_gpu)
    for each in (plain, net):
        train(each, 2)
    net.memory_limit = 2**25
    for each in (plain, net):
        train(each, 2)
    np.testing.assert_allclose(net.W, plain.W, atol=1e-12)


# Data that stays where it is


@pytest.fixture(params=["memmap", "h5py", "strided"])
def store(request):
    """A function that puts an array in a file, or makes it unfit to use in place."""
    if request.param == "h5py":
        with pytest.importorskip("h5py").File("data.h5", "w") as file:
            yield lambda values: file.create_dataset(str(len(file)), data=values)
    elif request.param == "strided":
        yield np.asfortranarray
    else:
        names = (f"{number}.npy" for number in range(9))
        yield lambda values: (np.save(name := next(names), values), np.load(name, "r"))[1]


@pytest.mark.parametrize("minibatch", [None, 150])
def test_stored_data_trains_like_an_array(store, minibatch, use_gpu):
    x = np.random.default_rng(1).integers(-2, 3, (400, 3)).astype(">i2")
    y = np.sin(x[:, :2]).astype(np.float16)
    whole, net = dense(), dense(use_gpu=use_gpu)
    net.memory_limit = least_limit(net, x, y, hf.opt.HessianFree(2, preconditioner=None)) + 60_000
    for each, data in [(whole, (x, y)), (net, (store(x), store(y)))]:
        each.run_epochs(
            *data, hf.opt.HessianFree(2, preconditioner=None), 2, minibatch, test=data, **QUIET
        )
    np.testing.assert_allclose(net.W, whole.W, atol=1e-9)
    np.testing.assert_allclose(net.predict(data[0]), whole.predict(x), atol=1e-9)
    for each, inputs, targets in [(whole, x, y), (net, *data)]:
        each.cache_minibatch(inputs, targets, [7, 3, 7])
    np.testing.assert_allclose(net.calc_grad(), whole.calc_grad(), atol=1e-9)


@pytest.mark.parametrize("store", ["memmap", "h5py"], indirect=True)
def test_stored_data_is_never_loaded_whole(store, request):
    limit, values = 2**21, np.random.default_rng(0).integers(0, 2, (1100, 2000), np.uint8)
    x, y = store(values), store(np.where(values[:, :200], np.nan, 1))
    with peak_bytes(request, use_gpu=False) as peak:
        net = hf.FFNet([2000, 2, 200], rng=0, loss_type=loss_funcs.BinaryCrossEntropy())
        net.memory_limit = limit
        net.run_epochs(x, y, plain_cg(1), 1, checkpoint="run.npz", **QUIET)
        net.calc_grad()
    assert peak[0] < limit < values.nbytes


def test_stored_data_is_checked(store):
    x = np.tile(X, (400, 1))
    net = dense(last="logistic", loss_type=loss_funcs.BinaryCrossEntropy(), memory_limit=2**18)
    targets = np.zeros((len(x), 2))
    targets[-1] = np.nan, 2
    with pytest.raises(ValueError, match=r"from 0 to 1 for BinaryCrossEntropy, not 2"):
        net.run_epochs(store(x), store(targets))
    x[9000, 1] = np.inf
    with pytest.raises(ValueError, match=r"x\[9000, 1\] is inf"):
        net.predict(store(x))


def test_growing_batches_and_their_average_on_stored_data():
    x = np.random.default_rng(1).standard_normal((5000, 3)).astype(np.float32)
    nets = dense(), dense(memory_limit=2**20)
    for net in nets:
        history = net.run_epochs(
            x, np.sin(x[:, :2]), hf.opt.HessianFree(2, preconditioner=None), 2, "auto", **QUIET
        )
    assert history.minibatch_size[0] < len(x) and is_split(net)
    np.testing.assert_allclose(nets[0].W, net.W, atol=1e-9)


def test_an_average_is_judged_on_a_large_sample_of_an_array_on_the_gpu(gpu):
    x, limit = np.tile(X, (30, 1)), 2**16
    learner = learner_of(dense(use_gpu=True))
    data = learner.format._replace(memory_limit=limit).labelled(gpu.to_gpu(x), x[:, :2], False)
    sample = data.rows(np.arange(0, len(x), 2)).subset()
    assert sample.device_bytes(learner.backend)[1] == 0  # no copy is held on the device
    assert learner.queue_scores(sample, [None])() == pytest.approx(
        [dense().error(None, x[::2], x[::2, :2])]
    )


def test_arrays_on_the_gpu_are_chunked_in_place(gpu):
    with laid_out(5):
        net = dense(use_gpu=True, memory_limit=2**25)
        found = measured(net, gpu.to_gpu(X), Y)
    np.testing.assert_allclose(found[-1], measured(dense(), X, Y)[-1])
    np.testing.assert_allclose(net.predict(gpu.to_gpu(X)), dense().predict(X))
    net.memory_limit = 2**10
    with pytest.raises(MemoryError, match="x would be copied on the GPU"):
        net.predict(gpu.to_gpu(np.tile(X, (9, 1)).astype(np.float32)))


def test_a_part_of_a_larger_batch_keeps_its_scale():
    net = dense()
    expected = measured(net, X, Y)
    with laid_out(5):
        moment = Moment(0, 0, scale=1 / (4 * len(X)))
        part = (
            learner_of(net)
            .engine()
            .objective(learner_of(net).rows, net.loss, None, moment, Precision.FULL)
        )
    assert 4 * part.value() == pytest.approx(expected[0])
    np.testing.assert_allclose(4 * part.gradient(), expected[2])
    assert [piece.place for piece in part.pieces()] == [(0,), (1,), (2,), (3,), (4,)]


def test_ragged_data_is_padded_a_chunk_at_a_time(request):
    x = [np.full((300 if index == 7 else 2, 2), index / 999) for index in range(1000)]
    y, limit = [each[:, 0] for each in x], 2**21
    expected = recurrent(nn.Dense(3, "tanh")).error(None, x, y)  # first, because it may compile
    with peak_bytes(request, use_gpu=False) as peak:
        error = recurrent(nn.Dense(3, "tanh"), memory_limit=limit).error(None, x, y)
    assert error == pytest.approx(expected)
    assert peak[0] < limit


def test_chunks_stream_through_pinned_memory_without_waiting(machine):
    with laid_out(2):
        net = dense(use_gpu=True)
        measured(net, X, Y)
        before = machine.counts.copy()
        net.calc_G(net.W)
    spent = machine.counts - before
    assert spent["pinned bytes"] == X[:22].nbytes + Y[:22].nbytes
    assert spent["synchronizations"] == 1  # for the result
