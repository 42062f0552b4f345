"""LSTM, GRU and the options of Recurrent: against torch.nn, and the kernels against NumPy."""

import copy
import pickle

import numpy as np
import pytest
import torch

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import Precision
from hessianfree.cuda.backend import gates
from hessianfree.cuda.driver import sources
from hessianfree.demos import datasets
from hessianfree.nn.model import Site
from hessianfree.optimizers import preconditioners
from hessianfree.pytorch import from_torch, to_torch
from hessianfree.training.learner import Request
from tests.demos.test_demos import is_picture
from tests.internals import backend_of, objective_of
from tests.optimizers.test_preconditioners import SHIFT, applied, as_matrix, fitted, unit
from tests.oracles import recurrent_oracle as oracle

CELLS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.Recurrent}
BOTH, SKIP = {"bidirectional": True}, {"skip_input": True}
LENGTHS = 5, 1, 3
TOLERANCE = {Precision.FULL: 2e-5, Precision.TF32: 5e-3, Precision.BF16: 3e-2}

#: The layers after an input of 3, and the keywords of the net.
NETS = {
    "plain": lambda cell: ([cell(5), nn.Dense(2)], {}),
    "both ways, as the output": lambda cell: ([nn.Dense(2, "tanh"), cell(3, **BOTH)], {}),
    "skipping": lambda cell: ([cell(3, **SKIP), cell(3, **SKIP), nn.Dense(1)], {}),
    "several sources": lambda cell: (
        [nn.Dense(3, "tanh"), cell(3, **BOTH, **SKIP), cell(2, **BOTH), nn.Dense(2)],
        {"conns": {0: [1, 2, 3], 1: [2, 3, 4], 2: [3], 3: [4]}},
    ),
    "dropout between": lambda cell: ([cell(2, **BOTH), nn.Dropout(0.3), cell(3)], {}),
    "truncated": lambda cell: ([cell(3), cell(2)], {"truncation": (2, 3)}),
}
every_cell = pytest.mark.parametrize("cell", CELLS.values(), ids=list(CELLS))
gated_cells = pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
every_net = pytest.mark.parametrize("name", NETS)


def build(layers, dtype=np.float64, **options):
    """A net in which no bias is zero."""
    net = hf.RNNet([nn.Input(3), *layers], dtype=dtype, rng=0, **options)
    net.W += 0.05 * np.random.default_rng(1).standard_normal(net.W.size)
    return net


def data(net, lengths=LENGTHS):
    rng = np.random.default_rng(2)
    inputs = [rng.standard_normal((n, net.shape[0])) for n in lengths]
    return inputs, [rng.uniform(-1, 1, (n, net.shape[-1])) for n in lengths]


def cached(name, cell, **options):
    layers, keywords = NETS[name](cell)
    net = build(layers, **keywords, **options)
    inputs, targets = data(net, (5, 5) if net.truncation else LENGTHS)
    net.cache_minibatch(inputs, targets)
    return net, inputs, targets


def direction(net):
    return np.random.default_rng(3).standard_normal(net.W.size).astype(net.dtype)


def masks_of(net, count):
    """Those of the cached batch, for each sequence by layer."""
    forward = objective_of(net).forward
    by_layer = {
        index: backend_of(net).download(state.work).reshape(-1, count, net.shape[index])
        for index, state in enumerate(forward.states)
        if forward.model.layers[index].drops
    }
    return [{index: mask[:, i] for index, mask in by_layer.items()} for i in range(count)]


def product(net, precision, scale=1.0, forward=Precision.FULL):
    backend, out = backend_of(net), backend_of(net).vector(net.W.size)
    v = backend.to_device(scale * direction(net))
    objective_of(net, Request(forward)).curvature(precision).apply(v, out)
    return backend.download(out) / scale


def error(found, expected):
    return np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11)


