"""What several fits agree on, where a short record leaves the system open.

Fits that match such a record equally well differ much on other inputs, and their median is better
than most of them. One system can learn that from made-up records.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from hessianfree.backend import Backend
from hessianfree.identification import tuning
from hessianfree.identification.fitting import Fit
from hessianfree.identification.records import Records
from hessianfree.identification.simulator import Simulator


class Consensus(NamedTuple):
    """Made-up inputs, with the median of the fits' outputs."""

    records: Records
    #: The fit that is nearest to those outputs, and how far a typical one is from them.
    nearest: Fit
    disagreement: float

    @classmethod
    def of(
        cls, device: Backend, fits: Sequence[Fit], records: Records, rng: np.random.Generator
    ) -> Self:
        """That on inputs which are like those of the records."""
        given, tuned = np.concatenate(records.inputs), tuning.SEARCH
        copies = min(tuned.made_up_steps // len(given) + 1, tuned.most_copies)
        inputs = np.stack([_surrogate(given, rng) for _ in range(copies)], axis=1)

        def outputs_of(fit: Fit) -> np.ndarray:
            first = np.zeros((copies, fit.system.order))
            return np.nan_to_num(Simulator(device, fit.system, inputs).run(fit.system, first))

        with np.errstate(all="ignore"):
            outputs = np.stack([*map(outputs_of, fits)])
            median = np.median(outputs, axis=0)
            distances = np.sqrt(np.square(outputs - median).mean(axis=(1, 2, 3)))
        made_up = Records(list(inputs.swapaxes(0, 1)), list(median.swapaxes(0, 1)))
        return cls(made_up, fits[distances.argmin()], float(np.median(distances)))


def _surrogate(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The same values with about the same spectrum, in another order (Theiler et al. 1992)."""
    spectrum = np.fft.rfft(values, axis=0)
    turned = spectrum * np.exp(2j * np.pi * rng.random((len(spectrum), 1)))
    ranks = np.fft.irfft(turned, len(values), axis=0).argsort(axis=0).argsort(axis=0)
    return np.take_along_axis(np.sort(values, axis=0), ranks, axis=0)
