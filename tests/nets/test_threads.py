"""One net in several threads: every answer is right, and a run is not disturbed."""

import copy
import pickle
import sys
import threading
from concurrent.futures import Future

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.optimizers.base import stepper_of
from hessianfree.optimizers.gauss_newton import GaussNewtonStepper

X = np.random.default_rng(0).uniform(-1, 1, (24, 2))
Y = X[:, 0] * X[:, 1]
SEQUENCES = X.reshape(4, 6, 2)
QUIET = {"print_period": None, "target_err": None}
PATIENCE = 60  # seconds, after which threads count as deadlocked


@pytest.fixture(autouse=True)
def _threads_that_switch_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def started(work):
    future = Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def at_once(*works):
    return [future.result(PATIENCE) for future in list(map(started, works))]


def assert_right_at_once(works, times=30):
    expected = [[work()] * times for work in works]
    found = at_once(*(lambda work=work: [work() for _ in range(times)] for work in works))
    np.testing.assert_equal(found, expected)


def new_net(*middle, **options):
    return hf.FFNet([nn.Input(2), nn.Dense(5, "tanh"), *middle, nn.Dense(1)], rng=0, **options)


class Leaky(hf.nl.Continuous):
    """Its state is in the object, and not in the net's buffers."""

    def activation(self, x):
        return super().activation(x)


class Calling(hf.nl.Tanh):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def activation(self, x):
        self.call()
        return np.tanh(x)


def test_every_call_is_right(use_gpu):
    net = new_net(use_gpu=use_gpu)
    net.optimizer, v = hf.opt.SGD(), np.linspace(-1, 1, net.W.size)
    net.cache_minibatch(X, Y)
    matrix = net.gauss_newton(X, Y)
    works = [
        lambda: net.predict(X),
        lambda: net.predict(-X),
        lambda: net.forward(X, v),
        lambda: (net.error(v), net.error(), net.error(-v, X, Y)),
        lambda: (net.calc_grad(), net.calc_G(v), net.activations),
        lambda: (net.calc_G(-v), net.optimizer.compute_update()),
        lambda: matrix @ v,
        lambda: matrix @ -v,
    ]
    assert_right_at_once(works, 8 if use_gpu else 60)


def test_nets_that_share_the_state_of_a_nonlinearity():
    layers = [nn.Input(2), nn.Recurrent(4, Leaky("tanh", 2)), nn.Dense(1)]
    net, other = hf.RNNet(layers, rng=0), hf.RNNet(layers, rng=1)
    twin, state = copy.copy(net), net.final_state(SEQUENCES)
    works = [
        lambda: net.predict(SEQUENCES),
        lambda: net.step(X[:4], state),
        lambda: twin.predict(-SEQUENCES),
        lambda: other.final_state(SEQUENCES),
    ]
    assert_right_at_once(works)


def through_a_file(net):
    net.save("net.npz")
    return hf.load("net.npz")


@pytest.mark.parametrize("preconditioner", [None, "kronecker", "exact"])
def test_readers_see_whole_weights_and_leave_the_run_alone(preconditioner, use_gpu, monkeypatch):
    def train(net):
        optimizer = hf.opt.HessianFree(3, preconditioner=preconditioner)
        return net.run_epochs(X, Y, optimizer, 3 if use_gpu else 10, 6, **QUIET).train_error

    def noted(stepper, *arguments):
        if stepper is stepper_of(alone.optimizer):
            visited.append(alone.W.copy())
        else:
            is_under_way.set()
        return update(stepper, *arguments)

    alone, net = (new_net(nn.Dropout(0.1), use_gpu=use_gpu) for _ in range(2))
    visited, update, is_under_way = [], GaussNewtonStepper.step, threading.Event()
    monkeypatch.setattr(GaussNewtonStepper, "step", noted)
    errors = train(alone)
    outputs = [alone.forward(X, weights)[-1] for weights in [*visited, alone.W]]

    def keep_reading(predict):
        is_under_way.wait(PATIENCE)
        found = [predict()]
        while not run.done():
            found.append(predict())
        return found

    clones = [copy.copy, copy.deepcopy, through_a_file, lambda x: pickle.loads(pickle.dumps(x))]
    readers = [lambda: net.predict(X), lambda: alone.forward(X, net.W.copy())[-1]]
    readers += [lambda clone=clone: clone(net).predict(X) for clone in clones]
    run = started(lambda: train(net))
    for answers in at_once(*(lambda each=each: keep_reading(each) for each in readers)):
        assert all(any(np.allclose(x, output, 0, 1e-6) for output in outputs) for x in answers)
    assert run.result() == errors
    np.testing.assert_array_equal(net.W, alone.W)


