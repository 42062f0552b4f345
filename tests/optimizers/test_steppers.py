"""What every stepper promises, and that strategies and preconditioners combine freely."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.optimizers import SGD, HessianFree
from hessianfree.optimizers.base import stepper_of
from hessianfree.optimizers.choice import method_for
from hessianfree.optimizers.coordinates import StandardCoordinates
from hessianfree.optimizers.gauss_newton import GaussNewtonState, GaussNewtonStepper
from hessianfree.optimizers.options import Options
from hessianfree.optimizers.strategies import LongSolves, ShortSolves

X = np.random.default_rng(0).standard_normal((40, 3))
Y = np.sin(X[:, :2])


def cached_net(optimizer):
    net = hf.FFNet([3, 4, 2], layers=["linear", "tanh", "linear"], rng=0, dtype=np.float64)
    net.optimizer = optimizer
    net.cache_minibatch(X, Y)
    return net


def step(stepper, net):
    with net.__cached_batch__() as batch:
        objective, free = batch.problem()
        net.W += stepper.step(stepper.plan(batch.sizes(), objective.backend), objective, free)


class Watching(HessianFree):
    def compute_update(self, printing=False):
        return super().compute_update(printing)


@pytest.mark.parametrize("new", [SGD, Watching, lambda: HessianFree(preconditioner="kronecker")])
def test_a_state_dict_and_a_release_leave_the_next_steps_as_they_were(new):
    whole, parted = cached_net(new()), cached_net(new())
    for _ in range(4):
        step(stepper_of(whole.optimizer), whole)
        step(stepper := stepper_of(parted.optimizer), parted)
        stepper.release()
        parted.optimizer = new()
        stepper_of(parted.optimizer).load_state_dict(stepper.state_dict())
    np.testing.assert_array_equal(parted.W, whole.W)


@pytest.mark.parametrize("strategy", [LongSolves, ShortSolves])
@pytest.mark.parametrize("name", [None, "diagonal", "kronecker", "exact"])
def test_any_strategy_works_with_any_preconditioner(strategy, name):
    net = cached_net(HessianFree())
    stepper = GaussNewtonStepper(
        net.optimizer,
        lambda: Options(name, 10, 0),
        lambda *arguments: method_for(*arguments)._replace(strategy=strategy),
        StandardCoordinates(),
        GaussNewtonState(),
    )
    before = net.error()
    for _ in range(10):
        step(stepper, net)
    assert net.optimizer.last_update.loss == pytest.approx(net.error()) and net.error() < before / 5


def test_a_users_own_names_mean_nothing_to_training():
    class Own(hf.opt.Optimizer):
        plan = step = memory = state_dict = release = traits = summary = None
        weight_decay = last_choice = damping = "its own"

        def compute_update(self, printing=False):
            return -0.1 * self.net.calc_grad()

    own, built_in = cached_net(Own()), cached_net(SGD(0.1))
    for net in own, built_in:
        net.run_epochs(X, Y, max_epochs=3, print_period=None)
    np.testing.assert_allclose(own.W, built_in.W, rtol=1e-10)


def test_an_edit_of_init_delta_is_where_the_next_solve_starts():
    edited, assigned, left = (cached_net(HessianFree(2, preconditioner=None)) for _ in range(3))
    for net in edited, assigned, left:
        net.W += net.optimizer.compute_update()
    edited.optimizer.init_delta[:] = 0
    assigned.optimizer.init_delta = np.zeros(assigned.W.size)
    updates = [net.optimizer.compute_update() for net in (edited, assigned, left)]
    np.testing.assert_array_equal(updates[0], updates[1])
    assert not np.allclose(updates[0], updates[2])
