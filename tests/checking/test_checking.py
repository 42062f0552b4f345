"""`check_derivatives` passes what is right, and names what is wrong."""

import pickle
import threading

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import loss_funcs, nl
from hessianfree.checking import check_derivatives
from hessianfree.demos.dynamics import Pendulum
from tests import cases


def nonlinearity(activation, derivative):
    made = nl.Nonlinearity()
    made.activation, made.d_activation = activation, derivative
    return made


def loss_of(value, slope=None, curvature=None):
    """A loss on the last layer, from functions of the output and the targets."""
    methods = {
        name: loss_funcs.output_loss(lambda self, y, t, function=function: function(y, t))
        for name, function in {"loss": value, "d_loss": slope, "d2_loss": curvature}.items()
        if function
    }
    return type("Own", (loss_funcs.LossFunction,), methods)()


def spoiled(obj, change, method="d_activation"):
    right = getattr(obj, method)
    setattr(obj, method, lambda *arguments: change(right(*arguments)))
    return obj


def in_part(index, change):
    def changed(derivative):
        derivative = derivative.copy()
        derivative[..., index] = change(derivative[..., index])
        return derivative

    return changed


def transposed(matrices):
    return matrices.swapaxes(1, 2)


def pendulum():
    return Pendulum(np.random.default_rng(0).uniform(-1, 1, (6, 2)), 30)


def text(report):
    return " ".join(str(report).split())


def half_square(y, t):
    return (y - t) ** 2 / 2


def huber(y, t):
    return np.where(abs(y - t) < 1, half_square(y, t), abs(y - t) - 0.5)


def cauchy(curvature):
    def slope(y, t):
        return (y - t) / (1 + (y - t) ** 2)

    return loss_of(lambda y, t: np.log1p((y - t) ** 2) / 2, slope, lambda y, t: curvature(y - t))


def cross_entropy(curvature):
    return loss_of(lambda y, t: -t * np.log(y), lambda y, t: -t / y, curvature)


class Leaky(nl.Nonlinearity):
    """Keeps its state under another name."""

    def __init__(self, stateful=True):
        super().__init__(stateful)

    def reset(self, init=None):
        self.level = 0

    def activation(self, x):
        self.level = 0.5 * self.level + np.sin(x)
        return 3 * self.level

    def d_activation(self, x, a):
        return np.stack(np.broadcast_arrays(np.cos(x), 0.5, 3), axis=-1)


class Source(nl.Plant):
    """Makes inputs from random starts, and is no layer."""

    def __init__(self):
        super().__init__()
        self.shape, self.rng, self.seen = [5, 6, 2], np.random.default_rng(0), []

    def reset(self, init=None):
        self.seen = []
        self.position = self.rng.random((self.shape[0], 2)) + np.random.rand()  # noqa: NPY002

    def __call__(self, output):
        self.position = self.position + output @ np.ones((3, 2))
        self.seen.append(self.position)
        return self.position

    def get_vecs(self):
        return np.stack(self.seen, axis=1), np.zeros((self.shape[0], 6, 3))


class Table(nl.Plant):
    """A plant for an FFNet."""

    shape = (5, 1, 2)

    def __init__(self):
        pass

    def __call__(self, output):
        return np.ones((5, 2))

    def get_vecs(self):
        return np.ones((5, 2)), np.ones((5, 1))


class MeanActivity(loss_funcs.LossFunction):
    """Couples the examples, on a hidden layer."""

    def batch_loss(self, activities, targets):
        return np.sum(activities[1].mean(axis=0) ** 2) / 2

    def d_loss(self, activities, targets):
        return [None, activities[1].mean(axis=0), *[None] * (len(activities) - 2)]

    def d2_loss(self, activities, targets):
        return [None, 1, *[None] * (len(activities) - 2)]