@pytest.fixture(params=["cpu", "cpu steps", "gpu scans", "gpu steps"])
def on_gpu(request, monkeypatch):
    if request.param == "gpu steps":
        monkeypatch.setattr(gates.GpuGates, "can_scan_cell", lambda *_: False)
    if request.param == "cpu steps":
        request.getfixturevalue("cpu_steps")
    return "gpu" in request.param and bool(request.getfixturevalue("gpu"))


# The maths


@every_cell
@every_net
def test_value_gradient_and_product_match_torch(name, cell, on_gpu):
    net, inputs, targets = cached(name, cell, use_gpu=on_gpu)
    v, count = direction(net), len(inputs)
    rows, tangent, pull_back = oracle.derivatives(net, inputs, v, -1, masks_of(net, count))
    residuals = rows - np.vstack(targets)
    assert_close(net.error(), (residuals**2).sum() / 2 / count)
    assert_close(net.calc_grad(), pull_back(residuals) / count)
    assert_close(net.calc_G(v), pull_back(tangent) / count)


@every_cell
@pytest.mark.parametrize("name", [name for name in NETS if name != "truncated"])
def test_jv_matches_torch_and_its_adjoint(name, cell, use_gpu):
    net, inputs, _ = cached(name, cell, use_gpu=use_gpu)
    backend, v, site = backend_of(net), direction(net), Site(net.n_layers - 1)
    jacobian = objective_of(net)._jacobian(Precision.FULL, [site]).pieces[0].jacobian
    jacobian.jvp(backend.to_device(v))
    tangent = backend.download(jacobian.signals[site])
    by_sequence = [tangent[i :: len(inputs)][:n] for i, n in enumerate(LENGTHS)]
    expected = oracle.derivatives(net, inputs, v, -1, masks_of(net, len(inputs)))[1]
    assert_close(np.vstack(by_sequence), expected)

    u, pulled = np.random.default_rng(4).standard_normal(tangent.shape), backend.vector(v.size)
    backend.upload(u, jacobian.signals[site])
    jacobian.vjp(pulled)
    assert_close(np.vdot(tangent, u), v @ backend.download(pulled))


@every_cell
def test_losses_on_a_hidden_layer(cell, use_gpu):
    losses = [hf.loss_funcs.StructuralDamping(0.5), hf.loss_funcs.SparseL2(0.25)]
    net = build([cell(3, **BOTH), nn.Dense(1)], loss_type=losses, use_gpu=use_gpu)
    inputs, targets = data(net)
    net.cache_minibatch(inputs, targets)
    rows, tangent, pull_back = oracle.derivatives(net, inputs, direction(net), 1, [None] * 3)
    assert_close(net.calc_grad(), 0.25 * pull_back(rows) / 3)
    assert_close(net.calc_G(direction(net)), 0.75 * pull_back(tangent) / 3)


class Sine(hf.nl.Nonlinearity):
    def activation(self, x):
        return np.sin(x)

    def d_activation(self, x, a):
        return np.cos(x)


class RunningSum(hf.nl.Nonlinearity):
    def activation(self, x):
        return np.cumsum(x, axis=-1)

    def d_activation(self, x, a):
        return np.tril(np.ones((*x.shape, x.shape[1])))


@pytest.mark.parametrize(
    ("activation", "losses"),
    [
        ("logistic", ["BinaryCrossEntropy"]),
        ("logistic", ["BinaryCrossEntropy", "SquaredError"]),
        ("relu", ["SquaredError"]),
        ("linear", ["SquaredError"]),
        (Sine(), ["SquaredError"]),
    ],
)
def test_both_ways_with_other_nonlinearities(activation, losses, use_gpu):
    losses = [getattr(hf.loss_funcs, name)() for name in losses]
    layers = [nn.GRU(2), nn.Recurrent(2, activation, **BOTH)]
    net = build(layers, loss_type=losses, use_gpu=use_gpu)
    inputs, targets = data(net)
    net.cache_minibatch(inputs, [1.0 * (y > 0) for y in targets])
    v, h = direction(net), 1e-6
    slope = (net.error(net.W + h * v) - net.error(net.W - h * v)) / (2 * h)
    assert net.calc_grad() @ v == pytest.approx(slope, rel=1e-6)
    if not use_gpu:
        net.check_G(net.calc_G(v), v)


