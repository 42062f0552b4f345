"""A live view of the ``PREFIX_plots.pkl`` that ``run_epochs(plotting=True)`` writes.

Run it beside the training: ``python -m hessianfree.dataplotter HF_plots.pkl``.
"""

import argparse
import atexit
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hessianfree.support import pickles, pictures

_MOST_PLOTS = 100
__all__ = ["read", "run", "run_thread"]

_POLL_SECONDS = 1.0


def read(filename: str | os.PathLike[str]) -> dict[str, list[Any]]:
    """Read a plot file of this version or of 0.4.0, without running any code from it.

    Returns
    -------
    dict
        A list of numbers for each name.

    Raises
    ------
    ValueError
        If the file is cut short, is from Python 2, or holds anything else.
    """
    plots = pickles.load_numbers(filename)
    if not (
        isinstance(plots, dict)
        and len(plots) <= _MOST_PLOTS
        and all(isinstance(name, str) and isinstance(each, list) for name, each in plots.items())
        and all(_is_number(value) for each in plots.values() for value in each)
    ):
        raise ValueError(
            f"{filename} is not a plot file, which holds a dict of up to {_MOST_PLOTS} named lists "
            "of numbers"
        )
    return plots


def run(filename: str | os.PathLike[str]) -> None:
    """Show a plot file, and again whenever it changes, until the window is closed or Ctrl-C.

    Where no window can open, the picture is kept beside the file, as ``PREFIX_plots.png``.
    """
    pictures.require()
    from matplotlib import pyplot

    path, shown = Path(filename), None
    figure = pictures.new_figure(11, 7)
    has_window = pictures.can_show(figure)
    if not path.exists():
        print(f"waiting for {path}", flush=True)
    if not has_window:
        print(f"there is no display, so the picture is {path.with_suffix('.png')}", flush=True)
    with suppress(KeyboardInterrupt):
        while pyplot.fignum_exists(figure.number):
            if path.exists() and (changed := path.stat().st_mtime_ns) != shown:
                _draw(figure, read(path))
                shown = changed
                if not has_window:
                    pictures.save(figure, path.with_suffix(".png"))
            (pyplot.pause if has_window else time.sleep)(_POLL_SECONDS)
    pyplot.close(figure)


def run_thread(filename: str | os.PathLike[str]) -> threading.Thread:
    """Start `run` in the background, until this program ends.

    Returns
    -------
    Thread
        A daemon that lives as long as the view. The view has a process of its own, because window
        toolkits insist on a main thread.
    """
    pictures.require()
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    process = subprocess.Popen(
        [sys.executable, "-m", "hessianfree.dataplotter", os.fspath(filename)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
    )
    atexit.register(process.terminate)
    thread = threading.Thread(target=process.wait, daemon=True)
    thread.start()
    return thread


def _is_number(value: Any) -> bool:
    return isinstance(value, float | np.generic) or (isinstance(value, int) and abs(value) < 2**64)


def _draw(figure: Any, plots: Mapping[str, list[Any]]) -> None:
    figure.clear()
    columns = math.ceil(math.sqrt(len(plots)))
    for index, (name, values) in enumerate(plots.items()):
        axes = figure.add_subplot(math.ceil(len(plots) / columns), columns, index + 1)
        axes.plot(values, marker="." if len(values) < 50 else None)
        if name.endswith("(log)") and np.any(np.greater(values, 0)):
            axes.set_yscale("log")
        axes.set_title(name.removesuffix(" (log)"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m hessianfree.dataplotter", description=__doc__)
    parser.add_argument("filename", nargs="?", default="HF_plots.pkl")
    run(parser.parse_args().filename)