STATELESS = ["Linear", "Tanh", "Logistic", "ReLU", "Gaussian", "SoftLIF", "Softmax"]
RIGHT = {
    **{name: lambda name=name: name for name in STATELESS},
    **{f"continuous {name}": lambda name=name: nl.Continuous(name, 3) for name in STATELESS},
    **{
        make.__name__: lambda make=make: make(hf)
        for make in (cases.sine, cases.running_sum, cases.smoother, cases.mixer, cases.cart)
    },
    "a limit per unit": lambda: nl.ReLU(np.linspace(0.5, 2, 100)),
    "a time constant per unit": lambda: nl.Continuous("tanh", np.arange(1, 31)),
    "a sharp threshold": lambda: nl.SoftLIF(sigma=0.01),
    "a root": lambda: nonlinearity(np.sqrt, lambda x, a: 0.5 / a),
    "a logit": lambda: nonlinearity(lambda x: np.log(x / (1 - x)), lambda x, a: 1 / (x - x * x)),
    "an exponential": lambda: nonlinearity(np.exp, lambda x, a: a),
    "a constant slope": lambda: nonlinearity(lambda x: 2 * x, lambda x, a: 2),
    "float32": lambda: nonlinearity(lambda x: np.tanh(np.float32(x)), lambda x, a: 1 - a * a),
    "a hidden state": Leaky,
    "pendulum": pendulum,
    "a source": Source,
    "a table": Table,
    "squares": lambda: loss_funcs.SquaredError,
    "cross-entropy": loss_funcs.CrossEntropy,
    "binary cross-entropy": loss_funcs.BinaryCrossEntropy,
    "classification error": loss_funcs.ClassificationError,
    "L1": lambda: loss_funcs.SparseL1(0.1, target=0.3),
    "L2 on a deep layer": lambda: loss_funcs.SparseL2(0.1, layers=[6]),
    "L2 per unit": lambda: loss_funcs.SparseL2(np.arange(9.0)),
    "structural": lambda: loss_funcs.StructuralDamping(0.1, optimizer=hf.opt.HessianFree()),
    "a set": lambda: [loss_funcs.CrossEntropy(), loss_funcs.SparseL1(1)],
    "log cosh": lambda: cases.log_cosh(hf),
    "mean activity": MeanActivity,
    "Huber": lambda: loss_of(huber, lambda y, t: np.clip(y - t, -1, 1), lambda y, t: 1),
    "reweighted": lambda: cauchy(lambda r: 1 / (1 + r * r)),
    "Fisher": lambda: cross_entropy(lambda y, t: 1 / y),
    "Gauss-Newton": lambda: loss_of(
        lambda y, t: half_square(y**3, t), lambda y, t: (y**3 - t) * 3 * y**2, lambda y, t: 9 * y**4
    ),
    "clipped": lambda: loss_of(
        lambda y, t: -t * np.log(np.maximum(y, 1e-7)), lambda y, t: -t / y, lambda y, t: t / y**2
    ),
    "a loss in float32": lambda: loss_of(
        lambda y, t: np.float32(half_square(y, t)), lambda y, t: y - t, lambda y, t: 1
    ),
    "class numbers": lambda: loss_of(
        lambda y, t: -np.log(y[np.arange(len(y)), t]),
        lambda y, t: -np.eye(y.shape[1])[t] / y,
        lambda y, t: np.eye(y.shape[1])[t] / y**2,
    ),
}


@pytest.mark.parametrize("make", RIGHT.values(), ids=RIGHT)
def test_what_is_right_passes(make):
    for seed in range(2):
        report = check_derivatives(make(), seed=seed)
        assert report and report.findings and "no problems found" in str(report), report


def overwriting(x):
    return np.sin(x, out=x)


def subtracting(y, t):
    y -= t
    return y


def with_method(obj, name, function):
    setattr(obj, name, function)
    return obj


def right_slope(y, t):
    return y - t


