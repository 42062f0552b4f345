"""The demos, the live plots and the profiling commands, at small sizes."""

import importlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import identification
from hessianfree.demos import datasets, dynamics, sequences
from hessianfree.support.commands import run_named
from hessianfree.training.loop import Run
from tests.conftest import SEARCH_PATH, tune

ROOT = Path(__file__).parents[2]
XOR = [[0, 0], [0, 1], [1, 0], [1, 1]]


def is_picture(path):
    return Path(path).read_bytes().startswith(b"\x89PNG")


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": SEARCH_PATH}
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment
    )


@pytest.mark.parametrize(
    "demo", [hf.demos.xor, hf.demos.crossentropy, hf.demos.connections, lambda: hf.demos.xor(False)]
)
def test_xor_is_learnt(demo):
    np.testing.assert_allclose(demo().predict(XOR)[:, -1], [0, 1, 1, 0], atol=0.1)


def test_the_autoencoder_learns_and_draws():
    result = hf.demos.autoencoder(seconds=0, plots="out/digits.png")
    untrained = hf.FFNet(result.net.shape, result.net.layers, rng=0)
    images = datasets.digits()[1].pixels
    assert result.test_error[-1] < 2 * untrained.error(None, images, images)
    assert is_picture("out/digits.png")


def test_mnist_reads_a_local_pickle(capsys):
    labels = np.arange(40) % 10
    part = np.eye(10, 784, dtype=np.float32)[labels], labels
    Path("mnist.pkl").write_bytes(pickle.dumps((part, part, part), protocol=2))
    optimizer = hf.opt.HessianFree(CG_iter=3, init_damping=9)
    net = hf.demos.mnist({"shape": [784, 8, 8, 10]}, {"max_epochs": 2, "optimizer": optimizer})
    assert (
        net.optimizer.CG_iter == 3
        and net.optimizer.plots["damping (log)"][0] > 3
        and net.epoch == 1
    )
    hf.demos.profile("mnist")
    assert "test accuracy" in capsys.readouterr().out


def test_the_integrator():
    net = hf.demos.integrator(run_args={"max_epochs": 50})
    assert net.predict(np.full((1, 10, 1), 0.5))[0, -1, 0] == pytest.approx(0.5, abs=0.02)
    assert is_picture("integrator.png")


def test_adding_is_solved_without_a_gpu():
    net = hf.demos.adding(T=6)
    inputs, targets = sequences.addition_task(np.random.default_rng(9), 200, 6)
    assert (inputs[..., 1].sum(axis=1) == 2).all() and is_picture("adding.png")
    assert np.mean(abs(net.predict(inputs) - targets)[:, -1] > 0.04) < 0.05


def test_the_pendulum_is_swung_up():
    net = hf.demos.plant(max_epochs=6)
    plant = hf.StepPlant(dynamics.swing, [[0.5, 0.5]], 60)
    assert abs(plant.simulate(net).states[0, -1, 0] - np.pi) < 0.05 and is_picture("plant.png")


def test_tanks():
    if not datasets.find("cascaded_tanks.csv"):
        pytest.skip("the Cascaded Tanks are neither under HESSIANFREE_DATA nor in the cache")
    assert hf.demos.tanks(max_epochs=12, starts=2) < 1 and is_picture("tanks.png")


def test_identify(monkeypatch):
    if not datasets.find("cascaded_tanks.csv"):
        pytest.skip("the Cascaded Tanks are neither under HESSIANFREE_DATA nor in the cache")
    tune(monkeypatch, identification.tuning, "SEARCH", most_restarts=0, most_hidden=0, rounds=2)
    (rmse,) = hf.demos.identify(max_time=np.inf)
    assert rmse < 2 and is_picture("tanks.png")


@pytest.mark.parametrize("script", sorted(ROOT.glob("demos/*.py")), ids=lambda p: p.stem)
def test_scripts_explain_themselves(script):
    assert python(script, "--help").stdout.startswith("usage:")


def test_demos_from_the_command_line():
    assert "target 1  output [1.]" in python("-m", "hessianfree.demos", "xor", "True").stdout
    result = python("-m", "hessianfree.gpu.profiling", "nothing")
    assert result.returncode == 1 and "profile_dot cprofile size" in result.stderr


def test_command_line_arguments():
    calls = []
    functions = {"f": lambda a, b, c=0: calls.append((a, b, c))}
    run_named("program", functions, ["f", "mnist", "{'k': 'x=1'}", "c=False"])
    assert calls == [("mnist", {"k": "x=1"}, False)]
    with pytest.raises(SystemExit, match="f: missing a required argument"):
        run_named("program", functions, ["f"])


