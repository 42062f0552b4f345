"""Opening the pickles that held the library's private objects, up to commit 0255b6f.

Each private class that they name gets a stand-in, and the graph of those is turned into the plain
data of format version 3. Every private name here is one of that time, so none follows the code.
"""

import importlib
import sys
from collections import namedtuple
from enum import StrEnum
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

State = dict[str, Any]


class _Attributes:
    """Stands for an object that was pickled as its attributes."""


class _Vector:
    """Stands for a vector that could be on a device."""

    def __init__(self, values: Any, *_: Any) -> None:
        self.host = lambda: values


class _Ungiven(int):
    """Stands for a ``CG_iter`` that was not given."""


class _Unnamed:
    """Stands for a ``preconditioner`` that was not named."""


class _Learner:
    """Stands for the state of a net, which the net then turns into its learner."""

    def __setstate__(self, state: State) -> None:
        state["net"]._unpickled_learner(_net_content(state), self)


def _record(module: str, name: str, fields: str) -> type:
    """Stands for a named tuple, whose later fields the first pickles lack."""
    names = fields.split()
    return namedtuple(name, names, defaults=[None] * len(names), module=f"hessianfree.{module}")


_Precision = StrEnum("_Precision", ["BF16", "TF32", "FULL"])
_CHOICE = "preconditioner iterations curvature_batch"
_REPORT = "loss rate iterations backtracked precision"
_RECORDS = [
    ("estimators.scaling", "Scaling", "mean scale is_constant"),
    ("nn.layer", "Fit", "shape links loops"),
    ("nn.parameters", "Block", "start rows cols biases"),
    ("nn.parameters", "Form", "rows cols biases"),
    ("nn.shapes", "Shape", "width image"),
    ("objective.formats", "DataFormat", "inputs outputs dtype sequential image out_image limit"),
    ("objective.sizes", "Sizes", " ".join(f"size{index}" for index in range(13))),
    ("optimizers.choice", "Choice", _CHOICE),
    ("optimizers.hessian_free", "UpdateReport", _REPORT),
    ("optimizers.recipes.base", "UpdateReport", _REPORT),
]
_STAND_INS: list[tuple[str, str, Any]] = [
    ("backend.contract", "Precision", _Precision),
    ("backend.vectors", "Precision", _Precision),
    ("backend.mirror", "Mirror", _Vector),
    ("backend.mirror", "Snapshot", _Vector),
    ("compat.hooks", "HookedLearner", _Learner),
    ("compat.shown_arrays", "ShownArrays", _Attributes),
    ("nn.model", "Model", _Attributes),
    ("optimizers.hessian_free", "_Ungiven", _Ungiven),
    ("optimizers.hessian_free", "_Unnamed", _Unnamed),
    ("optimizers.precision", "AutoPrecision", _Attributes),
    ("optimizers.safeguards", "Safeguards", _Attributes),
    ("training.learner", "_DeviceState", _Attributes),
    *((module, name, _record(module, name, fields)) for module, name, fields in _RECORDS),
]


def provide_names(of_estimators: bool = False) -> None:
    """Let ``pickle.load`` find every old name: the estimators', or else all the others.

    Where today's class still has the name, pickle takes that. It then only holds the old values.
    """
    for path, name, stand_in in _STAND_INS:
        if path.startswith("estimators") == of_estimators:
            found = vars(_module(f"hessianfree.{path}")).setdefault(name, stand_in)
            if found is not stand_in and issubclass(found, tuple):
                _accept_old_fields(found, stand_in)


def _module(name: str) -> ModuleType:
    """The module of that name, or an empty one in its place."""
    if name in sys.modules:
        return sys.modules[name]
    folders = getattr(_module(name.rpartition(".")[0]), "__path__", [])
    if PathFinder.find_spec(name, folders):
        return importlib.import_module(name)
    return sys.modules.setdefault(name, ModuleType(name))


def _accept_old_fields(kind: Any, stand_in: Any) -> None:
    """Have a named tuple that cannot take the old number of values leave them to its stand-in."""
    count, new = len(stand_in._fields), kind.__new__

    def new_or_old(cls: type, *values: Any, **named: Any) -> Any:
        is_old = len(values) == count and not named
        return stand_in(*values) if is_old else new(cls, *values, **named)

    try:
        new(kind, *range(count))
    except TypeError:
        kind.__new__ = staticmethod(new_or_old)


def _net_content(learner: State) -> State:
    model, best = vars(learner["model"]), learner["best_weights"]
    for layer in model["layers"]:
        kinds = {kind.__name__ for kind in type(layer).__mro__}
        if "Directed" in kinds:  # the first ones ran only forward
            vars(layer).update({"bidirectional": False, "skip_input": False} | vars(layer))
    kept = "loss", "truncation", "rng", "activations", "mask", "epoch", "best_error", "use_gpu"
    return {name: learner[name] for name in kept} | {
        "version": 3,
        "kind": "RNNet" if model["sequential"] else "FFNet",
        "layers": list(model["layers"]),
        "conns": model["links"],
        "columns": [None, None],
        "start": {"drawn": None, "is_default": False},
        "draws": learner.get("draws", 0),
        "updates": 0,
        "unseen": None,
        "set_aside": None,
        "weights": learner["weights"].host(),
        "best_weights": best and best.host(),
        "memory_limit": vars(learner["_device"]).get("memory_limit"),
    }


def optimizer_state(state: Any) -> Any:
    """The state of a pickled `HessianFree` as it is written today, whichever form it has."""
    if not isinstance(state, dict) or not {"_auto_precision", "_cg"} <= state.keys():
        return state
    state = dict(state)
    for name in ("_precision", "_sizes", "_is_plain", "_cg", "_recipe", "_recipe_name"):
        state.pop(name, None)

    named = state.pop("_preconditioner", state.get("preconditioner", _Unnamed()))
    is_ungiven = isinstance(state["CG_iter"], _Ungiven)
    if isinstance(named, _Unnamed):  # a given CG_iter then stood for plain CG
        named = "auto" if is_ungiven else None
    state["preconditioner"] = named
    state["CG_iter"] = int(state["CG_iter"]) if is_ungiven else state["CG_iter"]

    precision, safeguards = vars(state.pop("_auto_precision")), state.pop("_safeguards", None)
    solution, report = state.pop("_last_solution"), state.pop("last_update")
    choice = state.pop("last_choice", None)
    learnt = {
        "damping": state["damping"],
        "updates": state.pop("_updates", 0),
        "safeguards": vars(safeguards) if safeguards else {"has_started": True},
        "kinks": {},
        "last_solution": solution and solution.host(),
        "precision": [
            *(str(precision["_least"]), precision["_solves"], precision.get("_checks", 0)),
            *(precision["_first_loss"], precision.get("_loss")),
        ],
        "recipe": state.pop("_learnt", None),
    }
    state["_stored"] = {
        "version": 3,
        "learnt": learnt,
        "last_net": state.pop("_last_net", None),
        "last_choice": choice and dict(zip(_CHOICE.split(), choice, strict=False)),
        "last_update": report and dict(zip(_REPORT.split(), report, strict=False)),
    }
    return state


def history_state(state: State) -> State:
    """The fields of a pickled `History`. What the first ones did not record is unknown."""
    later: tuple[str, ...]
    later = "minibatch_size", "averaged", "preconditioner", "CG_iter", "curvature_batch"
    later += "weight_decay", "held_out_error"
    unknown = {name: [None] * len(state["seconds"]) for name in later}
    return unknown | {"restored_epoch": None} | state
