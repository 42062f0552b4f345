"""What `test_processes.py` runs in each MPI process: ``process_checks.py GROUP [emulated]``."""

import contextlib
import io
import os
import signal
import sys
import time
import tracemalloc
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mpi4py import MPI

import hessianfree as hf
from hessianfree import nn
from hessianfree.cuda.driver import bounded, device, libraries
from hessianfree.objective.memory import budget
from hessianfree.processes import buffers, process_group, taking_part
from hessianfree.saving import checkpoints
from hessianfree.training.held_out import spread_rows
from hessianfree.training.learner import BY_HAND
from tests import emulator
from tests.cases import cart
from tests.internals import backend_of, learner_of

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LAST = RANK == SIZE - 1
HF = hf.opt.HessianFree
GROUPS = defaultdict(list)
#: Where the shards end, as shares of the rows.
UNEQUAL = {1: [1], 2: [0.3, 1], 3: [0.5, 0.6, 1]}[SIZE]
FIRST_EMPTY = [0, 0.4, 1][-SIZE:] if SIZE == 3 else [0, 1][-SIZE:]


def check(*groups):
    def register(function):
        for group in groups:
            GROUPS[group].append(function)
        return function

    return register


def table(rows=60):
    x = np.random.default_rng(0).normal(size=(rows, 3))
    return x, np.stack([np.sin(x[:, 0]) * x[:, 1], np.tanh(x[:, 2])], axis=1)


def sequences():
    """Each shard's longest differs, and the first's are all of one length."""
    rng = np.random.default_rng(1)
    x = [rng.normal(size=(length, 2)) for length in [3] * 10 + [2, 4] + [5, 1, 6, 3] * 2]
    return x, [np.cumsum(each, axis=0)[:, :1] / 3 for each in x]


def ffnet(*middle, kind=hf.FFNet, **options):
    layers = [nn.Input(3), nn.Dense(5, "tanh"), *middle, nn.Dense(2)]
    return kind(layers, **{"rng": 0, "dtype": np.float64} | options)


def rnnet(**options):
    layers = [nn.Input(2), nn.Recurrent(4, "tanh"), nn.Dense(1)]
    return hf.RNNet(layers, **{"rng": 0, "dtype": np.float64} | options)


def shard(data, ends=UNEQUAL):
    start, stop = (round(share * len(data[0])) for share in [0, *ends][RANK : RANK + 2])
    return tuple(part[start:stop] for part in data)


def train(net, data, optimizer=None, epochs=5, comm=WORLD, **options):
    options = {"print_period": None, "target_err": None} | options
    history = net.run_epochs(*data, optimizer or HF(), epochs, comm=comm, **options)
    if comm is WORLD:
        assert_same(net.W.tobytes(), net.best_W.tobytes(), vars(history) | {"seconds": None})
    return history


def assert_same(*values):
    assert all(other == values for other in WORLD.allgather(values))


def assert_as_in_one_process(new_net, data, new_optimizer, ends=UNEQUAL, **options):
    """Return the largest difference in a weight. Every rank but 0 starts from other weights."""
    alone, net = new_net(), new_net(rng=RANK)
    start, test = alone.W.copy(), options.pop("test", None)
    expected = train(alone, data, new_optimizer(), comm=None, test=test, **options)
    test = test and shard(test, FIRST_EMPTY)
    history = train(net, shard(data, ends), new_optimizer(), test=test, **options)
    assert abs(alone.W - start).max() > 1e-2
    np.testing.assert_allclose(net.W, alone.W, rtol=0, atol=1e-8)
    np.testing.assert_allclose(history.train_error, expected.train_error, rtol=1e-7)
    np.testing.assert_allclose(history.test_error, expected.test_error, rtol=1e-7)
    return abs(net.W - alone.W).max()


def report(line):
    if RANK == 0:
        print(line)


# Agreement


def full_batches(**device):
    return max(
        assert_as_in_one_process(
            lambda new_net=new_net, **options: new_net(**device, **options),
            data,
            lambda name=name: HF(8, preconditioner=name, weight_decay=1e-3),
        )
        for new_net, data in [(ffnet, table()), (rnnet, sequences())]
        for name in (None, "exact")
    )


@check("agreement")
def five_updates_are_those_of_one_process():
    report(f"{SIZE} processes differ from a run without comm by {full_batches():.1e}")


