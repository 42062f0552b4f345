"""Showing how a run goes: a bar where someone is watching, and plain lines in a file."""

import sys
import warnings
from typing import Any

from hessianfree.training.history import History


class Lines:
    """One line per report."""

    def advance(self, share: float) -> None:
        """Note how much of the run is done."""

    def report(self, history: History, update: str, is_due: bool) -> None:
        """Show the epoch that has just ended, with some words on its last update."""
        if is_due:
            epoch = f"epoch {len(history.seconds) - 1}"
            print("  ".join([epoch, _time_and_errors(history), update]).rstrip(), flush=True)

    def close(self, history: History) -> None:
        """Say why the run stopped, if it stopped for a reason."""
        if history.seconds and history.stop_reason:
            stop = f"stopped after {len(history.seconds)} epochs ({history.stop_reason})"
            print(f"{stop}  {_time_and_errors(history)}", flush=True)


class Bar(Lines):
    """A bar, whose time left is that until ``max_epochs`` or ``max_time``."""

    def __init__(self) -> None:
        self._bar: Any = None

    def advance(self, share: float) -> None:
        if self._bar is None:
            with warnings.catch_warnings(action="ignore"):  # of a notebook without widgets
                from tqdm.auto import tqdm
            layout = "{percentage:3.0f}%|{bar}| {remaining} left  {desc}"
            self._bar = tqdm(
                total=1,
                initial=share,
                file=sys.stdout,
                bar_format=layout,
                leave=False,
                miniters=0,
                dynamic_ncols=True,
            )
        self._bar.update(share - self._bar.n)

    def report(self, history: History, update: str, is_due: bool) -> None:
        train, test = history.train_error[-1], history.test_error[-1]
        tested = "" if test == train else f" (test {test:.3g})"
        words = (
            f"epoch {len(history.seconds) - 1}  error {train:.3g}{tested}  {update.split(',')[0]}"
        )
        self._bar.set_description_str(words.rstrip(), refresh=len(history.seconds) == 1)

    def close(self, history: History) -> None:
        if self._bar is not None:
            self._bar.close()
        super().close(history)


def is_watched() -> bool:
    """Whether printing goes to a terminal or a notebook."""
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel.")
    return in_notebook or getattr(sys.stdout, "isatty", bool)()


def _time_and_errors(history: History) -> str:
    train, test = history.train_error[-1], history.test_error[-1]
    tested = "" if test == train else f"  test error {test:.6g}"
    return f"{history.seconds[-1]:.1f} s  train error {train:.6g}{tested}"
