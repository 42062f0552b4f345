"""A batch in parts, and ranks under DistributedDataParallel, against a batch in one piece."""

import copy
import weakref
from datetime import timedelta
from functools import partial
from itertools import product

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from hessianfree.pytorch import HessianFree
from tests.pytorch.test_combinations import with_automatic_decay
from tests.pytorch.test_optimizer import flat, losses, mlp, normal, parameter

pytestmark = pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS")
SPANS = slice(0, 70), slice(70, 100), slice(100, 300)


def residuals(model, x, y):
    return model(x) - y


def classified(model, x, y):
    return F.cross_entropy(model(x), y.argmax(1), reduction="sum")


def with_backward(model, x, y):
    model.zero_grad()
    (loss := F.mse_loss(model(x), y, reduction="sum")).backward()
    return loss


def unsplit(model, x, y):
    return -(model(x) - y).cos().sum()


def data(device="cpu", rows=300):
    x = normal(device, rows, 3)
    return x, torch.stack([x[:, 0].sin() * x[:, 1], x[:, 2].cos()], 1)


def parts(form, model, x, y, spans=SPANS):
    return [partial(form, model, x[span], y[span]) for span in spans]


@pytest.mark.parametrize("preconditioner", ["auto", None])
@pytest.mark.parametrize("form", [residuals, classified, with_backward])
def test_parts_take_the_steps_of_the_whole(device, form, preconditioner):
    (x, y), model = data(device), mlp(device)
    twin = copy.deepcopy(model)
    one, other = (
        HessianFree(each.parameters(), 5, preconditioner=preconditioner) for each in (model, twin)
    )
    expected = losses(one, 4, partial(form, model, x, y))
    assert losses(other, 4, parts(form, twin, x, y)) == pytest.approx(expected, rel=1e-8)
    torch.testing.assert_close(flat(twin), flat(model), rtol=0, atol=1e-6)
    assert other.last_choice == one.last_choice and expected[-1] < expected[0] / 1.5


@pytest.mark.parametrize(
    ("form", "preconditioner"),
    [
        *((with_backward, name) for name in ("sketch", "diagonal", "kronecker")),
        (unsplit, "exact"),
        (unsplit, "diagonal"),
    ],
)
def test_sampled_curvature_does_as_well_in_parts(device, form, preconditioner):
    (x, y), model = data(device), mlp(device)
    twin = copy.deepcopy(model)
    one, other = (
        HessianFree(each.parameters(), 5, preconditioner=preconditioner) for each in (model, twin)
    )
    first, *_, whole = losses(one, 6, partial(form, model, x, y))
    history = losses(other, 6, parts(form, twin, x, y))
    assert history == sorted(history, reverse=True) and history[0] == pytest.approx(first)
    assert first - history[-1] > 0.8 * (first - whole) > 0


def test_whitened_steps_are_those_of_the_whole(device):
    (x, y), model = data(device), mlp(device)
    twin, halves = copy.deepcopy(model), (slice(0, 150), slice(150, 300))
    one, other = (
        HessianFree(each.parameters(), preconditioner="whitening") for each in (model, twin)
    )
    expected = losses(one, 10, partial(with_backward, model, x, y))
    assert losses(other, 10, parts(with_backward, twin, x, y, halves)) == pytest.approx(expected)
    torch.testing.assert_close(flat(twin), flat(model))


def test_parts_may_have_their_own_losses_and_parameters(device):
    a, b, unused = (parameter(device, [0.0, 0]) for _ in range(3))
    optimizer = HessianFree([a, b, unused])
    own = [lambda out: (out - 1).square().sum(), lambda out: (out - 5).square().sum()]
    for _ in range(12):
        optimizer.step((forward for forward in [lambda: 1 * a, lambda: a + b]), own)
    assert [*a.tolist(), *b.tolist(), *unused.tolist()] == pytest.approx([1, 1, 4, 4, 0, 0])
    with pytest.raises(ValueError, match="3 parts, and 2 losses"):
        optimizer.step([lambda: a] * 3, own)


@pytest.mark.parametrize("preconditioner", ["exact", "sketch", "kronecker", None])
def test_no_two_parts_are_in_memory_together(preconditioner):
    (x, y), model, earlier = data(), mlp("cpu"), []

    class Saved:
        """Lives as long as a graph does."""

    def part(span):
        assert all(kept() is None for other, kept in earlier if other != span)
        output, saved = model(x[span]), Saved()
        output.grad_fn.metadata["saved"] = saved
        earlier.append((span, weakref.ref(saved)))
        return output - y[span]

    optimizer = HessianFree(model.parameters(), 2, preconditioner=preconditioner)
    first, second = losses(optimizer, 2, [partial(part, span) for span in SPANS])
    assert second < first


def test_each_part_has_one_mask_and_advances_buffers_once(device):
    (x, y), model = data(device), mlp(device, nn.BatchNorm1d(6), nn.Dropout(0.3))
    twin, optimizer = copy.deepcopy(model), HessianFree(model.parameters())
    torch.manual_seed(1)
    loss = optimizer.step(parts(residuals, model, x, y))
    after = torch.rand(1, device=device)
    torch.manual_seed(1)
    expected = sum(part().square().sum() / 2 for part in parts(residuals, twin, x, y))
    assert loss.item() == pytest.approx(expected.item()) and after == torch.rand(1, device=device)
    assert optimizer.last_update.loss < loss
    torch.testing.assert_close(list(model.buffers()), list(twin.buffers()))


