"""Kernels are compiled once, only if a net may need them, and ahead of time on spare cores."""

import importlib
import os
import subprocess
import sys
import threading
from unittest.mock import Mock

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.cuda.driver import device, libraries, nvcc, sources
from hessianfree.gpu import GPUUnavailableError
from hessianfree.support import host_memory
from hessianfree.support.ahead import Ahead
from tests.conftest import SEARCH_PATH
from tests.emulator import compiler, driver

X = np.random.default_rng(0).standard_normal((12, 3)).astype(np.float32)


def predicted():
    return hf.FFNet([3, 4, 2], rng=0, use_gpu=True).predict(X)


def settle():
    for thread in threading.enumerate():
        if thread.name == "hessianfree":
            thread.join()


@pytest.fixture
def restart(machine, monkeypatch, tmp_path):
    """Acts as a new process with so many cores does, and returns a mock of the compiler."""
    monkeypatch.delenv("PYCUDA_DISABLE_CACHE")
    monkeypatch.setenv("PYCUDA_CACHE_DIR", str(tmp_path / "new" / "cache"))
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 2**40)
    monkeypatch.setattr(host_memory, "usable_cores", lambda: 1)
    monkeypatch.setattr(nvcc, "_MOST_WORKERS", 24)
    monkeypatch.setattr("hessianfree.support.ahead._PATIENCE_SECONDS", None)
    real = compiler.compile

    def restart(cores=1):
        settle()
        monkeypatch.setattr(host_memory, "usable_cores", lambda: cores)
        monkeypatch.setattr(device, "_devices", {})
        monkeypatch.setattr(nvcc, "_ahead", Ahead())
        monkeypatch.setattr(compiler, "compile", build := Mock(wraps=real))
        return build

    yield restart
    settle()


def programs_of(build):
    settle()
    return sorted(call.args[0] for call in build.call_args_list)


# The disk


def test_one_core_compiles_only_what_is_launched_and_only_once(restart):
    build, expected = restart(), predicted()
    assert sources.program(sources.FLOAT32, "activate.cu") in programs_of(build)
    assert sources.program(sources.FLOAT32, "cg.cu") not in programs_of(build)
    build = restart(cores=16)
    np.testing.assert_array_equal(predicted(), expected)
    assert not programs_of(build)


@pytest.mark.parametrize("kept", [0, -1])
def test_a_damaged_file_is_replaced(kept, restart, tmp_path):
    build, expected = restart(), predicted()
    for path in (tmp_path / "new" / "cache").iterdir():
        path.write_bytes(path.read_bytes()[:kept])
    for programs in programs_of(build), []:
        build = restart()
        np.testing.assert_array_equal(predicted(), expected)
        assert programs_of(build) == programs


def test_a_file_that_the_driver_refuses_is_replaced(restart, machine, monkeypatch):
    monkeypatch.setattr(machine, "driver", (13, 0))
    monkeypatch.setattr(machine, "toolkit", (13, 0))
    restart()
    expected = predicted()
    machine.driver = machine.toolkit = 12, 4
    restart()
    np.testing.assert_array_equal(predicted(), expected)


def test_a_file_serves_one_card_and_one_version_of_its_headers(restart, monkeypatch):
    restart()
    nvcc.Build("", (9, 0)).store(b"cubin")
    assert nvcc.Build("", (9, 0)).stored() == b"cubin" and not nvcc.Build("", (8, 0)).stored()
    versions = Mock(side_effect=["first", "first", "second", OSError])
    monkeypatch.setattr(compiler, "preprocess_source", versions, raising=False)
    nvcc.Build("#include <mine>", (9, 0)).store(b"cubin")
    found = [nvcc.Build("#include <mine>", (9, 0)).stored() for _ in range(3)]
    assert found == [b"cubin", None, None]


@pytest.mark.parametrize("cores", [1, 2])
def test_a_folder_that_cannot_be_made_is_done_without(cores, restart, monkeypatch, tmp_path):
    expected = predicted()
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYCUDA_CACHE_DIR", str(tmp_path / "file" / "cache"))
    build = restart(cores)
    with pytest.warns(RuntimeWarning, match="set PYCUDA_CACHE_DIR"):
        np.testing.assert_array_equal(predicted(), expected)
    assert programs_of(build) == sorted(set(programs_of(build)))


# Spare cores


def test_spare_cores_compile_the_rest_of_the_core_once(restart):
    expected, build = predicted(), restart(cores=2)
    np.testing.assert_array_equal(predicted(), expected)
    core = sources.programs(sources.CORE, sources.FLOAT32)
    assert programs_of(build) == sorted([nvcc.PROBE_PROGRAM, *core])


def test_a_missing_file_starts_its_unit(restart):
    build = restart(cores=2)
    device.current_device().kernels.load("fill", np.dtype(np.float32))
    assert set(programs_of(build)) > set(sources.programs(sources.CORE, sources.FLOAT32))


