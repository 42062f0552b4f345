"""Users may look at a net's arrays and settings at any time, and change them."""

import copy

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import loss_funcs
from tests.cases import direction

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((8, 3)), RNG.random((8, 2))
QUIET = {"print_period": None}


def new_net(kind=hf.FFNet, **options):
    return kind([3, 4, 2], **{"rng": 0, "dtype": np.float64} | options)


def cached(x=X, y=Y, **options):
    net = new_net(**options)
    net.cache_minibatch(x, y)
    return net


def test_a_callback_edits_a_view_after_using_the_net(use_gpu):
    def prune(net, history):
        matrix, _ = net.get_weights(net.W, (0, 1))
        net.predict(X)
        matrix[:] = 0

    net = new_net(use_gpu=use_gpu)
    net.run_epochs(X, Y, hf.opt.SGD(0), 2, callback=prune, **QUIET)
    assert not net.W[:12].any()


def test_an_optimizer_probes_through_a_view(use_gpu):
    class Prober(hf.opt.Optimizer):
        def compute_update(self, printing=False):
            weights = self.net.W
            weights += 1
            self.net.error()
            weights -= 1
            return np.zeros_like(weights)

    net = new_net(use_gpu=use_gpu)
    net.run_epochs(X, Y, Prober(), 3, **QUIET)
    np.testing.assert_allclose(net.W, new_net().W, atol=1e-12)


def test_updates_by_hand_through_a_view(use_gpu):
    net, twin = cached(use_gpu=use_gpu), new_net()
    net.optimizer, weights = hf.opt.SGD(0.5), net.W
    for _ in range(3):
        weights += net.optimizer.compute_update()
    twin.run_epochs(X, Y, hf.opt.SGD(0.5), 3, **QUIET)
    np.testing.assert_allclose(net.W, twin.W, atol=1e-12)


def test_the_batch_is_a_copy_of_the_callers_data():
    class Careless(hf.FFNet):
        def forward(self, inputs, params=None, deriv=False):
            if deriv:
                inputs *= 0.5
            return super().forward(inputs, params, deriv)

    x = X.copy()
    new_net(Careless).run_epochs(x, Y, hf.opt.SGD(), 2, **QUIET)
    net = cached(x)
    np.testing.assert_array_equal(x, X)
    x *= 0
    np.testing.assert_array_equal(net.inputs, X)


@pytest.mark.parametrize("name", ["inputs", "targets", "activations", "d_activations", "d2_loss"])
def test_an_edit_of_the_batchs_arrays_is_refused(name, use_gpu):
    assert getattr(new_net(), name) is None
    net = cached(use_gpu=use_gpu)
    shown = getattr(net, name)
    with pytest.raises(AttributeError, match=f"{name} is read-only.*cache_minibatch"):
        setattr(net, name, shown)
    with pytest.raises((TypeError, ValueError), match=r"read-only|item assignment"):
        shown[-1] = 0
    with pytest.raises(ValueError, match="read-only"):
        shown[-1][0] = 0
    np.testing.assert_allclose(net.calc_grad(), cached().calc_grad(), atol=1e-12)


def test_the_batchs_arrays_follow_the_weights_the_layers_and_the_batch(use_gpu):
    net = cached(use_gpu=use_gpu)
    assert net.activations is net.activations
    net.W[0] += 1
    np.testing.assert_allclose(net.activations[-1], net.predict(X), atol=1e-12)
    net.layers[1] = hf.nl.Tanh()
    np.testing.assert_allclose(net.d_activations[1], 1 - net.activations[1] ** 2, atol=1e-12)
    net.cache_minibatch(2 * X, Y)
    np.testing.assert_allclose(net.activations[-1], net.predict(2 * X), atol=1e-12)


def test_a_subclass_that_caches_everything_itself_is_refused():
    class Own(hf.FFNet):
        def cache_minibatch(self, inputs, targets, minibatch=None):
            self.inputs, self.targets = inputs[minibatch], targets[minibatch]

    net = new_net(Own)
    with pytest.raises(AttributeError, match="inputs is read-only"):
        net.run_epochs(X, Y, **QUIET)
    np.testing.assert_array_equal(net.W, new_net().W)


def test_a_users_loss_can_change_between_calls():
    class Scaled(loss_funcs.SquaredError):
        factor = 1

        def batch_loss(self, *args):
            return self.factor * super().batch_loss(*args)

        def d_loss(self, *args):
            return [None, None, self.factor * super().d_loss(*args)[-1]]

    net = cached(loss_type=Scaled())
    error, gradient = net.error(), net.calc_grad()
    net.loss.factor = 5
    assert net.error() == pytest.approx(5 * error)
    np.testing.assert_allclose(net.calc_grad(), 5 * gradient)


def test_targets_that_no_longer_suit_the_loss(use_gpu):
    class Anything(loss_funcs.LossFunction):
        def batch_loss(self, activities, targets):
            return 0

    net = cached(y=np.arange(8.0), loss_type=Anything(), use_gpu=use_gpu)
    net.init_loss(loss_funcs.SquaredError())
    with pytest.raises(ValueError, match="do not suit this loss"):
        net.error()


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_the_batch_and_trains_apart(clone):
    net = cached()
    twin = clone(net)
    twin.W = net.W.copy()
    np.testing.assert_array_equal(twin.calc_grad(), net.calc_grad())
    twin.run_epochs(X, Y, max_epochs=1, **QUIET)
    np.testing.assert_array_equal(net.W, new_net().W)


def test_settings_per_unit_and_per_weight(use_gpu):
    def results(each):
        layers = "linear", hf.nl.ReLU(each(0.5, 4)), hf.nl.ReLU(None)
        losses = [loss_funcs.SquaredError(), loss_funcs.SparseL2(each(0.1, 4))]
        net = cached(loss_type=losses, use_gpu=use_gpu)
        net.layers = layers
        net.optimizer = hf.opt.SGD(each(0.3, 26))
        return net.calc_G(direction(net), each(2, 26)), net.optimizer.compute_update()

    np.testing.assert_allclose(
        results(lambda x, n: np.full(n, x)), results(lambda x, n: x), atol=1e-12
    )


def test_a_subclass_of_cross_entropy_keeps_its_curvature():
    class Logged(loss_funcs.CrossEntropy):
        def batch_loss(self, *args):
            return super().batch_loss(*args)

    nets = [
        cached(layers="softmax", loss_type=kind()) for kind in (Logged, loss_funcs.CrossEntropy)
    ]
    np.testing.assert_allclose(*(net.calc_G(direction(net)) for net in nets), atol=1e-12)


def test_masked_targets_are_missing():
    masked = np.ma.masked_greater(Y, 0.5)
    assert cached(y=masked).error() == cached(y=masked.filled(np.nan)).error()


def test_labels_beyond_0_and_1_are_refused_by_hand_too():
    with pytest.raises(ValueError, match="from 0 to 1 for BinaryCrossEntropy, not -1"):
        cached(y=np.sign(Y - 0.5), loss_type=loss_funcs.BinaryCrossEntropy())
