"""Matching the columns of tables by name, without importing pandas, polars or the like."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hessianfree.support import validation

Names: TypeAlias = tuple[str, ...]


class Columns(NamedTuple):
    """Those of a net's inputs or of its targets."""

    #: "input" or "target".
    side: str
    size: int
    #: None until the net has been trained on a table.
    names: Names | None

    def checked(self, names: Any) -> Names | None:
        """Return the names that a user has set."""
        if names is None:
            return None
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise TypeError(f"{self.side}_columns must be a list of names or None, not {names!r}")
        if len(found := tuple(map(str, names))) != self.size:
            raise ValueError(f"{self.side}_columns must be {self.size} names, not {len(found)}")
        return found

    def names_after(self, values: Any) -> Names | None:
        """The names after training on `values`: the net's own, or else the first table's."""
        found = map(self._names_in, values if _holds_tables(values) else [values])
        given = next((names for names in found if names and len(names) == self.size), None)
        if given and self.names and _are_numbered(self.names) and set(given).isdisjoint(self.names):
            return given
        return self.names or given

    def matched(self, name: str, values: Any) -> Any:
        """Return `values`, with the columns of every table in the order of `names`."""
        if self.names is None:
            return values
        if _holds_tables(values):
            return [self.matched(f"{name}[{i}]", each) for i, each in enumerate(values)]
        given, known = self._names_in(values), self.names
        if given is None or given == known:
            return values
        if sorted(given) == sorted(known) and len(set(known)) == len(known):
            positions = {each: index for index, each in enumerate(given)}
            order = [positions[each] for each in known]
            return validation.real_array(name, values, np.float64)[..., order]
        if set(given).isdisjoint(known) and (_are_numbered(given) or _are_numbered(known)):
            return values  # a table made from an array says no more than the array
        raise ValueError(
            f"{name} has the columns {_listed(given)}, but the net's are {_listed(known)}"
            f"{_difference(given, known)}. Select or rename them, or pass an array to go by "
            f"position; to train on other columns, first set net.{self.side}_columns = None"
        )

    def _names_in(self, values: Any) -> Names | None:
        for attribute in ("column_names", "columns"):  # in Arrow, the latter holds the values
            if hasattr(type(values), attribute):
                return tuple(map(str, getattr(values, attribute)))
        return tuple(map(str, values.index)) if self._is_row(values) else None

    def _is_row(self, values: Any) -> bool:
        return _has_index(values) and values.shape == (self.size,) and self.size > 1


def require_same_row_order(prefix: str, inputs: Any, targets: Any, columns: Columns) -> None:
    """Refuse tables whose rows pair up in one way by label, and in another by position."""
    if _holds_tables(inputs) and _holds_tables(targets):
        for pair in zip(inputs, targets, strict=False):
            require_same_row_order(prefix, *pair, columns)
    if not (_has_index(inputs) and _has_index(targets)) or columns._is_row(inputs):
        return
    if not inputs.index.equals(targets.index) and set(inputs.index) == set(targets.index):
        raise ValueError(
            f"{prefix}inputs and {prefix}targets have the same row labels in different orders: "
            "pass targets.loc[inputs.index] to pair them by label, or targets.to_numpy() to pair "
            "them by position"
        )


def _has_index(values: Any) -> bool:
    return hasattr(type(values), "iloc")


def _holds_tables(values: Any) -> bool:
    """Whether `values` is a list of rows or of sequences, of which some have labels."""
    is_objects = getattr(values, "ndim", None) == 1 and values.dtype == np.dtype(object)
    if not (is_objects or isinstance(values, list | tuple)):
        return False
    return any(hasattr(x, "columns") or hasattr(x, "iloc") for x in set(map(type, values)))


def _are_numbered(names: Names) -> bool:
    return names == tuple(map(str, range(len(names))))


def _difference(given: Names, known: Names) -> str:
    missing, unknown = set(known) - set(given), set(given) - set(known)
    kinds = {"missing": missing, "unknown": unknown}
    parts = [f"{kind}: {_listed(sorted(names))}" for kind, names in kinds.items() if names]
    return f" ({'; '.join(parts) or 'repeated names cannot be matched'})"


def _listed(names: Sequence[str], most: int = 20) -> str:
    return str(list(names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
