"""What a stepper keeps of a weight decay that chooses itself. The training loop steers it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hessianfree.optimizers.coordinates import StandardCoordinates


@dataclass
class DecayState:
    """Plain data, which carries over from one run to the next."""

    #: That in force: on the standard weights, beside the loss in its standard scale.
    strength: float = 0.0
    #: That of the weights which the net has between two epochs.
    shown: float = 0.0
    #: What the gap on held-out rows asks for, smoothed. The strength follows it in coarse steps.
    level: float = 0.0
    #: The rate at which noisy steps also shrink the weights, per unit of their size.
    shrinkage: float = 0.0
    #: The number of rows, and how much higher the loss on the held-out ones was by chance.
    chance: list[float] | None = None
    #: How many weights were free to move. The level is far too high for more.
    free: int | None = None
    #: The state of the search that runs without held-out rows have.
    search: dict[str, Any] | None = None
    #: The weights that it trains, while the net has better ones between two epochs.
    trial: np.ndarray | None = None
    #: The training loss after the last epoch, by which a later run knows that nothing has changed.
    loss: float = 0.0
    #: How many observations a row stands for, on average.
    repeats: float = 1.0

    def forget_gap(self) -> None:
        """Start again from no decay."""
        self.strength = self.level = self.shrinkage = 0.0
        self.chance = None


class AutomaticDecay(NamedTuple):
    """The state to steer, and the coordinates that the decay acts in."""

    state: DecayState
    coordinates: StandardCoordinates