def test_the_live_view_follows_the_file(monkeypatch):
    net, pictures = hf.FFNet([2, 3, 1], rng=0), []

    def meanwhile(_):
        pictures.append(
            Path("HF_plots.png").read_bytes() if Path("HF_plots.png").exists() else None
        )
        if len(pictures) == 3:
            raise KeyboardInterrupt
        net.run_epochs(XOR, [0, 1, 1, 0], max_epochs=3, plotting=True, print_period=None)

    monkeypatch.setattr(hf.dataplotter.time, "sleep", meanwhile)
    hf.dataplotter.run("HF_plots.pkl")
    assert pictures[0] is None and pictures[1] != pictures[2] and is_picture("HF_plots.png")


def test_the_view_in_the_background():
    program = """
import os, time, hessianfree as hf
hf.FFNet([1, 1]).run_epochs([0, 1], [0, 1], max_epochs=2, plotting=True)
view = hf.dataplotter.run_thread("HF_plots.pkl")
while view.is_alive() and not os.path.exists("HF_plots.png"):
    time.sleep(0.05)
"""
    assert python("-c", program).returncode == 0 and is_picture("HF_plots.png")


def test_a_plot_file_cannot_run_code():
    Path("plots.pkl").write_bytes(pickle.dumps({"name": [Path("anything")]}))
    with pytest.raises(ValueError, match="may not hold a pathlib"):
        hf.dataplotter.read("plots.pkl")


def test_the_threshold_sweeps(gpu, capsys):
    assert hf.gpu.profiling.threshold_calc_G([2], [1, 3]).shape == (1, 2)
    assert hf.gpu.profiling.threshold_rnn_calc_G([2, 3], [1], steps=3).min() > 0
    assert is_picture("threshold_calc_G.png") and is_picture("threshold_rnn_calc_G.png")
    assert "GPU is faster" in capsys.readouterr().out


PROFILES = [("profile_calc_G", (3, 2)), ("profile_rnn_calc_G", (3, 2, 2)), ("profile_dot", (5,))]


@pytest.mark.parametrize(("name", "sizes"), PROFILES)
def test_profiles_print_a_table(name, sizes, gpu, capsys):
    getattr(hf.gpu.profiling, name)(True, *sizes)
    assert "tottime" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "sizes"), PROFILES)
def test_profiles_start_and_stop_the_cuda_profiler(name, sizes, machine):
    before = machine.counts.copy()
    getattr(hf.gpu.profiling, name)(False, *sizes)
    counts = machine.counts - before
    assert counts["profiler starts"] == counts["profiler stops"] == 1


@pytest.fixture
def race():
    return lambda name: importlib.import_module(f"profiling.{name}")


def test_scipy_gets_the_right_jacobians(race):
    module = race("optimizers.race_regression")
    for problem in (module.Surface("franke", 0), module.Filter("rnn", 0)):
        direction = np.random.default_rng(0).standard_normal(problem.start.size)
        ahead, behind = (
            problem.net.forward(problem.x, problem.start + h * direction)[-1] for h in (1e-6, -1e-6)
        )
        found = problem.jacobian(problem.start) @ direction
        np.testing.assert_allclose(found, (ahead - behind).ravel() / 2e-6, atol=1e-6)


def test_the_curve_fits_have_their_certified_sums_of_squares(race):
    fits = list(race("pytorch.fits").nist())
    assert len(fits) == 27
    for fit in fits:
        residuals = fit.model(np, fit.solution, *fit.x) - fit.y
        # Eleven digits of the parameters cannot give Lanczos1's 1e-25.
        assert residuals @ residuals == pytest.approx(fit.least, rel=1e-9, abs=1e-20)


def test_muon_orthogonalises(race):
    import torch

    matrix = torch.tensor(
        np.random.default_rng(0).standard_normal((20, 8)) * np.geomspace(1, 0.05, 8)
    )
    singular_values = torch.linalg.svdvals(
        race("optimizers.matrix_rules")._orthogonalised(matrix).float()
    )
    assert singular_values.min() > 0.6 and singular_values.max() < 1.25


def test_the_benchmarks_of_an_iteration_run(race, use_gpu):
    workload = race("curvature.workloads").Workload((2, 12, 1), 3, 5)
    row = race("curvature.sequence_length").measure(workload, "full", use_gpu)
    assert row["steps"] == 5 and row["MiB"] > 0


def test_the_convolutional_demo_learns_and_draws(monkeypatch):
    small = [
        datasets.Images(np.kron(x.reshape(-1, 8, 8), np.ones((4, 4)))[:300, 2:-2, 2:-2], y[:300])
        for x, y in datasets.digits()
    ]
    monkeypatch.setattr(datasets, "mnist", lambda: small)
    monkeypatch.setattr(Run, "_is_out_of_time", lambda run: run._epochs >= 10)
    net, history = hf.demos.convolution(plots="digits.png")
    assert history.test_error[-1] < 0.2 and is_picture("digits.png")
    wrong = net.predict(small[1].pixels).argmax(axis=1) != small[1].labels
    assert wrong.mean() == pytest.approx(history.test_error[-1])
