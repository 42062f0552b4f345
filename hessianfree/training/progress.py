"""Showing how a run goes: a bar where someone is watching, and plain lines in a file."""

import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hessianfree.training.history import History, epochs_in_words, result_in_words

_SECONDS_PER_REDRAW = 0.1


class Lines:
    """One line per report."""

    def advance(self, share: float) -> None:
        """Note how much of the run is done."""

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Keep out of the way of whatever a user prints inside."""
        yield

    def report(self, history: History, update: str, is_due: bool) -> None:
        """Show the epoch that has just ended, with some words on its last update."""
        if is_due:
            epoch = f"epoch {len(history.seconds) - 1}"
            _print("  ".join([epoch, _time_and_errors(history), update]).rstrip())

    def close(self, history: History) -> None:
        """Say why the run stopped, if it stopped for a reason."""
        if history.seconds and history.stop_reason:
            stop = f"stopped after {epochs_in_words(history)} ({history.stop_reason})"
            _print(f"{stop}  {_time_and_errors(history)}")


class Bar(Lines):
    """A bar, whose time left is that until ``max_epochs`` or ``max_time``."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._reported = -_SECONDS_PER_REDRAW

    def advance(self, share: float) -> None:
        if self._bar is None:
            with warnings.catch_warnings(action="ignore"):  # of a notebook without widgets
                from tqdm.auto import tqdm
            layout = "|{bar:10}| {remaining} left  {desc}"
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
        if is_stale := time.perf_counter() - self._reported >= _SECONDS_PER_REDRAW:
            self._reported = time.perf_counter()
        self._bar.set_description_str(words.rstrip(), refresh=is_stale)

    @contextmanager
    def aside(self) -> Iterator[None]:
        self._bar.clear()
        yield
        self._bar.refresh()

    def close(self, history: History) -> None:
        if self._bar is not None:
            self._bar.close()
        super().close(history)


def is_watched() -> bool:
    """Whether printing goes to a terminal or a notebook."""
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel.")
    if in_notebook or not getattr(sys.stdout, "isatty", bool)():
        return in_notebook
    with suppress(OSError, AttributeError):
        return min(os.get_terminal_size(sys.stdout.fileno())) > 0  # or tqdm shows nothing
    return True


def _print(line: str) -> None:
    print(line, flush=hasattr(sys.stdout, "flush"))  # a job's log should not lag


def _time_and_errors(history: History) -> str:
    return f"{history.seconds[-1]:.1f} s  {result_in_words(history, _errors)}"


def _errors(train: float, test: float) -> str:
    tested = "" if test == train else f"  test error {test:.6g}"
    return f"train error {train:.6g}{tested}"
