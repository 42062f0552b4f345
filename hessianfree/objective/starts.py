"""Initial states that come with the sequences of a data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hessianfree.support import validation


class SequenceState(NamedTuple):
    """Where sequences stand after a step. Each list has an array or None for each layer."""

    #: The outputs.
    activations: Sequence[Any]
    #: The cells of an LSTM, the state of a `StateSpace`, or the state of a nonlinearity.
    memories: Sequence[Any]


class Slot(NamedTuple):
    """One of the arrays of a `SequenceState`."""

    #: "activations" or "memories".
    kind: str
    layer: int
    width: int


@dataclass(frozen=True, eq=False)
class WithState:
    """Sequences with the states that they start in. It stands wherever an `RNNet` takes inputs.

    Parameters
    ----------
    inputs : array_like, or list of arrays
    state : (activations, memories)
        As `RNNet.final_state` gives them: each is None, or a list with None or an array for each
        layer. An array has a row for each sequence, or one for all.
    """

    inputs: Any
    state: Any

    def __len__(self) -> int:
        return len(self.inputs)

    @classmethod
    def of(cls, inputs: Any, starts: Mapping[Slot, Any]) -> Any:
        """The inverse of `starts`; just the inputs if there are none."""
        if not starts:
            return inputs
        state = SequenceState(*([None] * (1 + max(s.layer for s in starts)) for _ in range(2)))
        for slot, values in starts.items():
            getattr(state, slot.kind)[slot.layer] = values
        return cls(inputs, state)

    def starts(self, count: int, dtype: np.dtype) -> dict[Slot, np.ndarray]:
        """The checked arrays, each with a row for every one of `count` sequences."""
        is_pair = isinstance(self.state, tuple | list) and len(self.state) == 2
        if not is_pair or not all(isinstance(part, tuple | list | None) for part in self.state):
            raise TypeError("state must be a pair of lists (activations, memories), or of None")
        found = {}
        for kind, part in zip(SequenceState._fields, self.state, strict=True):
            for layer, values in enumerate(part or ()):
                if values is None:
                    continue
                name = f"the state's {kind}[{layer}]"
                rows = np.atleast_2d(validation.real_array(name, values, dtype))
                if rows.ndim != 2 or len(rows) not in (1, count):
                    raise ValueError(f"{name} must have shape ({count}, units), not {rows.shape}")
                validation.require_finite(name, rows)
                found[Slot(kind, layer, rows.shape[1])] = np.repeat(rows, count // len(rows), 0)
        return found


def without_state(inputs: Any) -> Any:
    """Just the sequences."""
    return inputs.inputs if isinstance(inputs, WithState) else inputs
