"""Subclasses of `Plant`, as the source of inputs and as a layer."""

import pickle

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.demos.dynamics import Pendulum
from tests.cases import cart, smoother
from tests.oracles.record_released import FOLDER

QUIET = {"print_period": None}


def controller(plant, **options):
    layers = ["linear", "tanh", plant]
    return hf.RNNet([2, 4, 2], [1], {"coeff": 0.3}, layers=layers, rng=0, **options)


def test_the_order_of_a_rollout(use_gpu):
    plant = cart(hf, steps=2)
    plant.open_loop = True
    net = controller(plant, use_gpu=use_gpu)
    net.cache_minibatch(plant, None)
    assert [name for name, _ in plant.calls] == [
        "reset",
        "reset",
        *["call", "activation", "d_activation"] * 2,
    ]
    first, second = (output for name, output in plant.calls if name == "call")
    np.testing.assert_array_equal(first, np.zeros((3, 2)))
    np.testing.assert_array_equal(second, net.activations[-1][:, 0])
    np.testing.assert_array_equal(net.activations[0], net.inputs)


def test_an_open_loop_holds_the_recorded_inputs_fixed(use_gpu):
    plant = cart(hf)
    plant.open_loop = True
    net = controller(plant, dtype=np.float64, use_gpu=use_gpu)
    net.cache_minibatch(plant, None)
    plant.calls.clear()
    net.check_grad(net.calc_grad())
    assert "call" not in [name for name, _ in plant.calls]
    assert net.error(net.W) == net.error() == pytest.approx(net.error(inputs=plant))
    assert net.error(1.5 * net.W) != pytest.approx(net.error(1.5 * net.W, plant), rel=0.01)


def variant(**methods):
    plant = cart(hf, batch=4)
    plant.__class__ = type("Variant", (type(plant),), methods)
    return plant


def observing(seen):
    """A cart that shows the net a function of its state and the step."""

    def call(self, output):
        self.observed.append(seen(self.state, len(self.observed)))
        return self.observed[-1]

    return variant(__call__=call)


@pytest.mark.parametrize(
    "seen",
    [lambda x, t: x, lambda x, t: np.sin(t) - x @ [[0.3, 0], [1, 2]], lambda x, t: 0 * x + t],
    ids=["the state", "an error", "the time"],
)
def test_derivatives_and_trials_go_round_the_loop(seen, use_gpu):
    plant = observing(seen)
    net = controller(plant, dtype=np.float64, use_gpu=use_gpu)
    net.cache_minibatch(plant, None)
    v = np.random.default_rng(0).standard_normal(net.W.size)
    along = (
        net.forward(plant, net.W + 1e-6 * v)[-1] - net.forward(plant, net.W - 1e-6 * v)[-1]
    ) / 2e-6
    assert net.calc_grad() @ v == pytest.approx(np.sum(along * net.predict(plant)) / 4, rel=1e-7)
    assert v @ net.calc_G(v) == pytest.approx(np.sum(along**2) / 4, rel=1e-7)
    assert net.error(1.5 * net.W) == pytest.approx(net.error(1.5 * net.W, plant), rel=1e-10)
    np.testing.assert_allclose(net.inputs, net.forward(plant)[0], atol=1e-12)


def test_the_loss_of_a_closed_loop_never_rises():
    plant = cart(hf, batch=6, steps=8)
    history = controller(plant, dtype=np.float64).run_epochs(plant, None, max_epochs=10, **QUIET)
    assert (np.diff(history.train_error) <= 1e-12).all() and "exact" in history.preconditioner


def test_a_loop_that_cannot_be_closed_is_refused_unless_it_is_to_stay_open():
    def reset(self, init=None):
        self.state, self.observed = rng.standard_normal((self.shape[0], 2)), []

    rng, replaced = np.random.default_rng(0), cart(hf)
    chasing = variant(get_vecs=lambda self: (np.stack(self.observed, 1),) * 2)
    for plant, reason in [
        (observing(lambda x, t: np.sin(x)), "not a linear function"),
        (observing(lambda x, t: t * x), "not a linear function"),
        (chasing, "its targets depend"),
        (variant(reset=reset), "does not repeat a rollout"),
        (replaced, "replaces forward"),
    ]:
        net = controller(plant)
        if plant is replaced:
            net.forward = lambda *args, net=net, **kw: hf.RNNet.forward(net, *args, **kw)
        with pytest.raises((ValueError, TypeError), match=f"{reason}.*open_loop = True"):
            net.run_epochs(plant, None, max_epochs=1, **QUIET)
        assert np.isfinite(net.error(inputs=plant))
        plant.open_loop = True
        net.run_epochs(plant, None, max_epochs=1, **QUIET)


@pytest.mark.parametrize(
    "seen", [lambda x, t: np.clip(x, -50, 50), lambda x, t: np.where(abs(x) > 50, x, 0)]
)
def test_a_plant_that_is_nonlinear_only_far_away_is_refused(seen):
    plant = observing(seen)
    with pytest.raises(ValueError, match=r"not a linear function.*StepPlant"):
        controller(plant).cache_minibatch(plant, None)


def test_a_plant_is_refused_once_the_net_takes_it_where_it_is_nonlinear(use_gpu):
    class Blind(hf.nl.Plant):
        """It shows the last output, except in a band that random trials miss."""

        def reset(self, init=None):
            self.seen = []

        def __call__(self, output):
            self.seen.append(np.where(abs(output - 7) < 0.01, 7.0, output))
            return self.seen[-1]

        def get_vecs(self):
            return np.stack(self.seen, 1), np.zeros(self.shape)

    plant, net = Blind(), hf.RNNet([1, 1], layers="linear", use_gpu=use_gpu)
    plant.shape, net.W = [2, 4, 1], [0, 5]
    net.cache_minibatch(plant, None)
    net.W = [0, 7.005]
    with pytest.raises(ValueError, match=r"where this net takes it.*StepPlant"):
        net.cache_minibatch(plant, None)