def test_a_graph_that_goes_stale_later_is_refused(device):
    a, b = parameter(device, [1.0]), parameter(device, [0.0])
    optimizer = HessianFree([a, b])
    losses(optimizer, 3, [lambda: b - 2 * a, lambda: b - 6])
    stale, before = 2 * a, [a.item(), b.item()]
    with pytest.raises(ValueError, match="stale graph"):
        optimizer.step([lambda: b - 6, lambda: b - stale])
    assert [a.item(), b.item()] == before


# Ranks

RANK_CASES = [
    (residuals, "auto", {}),
    (with_backward, "auto", {"find_unused_parameters": True}),
    (classified, None, {}),
    (with_backward, "whitening", {}),
]


def check_rank(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{store}", timedelta(minutes=2), world_size=2, rank=rank
    )
    torch.manual_seed(0)
    x, y = data()
    own = [slice(0, 120), slice(120, 300)][rank]
    for form, preconditioner, options in RANK_CASES:
        alone = mlp("cpu")
        shared = DistributedDataParallel(copy.deepcopy(alone), **options)
        one, other = (
            HessianFree(each.parameters(), 5, preconditioner=preconditioner)
            for each in (alone, shared)
        )
        expected = losses(one, 4, partial(form, alone, x, y))
        assert losses(other, 4, partial(form, shared, x[own], y[own])) == pytest.approx(expected)
        torch.testing.assert_close(flat(shared), flat(alone), rtol=0, atol=1e-6)

    # A number's decay is each rank's own, as a mean loss needs. The automatic one is of their sum.
    for name in "auto", "whitening", "automatic":
        alone = nn.Linear(3, 2).double()
        alone.unused = nn.Parameter(torch.ones(2).double())
        shared = DistributedDataParallel(copy.deepcopy(alone), find_unused_parameters=True)
        one, other = (
            with_automatic_decay(each.parameters(), 6.0)
            if name == "automatic"
            else HessianFree(each.parameters(), preconditioner=name, weight_decay=strength)
            for each, strength in [(alone, 6), (shared, 3)]
        )
        spans = [[slice(0, 100)], [slice(100, 200), slice(200, 300)]][rank]  # one has more parts
        expected = losses(one, 3, partial(residuals, alone, x, y))
        assert losses(other, 3, parts(residuals, shared, x, y, spans)) == pytest.approx(expected)
        assert (shared.module.unused == 1).all()

    # On changing batches of a net with buffers, the ranks choose alike and stay the same.
    model = mlp("cpu", nn.BatchNorm1d(64), sizes=(3, 64, 2), dtype=torch.float32)
    shared = DistributedDataParallel(model)
    torch.manual_seed(1 + rank)
    for preconditioner in "sketch", "diagonal", "kronecker", "whitening", "auto":
        optimizer = HessianFree(shared.parameters(), 3, preconditioner=preconditioner)
        for _ in range(3):
            batch = (each.float() for each in data(rows=40 + 20 * rank))
            optimizer.step(parts(with_backward, shared, *batch, [slice(0, 30), slice(30, None)]))
        distributed.broadcast(first := flat(shared), 0)
        assert torch.equal(first, flat(shared))

    # What fails on one rank fails on both, and they can go on.
    optimizer, before = HessianFree(shared.parameters()), flat(shared)
    x, y = x.float(), y.float()
    with pytest.raises((RuntimeError, ValueError)[rank], match=("another rank", "finite")[rank]):
        optimizer.step(lambda: residuals(shared, x, y) / (1 - rank))
    assert torch.equal(flat(shared), before)

    def fails_after(calls):
        for _ in range(calls):
            shared(x)
        if rank:
            raise OSError("no data")
        return residuals(shared, x, y)

    for name, calls, count in product(["auto", "whitening"], [0, 1], [1, 2]):
        with pytest.raises((RuntimeError, OSError)[rank], match=("another rank", "no data")[rank]):
            HessianFree(shared.parameters(), preconditioner=name).step(
                [partial(fails_after, calls)] * count
            )
    if rank:  # a covariance is one rank's own business
        with pytest.raises(OSError, match="no data"):
            optimizer.covariance(partial(fails_after, 0))
    stray = parameter("cpu", [float(rank)], torch.float32)
    with pytest.raises(ValueError, match="different parameters"):
        HessianFree([*shared.parameters(), stray]).step(lambda: shared(x) + stray)
    assert optimizer.step(lambda: residuals(shared, x, y)) > optimizer.last_update.loss
    stale = model[0].bias.square().sum()
    with pytest.raises((RuntimeError, ValueError)[rank], match=("another rank", "stale")[rank]):
        optimizer.step(lambda: residuals(shared, x, y) + (stale if rank else 0))
    distributed.destroy_process_group()


def test_two_ranks_take_the_steps_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(check_rank, (tmp_path / "store",), 2)