@check("agreement")
def the_rows_that_are_held_out_are_those_of_one_process():
    data, held = table(4000), spread_rows(4000, 250)
    for ends in (UNEQUAL, FIRST_EMPTY):
        net, optimizer = ffnet(rng=RANK), HF(weight_decay="auto", preconditioner="kronecker")
        history = train(net, shard(data, ends), optimizer, 3, minibatch_size=750, max_time=99)
        expected = net.error(net.W, *(part[held] for part in data))
        assert history.held_out_error[-1] == pytest.approx(expected)

    # Whatever those rows hold, the first epoch is the same.
    spoilt, weights = data[1].copy(), []
    spoilt[held] = spoilt[held[::-1]]
    for targets in (data[1], spoilt):
        net, optimizer = ffnet(), HF(weight_decay="auto", preconditioner="kronecker")
        net.W = ffnet().W / 2
        train(net, shard((data[0], targets)), optimizer, 1, minibatch_size=750)
        weights.append(net.W)
    np.testing.assert_allclose(*weights, rtol=0, atol=1e-9)


@check("agreement")
def whitened_steps_are_those_of_one_process():
    def wide(**options):
        return ffnet(nn.Dense(60, "tanh"), nn.Dense(60, "tanh"), **options)

    # Batches are dealt by shard, so they are the same only if one process has all the rows.
    data = table(4000)
    assert_as_in_one_process(wide, data, HF, [0] * (SIZE - 1) + [1], epochs=3)
    expected = train(wide(), data, epochs=4, comm=None)
    history = train(wide(rng=RANK), shard(data), epochs=4)
    assert history.preconditioner == ["whitening"] * 4
    assert history.train_error[-1] == pytest.approx(expected.train_error[-1], rel=0.5)


@check("agreement")
def the_automatic_decay_is_that_of_one_process():
    x, y = table(40)
    data = x, y + np.random.default_rng(1).normal(size=y.shape)
    expected = train(ffnet(), data, epochs=24, comm=None).weight_decay
    assert train(ffnet(), shard(data, FIRST_EMPTY), epochs=24).weight_decay == expected
    assert expected[-1]


@check("agreement")
def also_with_an_empty_shard_a_test_and_other_optimizers():
    test = tuple(part[::-1] * 1.1 for part in table(20))
    for optimizer in (
        lambda: hf.opt.SGD(0.1, plotting=True),
        lambda: HF(5, preconditioner="diagonal"),
        lambda: HF(5, preconditioner=np.diag(np.linspace(1, 2, 32))),
        lambda: HF(preconditioner="exact"),
    ):
        assert_as_in_one_process(ffnet, table(), optimizer, FIRST_EMPTY, test=test)
    truncated = lambda **options: rnnet(truncation=(2, 4), **options)  # noqa: E731
    assert_as_in_one_process(
        truncated, sequences(), lambda: HF(5, preconditioner=None), FIRST_EMPTY
    )


@check("agreement")
def a_curvature_batch_is_a_mean_over_so_many_rows():
    net, v = hf.FFNet([1, 1], layers="linear", dtype=np.float64), np.array([0.0, 1])
    with taking_part(net, WORLD) as processes:
        feed = processes.training_data(
            *shard((np.ones(100), np.ones(100))), learner_of(net).checked_data
        )
        feed.select(np.arange(100), False, BY_HAND)
        for count in 1, 7, 60, 99:
            part, product = feed.objective(BY_HAND).part(count, seed=count), np.zeros(2)
            part.curvature(hf.backend.Precision.FULL).apply(v, product)
            assert part.count == count and product == pytest.approx([1, 1])


@check("agreement")
def the_product_is_the_mean_over_all_rows():
    net, x = hf.FFNet([1, 3], layers="linear", dtype=np.float64), np.array([1.0, 2, 3])
    with taking_part(net, WORLD) as processes:
        feed = processes.training_data(*shard((x, np.zeros((3, 3)))), learner_of(net).checked_data)
        feed.select(np.arange(3), False, BY_HAND)
        v, product = np.eye(6)[0], np.zeros(6)
        feed.objective(BY_HAND).curvature(hf.backend.Precision.FULL).apply(v, product)
    assert product[0] == pytest.approx(14 / 3)


# Chunks


def least_limit(net, data, optimizer, **options):
    """The limit that the last rank's error names, which all the processes raise."""
    net.memory_limit = 1 if LAST else None
    return fails(MemoryError, "memory_limit is .* needs", net, data, optimizer, **options).needed