@pytest.mark.parametrize("as_tuple", [False, True])
def test_minibatches_leave_the_plant_its_size(as_tuple, use_gpu):
    plant, sizes = cart(hf, batch=10), []
    plant.shape = tuple(plant.shape) if as_tuple else plant.shape

    class Watcher(hf.opt.HessianFree):
        def compute_update(self, printing=False):
            sizes.append(len(self.net.inputs))
            return super().compute_update(printing)

    controller(plant, use_gpu=use_gpu).run_epochs(plant, None, Watcher(CG_iter=2), 2, 4, **QUIET)
    assert sizes == [4, 4, 2] * 2 and plant.shape[0] == 10


def test_a_plant_with_a_test_plant_and_test_err(use_gpu):
    plant = cart(hf)
    net, doubled = controller(plant, use_gpu=use_gpu), [hf.loss_funcs.SquaredError()] * 2
    before = net.error(inputs=plant)
    for test in (None, (plant, None)):
        history = net.run_epochs(
            plant,
            None,
            hf.opt.HessianFree(5, preconditioner=None),
            3,
            test=test,
            test_err=doubled,
            **QUIET,
        )
        np.testing.assert_allclose(history.test_error, 2 * np.array(history.train_error))
    assert history.train_error[-1] < before / 2


@pytest.mark.parametrize("name", ["forward", "error", "cache_minibatch"])
def test_a_plant_with_a_replaced_method(name):
    results = []
    for hooked in (False, True):
        plant = cart(hf, batch=5)
        plant.open_loop = name == "forward"
        net = controller(plant, dtype=np.float64)
        if hooked:
            setattr(
                net, name, lambda *args, net=net, **kw: getattr(hf.RNNet, name)(net, *args, **kw)
            )
        net.run_epochs(plant, None, hf.opt.HessianFree(3, preconditioner=None), 2, 3, **QUIET)
        results.append(net.W)
    np.testing.assert_allclose(*results, atol=1e-10)


def test_a_feed_forward_net_calls_its_plant_once_with_none(use_gpu):
    class Line(hf.nl.Plant):
        def __init__(self):
            super().__init__(stateful=False)
            self.shape, self.rng = [6, 1], np.random.default_rng(0)

        def __call__(self, output):
            assert output is None
            self.x = self.rng.standard_normal((self.shape[0], 1))
            return self.x

        def get_vecs(self):
            return self.x, 2 * self.x + 1

    net = hf.FFNet([1, 1], "linear", rng=0, use_gpu=use_gpu)
    assert net.run_epochs(Line(), None, **QUIET).stop_reason == "target_err"
    np.testing.assert_allclose(net.W, [2, 1], atol=0.01)


def test_bad_plants():
    wrong_input = variant(__call__=lambda self, output: np.ones((2, 3)))
    wrong_record = variant(get_vecs=lambda self: (np.ones((2, 4, 2)),) * 2)
    wrong_targets = variant(get_vecs=lambda self: (np.ones((2, 5, 2)), np.ones((2, 5, 1))))
    unsized = cart(hf, batch=0)
    for plant, message in [
        (wrong_input, r"the input from Variant must have shape \(2, 2\), not \(2, 3\)"),
        (wrong_record, r"Variant.get_vecs\(\) must return inputs of shape \(2, 5, 2\)"),
        (wrong_targets, r"Variant.get_vecs\(\): targets must have shape \(2, 5, 2\)"),
        (unsized, r"Cart.shape must be \[batch, steps, features\]"),
    ]:
        size = plant.shape[0]
        with pytest.raises(ValueError, match=message):
            controller(plant).run_epochs(plant, None, minibatch_size=2)
        assert plant.shape[0] == size

    plant = cart(hf)
    with pytest.raises(ValueError, match="targets must be None with a plant"):
        controller(plant).run_epochs(plant, np.zeros((3, 5, 2)))
    with pytest.raises(ValueError, match="each layer needs its own stateful nonlinearity"):
        hf.RNNet([2, 2, 2], layers=smoother(hf)).predict(plant)


def test_a_plant_can_grow_longer_during_a_run():
    plant = cart(hf, steps=2)
    net = controller(plant)

    def lengthen(net, history):
        plant.shape[1] += 1

    net.run_epochs(plant, None, hf.opt.SGD(0), 3, callback=lengthen, **QUIET)
    assert net.inputs.shape == (3, 4, 2)


def test_running_a_plant_needs_no_record():
    plant = cart(hf)
    plant.get_vecs = None
    assert controller(plant).predict(plant).shape == (3, 5, 2)


def test_released_files_with_a_plant_open_and_go_on_round_the_loop():
    pickled, outputs = pickle.loads((FOLDER / "pendulum.pkl").read_bytes())
    for net in pickled, hf.load(FOLDER / "pendulum.npz", classes=[Pendulum]):
        plant = net.layers[-1]
        np.testing.assert_allclose(net.predict(plant), outputs, atol=1e-4)
        before = net.error(inputs=plant)
        errors = net.run_epochs(plant, None, max_epochs=3, **QUIET).train_error
        assert (np.diff([before, *errors]) < 0).all()


def test_a_check_says_what_becomes_of_the_loop():
    assert "derivatives go round it" in str(hf.check_derivatives(cart(hf)))
    assert "will refuse it" in str(hf.check_derivatives(observing(lambda x, t: np.sin(x))))
