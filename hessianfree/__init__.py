"""Hessian-free training of neural networks, on the CPU or wholly on the GPU."""

import importlib
from typing import Any

from hessianfree import gpu, loss_funcs, nn, nonlinearities, optimizers
from hessianfree import nonlinearities as nl
from hessianfree import optimizers as opt
from hessianfree.checking import check_derivatives
from hessianfree.control import StepPlant
from hessianfree.cuda.driver import device as _device
from hessianfree.ffnet import FFNet
from hessianfree.identification import StateSpaceModel
from hessianfree.loading import load
from hessianfree.objective.starts import WithState
from hessianfree.rnnet import RNNet
from hessianfree.support import old_pickles as _old_pickles
from hessianfree.training import History
from hessianfree.version import __version__

__all__ = [
    "FFNet",
    "History",
    "RNNet",
    "StateSpaceModel",
    "StepPlant",
    "WithState",
    "__version__",
    "check_derivatives",
    "dataplotter",
    "demos",
    "gpu",
    "gpu_enabled",
    "load",
    "loss_funcs",
    "nl",
    "nn",
    "nonlinearities",
    "opt",
    "optimizers",
]

_old_pickles.provide_names()


def __getattr__(name: str) -> Any:
    if name in ("dataplotter", "demos"):  # they also run as programs, and most users need neither
        return importlib.import_module(f"{__name__}.{name}")
    if name in ("HFClassifier", "HFRegressor"):  # they need scikit-learn
        return getattr(importlib.import_module(f"{__name__}.estimators"), name)
    if name == "gpu_enabled":  # finding out starts the GPU
        return _device.is_available()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
