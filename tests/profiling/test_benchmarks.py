"""Every benchmark runs from its command line to its results, at a tiny size."""

import gzip
import json
import os
import runpy
import shutil
import struct
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from tests.conftest import EMULATED, SEARCH_PATH, need
from tests.emulator import compiler

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "profiling"
ON_THE_CPU = [
    "control/race_plants --problems pendulum --seconds 0 --seeds 1 --contestants numpy pytorch",
    "curvature/cg_iteration --cpu --workloads tiny --peers torch",
    "curvature/cg_iteration --cpu --workloads lenet lstm mixed-scale --tiny-layers --peers",
    "curvature/cpu_convolution --nets odd --batch 2",
    "curvature/predecessor --repeats 1",
    "curvature/sequence_length --cpu --steps 5 10 --batch 8",
    "curvature/small_recurrences --no-jax --repeats 1 --nets GRU-8:9x9 --precision float64",
    "objective/memory_limit --cpu --rows 50",
    "objective/sequence_lengths --sequences 20 --steps 3 9 --units 3 --repeats 1",
    "optimizers/preconditioner_choice --nets 2-16-16-1 Recurrent-12 --seconds 0.1",
    "optimizers/race_autoencoder --data digits --seconds 0.01 --seeds 2 --peer-batch 4",
    "optimizers/race_convolution --seconds 0.01 --seeds 1 --rates 0.01 --batch 4",
    "optimizers/race_demo --seconds 0.01 --rates 0.01",
    "optimizers/race_memory --tasks order multiplication --steps 10 --sequences 50 --units 3 "
    "--seconds 0.01 --peer-seconds 0.01 --seeds 1 --peers Adam",
    "optimizers/race_mixed_scale --seconds 0.01 --rates 0.01 --depth 2 --side 16",
    "optimizers/race_regression --problems franke rnn --seeds 1 --evaluations 2 3 --iterations 2",
    "pytorch/closure_cost --rows 40 --steps 1",
    "pytorch/race_curve_fits --problems Misra1a --random 1",
    "pytorch/race_models --problems regression convolutions transformer --seconds 0.01 --seeds 1 "
    "--tuning-runs 1 --rows 20 --peers AdamW",
    "pytorch/race_physics --seconds 0.1 --tuning 0.01 --seeds 1 --points 40 --width 3",
    "training/estimators --tables iris friedman2 --rows 40 --alphas 1",
    "training/gradients --problems friedman --rows 5",
    "training/race_identification --systems tanks --seconds 0.1 --seeds 1",
    "training/race_tables --tables borehole diabetes --rows 40 --splits 1",
    "training/update_cost --tasks noisy --rows 600 --batch 40 --epochs 1",
]
ON_THE_GPU = [
    "curvature/cg_iteration --workloads tiny --precisions tf32 --peers --floor-side 16",
    "gpu/toolbox_speed --no-cupy --side 256 --samples 10",
    "gpu/wrapper_speed --side 256 --product-side 8",
    "objective/memory_limit --data digits --rows 600 --limit 13 --updates 1 --seconds 0",
    "objective/mixed_scale_memory --depths 2 --side 12 --batch 1",
    "training/checkpoint_cost --data digits --rows 16 --epochs 1",
    "training/formula_cost --nets small --batch 8 --epochs 1 --repeats 1",
    "training/process_scaling --processes 2 --rows 64 --placements free --gpu --gpu-widths 4 8 4",
    "training/start_up --rows 8 --widths 4 3 4",
    "profile_calc_G --width 3 --batch 2",
    "profile_dot --size 5",
    "profile_rnn_calc_G --width 3 --batch 2 --steps 2",
    "threshold_calc_G --widths 2 --batches 1 3",
    "threshold_rnn_calc_G --widths 2 --batches 1 3 --steps 2",
]
TRACED = "training/update_overhead --data digits --rows 24 --batches 12 2 --updates 4"
TEST_ERROR = "optimizers/race_test_error --seconds 0.01 --rows 20 --seeds 1 --shorter 0.5"
NAMES = sorted({command.split()[0] for command in [*ON_THE_CPU, *ON_THE_GPU, TRACED, TEST_ERROR]})


def name_of(command):
    return command.split()[0]