def chunks_agree(**device):
    """Only the last rank has a limit, which leaves it room for a few rows."""
    for new_net, data, settings, batch in [
        (ffnet, table(200), {"preconditioner": None}, None),
        (ffnet, table(200), {"preconditioner": "exact"}, None),
        (ffnet, table(200), {"preconditioner": "exact", "curvature_batch": 150}, None),
        (ffnet, table(200), {"preconditioner": "diagonal", "curvature_batch": 9}, 130),
        (rnnet, [part * 3 for part in sequences()], {"curvature_batch": 25}, None),
    ][:: 2 if device else 1]:
        whole, net, own = new_net(), new_net(**device), shard(data, FIRST_EMPTY)
        limit = (
            least_limit(
                net, own, HF(3, **{"preconditioner": None} | settings), minibatch_size=batch
            )
            + 10_000
        )
        net.memory_limit = limit if LAST else None
        for each in whole, net:
            train(each, own, HF(3, **{"preconditioner": None} | settings), 2, minibatch_size=batch)
        assert not LAST or learner_of(net)._device.engine.holdings.plan.layout is not None
        np.testing.assert_allclose(net.W, whole.W, rtol=0, atol=1e-8)


@check("chunks")
def a_process_in_chunks_agrees_with_one_that_is_not():
    chunks_agree()


@check("chunks")
def sampled_factors_converge_alike_in_chunks():
    data, gains = shard(table(1200)), []
    for limit in None, 150_000:
        net, optimizer = ffnet(memory_limit=limit), HF(preconditioner="kronecker")
        errors = train(net, data, optimizer, 8).train_error
        gains.append(np.log(ffnet().error(None, *table(1200)) / errors[-1]))
    assert not LAST or learner_of(net).own_objective().is_split
    assert gains[0] > 2 and gains[1] == pytest.approx(gains[0], rel=0.25)


