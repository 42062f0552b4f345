"""What the driver, cuBLAS and nvcc document: their limits, and their ways to fail."""

import ctypes
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.cuda.backend import GpuBackend
from hessianfree.cuda.driver import libraries
from hessianfree.cuda.driver.device import current_device
from hessianfree.cuda.driver.kernels import Kernels
from tests.emulator import blas, driver, graphs
from tests.strided import Twin

X = np.random.default_rng(0).standard_normal((12, 3)).astype(np.float32)


def new_net():
    return hf.FFNet([3, 4, 3], layers="linear", rng=0, use_gpu=True)


def train(net):
    return net.run_epochs(
        X, X, hf.opt.HessianFree(3, preconditioner=None), 2, print_period=None
    ).train_error[-1]


def test_a_stride_beyond_32_bits_never_reaches_cublas(gpu):
    backend = GpuBackend(np.float32)
    first_row, out = backend.to_device(X)[:: 2**31], backend.matrix(1, 3)
    backend.matmul(first_row, backend.to_device(X[:3]), out)
    np.testing.assert_allclose(backend.download(out), X[:1] @ X[:3], atol=1e-5)


def test_misaligned_data_never_reaches_a_kernel(gpu):
    for skew in [{"strides": (10, 4)}, {"strides": (12, 2)}]:
        with pytest.raises(ValueError, match="multiples of 4 bytes"):
            new_net().predict(Twin(X, **skew))
    shifted = Twin(np.zeros(13, np.uint8), lambda raw: raw[1:].view(np.float32).reshape(1, 3))
    with pytest.raises(ValueError, match="multiples of 4 bytes"):
        new_net().predict(shifted)


def forget_kernels():
    current_device().kernels = Kernels(current_device().capability)


def failing(status):
    return Mock(side_effect=type(status, (Exception,), {}))


@pytest.mark.parametrize(
    ("library", "function", "failure"),
    [
        (blas, "cublasCreate", failing("cublasAllocFailed")),
        (graphs, "cuGraphInstantiate", lambda *_: (graphs.OUT_OF_MEMORY, None)),
        (driver, "module_from_buffer", Mock(side_effect=driver.MemoryError)),
    ],
    ids=["cuBLAS", "graph", "kernels"],
)
def test_a_full_card_is_a_memory_error(
    library, function, failure, machine, fresh_device, monkeypatch
):
    forget_kernels()
    net = new_net()
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="no memory left"):
        patch.setattr(library, function, failure)
        train(net)
    assert train(net) < new_net().error(None, X, X) / 2


def test_host_memory_that_cannot_be_pinned_is_a_memory_error(machine, fresh_device, monkeypatch):
    runner = hf.gpu.BatchRunner()
    runner.replace(X)
    with monkeypatch.context() as patch:
        patch.setattr(driver, "pagelocked_empty", Mock(side_effect=driver.MemoryError))
        with pytest.raises(MemoryError, match="cannot pin"):
            runner.tanh()
        feeder = GpuBackend(np.float32).feeder()
        with pytest.raises(MemoryError, match="cannot pin"), feeder.fed([X], np.arange(2)):
            pass
    np.testing.assert_allclose(runner.tanh(), np.tanh(X), atol=1e-6)


def test_a_cublas_that_does_not_start_is_done_without(machine, fresh_device, monkeypatch):
    monkeypatch.setattr(blas, "cublasCreate", failing("cublasNotInitialized"))
    with pytest.warns(RuntimeWarning, match="cublasNotInitialized.*shared_dot"):
        assert train(new_net()) < new_net().error(None, X, X) / 2


def test_scikit_cuda_gets_the_copy_of_cublas_that_nvmath_does(monkeypatch):
    found = SimpleNamespace(abs_path="torch/libcublas.so.13")
    pathfinder = SimpleNamespace(load_nvidia_dynamic_lib={"cublas": found}.get)
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", pathfinder)
    monkeypatch.setattr(ctypes, "CDLL", lambda path: path)
    with libraries._versioned_libraries():
        assert ctypes.cdll.LoadLibrary("libcublas.so") == found.abs_path
