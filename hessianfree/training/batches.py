"""How many rows each update sees."""

import math

from hessianfree.objective.sizes import Sizes
from hessianfree.support import validation

# "auto" starts with this many rows, and doubles them after this many updates, then after twice as
# many, and so on: as the fit improves, the gradient sinks into the sampling noise.
_FIRST, _DOUBLING = 2500, 350
# It stops before a batch's activations exceed this many values.
_MOST_VALUES = 2**27
# Noisy steps make recurrent weights grow until the dynamics are chaotic, and nothing is learnt
# after that. So sequences start with this many targets, in at most this share of all the rows.
_FIRST_RECURRENT_TARGETS, _MOST_SHARE = 10_000, 0.25


class BatchSchedule:
    """A fixed batch size, or for "auto" one that grows.

    Attributes
    ----------
    size : int
        The rows per update in the current epoch. Some of its batches may be smaller.
    updates : int
        How many have been planned, those of the current epoch included.
    averages : bool
        Whether averaging the weights of this epoch's updates is called for.
    """

    def __init__(self, minibatch_size: int | str | None, sizes: Sizes) -> None:
        self._grows = isinstance(minibatch_size, str)
        if self._grows and minibatch_size != "auto":
            raise ValueError(
                f'minibatch_size must be a whole number, None or "auto", not {minibatch_size!r}'
            )
        self._fixed = 0
        if not self._grows:
            self._fixed = validation.whole_number("minibatch_size", minibatch_size or 0, 0)
        self._largest = max(1, _MOST_VALUES // (sizes.units * sizes.steps))
        self._first = _first_size(sizes)
        self.updates = 0
        self.size = 0
        self.averages = False

    def counts(self, rows: int) -> list[int]:
        """The sizes of the next epoch's batches."""
        if self._grows:
            wanted = self._first * 2 ** int(math.log2(1 + self.updates / _DOUBLING))
            number = _even_split(rows, min(wanted, self._largest))
            return [rows // number + (index < rows % number) for index in range(number)]
        size = self._fixed or rows
        return [min(size, rows - start) for start in range(0, rows, size)]

    def next_epoch(self, rows: int) -> list[int]:
        """Start an epoch, and return its `counts`."""
        counts = self.counts(rows)
        self.updates += len(counts)
        self.size, self.averages = counts[0], self._grows and len(counts) > 1
        return counts


def _first_size(sizes: Sizes) -> int:
    rows = _FIRST / sizes.worth
    if sizes.remembers:
        with_enough_targets = _FIRST_RECURRENT_TARGETS / max(sizes.targets, 1)
        rows = max(rows, min(with_enough_targets, _MOST_SHARE * sizes.examples))
    return math.ceil(rows)


def _even_split(rows: int, size: int) -> int:
    """Into how many batches of about `size` to split. Each size of batch has its own buffers."""
    number = max(1, round(rows / size))
    nearby = sorted(
        range(number - number // 8, number + number // 8 + 1), key=lambda n: abs(n - number)
    )
    return next((n for n in nearby if rows % n == 0), number)
