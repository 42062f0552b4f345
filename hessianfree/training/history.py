"""The record of a run."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hessianfree.support import old_pickles, pictures

#: In place of an epoch: the weights that a run started from.
START = -1


@dataclass
class History:
    """What ``run_epochs`` did. Each list has one entry per epoch.

    Attributes
    ----------
    train_error : list of float
        The loss on all training rows after the epoch, held out or not, without weight decay.
    test_error : list of float
        ``test_err``, or else the loss, on the ``test`` data, or else on the training rows.
    seconds : list of float
        The time from the start of the call to the end of the epoch, and that before a checkpoint.
    stop_reason : str or None
        "target_err", "patience", "overfitting", "stalled", "converged", "callback", "max_time" or
        "max_epochs"; None while the run goes on.
    minibatch_size : list of int
        The rows per update. Some of an epoch's batches may be smaller.
    averaged : list of bool
        Whether the epoch ended with averaged weights. Its errors are then theirs.
    preconditioner : list of str or None
        "whitening", "kronecker", "exact", "diagonal", "user", or None for plain CG and other
        optimizers.
    CG_iter, curvature_batch : list of int or None
        The most CG iterations of an update, and the most rows of a product; None for optimizers
        other than `HessianFree`.
    weight_decay : list of float
        The decay that the epoch trained with. That of "auto" is for standardised data.
    held_out_error : list of float or None
        The loss on the training rows that are held out of the updates; None if none are.
    restored_epoch : int or None
        The epoch whose weights the net went back to, because they were the best; -1 for those
        that the run started from. None if it has the last weights.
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
    restored_epoch: int | None = None
    weight_decay: list[float] = field(default_factory=list)
    held_out_error: list[float | None] = field(default_factory=list)

    def plot(self, path: str | os.PathLike[str] | None = None, ax: Any = None) -> Any:
        """Draw the errors against time, with matplotlib.

        Parameters
        ----------
        path : str or path, optional
            Where to save the picture. Without it, a script calls ``pyplot.show()``.
        ax : Axes, optional
            Where to draw, instead of in a new figure.

        Returns
        -------
        Axes
        """
        ax = ax or pictures.new_figure(7, 4.2).subplots()
        curves: dict[str, Any] = {"training": self.train_error}
        if self.test_error != self.train_error:
            curves["test"] = self.test_error
        if self.held_out_error and None not in self.held_out_error:
            curves["held out"] = self.held_out_error
        for label, errors in curves.items():
            ax.plot(self.seconds, errors, label=label, marker="." if len(errors) < 50 else None)
        is_positive = min(self.train_error + self.test_error, default=0) > 0
        ax.set(xlabel="seconds", ylabel="error", yscale="log" if is_positive else "linear")
        ax.set_title(f"{epochs_in_words(self)}, {self.stop_reason or 'running'}")
        ax.grid(alpha=0.3)
        ax.legend()
        if path is not None:
            pictures.save(ax.figure, path)
        return ax

    def __repr__(self) -> str:
        if not self.seconds:
            return f"<History of 0 epochs, stop_reason {self.stop_reason!r}>"

        def errors_in_words(train: float, test: float) -> str:
            return f"train_error {train:.4g}, test_error {test:.4g}"

        return (
            f"<History of {epochs_in_words(self)} in {self.seconds[-1]:.3g} s: "
            f"{result_in_words(self, errors_in_words)}, stop_reason {self.stop_reason!r}>"
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(old_pickles.history_state(state))


def result_in_words(history: History, errors_in_words: Callable[[float, float], str]) -> str:
    """The training and test errors of the weights that the net has, and which those are."""
    epoch, errors = history.restored_epoch, history.test_error
    if epoch is None:
        return errors_in_words(history.train_error[-1], errors[-1])
    if epoch == START:
        return "kept the starting weights, which no epoch beat"
    if epoch >= len(errors):  # a callback has cut the lists
        return f"kept epoch {epoch}"
    return f"kept epoch {epoch}, with {errors_in_words(history.train_error[epoch], errors[epoch])}"


def epochs_in_words(history: History) -> str:
    """Such as "1 epoch" or "2 epochs"."""
    count = len(history.seconds)
    return f"{count} epoch{'s' * (count != 1)}"
