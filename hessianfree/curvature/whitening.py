"""Whitening a layer's gradients from both sides, and their running mean.

On a minibatch, the covariance of the gradients is the Fisher matrix. Two positive factors, with
``L g R`` uncorrelated along its rows and along its columns, make the Kronecker approximation of its
inverse square root. They are learnt by products alone, a little in each update, as in PSGD (Li
2018): a factor is ``QᵀQ``, and Q shrinks wherever whitened gradients are still too large. That
rule needs a Q that is nearly symmetric, so each step also rotates it towards its transpose.
"""

import math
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
        self._tiles: list[_Tile | _Entries] = [*tiles]
        if (end := max((block.stop for block in blocks), default=0)) < size:
            self._tiles.append(_Entries(backend, self.vector[end:], settings))
        self._replays: RecentlyUsed[Callable[[], None]] = RecentlyUsed(2)
        self.updates = 0

    def apply(self, precision: Precision) -> None:
        """Take in a gradient."""
        if not self.updates:
            for tile in self._tiles:
                for side in tile.sides:
                    side.start(self.backend)
        self.updates += 1
        settings = self._settings
        period = min(1 + self.updates // settings.ramp, settings.period)
        precision = Precision.TF32 if precision is Precision.BF16 else precision
        halved = 0.5 ** bisect(settings.halvings, self.updates)
        momentum = Momentum(*(halved * x for x in settings.momentum))
        key = precision, self.updates % period == 0, momentum
        work = partial(_apply, self.backend, self._tiles, *key)
        self._replays.get(key, lambda: self.backend.record(work))()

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
        self.updates = state["updates"]
        for values, array in zip(state["arrays"], self._arrays(), strict=True):
            self.backend.upload(values, array)

    def _arrays(self) -> Iterator[Array]:
        for tile in self._tiles:
            yield from tile.arrays
            for side in tile.sides:
                yield from (side.root, side.factor)


class _Side:
    """The factor of the rows or of the columns."""

    def __init__(self, backend: MatrixBackend, size: int) -> None:
        self.root, self.factor, self._change, self._copy = (
            backend.matrix(size, size) for _ in range(4)
        )

    def start(self, backend: MatrixBackend) -> None:
        """Make it the identity."""
        backend.damp(self.root, backend.to_device(np.array([0.0, 1.0])), 0, self.root)
        backend.copy(self.root, self.factor)

    def adapt(
        self,
        backend: MatrixBackend,
        samples: Array,
        norms: Array,
        how: Adaptation,
        precision: Precision,
    ) -> None:
        """Learn from the columns of a whitened gradient."""
        root, factor, change = self.root, self.factor, self._change
        backend.matmul(samples, samples.T, change, False, precision)
        backend.dot(change, change, norms[:1])
        backend.dot(factor, factor, norms[1:])
        backend.whitening_change(root, factor, change, norms, samples.shape[1], how, self._copy)
        backend.matmul(change, self._copy, root, True, precision)
        backend.matmul(root.T, root, factor, False, precision)


class _Tile:
    """A rectangle of one layer's weights."""

    def __init__(
        self, backend: MatrixBackend, values: Array, width: int, settings: WhiteningSettings
    ) -> None:
        self.values, self._settings = values, settings
        rows, cols = values.shape
        self.state = backend.vector(len(TileState), np.float64)
        self.mean, self._white, self._spare = (backend.matrix(rows, cols) for _ in range(3))
        self.arrays = self.state, self.mean
        self.sides = _Side(backend, rows), _Side(backend, cols)
        of_noise = Limits(rows * cols, rows * cols * (rows + cols + 1))
        self._limits = Limits(settings.clip**2 * of_noise.norm, settings.clip**4 * of_noise.gram)
        self._scale = min((settings.usual_width / width) ** 0.25, settings.most_scale)

    def apply(
        self, backend: MatrixBackend, precision: Precision, adapts: bool, momentum: Momentum
    ) -> None:
        settings, state, white = self._settings, self.state, self._white
        left, right = self.sides
        backend.dot(self.values, self.values, state[: TileState.MEAN_SQUARE])
        backend.divide_by_rms(self.values, settings.scale_rate, state, white)
        backend.matmul(left.factor, white, self._spare, False, precision)
        backend.matmul(self._spare, right.factor, white, False, precision)
        backend.dot(white, white, state[: TileState.MEAN_SQUARE])
        if adapts:
            for side, samples in (left, white), (right, white.T):
                norms = state[TileState.SQUARED_GRAM :]
                side.adapt(backend, samples, norms, settings.adaptation, precision)
        backend.add_momentum(
            white, state, self._limits, momentum, self._scale, self.mean, self.values
        )


class _Entries:
    """Weights that make up no matrix. Each is divided by its own root mean square."""

    sides: tuple[_Side, ...] = ()

    def __init__(self, backend: MatrixBackend, values: Array, settings: WhiteningSettings) -> None:
        self.values, self._settings = values, settings
        self._state = backend.vector(len(TileState), np.float64)
        self._mean, self._squares, self._white, self._spare = (
            backend.vector(len(values)) for _ in range(4)
        )
        self.arrays = self._state, self._mean, self._squares
        self._limits = Limits(settings.clip**2 * len(values), math.inf)

    def apply(
        self, backend: MatrixBackend, precision: Precision, adapts: bool, momentum: Momentum
    ) -> None:
        settings, state, white, spare = self._settings, self._state, self._white, self._spare
        backend.dot(self.values, self.values, state[: TileState.MEAN_SQUARE])
        backend.divide_by_rms(self.values, settings.scale_rate, state, white)
        backend.multiply(white, white, spare)
        rate = settings.adaptation.rate
        backend.combine(1 - rate, self._squares, rate, spare, self._squares)
        backend.power(self._squares, settings.adaptation.largest**-2, -0.5, spare)
        backend.multiply(white, spare, white)
        backend.dot(white, white, state[: TileState.MEAN_SQUARE])
        backend.add_momentum(white, state, self._limits, momentum, 1, self._mean, self.values)


def _apply(
    backend: MatrixBackend,
    tiles: list[_Tile | _Entries],
    precision: Precision,
    adapts: bool,
    momentum: Momentum,
) -> None:
    for tile in tiles:
        with backend.branch():
            tile.apply(backend, precision, adapts, momentum)
    backend.join()


def _spans(size: int, most: int) -> list[slice]:
    """The fewest parts of about one size that are no longer than `most`."""
    parts = math.ceil(size / most)
    return [slice(*pair) for pair in pairwise(size * index // parts for index in range(parts + 1))]
