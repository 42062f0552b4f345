"""Users' subclasses are honoured on both devices."""

import numpy as np
import pytest

import hessianfree as hf
from tests.cases import CASES, direction

METHODS = ["forward", "error", "calc_grad", "calc_G", "cache_minibatch"]
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((8, 3)), RNG.random((8, 2))


def trained(kind=hf.FFNet, optimizer=None, x=X, **options):
    net = kind([3, 4, 2], **{"rng": 0, "dtype": np.float64} | options)
    optimizer = optimizer or hf.opt.HessianFree(CG_iter=7, preconditioner=None)
    net.run_epochs(x, Y, optimizer, 2, minibatch_size=5, print_period=None)
    return net.W


def spy(base, name, calls):
    def method(self, *args, **kwargs):
        calls.append(name)
        return getattr(base, name)(self, *args, **kwargs)

    return type("Spy", (base,), {name: method})


@pytest.mark.parametrize("name", METHODS)
def test_a_method_that_only_watches_changes_nothing(name, use_gpu):
    calls = []
    np.testing.assert_allclose(
        trained(spy(hf.FFNet, name, calls), use_gpu=use_gpu), trained(), atol=1e-9
    )
    assert len(calls) >= 4


@pytest.mark.parametrize("name", ["conjugate_gradient", "compute_update"])
def test_an_optimizer_method_that_only_watches_changes_nothing(name, use_gpu):
    calls = []
    optimizer = spy(hf.opt.HessianFree, name, calls)(CG_iter=7, preconditioner=None)
    np.testing.assert_allclose(trained(optimizer=optimizer, use_gpu=use_gpu), trained(), atol=1e-9)
    assert len(calls) == 4


def test_GPU_calc_G_is_honoured(gpu):
    calls = []
    net = spy(hf.FFNet, "GPU_calc_G", calls)
    np.testing.assert_allclose(trained(net, use_gpu=True), trained(), atol=1e-9)
    assert calls


@pytest.mark.parametrize("name", ["softmax cross-entropy", "binary cross-entropy"])
def test_a_replaced_forward_keeps_the_curvature_in_the_logits(name, use_gpu):
    plain, inputs, targets = CASES[name].build(hf)
    hooked = CASES[name].build(hf, use_gpu=use_gpu)[0]
    hooked.forward = lambda *args, **kwargs: hf.FFNet.forward(hooked, *args, **kwargs)
    for net in (plain, hooked):
        net.cache_minibatch(inputs, targets)
    np.testing.assert_allclose(
        hooked.calc_G(direction(plain)), plain.calc_G(direction(plain)), atol=1e-12
    )


def test_a_forward_that_scales_its_inputs(use_gpu):
    class Doubling(hf.FFNet):
        def forward(self, inputs, params=None, deriv=False):
            return super().forward(2 * inputs, params, deriv)

    np.testing.assert_allclose(trained(Doubling, use_gpu=use_gpu), trained(x=2 * X), atol=1e-9)
    np.testing.assert_array_equal(
        Doubling([3, 2], rng=0).predict(X), hf.FFNet([3, 2], rng=0).predict(2 * X)
    )


def test_weight_decay_written_as_a_subclass(use_gpu):
    class Decaying(hf.FFNet):
        def error(self, W=None, inputs=None, targets=None):
            W = self.W if W is None else W
            return super().error(W, inputs, targets) + 0.05 * W @ W

        def calc_grad(self):
            return super().calc_grad() + 0.1 * self.W

        def calc_G(self, v, damping=0, out=None):
            return super().calc_G(v, damping + 0.1, out)

    built_in = trained(
        optimizer=hf.opt.HessianFree(CG_iter=7, weight_decay=0.1, preconditioner=None)
    )
    np.testing.assert_allclose(trained(Decaying, use_gpu=use_gpu), built_in, atol=1e-9)


def test_an_optimizer_of_ones_own(use_gpu):
    class Descent(hf.opt.Optimizer):
        def compute_update(self, printing=False):
            return -0.3 * self.net.calc_grad()

    np.testing.assert_allclose(
        trained(optimizer=Descent(), use_gpu=use_gpu),
        trained(optimizer=hf.opt.SGD(0.3)),
        atol=1e-12,
    )


