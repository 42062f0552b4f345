"""Timing, and saving the results."""

import json
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hessianfree.cuda.driver.device import current_device


def median_ms(run: Callable[[], object], repeats: int = 7, least_ms: float = 100) -> float:
    """The median time of so many calls, or of `least_ms` of them, after two that warm up."""
    run()
    run()
    times: list[float] = []
    while len(times) < repeats or sum(times) < least_ms:
        start = time.perf_counter()
        run()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def spread(values: list[float]) -> str:
    """The median, and the range."""
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def device_name(use_gpu: bool) -> str:
    """What the figures were measured on."""
    return current_device().name if use_gpu else f"{platform.machine()} CPU"


def report(rows: list[dict[str, Any]], use_gpu: bool, path: Path) -> None:
    """Print a table, and write it as JSON."""
    device = device_name(use_gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"device": device, "results": rows}, indent=1))
    print(f"\n{device}; also in {path}\n")
    print_table(rows)


def print_table(rows: list[dict[str, Any]]) -> None:
    """Print in Markdown, without the columns whose names start with _."""
    columns = list(dict.fromkeys(column for row in rows for column in row if column[0] != "_"))
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    for line in lines:
        print("|", " | ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in line), "|")
