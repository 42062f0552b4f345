"""The primitives of whitening in plain array operations. ``cuda_src/whitening.cu`` is the twin."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from hessianfree.backend.cpu_blocks import by_rows
from hessianfree.backend.vectors import Array
from hessianfree.backend.whitening import (
    Adaptation,
    Limits,
    Momentum,
    TileState,
    WhiteningPrimitives,
)


class NumpyWhitening(WhiteningPrimitives):
    """The reference for the other backends, in what NumPy and PyTorch share.

    It branches on scalars only in its last methods, so a subclass may keep them on a device.
    """

    xp: Any = np

    def divide_by_rms(self, x: Array, rate: float, state: Array, out: Array) -> None:
        scalars = self._scalars(state)
        sample = scalars[TileState.SQUARED_NORM] / math.prod(x.shape)
        mean, is_finite = scalars[TileState.MEAN_SQUARE], sample < math.inf
        moved = self._select(mean > 0, mean + rate * (sample - mean), sample)
        state[TileState.NEXT_MEAN_SQUARE] = mean = self._select(is_finite, moved, mean)
        is_usable = is_finite & (mean**0.5 * float(self.xp.finfo(x.dtype).max) > 1)
        self._scale(x, 1 / self._select(is_usable, mean**0.5, 1), out)
        self._clear_unless(is_usable, out)

    def whitening_change(
        self,
        root: Array,
        factor: Array,
        gram: Array,
        norms: Array,
        samples: int,
        how: Adaptation,
        copy: Array,
    ) -> None:
        of_gram, of_factor = self._scalars(norms**0.5)
        step = how.reach / self._largest(of_gram / samples, how.reach / how.rate)
        xp = self.xp

        @by_rows
        def change(root: Array, transposed: Array, factor: Array, gram: Array, copy: Array) -> None:
            gram *= -step / samples
            gram -= xp.multiply(factor, step / how.largest, out=copy)
            gram += xp.multiply(xp.subtract(transposed, root, out=copy), of_factor**-0.5, out=copy)
            copy[...] = root

        change(root, root.T, factor, gram, copy)
        diagonal = xp.einsum("ii->i", gram)
        diagonal += step

    def add_momentum(
        self,
        x: Array,
        state: Array,
        limits: Limits,
        how: Array,
        scale: float,
        mean: Array,
        out: Array,
    ) -> None:
        scalars = self._scalars(state)
        state[TileState.MEAN_SQUARE] = scalars[TileState.NEXT_MEAN_SQUARE]
        norm, gram = scalars[TileState.SQUARED_NORM], scalars[TileState.SQUARED_GRAM]
        clip = 1 / self._largest(1, (norm / limits.norm) ** 0.5, (gram / limits.gram) ** 0.25)
        self._follow(x, clip, Momentum(*self._scalars(how)), scale, mean, out)

    @by_rows
    def _scale(self, x: Array, factor: Any, out: Array) -> None:
        self.xp.multiply(x, factor, out=out)

    @by_rows
    def _follow(
        self, x: Array, clip: Any, how: Momentum, scale: float, mean: Array, out: Array
    ) -> None:
        self.xp.multiply(x, clip, out=out)
        out -= mean
        out *= how.rate
        mean += out
        out *= how.lead * (1 / how.rate - 1)
        out += mean
        out *= scale

    def _largest(self, *scalars: Any) -> Any:
        return reduce(lambda a, b: self._select(b > a, b, a), scalars)

    def _scalars(self, array: Array) -> Sequence[Any]:
        return array.tolist()

    def _select(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        return chosen if condition else otherwise

    def _clear_unless(self, condition: Any, out: Array) -> None:
        if not condition:
            out[...] = 0
