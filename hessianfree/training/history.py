"""The record of a run."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class History:
    """What ``run_epochs`` did. Each list has one entry per epoch.

    Attributes
    ----------
    train_error : list of float
        The loss on all training rows after the epoch, without weight decay.
    test_error : list of float
        ``test_err``, or else the loss, on the ``test`` data, or else on the training rows.
    seconds : list of float
        The time from the start of the call to the end of the epoch.
    stop_reason : str or None
        "target_err", "overfitting", "stalled", "callback", "max_time" or "max_epochs"; None while
        the run goes on.
    minibatch_size : list of int
        The rows per update. Some of an epoch's batches may be smaller.
    averaged : list of bool
        Whether the epoch ended with averaged weights. Its errors are then theirs.
    preconditioner : list of str or None
        "kronecker", "exact", "diagonal", "user", or None for plain CG and other optimizers.
    CG_iter, curvature_batch : list of int or None
        The most CG iterations of an update, and the most rows of a product; None for optimizers
        other than `HessianFree`.
    """

    train_error: list[float] = field(default_factory=list)
    test_error: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    stop_reason: str | None = None
    minibatch_size: list[int] = field(default_factory=list)
    averaged: list[bool] = field(default_factory=list)
    preconditioner: list[str | None] = field(default_factory=list)
    CG_iter: list[int | None] = field(default_factory=list)
    curvature_batch: list[int | None] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # What an older pickle did not record is unknown.
        unknown = {name: [None] * len(state["seconds"]) for name in vars(History())}
        vars(self).update(unknown | state)
