"""The results of the race on test error: their file, their table and their picture."""

import json
import math
import statistics
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hessianfree.support import pictures
from hessianfree.support.files import atomic_write
from profiling.optimizers.generalization.tasks import TASKS

OURS, PEERS = "HessianFree", ("AdamW", "Muon", "SOAP")
_COLOURS = {OURS: "C0", "AdamW": "C7", "Muon": "C1", "SOAP": "C2"}
# What tells one run from another. `share` is its time as a multiple of the task's budget.
_IDENTITY = "task", "method", "rate", "seed", "share", "validates"
Result = dict[str, Any]


class Log:
    """A JSON file that gains each result as it comes."""

    def __init__(self, path: Path, device: str) -> None:
        self._path, self._device = path, device
        self.results = read([path]) if path.exists() else []
        path.parent.mkdir(parents=True, exist_ok=True)

    def record(self, run: Callable[[], Result], **identity: Any) -> Result:
        """Run, print and save. A run that fails or diverges has an infinite error."""
        try:
            result = identity | run()
        except Exception as failure:
            traceback.print_exc()
            result = identity | {"error": math.inf, "stop": type(failure).__name__}
        result |= {
            key: math.inf for key in ("error", "validation") if math.isnan(result.get(key, 0))
        }
        shown = (f"{key} {_text(value)}" for key, value in result.items() if key[0] != "_")
        print(*shown, sep=", ", flush=True)
        self.results = _latest([*self.results, result])
        with atomic_write(self._path) as file:
            file.write(json.dumps({"device": self._device, "results": self.results}).encode())
        return result


def read(paths: Iterable[Path]) -> list[Result]:
    """The results in some logs. A later run replaces an earlier one of its kind."""
    return _latest([result for path in paths for result in json.loads(path.read_text())["results"]])


def best_trial(trials: Iterable[Result]) -> Result:
    """That with the lowest error on the validation rows."""
    return min(trials, key=lambda trial: trial.get("validation", math.inf))


def table(results: list[Result]) -> list[dict[str, Any]]:
    """A row for each task, with medians over the seeds."""
    rows = []
    for name in _tasks_in(results):
        task, ours = TASKS[name], _where(results, task=name, method=OURS)
        row: dict[str, Any] = {"Task": f"{task.title}: {task.goal.unit}"}
        if timed := _where(ours, share=1):
            row["Budget"] = f"{timed[0]['budget']:g} s"
            row["Ours"] = median = _median(timed)
            row["Worst seed / median"] = max(run["error"] for run in timed) / (median or math.nan)
            row["Stops"] = _stops(timed)
        for share in sorted({run["share"] for run in ours if run["share"] > 1}):
            longer = _where(ours, share=share)
            same_seeds = [run for run in timed if _where(longer, seed=run["seed"])]
            words = f"{_median(longer):.3g} (from {_median(same_seeds):.3g}; {_stops(longer)})"
            row[f"Ours, {share:g}× the time"] = words
        if finals := _where(results, task=name, validates=False):
            peer, method, rate = min(
                (_median(_where(finals, method=method, rate=rate)), method, rate)
                for method, rate in {(run["method"], run["rate"]) for run in finals}
            )
            row["Best peer"] = f"{method} {peer:.3g} (rate {rate:g})"
            reached = (time for time, error in _our_curve(ours) if error <= peer)
            row["We match it by"] = next((f"{time:.2g} s" for time in reached), "")
        for method in PEERS:
            if trials := _where(results, task=name, method=method, validates=True):
                row[f"{method} in tuning"] = best_trial(trials)["error"]
        rows.append(row)
    return rows


def draw(results: list[Result], picture: Path) -> None:
    """Plot the test error against time, with a panel for each task."""
    names = _tasks_in(results)
    lines = min(2, math.ceil(len(names) / 3))
    columns = math.ceil(len(names) / lines)
    figure = pictures.new_figure(3.4 * columns, 2.7 * lines + 0.4)
    handles = {}
    for index, name in enumerate(names):
        axes, of_task = figure.add_subplot(lines, columns, index + 1), _where(results, task=name)
        curves = {method: _peer_curve(_where(of_task, method=method)) for method in PEERS}
        curves[OURS] = _our_curve(run for run in _where(of_task, method=OURS) if run["share"] <= 1)
        curves = {method: curve for method, curve in curves.items() if curve}
        for method, curve in curves.items():
            style = {"marker": "o", "markersize": 3.5, "linewidth": 2} if method == OURS else {}
            label = f"{method}, {'defaults' if method == OURS else 'tuned'}"
            (handles[label],) = axes.plot(*zip(*curve, strict=True), _COLOURS[method], **style)
        axes.set(title=TASKS[name].title, xlabel="seconds", ylabel=f"test {TASKS[name].goal.unit}")
        _frame(axes, list(curves.values()))
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=4, frameon=False)
    pictures.present(figure, picture, "race")


def _frame(axes: Any, curves: list[list[tuple[float, float]]]) -> None:
    """Show where the curves end, on a logarithmic axis with plain numbers."""
    from matplotlib import ticker

    axes.set(xlim=(0, None), yscale="log")
    if ends := [curve[-1][1] for curve in curves if curve[-1][1] > 0]:
        lowest = min(error for curve in curves for _, error in curve if error > 0)
        axes.set_ylim(0.85 * lowest, max(3 * lowest, 2 * max(ends)))
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)


def _our_curve(runs: Iterable[Result]) -> list[tuple[float, float]]:
    """A point for each length of run. The weights' path does not depend on the length."""
    runs = [run for run in runs if math.isfinite(run["error"])]
    groups = (_where(runs, share=share) for share in sorted({run["share"] for run in runs}))
    return [(_median(group, "seconds"), _median(group)) for group in groups]


def _peer_curve(runs: list[Result]) -> list[tuple[float, float]]:
    """The median over the seeds of the best peer, and of the others their best trial."""
    runs = [run for run in runs if math.isfinite(run["error"])]
    if not runs:
        return []
    best = best_trial(runs)
    chosen = _where(runs, validates=False, rate=best["rate"]) or [best]
    looks = zip(*(run["_curve"] for run in chosen), strict=True)
    return [tuple(map(statistics.median, zip(*look, strict=True))) for look in looks]


def _latest(results: list[Result]) -> list[Result]:
    return list({tuple(map(result.get, _IDENTITY)): result for result in results}.values())


def _where(results: list[Result], **wanted: Any) -> list[Result]:
    return [result for result in results if all(result.get(k) == v for k, v in wanted.items())]


def _tasks_in(results: list[Result]) -> list[str]:
    return [name for name in TASKS if _where(results, task=name)]


def _median(runs: list[Result], key: str = "error") -> float:
    return statistics.median([run[key] for run in runs] or [math.nan])


def _stops(runs: list[Result]) -> str:
    return ", ".join(f"{n} {stop}" for stop, n in Counter(run["stop"] for run in runs).items())


def _text(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
