"""Checks of an installation without extras, which `.ci/install` makes. They need no pytest."""

import importlib.util
import sys
from pathlib import Path

import numpy as np

import hessianfree as hf
from hessianfree import nn, pytorch
from hessianfree.cuda.driver import sources
from hessianfree.gpu.toolbox import compiling

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = Path(hf.__file__).resolve().parent
X = np.linspace(-3, 3, 200)


def files(folder, pattern="*"):
    found = (path for path in folder.rglob(pattern) if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in found}


def check_the_environment():
    assert PACKAGE.is_relative_to(Path(sys.prefix).resolve()), PACKAGE
    assert importlib.util.find_spec("pkg_resources") is None


def check_the_files():
    assert files(PACKAGE, "*.py") == files(ROOT / "hessianfree", "*.py")
    assert (PACKAGE / "py.typed").exists()
    assert sources.folder() == PACKAGE / "cuda_src"
    assert files(sources.folder()) == files(ROOT / "cuda_src")
    assert {sources.unit_of(x.file) for x in sources.signatures().values()} == set(sources.units())
    for path in files(ROOT / "cuda_src" / "toolbox"):
        assert compiling.text_of(path.name)


def check_training():
    net = hf.FFNet([nn.Input(1), nn.Dense(16, "tanh"), nn.Dense(1)], rng=0)
    net.run_epochs(X, np.sin(X), print_period=None)
    net.save("sine.npz")
    assert np.abs(hf.load("sine.npz").predict(X)[:, 0] - np.sin(X)).max() < 0.01


def check_the_missing_extras():
    net = hf.FFNet([1, 1], "linear")
    history = net.run_epochs(X, X, max_epochs=1, print_period=None)
    uses = {
        "gpu": [lambda: hf.FFNet([1, 1], use_gpu=True), hf.gpu.init_kernels],
        "formula": [lambda: hf.nl.Formula("sin(x)"), lambda: hf.loss_funcs.Formula("(y - t)**2")],
        "mpi": [lambda: net.run_epochs(X, X, comm=object()), hf.demos.processes],
        "sklearn": [
            lambda: hf.HFRegressor,
            lambda: hf.HFClassifier,
            lambda: hf.demos.denoise(plots=False),
            hf.demos.datasets.digits,
        ],
        "torch": [
            lambda: pytorch.HessianFree,
            lambda: pytorch.to_torch(net, 1),
            lambda: pytorch.from_torch(net, 1, None),
            lambda: hf.demos.controller(plots=False),
            lambda: hf.demos.burgers(plots=False),
            lambda: hf.demos.poisson(plots=False),
        ],
        "demos": [
            history.plot,
            lambda: hf.dataplotter.run("HF_plots.pkl"),
            lambda: hf.dataplotter.run_thread("HF_plots.pkl"),
            hf.demos.integrator,
            hf.demos.tanks,
        ],
    }
    assert not hf.gpu_enabled
    for extra, calls in uses.items():
        for call in calls:
            try:
                call()
            except ImportError as error:
                assert f'pip install ".[{extra}]"' in str(error), error
            else:
                raise AssertionError(f"{call} works without the extra {extra}")


if __name__ == "__main__":
    check_the_environment()
    check_the_files()
    check_training()
    check_the_missing_extras()
    print(f"hessianfree {hf.__version__} works on Python {sys.version.split()[0]}")
