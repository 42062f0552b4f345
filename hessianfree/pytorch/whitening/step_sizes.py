"""How long whitened steps are. A model that has been trained must not be ruined by them."""

from dataclasses import dataclass

from hessianfree.optimizers.strategies.noisy_steps import StepSize
from hessianfree.pytorch import tuning


@dataclass
class StepSizes:
    """Plain data and rules around a `StepSize`."""

    ceiling: float = 1.0
    #: The loss from which steps may have their whole size; 0 if that is not known.
    usual_loss: float = 0.0
    #: About the loss at the start, and how often the steps have started again.
    first_loss: float = 0.0
    restarts: int = 0
    #: What the ceiling rises to. Only a model that the user has brought trained needs a low one.
    last_ceiling: float = 0.0
    #: The share of their size that steps keep at the latest loss.
    fineness: float = 1.0

    @classmethod
    def of(cls, curvature: float, given_loss: float) -> "StepSizes":
        """Those for a model whose G has this trace, or 0 if that is not known.

        It had the `given_loss` before any step on changing batches.
        """
        if not (usual_loss := curvature / 2 * tuning.WHITENED.tolerated_noise**2):
            return cls()
        return cls(0.0, usual_loss, last_ceiling=min(1, max(0, given_loss) / usual_loss) ** 0.5)

    def at(self, updates: int, rows: int | None) -> float:
        """A small batch's noise matters only later, so its steps start as long, but age sooner."""
        tuned = tuning.WHITENED.size
        pace = tuned.enough_rows / min(rows or tuned.enough_rows, tuned.enough_rows)
        age = updates + round((pace - 1) * max(0, updates - tuned.warm_up))
        size = StepSize(tuned, self.ceiling or 1.0).at(age, tuned.enough_rows)
        return self.fineness * size / tuning.WHITENED.restart_factor**self.restarts

    def observe(self, loss: float, updates: int) -> None:
        """Take in the mean loss since the last call."""
        size = StepSize(tuning.WHITENED.size, self.ceiling)
        size.observe(loss, self.usual_loss, updates + 1)
        self.ceiling = size.ceiling
        if updates == 0:
            self.first_loss = loss
        elif updates == 1:  # the first batch may have been easy, or the first step harmful
            self.first_loss += min(max(loss - self.first_loss, 0), abs(self.first_loss))
        else:
            grown = min(self.last_ceiling, tuning.WHITENED.growth * self.ceiling)
            self.ceiling = max(self.ceiling, grown)
            self.fineness = self._fineness_at(loss)

    def demands_restart(self, loss: float) -> bool:
        """Whether the mean loss of the first steps shows harm. If so, steps will be shorter."""
        tuned = tuning.WHITENED
        has_risen = loss - self.first_loss > tuned.most_rise * abs(self.first_loss)
        if is_due := has_risen and self.restarts < tuned.most_restarts:
            self.restarts += 1
        return is_due

    def _fineness_at(self, loss: float) -> float:
        tuned = tuning.WHITENED
        if not 0 < loss < (precise := tuned.precise_fit * self.usual_loss):
            return 1.0
        return max(tuned.finest, (loss / precise) ** tuned.fineness_power)