WRONG = [
    (lambda: spoiled(nl.Tanh(), np.negative), "the wrong sign"),
    (lambda: spoiled(nl.Gaussian(), lambda d: d / 2), "0.5 = 1 / 2 times"),
    (lambda: spoiled(nl.SoftLIF(), lambda d: d * 1.001), "1.001 times"),
    (lambda: spoiled(nl.Tanh(), lambda d: d - 1), "off by -1"),
    (lambda: spoiled(nl.Tanh(), np.transpose), "shape (4, 13), expected (13, 4) or (13, 4, 4)"),
    (lambda: spoiled(nl.Tanh(), lambda d: None), "a missing return"),
    (lambda: spoiled(nl.Tanh(), lambda d: d * np.nan), "found nan"),
    (lambda: spoiled(nl.Tanh(), lambda d: d.slope), "raised AttributeError"),
    (lambda: spoiled(nl.Tanh(), np.sum, "activation"), "activation: has shape (), expected"),
    (lambda: spoiled(cases.running_sum(hf), transposed), "it is transposed"),
    (lambda: nl.Nonlinearity(), "activation: is not defined"),
    (lambda: nonlinearity(np.tanh, lambda x, a: 1 - x * x), "uses x where it needs a"),
    (lambda: nonlinearity(np.sin, lambda x, a: np.cos(a)), "uses a where it needs x"),
    (lambda: nonlinearity(overwriting, lambda x, a: np.cos(x)), "Likely: activation overwrites"),
    (lambda: nonlinearity(lambda x: np.maximum(x, x / 9), lambda x, a: x > 0), "where x ≤ -0."),
    (lambda: nonlinearity(lambda x: np.clip(x, 0, 3), lambda x, a: x > 0), "only where x ≥"),
    (lambda: nonlinearity(np.sign, lambda x, a: 1 / (1 + x * x)), "flat"),
    (lambda: nonlinearity(nl.Softmax().activation, lambda x, a: a - a * a), "matrix per example"),
    (lambda: nonlinearity(lambda x: x - x.mean(axis=0), lambda x, a: 1), "mixes the examples"),
    (lambda: nonlinearity(np.random.default_rng(0).normal, lambda x, a: 1), "random numbers"),
    (lambda: Leaky(stateful=False), "stateful=True"),
    (lambda: spoiled(Leaky(), lambda d: d[..., 0]), "a missing last axis of three"),
    (lambda: spoiled(Leaky(), lambda d: np.moveaxis(d, -1, 0)), "axis=-1"),
    (lambda: spoiled(Leaky(), in_part(1, np.square)), "part 1, the state by the previous state"),
    (lambda: spoiled(Leaky(), lambda d: d[..., [1, 0, 2]]), "out of order"),
    (lambda: with_method(nl.Continuous("tanh", 2), "reset", lambda init: None), "does not clear"),
    (lambda: spoiled(pendulum(), in_part(1, transposed)), "previous state, is transposed"),
    (lambda: spoiled(pendulum(), in_part(0, lambda d: 10 * d)), "10 times"),
    (lambda: nl.Plant(), "expected [batch, steps, features]"),
    (lambda: spoiled(Source(), lambda v: (v[0].swapaxes(0, 1), v[1]), "get_vecs"), "transposed"),
    (lambda: spoiled(Source(), lambda v: (np.roll(v[0], 1, 1), v[1]), "get_vecs"), "a step late"),
    (lambda: spoiled(Source(), lambda v: (v[0], v[1][:2]), "get_vecs"), "expected 5 rows"),
    (lambda: spoiled(Source(), lambda v: v[0], "get_vecs"), "a pair"),
    (lambda: spoiled(Source(), np.transpose, "__call__"), "expected (5, features)"),
    (lambda: loss_of(half_square, lambda y, t: t - y), "the wrong sign"),
    (lambda: loss_of(half_square, lambda y, t: 2 * (y - t)), "it is 2 times"),
    (lambda: loss_of(half_square, lambda y, t: (y - t) / len(y)), "a mean over the 7 examples"),
    (lambda: loss_of(lambda y, t: half_square(y, t).mean(1), right_slope), "over the 4 units"),
    (lambda: loss_of(half_square, lambda y, t: (y - t).sum(1)), "summed over the units"),
    (lambda: loss_of(half_square, subtracting), "changes its arguments"),
    (lambda: loss_of(huber, right_slope, lambda y, t: 1), "where |output - target| ≥ 1"),
    (lambda: loss_of(lambda y, t: -t * np.log(y), right_slope), "by the logits"),
    (lambda: loss_funcs.LossFunction(), "must define loss"),
    (lambda: loss_of(half_square, right_slope, lambda y, t: 2), "it is 2 times"),
    (lambda: loss_of(half_square, right_slope, lambda y, t: -1), "the wrong sign"),
    (lambda: loss_of(half_square, right_slope, lambda y, t: None), "left out"),
    (lambda: cauchy(lambda r: (1 - r * r) / (1 + r * r) ** 2), "not convex"),
    (lambda: cross_entropy(lambda y, t: t / y), "a wrong formula"),
    (lambda: spoiled(loss_funcs.SquaredError(), lambda d: d[-1], "d_loss"), "@output_loss"),
    (lambda: spoiled(loss_funcs.SparseL2(1, [1]), lambda d: d[::-1], "d_loss"), "of layer 1"),
    (
        lambda: [loss_funcs.CrossEntropy(), loss_of(lambda y, t: abs(y), lambda y, t: 1)],
        "WRONG Own: d_loss of the last layer",
    ),
]


