"""What holds for every architecture, on seeded random ones."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import hessianfree as hf
from hessianfree import loss_funcs, nl
from tests import cases
from tests.oracles.torch_oracle import oracle

PLAIN = ["tanh", "linear", "logistic", "relu", "gaussian", "softlif", "softmax"]
MAKERS = {
    "capped": lambda: nl.ReLU(0.7),
    "sine": lambda: cases.sine(hf),
    "running sum": lambda: cases.running_sum(hf),
}
STATEFUL = {
    "continuous": lambda: nl.Continuous("tanh", 2.5),
    "continuous softmax": lambda: nl.Continuous("softmax", 1.5),
    "smoother": lambda: cases.smoother(hf),
    "mixer": lambda: cases.mixer(hf),
}
LOSSES = {
    "squares": loss_funcs.SquaredError,
    "cross-entropy": loss_funcs.CrossEntropy,
    "binary": loss_funcs.BinaryCrossEntropy,
    "log cosh": lambda: cases.log_cosh(hf),
}
PENALTIES = {
    "L1": lambda layer: loss_funcs.SparseL1(0.1, [layer], 0.2),
    "L2": lambda layer: loss_funcs.SparseL2(0.3, [layer], 0.1),
    "structural": lambda layer: loss_funcs.StructuralDamping(0.2, [layer]),
}


class Problem(NamedTuple):
    """A net and its data, as plain values that a failure can print."""

    shape: list
    layers: list
    conns: dict
    loss: str
    penalties: list
    #: The rows, and for an RNNet the steps.
    lead: tuple
    recurrence: dict
    missing: float
    seed: int
    trainable: bool

    def build(self, **options):
        """The net, with its batch cached, and the data."""
        makers, rng = MAKERS | STATEFUL, np.random.default_rng(self.seed)
        net = (hf.RNNet if self.recurrence else hf.FFNet)(
            self.shape,
            layers=[makers[name]() if name in makers else name for name in self.layers],
            conns=self.conns,
            loss_type=[LOSSES[self.loss](), *(PENALTIES[x](at) for x, at in self.penalties)],
            rng=self.seed,
            **{"dtype": np.float64} | self.recurrence | options,
        )
        # Biases too, so that no unit sits on a kink.
        net.W = rng.standard_normal(net.W.size) / np.sqrt(1 + max(self.shape))
        inputs = rng.standard_normal((*self.lead, self.shape[0]))
        targets = rng.random((*self.lead, self.shape[-1]))
        if self.trainable:  # the outputs at other weights are within reach
            targets = net.forward(inputs, rng.permutation(net.W))[-1]
        is_missing = rng.random(targets.shape) < self.missing
        is_missing.flat[-1] = False
        targets[is_missing] = np.nan
        if truncation := self.recurrence.get("truncation"):
            (n, k), steps = truncation, np.arange(self.lead[1])
            targets[:, np.minimum((steps // n + 1) * n, len(steps)) - steps > k] = np.nan
        net.cache_minibatch(inputs, targets)
        return net, inputs, targets


@st.composite
def problems(draw, recurrent, trainable=False):
    # Widths lie on both sides of 8, to which the GPU pads its matrices.
    shape = draw(st.lists(st.sampled_from([3, 1, 2, 4, 8, 9]), min_size=2, max_size=5 - recurrent))
    last, loss = len(shape) - 1, draw(st.sampled_from(list(LOSSES)))
    names = st.sampled_from([*PLAIN, *MAKERS, *(STATEFUL if recurrent else [])])
    layers = [draw(st.just("linear") | names), *(draw(names) for _ in range(last))]
    if loss in ("cross-entropy", "binary"):
        shape[-1], layers[-1] = max(shape[-1], 2), draw(st.sampled_from(["softmax", "logistic"]))
    if trainable:
        layers[-1] = "softmax" if loss == "cross-entropy" else layers[-1]
        shape = [max(n, 2) if "softmax" in x else n for n, x in zip(shape, layers, strict=True)]
    # Each layer has a source, but need not reach the output.
    sources = [draw(st.sets(st.integers(0, post), min_size=1)) for post in range(last)]
    conns = {pre: [i + 1 for i in range(last) if pre in sources[i]] for pre in range(last)}
    conns = {pre: draw(st.permutations(posts)) for pre, posts in conns.items() if posts}
    any_layer, few = st.integers(0, last), st.integers(1, 4)
    penalties = draw(st.lists(st.tuples(st.sampled_from(list(PENALTIES)), any_layer), max_size=2))
    lead, recurrence = (draw(st.sampled_from([5, 1, 2, 9])),), {}
    if recurrent:
        lead = draw(few), draw(st.sampled_from([4, 1, 2, 5]))
        recurrence = {
            "rec_layers": draw(st.lists(any_layer, unique=True)),
            "truncation": draw(st.none() | st.tuples(few, few)),
            "W_rec_params": {"coeff": 0},
        }
    # Only the built-in losses skip NaN targets.
    missing = 0 if loss == "log cosh" else draw(st.sampled_from([0, 0.3, 0.7]))
    if loss == "log cosh" and recurrence.get("truncation"):
        recurrence["truncation"] = tuple(sorted(recurrence["truncation"]))  # no step is skipped
    seed = draw(st.integers(0, 2**16))
    return Problem(
        shape, layers, conns, loss, penalties, lead, recurrence, missing, seed, trainable
    )


both_kinds = pytest.mark.parametrize("recurrent", [False, True], ids=["FFNet", "RNNet"])


def seeded(examples):
    # No example leaves anything in a fixture that the next could see.
    checks = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=checks,
    )


def assert_close(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, 0, tolerance * (1e-2 + np.abs(expected).max()))


@both_kinds
@seeded(40)
@given(data=st.data())
def test_against_pytorch(recurrent, data):
    net, inputs, targets = data.draw(problems(recurrent)).build()
    loss, gradient, matrix = oracle(net, inputs, targets)
    v = cases.direction(net)
    assert_close(net.error(), loss, 1e-10)
    assert_close(net.calc_grad(), gradient, 1e-9)
    assert_close(net.calc_G(v, 0.5), matrix @ v + 0.5 * v, 1e-9)


@both_kinds
@seeded(40)
@given(data=st.data())
def test_the_matrix_is_symmetric_and_positive_semidefinite(recurrent, data):
    net, _, _ = data.draw(problems(recurrent)).build()
    matrix = np.array([net.calc_G(axis) for axis in np.eye(net.W.size)])
    assert_close(matrix, matrix.T, 1e-12)
    eigenvalues = np.linalg.eigvalsh(matrix)
    assert eigenvalues[0] >= -1e-12 * (1 + eigenvalues[-1])


@both_kinds
@seeded(30)
@given(data=st.data(), dtype=st.sampled_from([np.float32, np.float64]))
def test_the_gpu_equals_the_cpu(recurrent, gpu, data, dtype):
    problem, results = data.draw(problems(recurrent)), []
    for use_gpu in (False, True):
        net, inputs, _ = problem.build(dtype=dtype, use_gpu=use_gpu)
        # A product runs directly, then while it is recorded, and then as a replay.
        products = [net.calc_G(np.roll(cases.direction(net), shift)) for shift in range(3)]
        results.append([net.predict(inputs), net.error(), net.calc_grad(), *products])
    for expected, found in zip(*results, strict=True):
        assert_close(found, expected, 2000 * np.finfo(dtype).eps)


@both_kinds
@pytest.mark.parametrize("preconditioner", [None, "auto", "diagonal", "kronecker", "exact"])
@seeded(20)
@given(
    data=st.data(),
    dtype=st.sampled_from([np.float32, np.float64]),
    damping=st.sampled_from([1, 0, 1e-4, 100]),
    decay=st.sampled_from([0, 0.01]),
)
def test_updates_never_raise_the_objective(recurrent, preconditioner, data, dtype, damping, decay):
    net, inputs, targets = data.draw(problems(recurrent, trainable=True)).build(dtype=dtype)
    optimizer = hf.opt.HessianFree(8, damping, preconditioner=preconditioner, weight_decay=decay)

    def objective():
        return net.error(net.W, inputs, targets) + decay / 2 * np.sum(np.float64(net.W) ** 2)

    for _ in range(3):
        before = objective()
        net.run_epochs(inputs, targets, optimizer, 1, target_err=0, print_period=None)
        assert np.isfinite(net.W).all() and 0 <= optimizer.damping < np.inf
        assert objective() <= before + 20 * np.finfo(dtype).eps * abs(before)
