"""Checks of a user's nonlinearity, loss or plant against finite differences, without a net."""

from typing import Any

import numpy as np

from hessianfree.checking.losses import check_loss
from hessianfree.checking.nonlinearities import check_nonlinearity
from hessianfree.checking.plants import check_plant
from hessianfree.checking.report import Finding, Report
from hessianfree.checking.step_plants import check_step_plant
from hessianfree.control import StepPlant
from hessianfree.loss_funcs import LossFunction
from hessianfree.loss_funcs.base import as_loss, members
from hessianfree.nonlinearities import Nonlinearity, Plant, as_nonlinearity
from hessianfree.support.borrowing import borrowed

__all__ = ["Finding", "Report", "check_derivatives"]


def check_derivatives(
    obj: Any, inputs: Any = None, targets: Any = None, *, seed: int = 0
) -> Report:
    """Compare the derivatives of a nonlinearity, a loss or a plant with finite differences.

    The object's attributes, and NumPy's global random state, are left as they were.

    Parameters
    ----------
    obj : Nonlinearity, StepPlant, Plant, LossFunction or list of LossFunction
        Or a class of these that needs no arguments, or a nonlinearity's name.
    inputs : array_like or list of them, optional
        Where to check: by default at random points, of a size and in a range that `obj` accepts.
        For a nonlinearity or a plant as a layer, (batch, n) or (batch, steps, n). For a loss, the
        output layer's values as an array, or a list with an array for each layer. For a
        `StepPlant`, the commands at its starts, as (starts, commands).
    targets : array_like, optional
        For a loss, beside `inputs`.
    seed : int
        Of the random points.

    Returns
    -------
    Report
        True if nothing is wrong. Print it to see what was checked, and for each fault where it is,
        what was expected and the likely mistake.

    Notes
    -----
    - A nonlinearity: its shapes and Jacobian, that its outputs repeat, and that examples do not
      mix. With a state, also the three parts, chained over four steps. On a kink, either slope
      passes.
    - A `StepPlant`: that each function takes its rows one by one, and has finite slopes that
      predict small changes.
    - A `Plant`: that ``get_vecs`` returns the inputs that the net was given, and whether its loop
      can be closed. As a layer, it is also checked as a nonlinearity.
    - A loss: ``d_loss`` and ``d2_loss`` on every layer. The second must not be negative. A stand-in
      for the second derivative gets only a note if it is never below that, or equals it where the
      outputs meet the targets, as Gauss-Newton, Fisher and reweighted least-squares forms do.
    """
    kind = obj if isinstance(obj, type) else type(obj)
    rng = np.random.default_rng(seed)
    if issubclass(kind, LossFunction | list | tuple):
        losses, findings = members(as_loss("obj", obj)), []
        for loss in losses:
            prefix = f"{type(loss).__name__}: " if len(losses) > 1 else ""
            with borrowed(loss):
                found = check_loss(loss, inputs, targets, rng)
            findings += [each._replace(subject=prefix + each.subject) for each in found]
        return Report(" + ".join(type(loss).__name__ for loss in losses), findings)
    if not issubclass(kind, Nonlinearity | str) and not isinstance(obj, StepPlant):
        raise TypeError(
            f"obj must be a nonlinearity, a loss or a plant, not {kind.__name__}; "
            "a whole net is checked by debug=True"
        )
    if targets is not None:
        raise TypeError("targets must be None, except for a loss")
    if isinstance(obj, StepPlant):
        return Report("StepPlant", check_step_plant(obj, inputs, rng))
    function = as_nonlinearity(obj)
    with borrowed(function):
        if isinstance(function, Plant):
            findings = check_plant(function, inputs, rng)
        else:
            findings = check_nonlinearity(function, inputs, rng)
    return Report(type(function).__name__, findings)