def run(command, *more_paths):
    """As the manual has it: a module if it lies in a folder, and otherwise a script."""
    name, *options = command.split()
    module = f"profiling.{name.replace('/', '.')}"
    program = ["-m", module] if "/" in name else [FOLDER / f"{name}.py"]
    result = subprocess.run(
        [sys.executable, *program, *options],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([*more_paths, SEARCH_PATH])},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for path in Path().glob("results/*.json"):
        assert all(json.loads(path.read_text()).values())
    assert result.stdout
    return result.stdout


@pytest.fixture(autouse=True)
def _made_up_mnist(tmp_path, monkeypatch):
    monkeypatch.setenv("HESSIANFREE_DATA", str(tmp_path))
    Path("mnist").mkdir()
    images = np.random.default_rng(0).integers(256, size=(20, 28, 28), dtype=np.uint8)
    labels = np.arange(20, dtype=np.uint8) % 10
    for part in ("train", "t10k"):
        for kind, array in {"images": images, "labels": labels}.items():
            header = struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *array.shape)
            path = Path(f"mnist/{part}-{kind}-idx{array.ndim}-ubyte.gz")
            path.write_bytes(gzip.compress(header + array.tobytes()))


@pytest.fixture(autouse=True)
def _made_up_tanks():
    columns = np.random.default_rng(0).random((80, 4))
    np.savetxt("cascaded_tanks.csv", columns, "%g", ",", header="uEst,yEst,uVal,yVal", comments="")


def test_every_script_has_a_run():
    scripts = {
        path.relative_to(FOLDER).with_suffix("").as_posix()
        for path in FOLDER.rglob("*.py")
        if any(sign in path.read_text(encoding="utf-8") for sign in ("argparse", "__main__"))
    }
    assert scripts == set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_explains_itself(name):
    assert run(f"{name} --help").startswith("usage:")


@pytest.mark.parametrize("command", ON_THE_CPU, ids=name_of)
def test_runs_on_the_cpu(command):
    run(command)


@pytest.mark.parametrize("command", ON_THE_GPU, ids=name_of)
def test_runs_on_the_gpu(command, gpu):
    if "--processes" in command:
        need(shutil.which("mpiexec"), "MPI is not installed")
    run(command, *[str(ROOT / "tests/emulator/site")] * EMULATED)


def test_runs_the_race_on_test_error_in_parts_and_draws_it():
    run(f"{TEST_ERROR} --tasks smoother noisy --rates 0.001 0.01")
    run(f"{TEST_ERROR} --tasks convnet cluttered --rates 0.001 --peers Muon")
    results = json.loads(Path("results/race_test_error.json").read_text())["results"]
    assert len(results) == 2 * (3 + 6 + 1) + 2 * (3 + 1 + 1)
    assert np.isfinite([result["error"] for result in results]).all()
    table = run(f"{name_of(TEST_ERROR)} --draw results/race_test_error.json")
    assert table.count("(rate ") == 4
    assert Path("results/race_test_error.png").exists()


def test_runs_under_a_tracer(gpu, monkeypatch):
    """PyTorch's profiler cannot see the emulator, so there a list of the launches stands in."""
    if not EMULATED:
        run(TRACED)
        return
    import torch

    events, launch = [], compiler.Function.launch

    def traced(function, *arguments):
        start = time.perf_counter_ns()
        launch(function, *arguments)
        duration = time.perf_counter_ns() - start
        events.append(
            SimpleNamespace(
                name=lambda: function.name,
                start_ns=lambda: start,
                duration_ns=lambda: duration,
                device_type=lambda: torch.autograd.DeviceType.CUDA,
            )
        )

    tracer = Mock(**{"profiler.kineto_results.events.return_value": events})
    monkeypatch.setattr(compiler.Function, "launch", traced)
    monkeypatch.setattr(torch.profiler, "profile", lambda activities: nullcontext(tracer))
    monkeypatch.setattr(sys, "argv", TRACED.split())
    runpy.run_path(str(FOLDER / f"{name_of(TRACED)}.py"), run_name="__main__")
    rows = json.loads(Path("results/update_overhead.json").read_text())["results"]
    assert {"plane_step", "add_momentum"} <= {event.name() for event in events}
    assert [0 < row["its share outside kernels"] < 1 for row in rows] == [True, True]