def test_slopes_of_both_directions_are_shown():
    net = build([nn.Recurrent(2, **BOTH)])
    outputs, slopes = net.forward(data(net)[0], deriv=True)
    assert_close(np.vstack(slopes[1]), 1 - np.vstack(outputs[1]) ** 2)


@gated_cells
@pytest.mark.parametrize("name", ["several sources", "truncated"])
def test_debugging_agrees(name, cell):
    net, inputs, targets = cached(name, cell, debug=True)
    history = net.run_epochs(inputs, targets, max_epochs=1, print_period=None)
    assert np.isfinite(history.train_error).all()


# The kernels


@gated_cells
@pytest.mark.parametrize(
    ("width", "count", "steps"),
    [(1, 1, 1), (19, 3, 6), (gates.CELL_WIDTH, 2, 2), (gates.CELL_WIDTH + 1, 3, 3)],
)
def test_every_precision_equals_the_loops(width, count, steps, cell, thread_order, cpu_steps):
    cpu, gpu = (build([cell(width)], np.float32, use_gpu=flag) for flag in (False, True))
    for net in cpu, gpu:
        net.cache_minibatch(*data(net, [steps] * count))
    expected = product(cpu, Precision.FULL)
    for precision in backend_of(gpu).precisions():
        outputs = objective_of(gpu, Request(precision)).forward.output(1)
        assert error(outputs, cpu.activations[1]) < TOLERANCE[precision]
        assert error(product(gpu, precision, forward=precision), expected) < TOLERANCE[precision]


@every_cell
@pytest.mark.parametrize("name", ["several sources", "truncated"])
@pytest.mark.parametrize("precision", [Precision.TF32, Precision.BF16])
def test_reduced_precision_throughout(name, cell, precision, on_gpu):
    exact, (net, *_) = cached(name, cell)[0], cached(name, cell, dtype=np.float32, use_gpu=on_gpu)
    if precision not in backend_of(net).precisions():
        precision = Precision.FULL
    objective = objective_of(net, Request(precision))
    assert objective._precision is precision
    with np.errstate(all="ignore"):
        product(net, precision, np.inf, precision)  # an overflow must leave nothing behind
    found = product(net, precision, forward=precision)
    assert error(found, product(exact, Precision.FULL)) < TOLERANCE[precision]
    gradient = objective.backend.download(objective.gradient())
    assert error(objective.value(), exact.error()) < TOLERANCE[precision]
    assert error(gradient, exact.calc_grad()) < TOLERANCE[precision]


def test_halves_carry_tangents_of_any_size(gpu):
    net = cached("plain", nn.LSTM, dtype=np.float32, use_gpu=True)[0]
    if Precision.TF32 not in backend_of(net).precisions():
        pytest.skip("this card has no TF32")
    expected = product(net, Precision.FULL)
    for scale in 1e-18, 1e-11, 4e-3, 2e6, 1e13:
        assert error(product(net, Precision.TF32, scale), expected) < TOLERANCE[Precision.TF32]


@gated_cells
def test_launches_do_not_grow_with_the_steps(machine, cell):
    def launches(steps):
        before = machine.counts["launches"]
        net = build([cell(4, **BOTH)], np.float32, use_gpu=True)
        net.cache_minibatch(*data(net, [steps] * 2))
        net.calc_G(net.calc_grad())
        return machine.counts["launches"] - before

    assert launches(8) == launches(16)


def test_shared_constants_agree():
    for name in "CELL_WIDTH", "CELL_TILE", "CHUNK":
        assert f"constexpr int {name} = {getattr(gates, name)};" in sources.text("gate_scans.cu")


# States