def test_subclasses_of_built_in_maths(use_gpu):
    class SecretlyTanh(hf.nl.Logistic):
        def activation(self, x):
            return np.tanh(x)

        def d_activation(self, x, a):
            return 1 - a**2

    class Doubled(hf.loss_funcs.SquaredError):
        def loss(self, *args):
            return [None, None, 2 * super().loss(*args)[-1]]

        def d_loss(self, *args):
            return [None, None, 2 * super().d_loss(*args)[-1]]

        def d2_loss(self, *args):
            return [None, None, 2 * super().d2_loss(*args)[-1]]

    np.testing.assert_allclose(
        trained(layers=SecretlyTanh(), loss_type=Doubled(), use_gpu=use_gpu),
        trained(layers="tanh", loss_type=[hf.loss_funcs.SquaredError()] * 2),
        atol=1e-9,
    )


def test_a_test_error_of_ones_own_gets_its_labels_as_given():
    class Wrong(hf.loss_funcs.LossFunction):
        @hf.loss_funcs.output_loss
        def loss(self, output, labels):
            return output.argmax(axis=1) != labels

    net, labels = hf.FFNet([3, 2], rng=0), Y.argmax(axis=1)
    history = net.run_epochs(
        X, Y, max_epochs=1, test=(X, labels), test_err=Wrong(), print_period=None
    )
    assert history.test_error == [np.mean(net.predict(X).argmax(axis=1) != labels)]


@pytest.mark.parametrize(
    "name", ["pointwise", "hidden losses", "softmax cross-entropy", "user's own"]
)
def test_debug_accepts_right_derivatives(name):
    net, inputs, targets = CASES[name].build(hf, debug=True, dtype=np.float32)
    assert len(net.run_epochs(inputs, targets, max_epochs=3, print_period=None).seconds) == 3
    assert net.W.dtype == np.float64


def test_debug_accepts_relu_at_its_kink():
    net = hf.FFNet([2, 6, 6, 1], "relu", debug=True, rng=1)
    x = [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert net.run_epochs(x, [1, 0, 0, 1], max_epochs=5, print_period=None).train_error[-1] < 0.3


def test_debug_raises_on_a_wrong_derivative_before_any_update(use_gpu):
    class Sloppy(hf.nl.Tanh):
        def d_activation(self, x, a):
            return 1 - a

    net = hf.FFNet([3, 4, 2], Sloppy(), debug=True, rng=0, use_gpu=use_gpu)
    before = net.W.copy()
    with pytest.raises(AssertionError, match="finite differences give"):
        net.run_epochs(X, Y)
    np.testing.assert_array_equal(net.W, before)


def test_a_net_with_an_override_that_would_be_bypassed_is_not_trained():
    class Tied(hf.FFNet):
        def get_weights(self, params, conn):
            return super().get_weights(params, (0, 1))

    with pytest.warns(UserWarning, match="Tied replaces get_weights"):
        net = Tied([3, 4, 2], rng=0)
    before = net.W.copy()
    with pytest.raises(TypeError, match=r"Tied replaces get_weights.*replace forward"):
        net.run_epochs(X, Y)
    net.cache_minibatch(X, Y)
    net.optimizer = hf.opt.HessianFree()
    with pytest.raises(TypeError, match="Tied replaces get_weights"):
        net.optimizer.compute_update()
    np.testing.assert_array_equal(net.W, before)


def test_a_helper_may_be_replaced_together_with_its_callers():
    class Own(hf.FFNet):
        J_dot = staticmethod(np.multiply)

        def calc_grad(self):
            return super().calc_grad()

        def calc_G(self, v, damping=0, out=None):
            return super().calc_G(v, damping, out)

    errors = Own([3, 4, 2], rng=0).run_epochs(X, Y, max_epochs=2, print_period=None).train_error
    assert errors[1] < errors[0]


def test_a_replaced_static_method_is_noticed_too():
    with pytest.warns(UserWarning, match="Own replaces J_dot,"):
        type("Own", (hf.FFNet,), {"J_dot": staticmethod(np.multiply)})([2, 2])


def test_an_epoch_of_ones_own_that_run_epochs_would_ignore_is_refused():
    with pytest.warns(UserWarning, match="Own replaces _run_epoch,"):
        net = type("Own", (hf.FFNet,), {"_run_epoch": lambda *_: None})([3, 2])
    with pytest.raises(TypeError, match=r"Own replaces _run_epoch.*replace run_epochs"):
        net.run_epochs(X, Y)


def test_a_method_that_is_set_on_a_net_in_mid_run_counts_until_it_is_removed():
    def callback(net, history):
        weights.append(net.W.copy())
        if len(weights) == 1:
            net.calc_grad = lambda: np.zeros_like(net.W)
        elif len(weights) == 2:
            del net.calc_grad

    net, weights = hf.FFNet([3, 4, 2], rng=0), []
    net.run_epochs(X, Y, hf.opt.SGD(), 3, callback=callback, print_period=None)
    assert (weights[1] == weights[0]).all() and (weights[2] != weights[1]).all()
