"""The primitives of whitening in NumPy. ``cuda_src/whitening.cu`` is the twin."""

import math

import numpy as np

from hessianfree.backend.whitening import (
    Adaptation,
    Limits,
    Momentum,
    TileState,
    WhiteningPrimitives,
)


class NumpyWhitening(WhiteningPrimitives):
    """The reference for the other backends."""

    def divide_by_rms(self, x: np.ndarray, rate: float, state: np.ndarray, out: np.ndarray) -> None:
        sample, mean = state[TileState.SQUARED_NORM] / x.size, state[TileState.MEAN_SQUARE]
        if math.isfinite(sample):
            mean = mean + rate * (sample - mean) if mean > 0 else sample
        state[TileState.NEXT_MEAN_SQUARE] = mean
        if math.isfinite(sample) and math.sqrt(mean) * float(np.finfo(x.dtype).max) > 1:
            np.multiply(x, 1 / math.sqrt(mean), out=out)
        else:
            out.fill(0)

    def whitening_change(
        self,
        root: np.ndarray,
        factor: np.ndarray,
        gram: np.ndarray,
        norms: np.ndarray,
        samples: int,
        how: Adaptation,
        copy: np.ndarray,
    ) -> None:
        of_gram, of_factor = np.sqrt(norms).tolist()
        step = how.reach / max(of_gram / samples, how.reach / how.rate)
        gram *= -step / samples
        gram -= np.multiply(factor, step / how.largest, out=copy)
        gram[np.diag_indices_from(gram)] += step
        gram += np.multiply(np.subtract(root.T, root, out=copy), of_factor**-0.5, out=copy)
        copy[...] = root

    def add_momentum(
        self,
        x: np.ndarray,
        state: np.ndarray,
        limits: Limits,
        how: Momentum,
        scale: float,
        mean: np.ndarray,
        out: np.ndarray,
    ) -> None:
        state[TileState.MEAN_SQUARE] = state[TileState.NEXT_MEAN_SQUARE]
        norm, gram = state[[TileState.SQUARED_NORM, TileState.SQUARED_GRAM]].tolist()
        clip = 1 / max(1, (norm / limits.norm) ** 0.5, (gram / limits.gram) ** 0.25)
        np.multiply(x, clip, out=out)
        out -= mean
        out *= how.rate
        mean += out
        out *= how.lead * (1 / how.rate - 1)
        out += mean
        out *= scale
