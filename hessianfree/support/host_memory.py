"""How much of the host's memory this process could still have, and how many of its cores."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_GROUPS = Path("/sys/fs/cgroup")


def free_bytes() -> int:
    """What the system has to spare, within the limit of a container or of a batch job."""
    bounds = [sys.maxsize]
    with suppress(AttributeError, OSError, ValueError):  # Windows has no `sysconf`
        bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        bounds.append(1024 * _entry(Path("/proc/meminfo"), "MemAvailable"))
    for group in _control_groups():
        with suppress(OSError, ValueError):  # a group without a limit has "max"
            limit = int((group / "memory.max").read_text())
            bounds.append(limit - _entry(group / "memory.stat", "anon"))
    return max(0, min(bounds))


def usable_cores() -> int:
    """Those that the process may run on, within the quota of a container or of a batch job."""
    bounds = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for group in _control_groups():
        with suppress(OSError, ValueError):
            quota, period = map(int, (group / "cpu.max").read_text().split())
            bounds.append(-(-quota // period))
    return min(bounds)


def _control_groups() -> list[Path]:
    """The group of this process, and those above it."""
    with suppress(OSError):
        if found := re.search(r"(?m)^0::/(.*)", Path("/proc/self/cgroup").read_text()):
            return [_GROUPS / each for each in (Path(found[1]), *Path(found[1]).parents)]
    return []


def _entry(table: Path, name: str) -> int:
    if found := re.search(rf"(?m)^{name}:?\s+(\d+)", table.read_text()):
        return int(found[1])
    raise ValueError(f"{table} has no {name}")
