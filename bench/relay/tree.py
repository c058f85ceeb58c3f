"""What a process and all its descendants use, from Linux's clocks and /proc."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

RELAY_NAME, AUDITOR_NAME = "dg-relay", "dg-audit"
_PROC = Path("/proc")


class Amount(NamedTuple):
    whole: float
    relay: float | None
    """The share of driftgate's relay processes, if the tree has any."""

    def since(self, before: "Amount") -> "Amount":
        return Amount(self.whole - before.whole, self.relay and self.relay - (before.relay or 0))

    def times(self, factor: float) -> "Amount":
        return Amount(self.whole * factor, self.relay and self.relay * factor)


def members(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for stat in _PROC.glob("[0-9]*/stat"):
        with suppress(OSError):
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    found = [pid]
    for each in found:
        found += children.get(each, [])
    return found


def auditor(pid: int) -> int:
    return next(each for each in members(pid) if _name(each) == AUDITOR_NAME)


def run_last(pid: int) -> None:
    """Let its threads run only on a core that nothing else wants. This cannot be undone."""
    for thread in (_PROC / f"{pid}/task").iterdir():
        os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))


def process_seconds(pid: int) -> float:
    """Of all its threads, live or ended. The clock's id is the one that clock_getcpuclockid(3) gives."""
    return time.clock_gettime_ns(~pid << 3 | 2) / 1e9


def cpu_seconds(pid: int) -> Amount:
    return _total(pid, process_seconds)


def megabytes(pid: int) -> Amount:
    """PSS, which counts a page that several processes share once among them."""

    def pss(each: int) -> float:
        rollup = (_PROC / f"{each}/smaps_rollup").read_text()
        return int(rollup.partition("\nPss:")[2].split()[0]) * 1024 / 1e6

    return _total(pid, pss)


def descriptors(pid: int) -> Amount:
    return _total(pid, lambda each: len(list((_PROC / f"{each}/fd").iterdir())))


def _total(pid: int, measure: Callable[[int], float]) -> Amount:
    values = {each: measure(each) for each in members(pid)}
    relays = [each for each in values if _name(each) == RELAY_NAME]
    return Amount(sum(values.values()), sum(map(values.__getitem__, relays)) if relays else None)


def _name(pid: int) -> str:
    return (_PROC / f"{pid}/comm").read_text().strip()