@every_cell
@pytest.mark.parametrize("both", [False, True], ids=["one way", "both ways"])
def test_initial_and_final_states_match_torch(cell, both, on_gpu):
    net = build([cell(5, bidirectional=both)], use_gpu=on_gpu)
    inputs, has_cell = data(net)[0], cell is nn.LSTM
    h, c = np.random.default_rng(5).standard_normal((2, 3, net.shape[1]))
    start = {"init_activations": [None, h], "init_state": [None, c if has_cell else None]}
    outputs, end = net.forward(inputs, **start)[1], net.final_state(inputs, **start)
    for i, x in enumerate(inputs):
        first = tuple(torch.tensor(each[i]).view(-1, 5) for each in (h, c))
        starts = {1: first if has_cell else first[0]}
        expected, ends = oracle.run(net, torch.tensor(net.W), torch.tensor(x), starts)
        assert_close(outputs[i], expected[1])
        assert_close(end.activations[1][i], (ends[1][0] if has_cell else ends[1]).ravel())
        if has_cell:
            assert_close(end.memories[1][i], ends[1][1].ravel())


def test_steps_go_on_from_a_final_state(on_gpu):
    slow = nn.Recurrent(2, hf.nl.Continuous("tanh", 2))
    net = build([nn.LSTM(3), nn.GRU(3, **SKIP), slow], use_gpu=on_gpu)
    inputs = data(net, (6, 3, 4))[0]
    expected, state = net.predict(inputs), net.final_state([x[:-2] for x in inputs])
    for step in -2, -1:
        output, state = net.step([x[step] for x in inputs], state)
        assert_close(output, [y[step] for y in expected])
    assert_close(net.step(inputs[0][0])[0], expected[0][0])


class Echo(hf.nl.Plant):
    """Gives the net its own last output, which should reach 0.5."""

    open_loop = True

    def __init__(self):
        super().__init__()
        self.shape = [2, 4, 3]

    def reset(self, init=None):
        self.seen = []

    def __call__(self, output):
        self.seen.append(output + np.arange(6).reshape(2, 3) / 6)
        return self.seen[-1]

    def get_vecs(self):
        return np.stack(self.seen, 1), np.full(self.shape, 0.5)


@gated_cells
def test_a_rollout_equals_its_recording(cell, on_gpu):
    net, plant = build([cell(4), cell(3)], use_gpu=on_gpu), Echo()
    net.cache_minibatch(plant, None)
    found = net.error(), net.calc_grad(), net.calc_G(direction(net))
    net.cache_minibatch(*plant.get_vecs())
    expected = net.error(), net.calc_grad(), net.calc_G(direction(net))
    assert_close(np.hstack(found), np.hstack(expected))


# Training


@every_cell
@pytest.mark.parametrize("name", ["both ways, as the output", "skipping", "truncated"])
def test_preconditioners(name, cell):
    net = cached(name, cell)[0]
    v = direction(net)
    solved = applied(fitted(net, preconditioners.Exact), net.calc_G(v, SHIFT))
    np.testing.assert_allclose(unit(solved), unit(v), atol=1e-8)
    for kind in preconditioners.Kronecker, preconditioners.FisherDiagonal:
        preconditioner = fitted(net, kind)
        matrix = as_matrix(preconditioner)
        np.testing.assert_allclose(matrix, matrix.T, atol=1e-9)
        assert np.linalg.eigvalsh(matrix).min() > 0
        assert getattr(preconditioner, "_others", None) is None  # every block has factors


@pytest.mark.parametrize("preconditioner", ["kronecker", "exact", "diagonal"])
def test_the_devices_train_alike(preconditioner, gpu):
    def train(use_gpu):
        net = build([nn.LSTM(2), nn.GRU(2, **BOTH, **SKIP)], use_gpu=use_gpu)
        optimizer = hf.opt.HessianFree(2, preconditioner=preconditioner)
        net.run_epochs(*data(net, (3, 1, 2, 3)), optimizer, 2, 2, print_period=None)
        return net.W

    np.testing.assert_allclose(train(True), train(False), atol=1e-7)


