"""Opening the file of a net."""

import os
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from hessianfree.ffnet import FFNet
from hessianfree.identification import StateSpaceModel
from hessianfree.rnnet import RNNet
from hessianfree.saving import estimators, nets

# Each gives its class, which may need an optional library.
_ESTIMATORS = {
    "StateSpaceModel": lambda: StateSpaceModel,
    "HFRegressor": lambda: import_module("hessianfree.estimators").HFRegressor,
    "HFClassifier": lambda: import_module("hessianfree.estimators").HFClassifier,
}


def load(
    path: str | os.PathLike[str],
    use_gpu: bool = False,
    *,
    classes: Iterable[Any] = (),
    memory_limit: int | None = None,
) -> Any:
    """Open what ``save`` or ``run_epochs(checkpoint=...)`` wrote. No code in it is run.

    Parameters
    ----------
    path : str or path
    use_gpu : bool
        Where the net is to compute, wherever it was trained.
    classes : list
        Your own classes that the net has objects of: nonlinearities, losses, layers, or a subclass
        of the net. If an object holds more than plain data, such as a function, hand over an
        instance that has the same.
    memory_limit : int, optional
        As for `FFNet`. It belongs to the machine, so the file has none.

    Returns
    -------
    FFNet, RNNet, or the estimator that was saved

    Raises
    ------
    ValueError
        If the file is damaged, foreign or from a newer version, or needs a class that is not given.
    """
    if not isinstance(use_gpu, bool | int):
        raise TypeError(f"use_gpu must be True or False, not {use_gpu!r}; name classes=")
    given = list(classes) if isinstance(classes, Iterable) else [classes]
    content = nets.read(path)
    with nets.refusing_damage(path):
        net = nets.rebuild(content, {"FFNet": FFNet, "RNNet": RNNet}, given)
    net.use_gpu, net.memory_limit = bool(use_gpu), memory_limit
    net._learner.place_weights()
    if "estimator" not in content:
        return net
    with nets.refusing_damage(path):
        return estimators.rebuild(content["estimator"], net, _ESTIMATORS)
