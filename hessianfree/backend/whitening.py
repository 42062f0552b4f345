"""The part of the backend contract that whitens gradients; see ``curvature/whitening.py``."""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import Any, NamedTuple


class TileState(IntEnum):
    """The positions of a tile's float64 scalars."""

    #: Of the latest gradient, before it is whitened and then after.
    SQUARED_NORM = 0
    #: The running mean of the gradients' squares, before and after the latest.
    MEAN_SQUARE = 1
    NEXT_MEAN_SQUARE = 2
    #: The squared norm of a whitened gradient's Gram matrix, which is the same on either side.
    SQUARED_GRAM = 3
    #: That of the factor which is being adapted.
    SQUARED_FACTOR = 4


class Adaptation(NamedTuple):
    """How a whitening factor follows the gradients."""

    #: The share of the excess covariance that one step removes, and the most norm that it may have.
    rate: float
    reach: float
    #: The factor's eigenvalue along a direction that no gradient has.
    largest: float


class Momentum(NamedTuple):
    """A running mean that moves by `rate`, and is read `lead` of the way on to its last sample."""

    rate: float
    lead: float


class Limits(NamedTuple):
    """The most that the squared norms of a whitened gradient and of its Gram matrix may be."""

    norm: float
    gram: float


class WhiteningPrimitives(ABC):
    """The pointwise work around the products with the factors."""

    @abstractmethod
    def divide_by_rms(self, x: Any, rate: float, state: Any, out: Any) -> None:
        """Move the running mean square by `rate`, and divide by its root; 0 after an overflow."""

    @abstractmethod
    def whitening_change(
        self,
        root: Any,
        factor: Any,
        gram: Any,
        norms: Any,
        samples: int,
        how: Adaptation,
        copy: Any,
    ) -> None:
        """Turn `gram` into K, so that ``root + K @ root`` is the next root, and `copy` the root.

        ``K = turn * (rootᵀ - root) - step * (gram / samples + factor / largest - I)``. `norms` has
        the squared norms of `gram` and `factor`, which bound the step and the turn.
        """

    @abstractmethod
    def add_momentum(
        self, x: Any, state: Any, limits: Limits, how: Any, scale: float, mean: Any, out: Any
    ) -> None:
        """Move `mean` towards `x`, and write `scale` times what is read of it. This ends an update.

        `x` is first shrunk to within both `limits`, going by the norms in `state`. `how` has a
        `Momentum` as a float64 vector.
        """