@pytest.mark.parametrize(
    "disturb",
    [
        lambda net: net.run_epochs(X, Y, **QUIET),
        lambda net: copy.copy(net).run_epochs(X, Y, **QUIET),
        lambda net: new_net().run_epochs(X, Y, net.optimizer, **QUIET),
        lambda net: setattr(new_net(), "optimizer", net.optimizer),
        lambda net: net.cache_minibatch(X[:3], Y[:3]),
        lambda net: net.calc_grad(),
        lambda net: net.inputs,
        lambda net: net.optimizer.compute_update(),
        lambda net: net.init_weights([(2, 2)]),
        lambda net: net.W.fill(0),
        lambda net: setattr(net, "W", 0 * net.W),
        lambda net: setattr(net, "mask", [0]),
        lambda net: setattr(net, "memory_limit", 2**20),
        lambda net: setattr(net, "optimizer", hf.opt.SGD()),
    ],
)
def test_what_would_disturb_a_run_is_refused(disturb):
    def callback(net, history):
        with pytest.raises((RuntimeError, ValueError), match=r"deepcopy|read-only"):
            at_once(lambda: disturb(net))

    net, alone = new_net(), new_net()
    net.run_epochs(X, Y, None, 3, 8, callback=callback, **QUIET)
    alone.run_epochs(X, Y, None, 3, 8, **QUIET)
    np.testing.assert_array_equal(net.W, alone.W)
    at_once(lambda: net.run_epochs(X, Y, None, 1, **QUIET))


def test_a_callback_may_wait_for_another_thread_that_uses_the_net(use_gpu):
    def look(net):
        twin = copy.deepcopy(net)
        twin.run_epochs(X, Y, None, 1, **QUIET)
        return net.error(None, X, Y), net.predict(X), net.gauss_newton(X, Y) @ net.W, twin.W

    def callback(net, history):
        np.testing.assert_equal(at_once(lambda: look(net)), [look(net)])

    new_net(use_gpu=use_gpu).run_epochs(X, Y, None, 2, callback=callback, **QUIET)


def test_different_nets_on_the_cpu_compute_at_the_same_time():
    both = Calling(lambda: barrier.wait(PATIENCE))
    barrier, nets = threading.Barrier(2), [hf.FFNet([2, 1], both, rng=0) for _ in range(2)]
    first, second = at_once(*(lambda net=net: net.predict(X) for net in nets))
    np.testing.assert_array_equal(first, second)


def test_a_net_on_the_gpu_may_call_one_that_another_thread_uses(gpu):
    inner = new_net(use_gpu=True)
    outer = hf.FFNet([2, 1], Calling(lambda: inner.predict(X)), rng=0, use_gpu=True)
    assert_right_at_once([lambda: outer.predict(X), lambda: inner.predict(-X)])


def test_nets_that_would_wait_for_each_other_are_refused():
    def call(other):
        if not hasattr(seen, "call"):
            seen.call = barrier.wait(PATIENCE)
            nets[other].predict(X)

    barrier, seen = threading.Barrier(2), threading.local()
    nets = [hf.FFNet([2, 1], Calling(lambda other=other: call(other))) for other in (1, 0)]
    futures = [started(lambda net=net: net.predict(X)) for net in nets]
    assert any("call each other" in str(each.exception(PATIENCE)) for each in futures)
