"""Bringing the content of an older file to the current format, which is all that other code knows.

A change to the format is one more function here, from the version before it.
"""

from collections.abc import Iterator
from typing import Any

from hessianfree.version import FORMAT_VERSION

Content = dict[str, Any]


def _from_version_1(content: Content) -> None:
    if "run" in content:
        content["run"]["learner"].setdefault("draws", 0)


def _from_version_2(content: Content) -> None:
    run = content.get("run")
    content["draws"] = run["learner"]["draws"] if run else 0
    content["set_aside"], content["columns"] = None, [None, None]
    content["updates"], content["unseen"] = 0, None
    content["start"] = {"drawn": None, "is_default": False}
    for arguments in _optimizers_in(
        [content["loss"], content["optimizer"], content["layers"], content["subclass"]]
    ):
        _name_preconditioner(arguments)
        arguments.setdefault("weight_decay", 0.0)
    if run:
        _run_from_version_2(run, content)


def _optimizers_in(value: Any) -> Iterator[Content]:
    """The arguments of each `HessianFree`, which a loss that is tied to it may hold."""
    if isinstance(value, dict) and value.get("class") == "HessianFree" and "arguments" in value:
        yield value["arguments"]
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _optimizers_in(part)


def _name_preconditioner(settings: Content) -> None:
    """A `CG_iter` without a preconditioner stood for plain CG."""
    settings.setdefault("preconditioner", None if "CG_iter" in settings else "auto")


def _run_from_version_2(run: Content, content: Content) -> None:
    run["weights"] = content["weights"]
    run["learner"] |= {"has_default_start": False, "unseen": None}
    run["updater"]["made"] = 0
    run |= {"held_out": 0, "convergence": {}, "fallback": None}
    if average := run["average"]:  # there was only one
        count, compared_at, stands_in, is_shown = average["counts"]
        average["counts"] = [0, count, compared_at, 0 if stands_in else None, is_shown]
        average |= {"added_at": [count] * 3, "means": [average.pop("mean")] * 3}
    run["frozen"] = [content["frozen"]] * 2

    if (optimizer := run["optimizer"])["learnt"] is not None:
        optimizer["learnt"]["kinks"] = {}
        optimizer["given"] = {"CG_iter": 250, "preconditioner": "auto"} | optimizer["given"]
        _name_preconditioner(optimizer["attributes"])
        if not optimizer["given"].get("weight_decay"):  # the default, which it goes on without
            optimizer["given"]["weight_decay"] = "auto"
            optimizer["attributes"].setdefault("weight_decay", 0.0)

    errors, lowest = run["history"]["test_error"], run["learner"]["best_error"]
    run["best"] = {"epoch": errors.index(lowest) if lowest in errors else None}
    run["best"]["is_outdated"] = False
    run["history"]["restored_epoch"] = None

    # Several processes had a sum over all rows, beside the sample, which depends on their order.
    data, sums = run["data"], run.pop("contents", [None, None])
    for name, total in zip(["training", "test"], sums, strict=True):
        if isinstance(data[name], int):  # a plant's batch size
            data[name] = {"method": "sample", "value": [data[name]]}
        elif data[name] is not None:
            data[name] = {"method": "values" if total else "sample", "value": total or data[name]}
    run["data"] = [data] * 2


_MIGRATIONS = _from_version_1, _from_version_2


def migrate(content: Content, version: int) -> None:
    """Turn the content of that version into that of `FORMAT_VERSION`, in place."""
    for migration in _MIGRATIONS[version - 1 :]:
        migration(content)
    content["version"] = FORMAT_VERSION
