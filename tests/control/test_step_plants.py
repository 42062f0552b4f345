"""Training on a `StepPlant`, simulating it, and what it refuses."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.training.updates import Updater
from tests.control import plants
from tests.control.plants import pendulum

QUIET = {"print_period": None}
NOISE = np.random.default_rng(0)


def controller(kind=nn.Dense, **options):
    return plants.controller(kind(6, "tanh"), inputs=2, outputs=1, **options)


def test_a_pendulum_is_held_upright_from_new_starts():
    net, plant = controller(), pendulum(32)
    errors = net.run_epochs(plant, None, max_epochs=20, **QUIET).train_error
    assert (np.diff(errors) <= 0).all()
    states = plant.simulate(net, pendulum(50, seed=1).starts, steps=60).states
    assert abs(states[:, 20:] - [np.pi, 0]).max() < 1e-3


def test_a_new_net_starts_on_shorter_horizons_even_if_the_whole_one_overflows():
    goal = np.full((60, 1), np.nan)
    goal[-1] = 0.5
    plant = hf.StepPlant({"x": "x + 0.1 * (x**3 + x + u)"}, [-1, -0.3, 0.4, 1], 60, goal=goal)
    net = plants.controller(inputs=1, outputs=1)
    assert net.error(inputs=plant) == np.inf
    assert net.run_epochs(plant, None, max_epochs=3, **QUIET).train_error[-1] < 1e-4
    assert plant.steps == 60 and net.inputs.shape == (4, 60, 1)


def standing():
    """An optimizer that leaves the weights as the warm-up has."""
    return hf.opt.HessianFree(init_damping=1e15)


@pytest.mark.parametrize("through", ["net", "file", "pickle", "checkpoint"])
def test_a_warm_up_that_runs_out_of_time_goes_on(through):
    plant, whole, net = pendulum(4), controller(), controller()
    whole.run_epochs(plant, None, standing(), 1, **QUIET)
    options = QUIET | ({"checkpoint": "run.npz"} if through == "checkpoint" else {})
    history = net.run_epochs(plant, None, standing(), max_time=0, **options)
    assert history.stop_reason == "max_time" and len(history.train_error) == 1
    assert history.train_error[0] == pytest.approx(net.error(inputs=plant))
    net.save("net.npz")
    ways = {"net": net, "file": hf.load("net.npz"), "pickle": pickle.loads(pickle.dumps(net))}
    net = ways.get(through) or controller()
    net.run_epochs(plant, None, standing(), 1, **options)
    np.testing.assert_allclose(net.W, whole.W, atol=1e-6)


def test_weights_that_are_set_end_a_paused_warm_up():
    plant, net = pendulum(4), controller()
    net.run_epochs(plant, None, max_time=0, **QUIET)
    net.W = given = net.W / 2
    net.run_epochs(plant, None, standing(), 1, **QUIET)
    np.testing.assert_allclose(net.W, given, atol=1e-6)


def test_a_plant_in_physical_units():
    starts = np.linspace(280, 320, 8)
    heater = hf.StepPlant({"T": "T + (290 - T) / 20 + u / 2"}, starts, 20, goal=340, settle=12)
    net = plants.controller(nn.Dense(4, "tanh"), inputs=1, outputs=1)
    history = net.run_epochs(heater, None, max_epochs=10, **QUIET)
    assert abs(heater.simulate(net, [[305]]).states[0, -1, 0] - 340) < 0.01
    assert (np.diff(history.train_error) <= 0).all() and not any(history.weight_decay)


def test_a_linear_net_finds_the_gain_of_riccati():
    from scipy.linalg import solve_discrete_are

    a, b = np.array([[1, 0.5], [0, 0.9]]), np.array([[0], [0.5]])
    starts = np.vstack([np.eye(2), -np.eye(2)])
    plant = hf.StepPlant(lambda x, u: x @ a.T + u @ b.T, starts, 30, effort=0.5)
    net = plants.controller(inputs=2, outputs=1, load_weights=np.zeros(3))
    net.run_epochs(plant, None, max_epochs=40, **QUIET)
    p = solve_discrete_are(a, b, np.eye(2), 0.5)
    gain = np.linalg.solve(0.5 + b.T @ p @ b, b.T @ p @ a)
    np.testing.assert_allclose(net.W, [*-gain[0], 0], atol=1e-4)


@pytest.mark.parametrize("kind", [nn.Dense, nn.Recurrent])
@pytest.mark.parametrize("name", [None, "diagonal", "kronecker", "exact"])
def test_the_loss_never_rises(kind, name):
    net, plant = controller(kind, load_weights=controller(kind).W), pendulum(4)
    before = net.error(inputs=plant)
    history = net.run_epochs(plant, None, hf.opt.HessianFree(5, preconditioner=name), 5, **QUIET)
    assert (np.diff([before, *history.train_error]) <= 0).all()
    assert history.train_error[-1] < before / 2 and set(history.preconditioner) == {name}


def test_a_simulation_is_the_loop_that_a_user_would_write():
    net, plant = plants.controller(nn.GRU(3)), plants.in_formulas()
    x, reference, memory = np.array([[0.1, 0.2], [1, -1]]), np.linspace(0, 1, 9), None
    found = plant.simulate(net, x, steps=9, signals={"r": reference, "M": 2})
    for t in range(9):
        w = np.array([[reference[t], 2]] * 2)
        u, memory = net.step(seen := np.stack(plants.observe(x, w), 1), memory)
        x = np.stack(plants.step(x, u, w), 1)
        expected = x, np.stack(plants.output(x, w), 1), seen, u
        np.testing.assert_allclose(np.hstack([a[:, t] for a in found]), np.hstack(expected))
    np.testing.assert_allclose(net.predict(plant), plant.simulate(net).outputs)
    assert len(net.final_state(plant).activations) == 3


def test_drawn_starts_are_new_in_each_update_and_a_checkpoint_goes_on_exactly():
    plant, seen = pendulum(starts=lambda rng: rng.uniform(-1, 1, (8, 2))), set()

    def note(net, history):
        seen.add(net.inputs[:, 0].tobytes())

    whole, resumed = controller(), controller()
    history = whole.run_epochs(plant, None, max_epochs=4, callback=note, **QUIET)
    assert len(seen | {plant.simulate(whole).observations[:, 0].tobytes()}) == 5
    assert history.train_error[-1] == whole.error(inputs=plant)
    controller().run_epochs(plant, None, max_epochs=2, checkpoint="run.npz", **QUIET)
    resumed.run_epochs(plant, None, max_epochs=4, checkpoint="run.npz", **QUIET)
    np.testing.assert_array_equal(resumed.W, whole.W)


def test_minibatches_a_test_plant_a_curriculum_and_debugging():
    net, plant, test = controller(debug=True), pendulum(5, effort=0.1), pendulum(3, seed=1)

    def lengthen(net, history):
        plant.steps += 1

    options = {"minibatch_size": 3, "test": (test, None), "callback": lengthen}
    history = net.run_epochs(plant, None, max_epochs=2, **options, **QUIET)
    assert net.inputs.shape == (2, 15, 2) and net.error(inputs=test) == min(history.test_error)


def test_a_callback_may_edit_the_task_in_place():
    plant, expected = pendulum(4, goal=np.array([np.pi, 0])), []

    def edit(net, history):
        expected.append(net.error(inputs=plant))
        plant.goal /= 2
        plant.starts[0] += 1

    history = controller().run_epochs(plant, None, max_epochs=2, callback=edit, **QUIET)
    assert history.train_error == pytest.approx(expected)


@pytest.mark.parametrize(
    "other", [{"goal": 1}, {"starts": [0.5, 2]}, {"effort": 0.1}, {"step": {"x": "x - u"}}]
)
def test_the_checkpoint_of_another_task_is_refused(other):
    def run(**options):
        net = plants.controller(inputs=1, outputs=1)
        net.run_epochs(plant_of(**options), None, max_epochs=1, checkpoint="run.npz", **QUIET)

    run()
    with pytest.raises(ValueError, match="training data differs"):
        run(**other)
    run()


def test_a_new_net_may_have_a_truncation_that_skips_steps():
    plant = plant_of(steps=20, goal=np.where(np.arange(20) % 10 < 8, np.nan, 1))
    net = plants.controller(nn.Recurrent(2), inputs=1, outputs=1, truncation=(10, 2))
    before = net.error(inputs=plant)
    assert net.run_epochs(plant, None, max_epochs=2, **QUIET).train_error[-1] < before


def test_a_measure_leaves_the_effort_out():
    net, plant = controller(), pendulum(4, effort=[0.5])
    history = net.run_epochs(plant, None, None, 1, test_err=hf.loss_funcs.SquaredError(), **QUIET)
    effort = 0.5 / 2 * np.sum(plant.simulate(net).commands ** 2) / 4
    assert history.train_error[0] - history.test_error[0] == pytest.approx(effort)


def test_many_starts_are_worked_in_chunks():
    whole, limited, plant = controller(), controller(memory_limit=400_000), pendulum(200)
    for net in whole, limited:
        net.run_epochs(plant, None, hf.opt.HessianFree(preconditioner="exact"), 1, **QUIET)
    assert limited._learner.own_objective().is_split
    np.testing.assert_allclose(limited.W, whole.W, atol=1e-8)


def test_the_trained_net_is_a_plain_one_and_plants_can_be_copied():
    net, plant = controller(), pendulum(4)
    net.run_epochs(plant, None, max_epochs=1, **QUIET)
    net.save("net.npz")
    found = plant.simulate(net)
    for other in hf.load("net.npz"), pickle.loads(pickle.dumps(net)), copy.deepcopy(net):
        np.testing.assert_allclose(other.predict(found.observations[:, 3]), found.commands[:, 3])
    assert net.error(inputs=pickle.loads(pickle.dumps(plant))) == net.error(inputs=plant)


@pytest.mark.parametrize("kind", [nn.Dense, nn.Recurrent])
def test_formulas_stay_on_the_gpu(kind, machine, monkeypatch):
    def counted(update, *arguments):
        before = machine.counts.copy()
        update(*arguments)
        counts.append(machine.counts - before)

    counts, update, nets = [], Updater._update, [controller(kind, use_gpu=x) for x in (0, 1)]
    monkeypatch.setattr(Updater, "_update", lambda *given: counted(update, *given))
    for net in nets:
        optimizer = hf.opt.HessianFree(2, preconditioner=None)
        net.run_epochs(pendulum(200, steps=3, settle=1), None, optimizer, 3, **QUIET)
    np.testing.assert_allclose(nets[1].W, nets[0].W, atol=1e-8)
    # Only the indices of the starts and some scalars travel, which is less than one step's states.
    assert max(counts[-1]["uploaded bytes"], counts[-1]["downloaded bytes"]) < 200 * 2 * 8
    assert counts[-1]["graph launches"]


def test_a_trial_that_overflows_leaves_no_trace(use_gpu):
    net = plants.controller(inputs=2, outputs=1, use_gpu=use_gpu, dtype=np.float32)
    net.cache_minibatch(pendulum(3), None)
    assert net.error(1e20 * net.W) == np.inf and net.error(net.W) == net.error()


def plant_of(step=None, starts=((0.5,), (1.0,)), steps=3, **options):
    return hf.StepPlant(step or {"x": "x + u"}, starts, steps, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": "x + u"}, "step must be a dict of formulas"),
        ({"step": {"x": "x + force"}}, "the name 'force' is unknown. It may use x, u"),
        ({"step": {"x": "x / 2"}}, "no formula of step uses the command 'u'"),
        ({"step": {"u": "u"}}, "two things called 'u'"),
        ({"step": {"sin": "u"}}, "'sin' has a meaning of its own"),
        ({"starts": np.zeros((2, 3))}, r"starts must have shape \(starts, 1\), not \(2, 3\)"),
        ({"starts": [[np.nan]]}, r"starts\[0, 0\] is nan"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"settle": 3}, "nothing is wanted"),
        ({"goal": [1, 2]}, r"goal must broadcast to \(starts, steps, outputs\)"),
        ({"effort": -1}, "effort must be finite and at least 0"),
        ({"effort": [1, 2]}, "one for each of 1 commands"),
        ({"output": "x + u"}, "output cannot use the command 'u'"),
        ({"observe": ["x", "x**2"]}, "shows the net 2 values"),
        ({"step": {"x": "a + b"}, "commands": ["a", "b"]}, "an output for each of the plant's"),
        ({"signals": {"r": [1, 2]}}, r"signals\['r'\] must broadcast to \(starts, steps\)"),
        ({"step": np.add, "observe": "x"}, "observe must be a function"),
        ({"step": lambda x, u: (x + u).T}, r"step must return shape \(211, 1\)"),
        ({"step": lambda x, u: x + u * [[1], [2]]}, "whatever differs between starts in signals="),
        ({"step": lambda x, u: x + u - x.mean()}, "must depend only on that row"),
        ({"step": lambda x, u: NOISE.normal(x + u)}, "when it was called again"),
    ],
)
def test_bad_plants(options, message):
    net = plants.controller(inputs=1, outputs=1)
    with pytest.raises((ValueError, TypeError), match=message):
        net.run_epochs(plant_of(**options), None, max_epochs=1, **QUIET)


def test_nets_that_cannot_be_in_a_loop():
    with pytest.raises(ValueError, match="targets must be None with a plant"):
        controller().run_epochs(pendulum(), np.zeros(3))
    with pytest.raises(ValueError, match="needs whole sequences"):
        controller(partial(nn.Recurrent, bidirectional=True)).predict(pendulum())
    with pytest.raises(ValueError, match="first layer must pass its inputs on"):
        hf.FFNet([nn.Input(2, "tanh"), nn.Dense(1)]).predict(pendulum())


def test_checks_of_derivatives():
    for plant in plants.in_formulas(), plants.in_numpy():
        findings = hf.check_derivatives(plant).findings
        assert [each[:2] for each in findings] == [("ok", x) for x in ("step", "observe", "output")]
    assert "a kink or a jump" in str(hf.check_derivatives(plant_of(lambda x, u: x % 1 + u)))
    for step, words in [
        (lambda x, u: np.cumsum(x, axis=0) + u, "other results"),
        (lambda x, u: x + u[:, 100:], "must return shape"),
        ({"x": "sqrt(x - 0.5) + u"}, "not finite"),
    ]:
        (problem,) = hf.check_derivatives(plant_of(step), seed=1).problems
        assert problem.subject == "step" and words in problem.detail
