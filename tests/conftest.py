"""GPU tests run on a GPU if there is one, and otherwise on the emulator."""

import dataclasses
import gc
import os
import shutil
import subprocess
import sys

# Many small products are slower on several threads, and the tests run in several processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["MPLBACKEND"] = "Agg"

import pytest

from hessianfree.backend import cpu_scans
from hessianfree.cuda.driver import device, libraries
from tests import emulator
from tests.exhaustive import is_exhaustive

#: A PYTHONPATH with which another process finds all that this one does.
SEARCH_PATH = os.pathsep.join([os.path.dirname(os.path.dirname(__file__)), *sys.path])


def _has_gpu():
    probe = "from pycuda import driver; driver.init(); driver.Device(0)"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


EMULATED = not _has_gpu()
if EMULATED:
    emulator.install()


def need(available, reason):
    """Skip for a missing tool, except where everything has to run."""
    if not available:
        (pytest.fail if os.environ.get("HESSIANFREE_NO_SKIPS") else pytest.skip)(reason)


def tune(monkeypatch, module, name, **fields):
    """Replace some fields of one of a `tuning` module's dataclasses."""
    monkeypatch.setattr(module, name, dataclasses.replace(getattr(module, name), **fields))


def pytest_report_header():
    return f"GPU tests run on {'the emulator' if EMULATED else 'hardware'}"


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        test, _, case = item.nodeid.removeprefix("tests/").partition("[")
        if is_exhaustive(test, case.removesuffix("]")):
            item.add_marker("exhaustive")


def pytest_collection_finish():
    # The library collects garbage when memory is short, which need not walk all of PyTorch.
    gc.collect()
    gc.freeze()


@pytest.fixture
def gpu(monkeypatch):
    """PyCUDA's gpuarray module, with the GPU ready."""
    if EMULATED:
        need(shutil.which("g++"), "there is no GPU, and no g++ to emulate one with")
        monkeypatch.setattr(libraries, "find_nvcc", lambda: "nvcc")
    from hessianfree.gpu import init_kernels

    init_kernels()
    yield libraries.cuda().gpuarray
    if EMULATED:
        emulator.machine.finish()
        emulator.machine.check_guards()


@pytest.fixture
def machine(gpu):
    """The emulator, which counts what it is asked to do."""
    if not EMULATED:
        pytest.skip("only the emulator counts launches and transfers")
    return emulator.machine


@pytest.fixture
def fresh_device(gpu, monkeypatch):
    """Makes the library look at the card and its libraries again."""
    kernels = device.current_device().kernels
    monkeypatch.setattr(device, "_devices", {})
    monkeypatch.setattr(device, "Kernels", lambda capability: kernels)


@pytest.fixture(params=["ascending", "descending"] if EMULATED else ["hardware"])
def thread_order(request, gpu, monkeypatch):
    monkeypatch.setattr(emulator.machine, "reversed", request.param == "descending")


@pytest.fixture(params=[False, True], ids=["cpu", "gpu"])
def use_gpu(request):
    if request.param:
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def cpu_steps(monkeypatch):
    """The CPU takes the step-by-step loops, which are the oracles of all scans."""
    tune(monkeypatch, cpu_scans, "SCANS", most_products=0)


@pytest.fixture(autouse=True)
def _in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
