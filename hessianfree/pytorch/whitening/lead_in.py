"""The Gauss-Newton steps that come before whitened ones, and gain far more at first."""

from typing import NamedTuple

from hessianfree.pytorch import tuning


class LeadIn(NamedTuple):
    """Plain data and rules. It goes on while the loss keeps halving."""

    #: The loss from which the batches have kept changing, and the last that had halved it, if any.
    first_loss: float = 0.0
    halved_loss: float = 0.0
    steps_left: int = 0

    @classmethod
    def at(cls, loss: float) -> "LeadIn":
        """One that starts at this loss."""
        return cls(loss, 0.0, tuning.WHITENED.first_patience)

    def after(self, loss: float) -> "LeadIn":
        """What it is after a step on a new batch that had this loss."""
        if 0 < loss < (self.halved_loss or self.first_loss) / 2:
            return self._replace(halved_loss=loss, steps_left=tuning.WHITENED.patience)
        return self._replace(steps_left=max(0, self.steps_left - 1))

    def taper(self, steps_left: int) -> float:
        """The share of its length that a step takes.

        A loss that has halved and then stalls has met the noise, which shorter steps average out.
        """
        patience = tuning.WHITENED.patience
        return steps_left / patience if self.halved_loss and 0 < steps_left < patience else 1.0
