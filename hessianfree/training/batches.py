"""How many rows each update sees."""

import math
from collections.abc import Callable

from hessianfree.objective.sizes import Sizes
from hessianfree.support import validation
from hessianfree.training import tuning


class BatchSchedule:
    """A fixed batch size, or for "auto" one that grows, from where earlier `updates` have left it.

    For whitened steps it stays, until the fit `is_precise`. Then CG on all rows does better.

    Attributes
    ----------
    size : int
        The rows per update in the current epoch. Some of its batches may be smaller.
    updates : int
        How many "auto" or whitened ones have been planned, those of the current epoch included.
    averages : bool
        Whether averaging the weights of this epoch's updates is called for.
    is_whitened : bool
        Whether the optimizer takes whitened steps on these batches.
    is_precise : bool
        Whether the loss is as good as exact by the default `target_err`.
    """

    def __init__(self, minibatch_size: int | str | None, sizes: Sizes, updates: int = 0) -> None:
        self._grows = isinstance(minibatch_size, str)
        if self._grows and minibatch_size != "auto":
            raise ValueError(
                f'minibatch_size must be a whole number, None or "auto", not {minibatch_size!r}'
            )
        self._fixed = 0
        if not self._grows:
            self._fixed = validation.whole_number("minibatch_size", minibatch_size or 0, 0)
        self._largest = max(1, tuning.LOOP.most_values // (sizes.units * sizes.steps))
        self._first, self._whitened_size = _first_size(sizes), _whitened_size(sizes)
        self.is_whitened = self.is_precise = False
        self.updates = updates
        self.size = 0
        self.averages = False

    @property
    def is_automatic(self) -> bool:
        """Whether the size is chosen here."""
        return self._grows

    def counts(self, rows: int) -> list[int]:
        """The sizes of the next epoch's batches."""
        return self._counts(rows, self.updates)

    def first_size(self, rows: int) -> int:
        """The size that a new net starts with."""
        return self._counts(rows, 0)[0]

    def suit(self, rows: int, is_whitened: Callable[[int], bool]) -> None:
        """Find out whether the optimizer takes whitened steps, by asking about a size of batch."""
        size = min(self._whitened_size, self._largest) if self._grows else self._fixed or rows
        has_few_rows = self._grows and _even_split(rows, self._first) == 1
        self.is_whitened = not has_few_rows and is_whitened(size)

    def take_all_rows(self) -> None:
        """Have "auto" mean all rows."""
        self._grows = self.is_whitened = False

    def next_epoch(self, rows: int) -> list[int]:
        """Start an epoch, and return its `counts`."""
        counts = self.counts(rows)
        is_noisy = self._grows or self.is_whitened
        self.updates += len(counts) * is_noisy
        self.size, self.averages = counts[0], is_noisy and len(counts) > 1
        return counts

    def _counts(self, rows: int, updates: int) -> list[int]:
        if self._grows:
            wanted = self._first * 2 ** int(math.log2(1 + updates / tuning.LOOP.doubling))
            if self.is_whitened:
                wanted = rows if self.is_precise and rows <= self._largest else self._whitened_size
            number = _even_split(rows, min(wanted, self._largest))
            return [rows // number + (index < rows % number) for index in range(number)]
        size = self._fixed or rows
        return [min(size, rows - start) for start in range(0, rows, size)]


def _first_size(sizes: Sizes) -> int:
    rows = tuning.LOOP.first_rows / sizes.worth
    if sizes.remembers:
        with_enough_targets = tuning.LOOP.first_recurrent_targets / max(sizes.targets, 1)
        rows = max(rows, min(with_enough_targets, tuning.LOOP.most_share * sizes.examples))
    return math.ceil(rows)


def _whitened_size(sizes: Sizes) -> int:
    tuned = tuning.LOOP
    least, most = tuned.whitened_rows
    rows = min(tuned.whitened_share * sizes.examples, most) / sizes.sharing**tuned.sharing_exponent
    return math.ceil(max(rows, least))


def _even_split(rows: int, size: int) -> int:
    """Into how many batches of about `size` to split. Each size of batch has its own buffers."""
    number = max(1, round(rows / size))
    nearby = sorted(
        range(number - number // 8, number + number // 8 + 1), key=lambda n: abs(n - number)
    )
    return next((n for n in nearby if rows % n == 0), number)
