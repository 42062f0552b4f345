"""Whitening a layer's gradients from both sides, and their running mean.

On a minibatch, the covariance of the gradients is the Fisher matrix. Two positive factors, with
``L g R`` uncorrelated along its rows and along its columns, make the Kronecker approximation of its
inverse square root. They are learnt by products alone, a little in each update, as in PSGD (Li
2018): a factor is ``QᵀQ``, and Q shrinks wherever whitened gradients are still too large. That
rule needs a Q that is nearly symmetric, so each step also rotates it towards its transpose.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from hessianfree.backend import Array, MatrixBackend, Precision
from hessianfree.backend.whitening import Adaptation, Limits, Momentum, TileState
from hessianfree.nn.parameters import Block
from hessianfree.support.cache import RecentlyUsed


class WhiteningSettings(NamedTuple):
    """The tuning constants of whitening."""

    #: A larger matrix is cut into tiles, so that time and memory are linear in the weights.
    largest_side: int = 1280
    #: Faster, and the factors' own noise leaks stiff directions into flat ones.
    adaptation: Adaptation = Adaptation(rate=0.015, reach=0.6, largest=500)
    #: The curvature changes fastest at the start, so the time between adaptations grows by one with
    #: each so many updates, up to a period.
    ramp: int = 150
    period: int = 4
    #: As the fit settles, the gradient sinks into the noise and stays the same for longer. So the
    #: momentum's rate halves after each of so many updates.
    momentum: Momentum = Momentum(rate=0.05, lead=0.025)
    halvings: tuple[int, ...] = 200, 800, 3200
    #: How fast the scale follows a gradient that shrinks or grows.
    scale_rate: float = 0.05
    #: A whitened gradient is at most this many times as large as white noise. One whose unit seldom
    #: fires can be far larger. So can any until the factors are learnt, along a few directions.
    clip: float = 1.2
    #: A narrow layer has large weights. Steps follow the fourth root of this width over its own, up
    #: to a limit.
    usual_width: int = 512
    most_scale: float = 1.6


class Whitening:
    """Turns gradients into the running mean of whitened ones.

    Weights after the last block have a diagonal in place of the two factors.

    Attributes
    ----------
    vector : array
        Like the weights. `apply` finds a gradient there, and leaves the mean.
    updates : int
        How many gradients it has taken in.
    momentum : array
        The `Momentum` that `whiten` works with, in float64.
    """

    def __init__(
        self,
        backend: MatrixBackend,
        size: int,
        blocks: Sequence[Block],
        settings: WhiteningSettings | None = None,
    ) -> None:
        self.backend, self.vector = backend, backend.vector(size)
        self._settings = settings = settings or WhiteningSettings()
        tiles = [
            _Tile(backend, block.whole(self.vector)[part], max(block.height, block.cols), settings)
            for block in blocks
            for part in product(
                *(_spans(n, settings.largest_side) for n in (block.height, block.cols))
            )
        ]
        tiles.sort(key=lambda tile: -max(tile.values.shape))  # the longest starts first
        self._tiles: list[_Part] = [*tiles]
        if (end := max((block.stop for block in blocks), default=0)) < size:
            self._tiles.append(_Entries(backend, self.vector[end:], settings))
        self._replays: RecentlyUsed[Callable[[], None]] = RecentlyUsed(2)
        self.updates = 0
        self.momentum = backend.vector(len(Momentum._fields), np.float64)
        self._uploaded: Momentum | None = None

    def apply(self, precision: Precision) -> None:
        """Take in a gradient."""
        if not self.updates:
            for tile in self._tiles:
                for side in tile.sides:
                    side.start(self.backend)
        momentum, adapts = self.advance()
        if momentum != self._uploaded:
            self.backend.upload(np.array(momentum), self.momentum)
            self._uploaded = momentum
        self.whiten(precision, adapts)

    def advance(self) -> tuple[Momentum, bool]:
        """The host's half of `apply`: count a gradient, and say how it is to be taken in."""
        self.updates += 1
        settings = self._settings
        period = min(1 + self.updates // settings.ramp, settings.period)
        halved = 0.5 ** bisect(settings.halvings, self.updates)
        return Momentum(*(halved * x for x in settings.momentum)), self.updates % period == 0

    def whiten(self, precision: Precision, adapts: bool) -> None:
        """The device's half."""
        precision = Precision.TF32 if precision is Precision.BF16 else precision
        work = partial(_whiten, self.backend, self._tiles, self.momentum, precision, adapts)
        self._replays.get((precision, adapts), lambda: self.backend.record(work))()

    def dry_run(self, *_: object) -> object:
        """Like a preconditioner's. All that it needs has been allocated."""
        return self

    def state_dict(self) -> dict[str, Any]:
        """What it carries from one update to the next, as numbers and arrays on the host."""
        return {
            "updates": self.updates,
            "arrays": list(map(self.backend.download, self._arrays())),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned, on any backend."""
        self.updates, self._uploaded = state["updates"], None
        for values, array in zip(state["arrays"], self._arrays(), strict=True):
            self.backend.upload(values, array)

    def _arrays(self) -> Iterator[Array]:
        for tile in self._tiles:
            yield from tile.arrays
            for side in tile.sides:
                yield from (side.root, side.factor)


class _Side:
    """The factor of the rows of `samples`, which is a whitened gradient or its transpose."""

    def __init__(self, backend: MatrixBackend, samples: Array, norms: Array) -> None:
        self._samples, self._norms, self.size = samples, norms, samples.shape[0]
        self.root, self.factor, self._change, self._copy = (
            backend.matrix(self.size, self.size) for _ in range(4)
        )

    def start(self, backend: MatrixBackend) -> None:
        """Make it the identity."""
        backend.damp(self.root, backend.to_device(np.array([0.0, 1.0])), 0, self.root)
        backend.copy(self.root, self.factor)

    def adapt(self, backend: MatrixBackend, how: Adaptation, precision: Precision) -> None:
        """Learn from the latest samples."""
        root, factor, change = self.root, self.factor, self._change
        samples, norms = self._samples, self._norms
        backend.matmul(samples, samples.T, change, False, precision)
        backend.dot(change, change, norms[:1])
        backend.dot(factor, factor, norms[1:])
        backend.whitening_change(root, factor, change, norms, samples.shape[1], how, self._copy)
        backend.matmul(change, self._copy, root, True, precision)
        backend.matmul(root.T, root, factor, False, precision)


class _Part(ABC):
    """Some of the weights, whose gradient is in `values`."""

    sides: tuple[_Side, ...] = ()
    #: All that it carries from one update to the next, beside its sides.
    arrays: tuple[Array, ...]
    _mean: Array
    _white: Array
    _limits: Limits
    _scale = 1.0

    def __init__(self, backend: MatrixBackend, values: Array, settings: WhiteningSettings) -> None:
        self.values, self.settings = values, settings
        self._state = backend.vector(len(TileState), np.float64)

    def whiten(self, backend: MatrixBackend, precision: Precision) -> None:
        """Whiten the gradient, and measure the result."""
        state, white = self._state, self._white
        backend.dot(self.values, self.values, state[: TileState.MEAN_SQUARE])
        backend.divide_by_rms(self.values, self.settings.scale_rate, state, white)
        self._decorrelate(backend, precision)
        backend.dot(white, white, state[: TileState.MEAN_SQUARE])

    def average(self, backend: MatrixBackend, momentum: Array) -> None:
        """Add that to the running mean, which then takes the gradient's place."""
        how = self._limits, momentum, self._scale
        backend.add_momentum(self._white, self._state, *how, self._mean, self.values)

    @abstractmethod
    def _decorrelate(self, backend: MatrixBackend, precision: Precision) -> None: ...


class _Tile(_Part):
    """A rectangle of one layer's weights."""

    def __init__(
        self, backend: MatrixBackend, values: Array, width: int, settings: WhiteningSettings
    ) -> None:
        super().__init__(backend, values, settings)
        rows, cols = values.shape
        self._mean, self._white, self._spare = (backend.matrix(rows, cols) for _ in range(3))
        self.arrays = self._state, self._mean
        self.sides = (
            _Side(backend, self._white, backend.vector(2, np.float64)),
            _Side(backend, self._white.T, self._state[TileState.SQUARED_GRAM :]),
        )
        of_noise = Limits(rows * cols, rows * cols * (rows + cols + 1))
        self._limits = Limits(settings.clip**2 * of_noise.norm, settings.clip**4 * of_noise.gram)
        self._scale = min((settings.usual_width / width) ** 0.25, settings.most_scale)

    def _decorrelate(self, backend: MatrixBackend, precision: Precision) -> None:
        left, right = self.sides
        backend.matmul(left.factor, self._white, self._spare, False, precision)
        backend.matmul(self._spare, right.factor, self._white, False, precision)


class _Entries(_Part):
    """Weights that make up no matrix. Each is divided by its own root mean square."""

    def __init__(self, backend: MatrixBackend, values: Array, settings: WhiteningSettings) -> None:
        super().__init__(backend, values, settings)
        self._mean, self._squares, self._white, self._spare = (
            backend.vector(len(values)) for _ in range(4)
        )
        self.arrays = self._state, self._mean, self._squares
        self._limits = Limits(settings.clip**2 * len(values), math.inf)

    def _decorrelate(self, backend: MatrixBackend, precision: Precision) -> None:
        white, spare, how = self._white, self._spare, self.settings.adaptation
        backend.multiply(white, white, spare)
        backend.combine(1 - how.rate, self._squares, how.rate, spare, self._squares)
        backend.power(self._squares, how.largest**-2, -0.5, spare)
        backend.multiply(white, spare, white)


def _whiten(
    backend: MatrixBackend, parts: list[_Part], momentum: Array, precision: Precision, adapts: bool
) -> None:
    for part in parts:
        with backend.branch():
            part.whiten(backend, precision)
            if not adapts:
                part.average(backend, momentum)
    backend.join()
    if not adapts:
        return
    sides = [(side, part.settings.adaptation) for part in parts for side in part.sides]
    for side, how in sorted(sides, key=lambda each: -each[0].size):
        with backend.branch():
            side.adapt(backend, how, precision)
    backend.join()
    for part in parts:  # only now, because the clipping goes by the sides' Gram matrices
        with backend.branch():
            part.average(backend, momentum)
    backend.join()


def _spans(size: int, most: int) -> list[slice]:
    """The fewest parts of about one size that are no longer than `most`."""
    parts = math.ceil(size / most)
    return [slice(*pair) for pair in pairwise(size * index // parts for index in range(parts + 1))]