@check("chunks")
def a_shard_on_disk_is_padded_and_hashed_in_place():
    values = np.random.default_rng(RANK).integers(0, 2, (600, 4 + RANK, 500), np.uint8)
    np.save(f"shard{RANK}.npy", values)
    data, limit = (np.load(f"shard{RANK}.npy", "r"), values[..., :1]), 2**21
    layers = [nn.Input(500), nn.Dense(1)]
    whole, net = (
        hf.RNNet(layers, rng=0, dtype=np.float64, memory_limit=each) for each in (None, limit)
    )
    train(whole, data, HF(2, preconditioner=None), 1, checkpoint="whole.npz")
    tracemalloc.start()
    train(net, data, HF(2, preconditioner=None), 1, checkpoint="bounded.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < limit
    np.testing.assert_allclose(net.W, whole.W, rtol=0, atol=1e-8)


# Training


@check("training")
def sampled_methods_converge_alike():
    for new_net, data, settings, batch in [
        (ffnet, table(600), {"preconditioner": "kronecker"}, None),
        (ffnet, table(600), {"preconditioner": "kronecker"}, 130),
        (ffnet, table(600), {"CG_iter": 8, "curvature_batch": 200}, None),
        (ffnet, table(600), {"preconditioner": "exact", "curvature_batch": 200}, 400),
        (rnnet, sequences(), {"preconditioner": "kronecker"}, None),
    ]:
        start = new_net().error(None, *data)
        alone = train(new_net(), data, HF(**settings), 10, None, minibatch_size=batch)
        history = train(new_net(), shard(data), HF(**settings), 10, minibatch_size=batch)
        gain, expected = (np.log(start / each.train_error[-1]) for each in (history, alone))
        assert expected > 2 and gain == pytest.approx(expected, rel=0.25), (settings, batch)


@check("training")
def an_epoch_sees_each_row_once_in_batches_of_the_total_size():
    seen = []

    class Watched(hf.loss_funcs.SquaredError):
        def d_loss(self, activities, targets):
            seen.append(targets[:, 0].tolist())
            return super().d_loss(activities, targets)

    x = table(100)[0]
    for size in 2, 48:  # in the first, some rank always has none
        net, seen[:] = ffnet(loss_type=Watched()), []
        start, y = net.W.copy(), np.arange(200.0).reshape(100, 2)
        history = train(net, shard((x, y)), hf.opt.SGD(1e-9), 1, minibatch_size=size)
        assert history.minibatch_size == [size] and len(seen) == -(-100 // size)
        assert {row for batch in seen for row in batch} == set(shard((x, y))[1][:, 0])
    assert len(seen[0]) == pytest.approx(0.48 * len(shard((x, y))[0]), abs=1)

    # To first order, the steps of 50 batches add up to 50 times the gradient of all the rows.
    net = ffnet()
    net.cache_minibatch(x, y)
    gradient = net.calc_grad()
    train(net, shard((x, y)), hf.opt.SGD(1e-9), 1, minibatch_size=2)
    np.testing.assert_allclose((start - net.W) / 50e-9, gradient, rtol=1e-3, atol=1e-2)


@check("training")
def automatic_batches_and_averaging():
    data, options = table(7500), {"epochs": 12, "minibatch_size": "auto", "restore_best": True}
    for new_optimizer in lambda: HF(preconditioner="kronecker"), lambda: hf.opt.SGD(1):
        alone, net = train(ffnet(), data, new_optimizer(), comm=None, **options), ffnet()
        history = train(net, shard(data, FIRST_EMPTY), new_optimizer(), **options)
        size = 2500 if history.held_out_error[0] is None else 2417  # beside 249 held-out rows
        assert history.minibatch_size == alone.minibatch_size == [size] * 12
        assert net.error(None, *data) == pytest.approx(min(history.train_error))
        assert history.train_error[-1] == pytest.approx(alone.train_error[-1], rel=0.3)
    assert any(history.averaged)  # that rate overshoots


@check("training")
def other_layers_losses_and_masks():
    rng, options = np.random.default_rng(2), {"dtype": np.float64, "rng": 0}
    images = rng.normal(size=(20, 1, 6, 6)), np.eye(3)[rng.integers(3, size=20)]

    def classifier(**more):
        layers = [nn.Input((1, 6, 6)), nn.Conv(2, 3, activation="tanh"), nn.Dense(3, "softmax")]
        net = hf.FFNet(layers, loss_type=hf.loss_funcs.CrossEntropy(), **options | more)
        net.mask = [0, 5]
        return net

    def both_ways(**more):
        layers = [nn.Input(2), nn.LSTM(2, bidirectional=True), nn.Dense(1)]
        losses = [hf.loss_funcs.SquaredError(), hf.loss_funcs.SparseL2(0.01)]
        return hf.RNNet(layers, loss_type=losses, **options | more)

    wrong = {"test_err": hf.loss_funcs.ClassificationError()}
    for new_net, data, more in (classifier, images, wrong), (both_ways, sequences(), {}):
        assert_as_in_one_process(
            new_net, data, lambda: HF(3, preconditioner=None), FIRST_EMPTY, epochs=2, **more
        )
        for name in "kronecker", "exact":
            history = train(new_net(), shard(data, FIRST_EMPTY), HF(preconditioner=name), 2)
            assert history.train_error[-1] < new_net().error(None, *data)


@check("training")
def each_rank_has_its_own_masks():
    masks = []

    class Watched(hf.loss_funcs.SquaredError):
        def d_loss(self, activities, targets):
            masks.append((activities[2] == 0).tobytes())
            return super().d_loss(activities, targets)

    train(ffnet(nn.Dropout(0.5), loss_type=Watched()), table(), hf.opt.SGD(0.1), 2)
    assert len({mask for each in WORLD.allgather(masks) for mask in each}) == 2 * SIZE


@check("training")
def users_code_works():
    class Quartic(hf.loss_funcs.LossFunction):
        @hf.loss_funcs.output_loss
        def loss(self, output, targets):
            return ((output - targets) ** 4).sum(axis=-1)

        @hf.loss_funcs.output_loss
        def d_loss(self, output, targets):
            return 4 * (output - targets) ** 3

        @hf.loss_funcs.output_loss
        def d2_loss(self, output, targets):
            return 12 * (output - targets) ** 2

    class Forwarded(hf.FFNet):
        def forward(self, inputs, params=None, deriv=False):
            return super().forward(inputs, params, deriv)

    for options in {"loss_type": Quartic()}, {"kind": Forwarded}, {"debug": True}:
        new_net = lambda options=options, **more: ffnet(**options, **more)  # noqa: E731
        assert_as_in_one_process(
            new_net, table(), lambda: HF(4, preconditioner=None), FIRST_EMPTY, epochs=2
        )

    plant = cart(hf, batch=2 + RANK)
    net = hf.RNNet([2, 4, 2], [1], {"coeff": 0.3}, layers=["linear", "tanh", plant], rng=0)
    start = WORLD.allreduce(net.error(inputs=plant) * plant.shape[0]) / 9
    history = train(net, (plant, None), HF(5, preconditioner=None), 3, minibatch_size=5)
    end = WORLD.allreduce(net.error(inputs=plant) * plant.shape[0]) / 9
    assert history.train_error[-1] == pytest.approx(end, rel=1e-5) and end < start

    starts, weights = np.random.default_rng(0).uniform(-1, 1, (3 * WORLD.size, 2)), []
    for comm, own in (None, starts), (WORLD, starts[3 * RANK :][:3]):
        net = hf.FFNet([2, 3, 1], ["linear", "tanh", "linear"], rng=0, dtype=np.float64)
        plant = hf.StepPlant(lambda x, u: x + 0.2 * np.hstack([x[:, 1:], u]), own, 10, effort=0.1)
        net.run_epochs(plant, None, max_epochs=2, print_period=None, comm=comm)
        weights.append(net.W)
    np.testing.assert_allclose(*weights, atol=1e-6)


@check("training")
def one_rank_decides_for_all():
    data = shard(table())
    stop = (lambda net, history: len(history.seconds) == 2) if LAST else None
    history = train(ffnet(), data, callback=stop)
    assert history.stop_reason == "callback" and len(history.seconds) == 2
    history = train(ffnet(), data, minibatch_size=10, max_time=0 if LAST else None)
    assert history.stop_reason == "max_time" and len(history.seconds) == 1
    assert train(ffnet(), data, epochs=50, target_err=0.05).stop_reason == "target_err"

    def meddle(net, history):
        net.W[0], net.optimizer.damping = 7 + RANK, 1 + RANK
        assert net.error(None, *data) > 0

    net = ffnet()
    train(net, data, callback=meddle, epochs=2)
    assert (net.W[0], net.optimizer.damping) == (7, 1)


@check("training")
def different_starts_and_different_rounding_do_not_split_the_weights():
    data, net, optimizer = shard(table()), ffnet(), HF(preconditioner="kronecker")
    train(net, data, optimizer, 1 + RANK, comm=None)
    train(net, data, optimizer)
    assert_same(optimizer.damping)

    seen = []

    def rounds_otherwise(residual):
        seen.append(net.W.tobytes())
        return residual * np.linspace(1, 1 + 1e-9 * RANK, residual.size)

    train(net, data, HF(3, preconditioner=rounds_otherwise), 1, minibatch_size=20)
    assert len(set(seen)) == 3
    assert_same(seen)


@check("training")
def only_rank_0_prints_and_writes():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        files = {"file_output": f"out{RANK}", "checkpoint": f"out{RANK}.npz", "plotting": True}
        train(ffnet(), shard(table()), print_period=1, **files)
    assert len(printed.getvalue().splitlines()) == (0 if RANK else 6)
    written = sorted(path.name for path in Path().glob("out*"))
    assert written == ["out0.npz", "out0_plots.pkl", "out0_weights.npy"]


@check("training")
def a_checkpoint_resumes_in_any_number_of_processes():
    data, unbroken, net = table(), ffnet(), ffnet()
    expected = train(unbroken, data, HF(5, preconditioner=None), 8, comm=None)
    if RANK == 0:
        train(ffnet(), data, HF(5, preconditioner=None), 2, comm=None, checkpoint="run.npz")
    train(ffnet(), shard(data), HF(5, preconditioner=None), 4, checkpoint="run.npz")
    pair = WORLD.Split(RANK // 2)
    if RANK < 2:  # the same rows, in another order
        train(
            ffnet(),
            [part[RANK::2] for part in data],
            HF(5, preconditioner=None),
            6,
            pair,
            checkpoint="run.npz",
        )
    history = train(
        net, shard(data, FIRST_EMPTY), HF(5, preconditioner=None), 8, checkpoint="run.npz"
    )
    np.testing.assert_allclose(net.W, unbroken.W, rtol=0, atol=1e-8)
    np.testing.assert_allclose(history.train_error, expected.train_error, rtol=1e-7)
    if RANK == 0:
        train(
            ffnet(),
            [part[::-1] for part in data],
            HF(5, preconditioner=None),
            9,
            comm=None,
            checkpoint="run.npz",
        )


@check("training")
def the_checkpoint_of_other_rows_is_refused_in_all():
    x, y = table()
    train(ffnet(), shard((x, y)), checkpoint="rows.npz")
    net, before = ffnet(rng=RANK), Path("rows.npz").read_bytes()
    for other in [(x, np.roll(y, 1, axis=0)), (x, y[:, ::-1]), table(61)]:
        fails(ValueError, "training data differs", net, shard(other), checkpoint="rows.npz")
    assert Path("rows.npz").read_bytes() == before and (net.W == ffnet(rng=RANK).W).all()

    train(rnnet(), shard(sequences()), checkpoint="ragged.npz")
    if RANK == 0:
        assert train(rnnet(), sequences(), epochs=0, comm=None, checkpoint="ragged.npz").seconds


@check("training")
def calls_with_a_test_add_up_and_leave_the_best_weights():
    x, y = table()
    test, alone, net = (x, y / 3), ffnet(), ffnet(rng=RANK)
    expected = train(alone, (x, y), epochs=6, comm=None, test=test)
    assert expected.restored_epoch < 3
    optimizer, options = HF(), {"test": shard(test, FIRST_EMPTY)}
    errors = [train(net, shard((x, y)), optimizer, 1, **options).test_error[0] for _ in range(6)]
    np.testing.assert_allclose(errors, expected.test_error, rtol=1e-6)
    train(ffnet(), shard((x, y)), epochs=6, checkpoint="best.npz", **options)
    np.testing.assert_allclose([net.W, hf.load("best.npz").W], [alone.W] * 2, rtol=0, atol=1e-8)


@check("training")
def ctrl_c_in_one_rank_saves_and_stops_all_in_the_middle_of_an_epoch():
    def run(net, name, at=None):
        calls = iter(range(10**6))

        def identity(residual):
            if next(calls) == at and LAST:
                os.kill(os.getpid(), signal.SIGINT)
            return residual

        optimizer = HF(3, preconditioner=identity)
        train(net, shard(table()), optimizer, 3, minibatch_size=15, checkpoint=name)
        return net.W

    with pytest.raises(KeyboardInterrupt):
        run(ffnet(), "cut.npz", at=21)
    assert hf.support.archive.read("cut.npz")["run"]["updater"]["counts"] == [15, 15]
    np.testing.assert_array_equal(run(ffnet(), "cut.npz"), run(ffnet(), "whole.npz"))


# Failures


def fails(kind, match, net=None, data=None, optimizer=None, **options):
    """Every process must raise that error, and they must be able to go on together."""
    with pytest.raises(kind, match=match) as caught:
        train(net or ffnet(), shard(table()) if data is None else data, optimizer, **options)
    assert WORLD.allreduce(1) == SIZE
    return caught.value


@check("failures")
def bad_data_in_one_rank():
    x, y = shard(table())
    error = fails(ValueError, r"inputs.*\[0, 0\]", data=(x * np.nan if LAST else x, y))
    assert LAST or f"rank {SIZE - 1}" in error.__notes__[0]
    fails(ValueError, "as many rows", data=(x, y[1:] if RANK == 1 else y))
    fails(ValueError, "at least one row", data=(x[:0] if LAST else x, y))
    fails(ValueError, "test inputs", test=(x[:, :2] if LAST else x, y))
    fails(ValueError, "none has any", data=(x[:0], y[:0]))
    fails(ValueError, "none has any", test=([], []))
    fails(ValueError, "column 0 of targets", data=(x, y * 1e200 if LAST else y))
    fails(ValueError, "plant", rnnet(), (cart(hf), None) if LAST else shard(sequences()))


@check("failures")
def targets_are_judged_in_all_processes_together():
    x, y = shard(table())
    fails(ValueError, "targets are all NaN", data=(x, y * np.nan))
    fails(ValueError, "test targets are all NaN", test=(x, y * np.nan))
    fails(ValueError, "cannot fit", hf.FFNet([3, 2]), (x, y if LAST else y * np.nan))
    train(ffnet(), (x, y if LAST else y * np.nan), epochs=1)


@check("failures")
def all_processes_get_the_same_names_of_columns():
    x, y = shard(table())
    named, net = pd.DataFrame(x, columns=list("abc")), ffnet()
    mixed = named[list("cab")] if LAST else named
    fails(ValueError, "same columns", net, (mixed, y))
    fails(ValueError, "same columns", net, (x if LAST else named, y), test=(mixed, y))
    assert net.input_columns is None
    train(net, (None, None) if LAST else (named, y), epochs=1)
    assert net.input_columns == ("a", "b", "c")
    errors = train(net, (mixed, y), epochs=1, test=(x, y))
    assert errors.test_error == pytest.approx(errors.train_error)


@check("failures")
def bad_or_unlike_arguments():
    def odd(value, usual=None):
        return value if LAST else usual

    fails(TypeError, "callback", callback=odd(3))
    fails(ValueError, "minibatch_size", minibatch_size=odd(-1))
    fails(FileNotFoundError, "checkpoint", checkpoint="no/such.npz")
    fails(ValueError, "rank 0 writes", checkpoint=odd("odd.npz"))
    fails(ValueError, "same layers", ffnet(*odd([nn.Dense(4)], [])))
    fails(ValueError, "same dtype", ffnet(dtype=odd(np.float32, np.float64)))
    fails(ValueError, "same optimizer", optimizer=odd(hf.opt.SGD()))
    fails(ValueError, "same weight_decay", optimizer=odd(HF(weight_decay=0.1)))
    fails(ValueError, "same max_epochs, but rank 0 has 5 and rank 2 has 6", epochs=odd(6, 5))
    fails(ValueError, "same minibatch_size", minibatch_size=odd("auto"))
    fails(ValueError, "same mask", callback=lambda net, _: setattr(net, "mask", odd([0])))
    fails(TypeError, "communicator", comm=SIZE)
    unlike = HF(preconditioner=lambda r: r * odd(0, 1))
    with warnings.catch_warnings(action="ignore"):
        fails(RuntimeError, "out of step", optimizer=unlike)


@check("failures")
def code_that_sees_only_one_shard_is_refused():
    class Decayed(hf.FFNet):
        def calc_grad(self):
            return super().calc_grad() + self.W

    class Own(hf.opt.Optimizer):
        def compute_update(self, printing=False):
            return -self.net.calc_grad()

    fails(TypeError, "Decayed has its own calc_grad", ffnet(kind=Decayed))
    fails(TypeError, "Own has its own compute_update", optimizer=Own())


@check("failures")
def an_error_anywhere_in_an_update_ends_all_and_spares_the_checkpoint():
    class Brittle(hf.loss_funcs.SquaredError):
        calls, breaks_at = 0, None

        def _count(self):
            Brittle.calls += 1
            if Brittle.calls == Brittle.breaks_at:
                raise ZeroDivisionError("brittle")

        def loss(self, *arguments):
            return self._count() or super().loss(*arguments)

        def d_loss(self, *arguments):
            return self._count() or super().d_loss(*arguments)

        def d2_loss(self, *arguments):
            return self._count() or super().d2_loss(*arguments)

    def options(name):
        return {"optimizer": HF(preconditioner="kronecker"), "checkpoint": name, "epochs": 4}

    unbroken = ffnet(loss_type=Brittle())
    train(unbroken, shard(table()), **options("unbroken.npz"))
    total = WORLD.bcast(Brittle.calls)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "WORK_PER_SAVE", 0)
        for call in range(total - 9, total + 1):  # all of an epoch, and the very last
            net, name = ffnet(loss_type=Brittle()), f"brittle{call}.npz"
            Brittle.calls, Brittle.breaks_at = 0, call if call % SIZE == RANK else None
            fails(ZeroDivisionError, "brittle", net, **options(name))
            assert_same(net.W.tobytes())
            assert hf.support.archive.read(name)["run"]["epochs"] in (2, 3)
            train(net, shard(table()), **options(name))
            np.testing.assert_array_equal(net.W, unbroken.W)


@check("failures")
def errors_of_any_kind_in_a_callback():
    class Unpicklable(LookupError):
        pass

    for error, kind in [
        (Unpicklable("odd"), LookupError),
        (SystemExit("odd"), SystemExit),
        (OverflowError("odd"), OverflowError),
    ]:

        def callback(net, history, error=error):
            if RANK == 1:
                raise error

        fails(kind, "odd", callback=callback)


@check("failures")
def a_signal_handler_that_raises_while_its_rank_waits():
    def dawdle(net, history):
        if RANK == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
        time.sleep(0.2 * LAST)

    def ring(*_):
        raise TimeoutError("rung")

    signal.signal(signal.SIGALRM, ring)
    fails(TimeoutError, "rung", callback=dawdle, epochs=50)


@check("failures")
def divergence_leaves_the_last_finite_weights():
    net = ffnet()
    fails(OverflowError, "diverged", net, optimizer=hf.opt.SGD(1e6), epochs=200)
    assert np.isfinite(net.error(None, *table()))
    assert_same(net.W.tobytes())


# The GPU


@check("gpu")
def the_gpu_is_that_of_the_local_rank():
    ffnet(use_gpu=True)
    driver = libraries.cuda().driver
    own = driver.Device(RANK % driver.Device.count())
    assert device.current_device().context.get_device().pci_bus_id() == own.pci_bus_id()
    if "emulated" in sys.argv:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(driver.Device, "pci_bus_id", lambda card: "the same")
            with pytest.warns(match="idle") if RANK == 0 else contextlib.nullcontext():
                train(ffnet(use_gpu=True), shard(table()), epochs=1)


def long_messages_arrive(backend):
    """On a communicator whose counts end at 100, as real ones do at 2³¹ - 1."""

    class Short(MPI.Intracomm):
        def Dup(self):
            return Short(WORLD.Dup())

        def Allreduce(self, source, out, *rest):
            assert MPI.buffer(out).nbytes <= 8 * 100
            super().Allreduce(source, out, *rest)

        def Bcast(self, out, root):
            assert MPI.buffer(out).nbytes <= 8 * 100
            super().Bcast(out, root)

        def bcast(self, value, root):
            assert len(value) <= 100
            return super().bcast(value, root)

    values = np.arange(250.0).reshape(10, 25)
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.closing(process_group.ProcessGroup(Short(WORLD))) as all_,
    ):
        patch.setattr(buffers, "PIECE", 100)
        patch.setattr(process_group, "PIECE", 100)
        array = backend.to_device(values * (RANK == 0))
        all_.spread(backend, array)
        all_.all_reduce(backend, array)
        np.testing.assert_array_equal(backend.download(array), SIZE * values)
        for length in range(150, 250):  # one of these pickles fills its last piece
            assert all_.tell("x" * length * LAST, root=SIZE - 1) == "x" * length


@check("agreement")
def long_messages_go_in_pieces():
    long_messages_arrive(backend_of(ffnet()))


@check("gpu")
def long_messages_from_the_gpu_go_in_pieces():
    for switch in ways_to_mpi():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HESSIANFREE_CUDA_AWARE_MPI", switch)
            long_messages_arrive(backend_of(ffnet(use_gpu=True)))


def ways_to_mpi():
    # The emulator's device memory is the host's, so any MPI can read it.
    return ["0", "1"] if "emulated" in sys.argv or buffers.is_cuda_aware() else ["0"]


@check("gpu")
def five_updates_on_the_gpu_are_those_of_one_process():
    way = "device buffers" if buffers.is_cuda_aware() else "pinned memory"
    found = f"{full_batches(use_gpu=True):.1e}"
    report(f"{SIZE} ranks on the {device.current_device().name}, by {way}, differ by {found}")


@check("gpu")
def both_ways_to_mpi_give_what_the_cpu_gives():
    def weights(use_gpu):
        net, optimizer = ffnet(use_gpu=use_gpu), HF(preconditioner="kronecker", curvature_batch=20)
        train(net, shard(table(), FIRST_EMPTY), optimizer, 2, minibatch_size=30)
        train(net, shard(table()), HF(3, preconditioner="diagonal"), 2)
        return net.W

    expected = weights(use_gpu=False)
    for switch in ways_to_mpi():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HESSIANFREE_CUDA_AWARE_MPI", switch)
            np.testing.assert_allclose(weights(use_gpu=True), expected, rtol=0, atol=1e-8)
    fails(ValueError, "same use_gpu", ffnet(use_gpu=LAST))
    fails(ZeroDivisionError, "zero", ffnet(use_gpu=True), callback=lambda *_: 1 / RANK < 0)


@check("gpu")
def chunks_on_the_gpu_keep_to_the_limit_that_the_error_names():
    chunks_agree(use_gpu=True)  # the pool would refuse to pass it
    if "emulated" not in sys.argv:
        return
    # Here the vectors of the sums and the packed copy of a factor are much of the memory.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(emulator.machine, "computes", False)
        patch.setattr(budget, "_PARTS", 128)  # little slack
        patch.setattr(bounded, "_STREAMS_SHARE", 256)
        for name, batch in ("exact", None), ("kronecker", 101):
            net = ffnet(nn.Dense(41, "tanh"), use_gpu=True)
            data, optimizer = shard(table(200)), HF(preconditioner=name, curvature_batch=51)
            net.memory_limit = least_limit(net, data, optimizer, minibatch_size=batch)
            train(net, data, optimizer, 2, minibatch_size=batch)


@check("gpu")
def one_iteration_on_tensor_cores():
    def errors(precision):
        optimizer = HF(1, preconditioner="kronecker", precision=precision)
        return train(
            ffnet(dtype=np.float32, use_gpu=True), shard(table()), optimizer, 3
        ).train_error

    np.testing.assert_allclose(errors("bf16"), errors("full"), rtol=0.1)


@check("gpu")
def a_large_float32_net_trains_on_tensor_cores():
    rows, width = (60, 5) if "emulated" in sys.argv else (20_000, 256)
    data, errors = table(rows), []
    for comm, part in (None, data), (WORLD, shard(data)):
        net = ffnet(
            nn.Dense(width, "tanh"), nn.Dense(width, "tanh"), dtype=np.float32, use_gpu=True
        )
        optimizer = HF(preconditioner="kronecker", precision="tf32")
        start = net.error(None, *data)
        history = train(net, part, optimizer, 3, comm, minibatch_size=rows // 2)
        errors.append(history.train_error[-1])
    assert np.log(start / errors[1]) == pytest.approx(np.log(start / errors[0]), rel=0.3)


if __name__ == "__main__":
    warnings.simplefilter("error")
    if "emulated" in sys.argv:
        emulator.install()
        emulator.machine.cards = 2
        libraries.find_nvcc = lambda: "nvcc"
    for each in GROUPS[sys.argv[1]]:
        started = time.perf_counter()
        each()
        WORLD.Barrier()
        report(f"passed {each.__name__} in {time.perf_counter() - started:.1f} s")
