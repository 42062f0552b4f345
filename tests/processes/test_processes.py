"""Training in several processes, under a real mpiexec. `process_checks.py` has most checks."""

import importlib.util
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.support import launchers
from profiling.support import launching
from tests.conftest import EMULATED, need

ROOT = Path(__file__).parents[2]


def mpiexec(count, *arguments, succeeds=True):
    need(shutil.which("mpiexec") and importlib.util.find_spec("mpi4py"), "MPI is not installed")
    result = launching.mpiexec(count, *arguments)
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    print(result.stdout)
    return result


def run_checks(count, *arguments):
    assert "passed" in mpiexec(count, ROOT / "tests/processes/process_checks.py", *arguments).stdout


@pytest.mark.parametrize("count", [1, 2, 3])
def test_processes_agree(count):
    run_checks(count, "agreement")


def test_training():
    run_checks(3, "training")


def test_chunks():
    run_checks(3, "chunks")


def test_failures_end_all_processes():
    run_checks(3, "failures")


def test_two_ranks_on_the_gpu(gpu):
    run_checks(2, "gpu", *["emulated"] * EMULATED)


@pytest.mark.parametrize("size, value", [("1 - rank", "0"), ("1", "[0, float('nan')][rank]")])
def test_an_uncaught_error_before_or_in_the_call_ends_the_job(size, value):
    program = f"""
import hessianfree as hf
from mpi4py import MPI
rank = MPI.COMM_WORLD.rank
hf.FFNet([1, {size}]).run_epochs([{value}], [0], comm=MPI.COMM_WORLD)
"""
    assert "ValueError" in mpiexec(2, "-c", program, succeeds=False).stderr


def test_the_demo_learns_and_only_rank_0_reports():
    printed = mpiexec(2, ROOT / "demos/processes.py", "--rows", 3001, "--epochs", 30).stdout
    (line,) = (line for line in printed.splitlines() if "3,001 rows" in line)
    assert float(line.split()[-1]) < 0.03


def test_the_model_of_scaling():
    scaling = importlib.import_module("profiling.training.process_scaling")
    link = scaling.Link(latency=2e-6, bandwidth=1e9)
    # Of 8 processes: 3 rounds for the roll call and 3 for the sum, and 7/8 of the bytes twice.
    assert link.seconds(8, 8e6) == pytest.approx(6 * 2e-6 + 14e-3)
    fitted = scaling.Link.fit(8, {size: link.seconds(8, size) for size in (4, 1e4, 1e7)})
    assert fitted == pytest.approx(link)


def test_the_count_of_timed_exchanges_does_not_depend_on_the_clock():
    group = Mock()
    importlib.import_module("profiling.training.process_scaling").exchange_seconds(group, Mock(), 4)
    assert group.all_reduce.call_count == 2 + 9


def test_the_local_rank_counts_only_with_mpi4py(monkeypatch):
    monkeypatch.delitem(sys.modules, "mpi4py", raising=False)
    monkeypatch.setenv("SLURM_LOCALID", "3")
    assert launchers.local_rank() == 0
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert launchers.local_rank() == 3
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_RANK", "1")
    assert launchers.local_rank() == 1


def test_a_missing_mpi4py_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match='the extra "mpi"'):
        hf.FFNet([1, 1]).run_epochs(np.ones(2), np.ones(2), comm=object())
