"""The arguments that several demos share."""

from collections.abc import Mapping
from typing import Any

from hessianfree.optimizers import HessianFree


def split_run_args(
    run_args: Mapping[str, Any] | None,
    optimizer_defaults: Mapping[str, Any],
    run_defaults: Mapping[str, Any],
) -> tuple[Any, dict[str, Any]]:
    """Return the optimizer, and the other keywords of ``run_epochs``, that `run_args` asks for."""
    options = {**run_defaults, **(run_args or {})}
    settings: dict[str, Any] = {
        key: options.pop(key) for key in ("CG_iter", "init_damping") if key in options
    }
    optimizer = options.pop("optimizer", None) or HessianFree(**{**optimizer_defaults, **settings})
    return optimizer, options
