"""The record of a run."""

from dataclasses import dataclass, field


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
    """

    train_error: list[float] = field(default_factory=list)
    test_error: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    stop_reason: str | None = None
    minibatch_size: list[int] = field(default_factory=list)
    averaged: list[bool] = field(default_factory=list)