@pytest.mark.parametrize(("make", "words"), WRONG, ids=[words for _, words in WRONG])
def test_a_planted_mistake_is_named(make, words):
    report = check_derivatives(make())
    assert not report and words in text(report), report


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize(
    ("make", "change", "hint"),
    [
        (cases.smoother, np.negative, "the wrong sign"),
        (cases.smoother, lambda part: 3 * part, "it is 3 times"),
        (cases.mixer, transposed, "it is transposed"),
    ],
)
def test_the_wrong_part_of_a_stateful_derivative_is_named(index, make, change, hint):
    _, part = check_derivatives(spoiled(make(hf), in_part(index, change))).problems
    assert part.subject.startswith(f"d_activation[..., {index}]") and hint in part.hint


def test_a_fault_has_its_place_and_both_values():
    cube = nonlinearity(lambda x: x**3, lambda x, a: 3 * x)
    assert "output 1 by input 1 of example 0, at x = 2: expected 12, found 6" in text(
        check_derivatives(cube, [[1, 2, 0]])
    )
    report = check_derivatives(loss_of(half_square, lambda y, t: y), [[1, 5]], [[0, 2]])
    assert "[0, 1], where the output is 5 and the target 2: expected 3, found 5" in text(report)


def test_either_slope_passes_on_a_kink():
    for derivative in (np.greater, np.greater_equal):
        relu = nonlinearity(lambda x: np.maximum(x, 0), lambda x, a, f=derivative: f(x, 0))
        assert check_derivatives(relu, [[0, 1e-7, -1, 1]])
    layers = [np.zeros((2, 3)), np.zeros((2, 5)), np.ones((2, 1))]
    assert check_derivatives(loss_funcs.SparseL1(1), layers)


def test_given_sequences_and_missing_targets():
    x, t = np.random.default_rng(0).random((2, 3, 6, 2))
    t[0, :2] = np.nan
    assert "over 6 steps" in text(check_derivatives(cases.mixer(hf), x))
    assert check_derivatives("tanh", 1e6 * x) and check_derivatives("linear", 1e6 * x)
    assert check_derivatives(loss_funcs.BinaryCrossEntropy(), x, t)
    assert "loss: is nan" in text(check_derivatives(cases.log_cosh(hf), x, t))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Fisher", "where the outputs meet the targets"),
        ("Huber", "is never below it"),
        ("log cosh", "note NaN targets"),
        ("a hidden state", "which step and init_state need"),
        ("classification error", "only as test_err"),
    ],
)
def test_notes(name, words):
    assert words in text(check_derivatives(RIGHT[name]()))


def test_built_in_losses_get_no_notes():
    for name in ("squares", "cross-entropy", "binary cross-entropy", "L1", "L2 on a deep layer"):
        assert {each.verdict for each in check_derivatives(RIGHT[name]()).findings} == {"ok"}


@pytest.mark.parametrize("make", [pendulum, Source, lambda: nl.Continuous(nl.Continuous("tanh"))])
def test_the_object_is_left_as_it_was(make):
    obj = make()
    obj.reset(np.ones((6, 2)))
    attributes, before = dict(vars(obj)), pickle.dumps((obj, np.random.get_state()))  # noqa: NPY002
    check_derivatives(obj)
    assert pickle.dumps((obj, np.random.get_state())) == before  # noqa: NPY002
    assert all(value is attributes[name] for name, value in vars(obj).items())


def test_an_object_that_cannot_be_copied_and_an_interrupt():
    obj = spoiled(cases.cart(hf), np.array)
    obj.lock = threading.Lock()
    assert check_derivatives(obj) and obj.calls == []

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check_derivatives(spoiled(obj, interrupt))
    assert obj.calls == [] and not hasattr(obj, "state")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.tanh,), TypeError, "obj must be a nonlinearity, a loss or a plant"),
        (("tanh", [[np.nan]]), ValueError, r"inputs\[0, 0\] is nan"),
        (("tanh", []), ValueError, "inputs must have shape"),
        (("tanh", None, [1]), TypeError, "targets must be None"),
        ((loss_funcs.SquaredError, [1, 2]), ValueError, "inputs must be an array of shape"),
        ((loss_funcs.SquaredError, None, [[1]]), TypeError, "targets must come with inputs"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        check_derivatives(*arguments)
