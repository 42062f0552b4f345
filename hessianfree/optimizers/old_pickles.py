"""Opening pickles of `HessianFree` from when a given ``CG_iter`` also chose plain CG."""

from typing import Any


class _Ungiven(int):
    """Stands in them for a ``CG_iter`` that was not given."""


class _Unnamed:
    """Stands in them for a ``preconditioner`` that was not named."""


def migrated(attributes: dict[str, Any]) -> dict[str, Any]:
    """Those of a pickle, with the preconditioner that it was using by name."""
    attributes = dict(attributes)
    named = attributes.pop("_preconditioner", attributes.get("preconditioner", _Unnamed()))
    if isinstance(named, _Unnamed):
        named = "auto" if isinstance(attributes["CG_iter"], _Ungiven) else None
    if isinstance(attributes["CG_iter"], _Ungiven):
        attributes["CG_iter"] = int(attributes["CG_iter"])
    return attributes | {"preconditioner": named}