@pytest.mark.parametrize(
    ("kind", "layers", "units"),
    [
        (hf.RNNet, [nn.Input(2), nn.Recurrent(3)], [sources.SCANS]),
        (hf.RNNet, [nn.Input(2), nn.GRU(3)], [sources.GATES]),
        (hf.FFNet, [nn.Input((1, 4, 4)), nn.Conv(2, 3), nn.Dense(2)], [sources.IMAGES]),
    ],
    ids=["recurrent", "gated", "images"],
)
@pytest.mark.parametrize("cores", [2, 16])
def test_a_new_net_starts_on_its_layers_kernels(kind, layers, units, cores, restart, monkeypatch):
    restart(cores)
    monkeypatch.setattr(nvcc, "compile_ahead", ahead := Mock())
    kind(layers, use_gpu=True)
    variants = [sources.FLOAT32, sources.MIXED][: 1 + (cores > 2)]
    expected = [x for u in [sources.CORE, *units] for v in variants for x in sources.programs(u, v)]
    assert sorted(ahead.call_args_list[0].args[0]) == sorted([nvcc.PROBE_PROGRAM, *expected])


def test_a_broken_compiler_is_reported_by_the_caller(restart):
    restart(cores=4).side_effect = driver.CompileError("failed", [], "", "unsupported GNU version!")
    with pytest.raises(GPUUnavailableError, match="GNU"):
        predicted()


def test_a_quota_limits_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(host_memory, "_control_groups", lambda: [tmp_path])
    for quota, cores in [("max 100000", 64), ("150000 100000", 2)]:
        (tmp_path / "cpu.max").write_text(quota)
        assert host_memory.usable_cores() == cores


# Libraries


def test_a_warm_start_imports_nothing_that_it_can_do_without(machine):
    program = """
import sys
from tests import emulator
emulator.install()
import hessianfree as hf
from hessianfree.cuda.driver import libraries
libraries.find_nvcc = lambda: "nvcc"
sys.modules["pycuda.gpuarray"] = None
x = hf.FFNet([2, 2], use_gpu=True).predict(hf.FFNet([1, 2]).W.reshape(2, 2))
print("numpy.ma" in sys.modules, "pkg_resources" in sys.modules)
hf.gpu.ops.tanh(libraries.cuda().gpuarray.to_gpu(x))
"""
    environment = os.environ | {"PYTHONPATH": SEARCH_PATH}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert result.stdout.split() == [b"False", b"False"]
    assert b"GPUUnavailableError" in result.stderr and b"PyCUDA (" in result.stderr


@pytest.mark.parametrize("has_cublas", [True, False])
def test_the_context_is_made_in_another_thread(has_cublas, machine, monkeypatch):
    threads, plain = [], Mock(**{"cuDeviceGet.return_value": 0})
    plain.cuDevicePrimaryCtxRetain = lambda *_: threads.append(threading.get_ident())
    monkeypatch.setattr(libraries, "_plain_driver", lambda: plain)
    monkeypatch.setattr(libraries, "_load", Mock(side_effect=None if has_cublas else OSError))
    libraries.prepare_context_and_cublas(3)
    assert plain.cuDeviceGet.call_args.args[1] == 3
    assert len(threads) == 1 and threads != [threading.get_ident()]


def test_a_hidden_module_can_be_imported_afterwards(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    with libraries._hidden("colorsys"), pytest.raises(ImportError):
        importlib.import_module("colorsys")
    module = importlib.import_module("colorsys")
    with libraries._hidden("colorsys"):
        assert importlib.import_module("colorsys") is module
    assert sys.modules["colorsys"] is module


# The threads


def test_a_job_is_waited_for_or_left_to_the_caller():
    ahead, has_begun, may_end, later = Ahead(), threading.Event(), threading.Event(), Mock()
    ahead.start({"a": lambda: has_begun.set() or (may_end.wait() and 1), "b": later}, workers=1)
    has_begun.wait()
    assert ahead.take("b") is None
    may_end.set()
    assert ahead.take("a") == 1
    ahead.start({"a": later, "b": later}, workers=1)
    settle()
    later.assert_not_called()


def test_a_failure_drops_the_queue_and_is_not_raised():
    ahead = Ahead()
    ahead.start({"a": Mock(side_effect=OSError), "b": lambda: 2}, workers=1)
    settle()
    ahead.start({"c": lambda: 3}, workers=1)
    settle()
    assert [ahead.take(key) for key in "abc"] == [None, None, 3]


def test_neither_a_fork_nor_the_exit_waits_for_a_job():
    program = """
import os, threading
from hessianfree.support import ahead
ahead._PATIENCE_SECONDS = None
jobs, has_begun = ahead.Ahead(), threading.Event()
jobs.start({"endless": lambda: has_begun.set() or threading.Event().wait()}, workers=1)
has_begun.wait()
print(os.wait()[1] if os.fork() else jobs.take("endless"), flush=True)
"""
    environment = os.environ | {"PYTHONPATH": SEARCH_PATH}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, timeout=300)
    assert output.split() == [b"None", b"0"]