@every_cell
def test_defaults_learn_from_past_and_future(cell):
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(-1, 1, (n, 1)) for n in rng.integers(4, 12, 150)]
    targets = [np.vstack([[0], x[:-1]]) - np.vstack([x[1:], [0]]) for x in inputs]
    net = hf.RNNet([nn.Input(1), cell(8, **BOTH), nn.Dense(1)], rng=0)
    net.run_epochs(inputs[:100], targets[:100], max_epochs=25, print_period=None)
    assert error(np.vstack(net.predict(inputs[100:])), np.vstack(targets[100:])) < 0.05


@gated_cells
def test_initial_weights(cell):
    net = hf.RNNet([nn.Input(2), cell(6, **BOTH)], rng=0)
    for key in (1, 1), (1, 1, 1):
        matrix, bias = net.get_weights(net.W, key)
        np.testing.assert_allclose(matrix @ matrix.T, 0.95**2 * np.eye(6), atol=1e-6)
        np.testing.assert_array_equal(bias, np.arange(len(bias)) // 6 == 1)


def test_the_demo_beats_straight_lines():
    if not datasets.find("cascaded_tanks.csv"):
        pytest.skip("the Cascaded Tanks are neither under HESSIANFREE_DATA nor in the cache")
    rmse = hf.demos.lstm("gaps.png", max_epochs=7)
    assert rmse["LSTM"] < 0.7 * rmse["straight lines"] and is_picture("gaps.png")


# Files


def stack(seed=0):
    layers = [nn.LSTM(3, **BOTH), nn.Dropout(0.2), nn.GRU(6, **SKIP), nn.Recurrent(1, **BOTH)]
    return hf.RNNet([nn.Input(3), *layers], rng=seed)


def test_saving_pickling_and_copying():
    net = stack()
    inputs = data(net)[0]
    net.save("net.npz")
    for twin in hf.load("net.npz"), pickle.loads(pickle.dumps(net)), copy.deepcopy(net):
        assert repr(twin) == repr(net)
        assert_close(np.vstack(twin.predict(inputs)), np.vstack(net.predict(inputs)))
    assert "LSTM(3, bidirectional=True), Dropout(0.2), GRU(6, skip_input=True)" in repr(net)


def test_a_file_that_would_not_open_is_not_written():
    net = hf.RNNet([nn.Input(3), nn.LSTM(3, bidirectional=True)])
    net.truncation = 2, 2
    with pytest.raises(ValueError, match="cannot have a truncation"):
        net.save("net.npz")


def test_resuming_is_exact():
    def train(epochs, path):
        net, optimizer = stack(), hf.opt.HessianFree(preconditioner="kronecker")
        net.run_epochs(*data(net), optimizer, epochs, print_period=None, checkpoint=path)
        return net.W

    train(2, "run.npz")
    np.testing.assert_array_equal(train(4, "run.npz"), train(4, None))


# PyTorch's modules


@every_cell
@pytest.mark.parametrize("index", [2, 3], ids=["skipping", "with matrices"])
def test_weights_go_to_torch_and_back(cell, index):
    net, twin = (cached("several sources", cell)[0] for _ in range(2))
    inputs, random_state = np.stack(data(net, (4, 4))[0]), torch.get_rng_state()
    module, outputs = to_torch(net, index), net.forward(inputs)
    assert torch.equal(random_state, torch.get_rng_state())
    given = np.concatenate([outputs[pre] for pre in net.back_conns[index]], axis=2)
    assert_close(module(torch.tensor(given))[0].detach(), outputs[index])
    for key, (start, _, stop) in twin.offsets.items():
        twin.W[start:stop] += key[1] == index
    from_torch(twin, index, module)
    assert_close(twin.forward(inputs)[index], outputs[index])


@pytest.mark.parametrize(
    ("layer", "kind", "options"),
    [
        (nn.LSTM(4, **BOTH), "LSTM", BOTH),
        (nn.GRU(4), "GRU", {"bias": False}),
        (nn.Recurrent(4, "relu", **BOTH), "RNN", BOTH | {"nonlinearity": "relu"}),
    ],
)
def test_fresh_modules_are_read(layer, kind, options):
    torch.manual_seed(0)
    net, module = build([layer]), getattr(torch.nn, kind)(3, 4, **options).double()
    from_torch(net, 1, module)
    x = data(net)[0][0]
    assert_close(net.predict([x])[0], module(torch.tensor(x))[0].detach())


@pytest.mark.parametrize(
    ("layer", "module", "words"),
    [
        (nn.LSTM(3), torch.nn.GRU(3, 3), "needs a torch.nn.LSTM"),
        (nn.LSTM(3), torch.nn.LSTM(3, 4), "hidden_size=3, not 4"),
        (nn.LSTM(3), torch.nn.LSTM(3, 3, 2), "num_layers=1"),
        (nn.LSTM(3), torch.nn.LSTM(3, 3, proj_size=2), "proj_size=0"),
        (nn.GRU(3, **BOTH), torch.nn.GRU(3, 3), "bidirectional=True"),
        (nn.GRU(3, **SKIP), torch.nn.GRU(3, 3), "identities"),
        (nn.Recurrent(3, "relu"), torch.nn.RNN(3, 3), "nonlinearity='relu'"),
        (nn.Recurrent(3, hf.nl.ReLU(6)), torch.nn.RNN(3, 3), "no twin"),
    ],
)
def test_other_modules_are_refused(layer, module, words):
    net = build([layer])
    before = net.W.copy()
    with pytest.raises(ValueError, match=words):
        from_torch(net, 1, module)
    np.testing.assert_array_equal(net.W, before)


# Bad input


def two_way(**options):
    return build([nn.GRU(3), nn.LSTM(2, **BOTH), nn.Dense(3)], **options)


def with_tanh():
    net = build([nn.LSTM(2)])
    net.layers[1] = hf.nl.Tanh()
    net.predict(X)


def truncated_later():
    net = two_way()
    net.truncation = 2, 2
    net.run_epochs(X, X, print_period=None)


class Replaced(hf.RNNet):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


X = np.ones((2, 4, 3))
WHOLE = r"layer 2, LSTM\(2, bidirectional=True\), needs whole sequences"
BAD = [
    (lambda: hf.FFNet([nn.Input(2), nn.LSTM(3)]), r"layer 1, LSTM\(3\), is recurrent"),
    (lambda: build([nn.GRU(4, **SKIP)]), r"layer 1, GRU\(4, skip_input=True\).* 4 units, not 3"),
    (lambda: build([nn.GRU(2), nn.Dense(1)], conns={0: [2], 1: [2]}), "must have a source"),
    (lambda: nn.LSTM(0), "size of a layer"),
    (lambda: nn.LSTM(3, "tanh"), "bidirectional must be True or False, not 'tanh'"),
    (lambda: build([nn.Recurrent(2, "softmax", **BOTH)]), "layer 1.*pointwise"),
    (lambda: build([nn.Recurrent(2, hf.nl.Continuous("tanh"), **BOTH)]), "layer 1.*no state"),
    (lambda: build([nn.Recurrent(2, RunningSum(), **BOTH)]).forward(X, deriv=True), "pointwise"),
    (with_tanh, "no nonlinearity to choose"),
    (lambda: two_way(truncation=(2, 2)), WHOLE),
    (truncated_later, WHOLE),
    (lambda: two_way().step(X[0, 0]), WHOLE),
    (lambda: two_way().predict(Echo()), WHOLE),
    (lambda: two_way().forward(X, init_state=[None, None, X[:, 0], None]), r"2 must.*\(2, 4\)"),
    (lambda: two_way().forward(X, init_state=[None, X[:, 0], None, None]), "init_activations"),
    (lambda: Replaced([nn.Input(3), nn.LSTM(3)]).step(X[0, 0]), "LSTM's cells"),
    (lambda: Replaced([nn.Input(3), nn.GRU(3)]).run_epochs(X, X), "the library's own pass"),
]


@pytest.mark.parametrize(("attempt", "words"), BAD, ids=[words for _, words in BAD])
def test_bad_input_is_named(attempt, words):
    with pytest.raises((ValueError, TypeError), match=words):
        attempt()
