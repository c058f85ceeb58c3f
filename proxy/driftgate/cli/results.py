"""Showing a run on a terminal: its progress, its measures and its verdict."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from driftgate.calibration import Noise
from driftgate.config import printable
from driftgate.evidence import Record
from driftgate.replay import ReplayProgress

EXIT_STATUS = {"pass": 0, "fail": 1, "undecided": 3}

_STYLES = {"pass": "bold green", "fail": "bold red", "undecided": "bold yellow"}
_WORST_SHOWN = 5


def plain_console(stderr: bool = False) -> Console:
    """Prints text as text: nothing in it is read as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def counts(outcomes: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in outcomes.items() if count) or "none"


@contextmanager
def progress_bar() -> Iterator[Callable[[ReplayProgress], None]]:
    console = plain_console(stderr=True)
    columns = (
        BarColumn(24),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        "{task.description}",
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=None)

        def report(progress: ReplayProgress) -> None:
            bar.update(task, description=counts(progress.outcomes))
            if progress.share is not None:
                bar.update(task, total=1, completed=max(progress.share, bar.tasks[0].completed))

        yield report


def _table(first: str, *numbers: str) -> Table:
    return Table(
        first, *(Column(name, justify="right") for name in numbers), box=box.SIMPLE_HEAD, show_edge=False
    )


def show_noise(console: Console, noise: Noise) -> None:
    table = _table("Per reply, in nats", "mean", "median", "99%", "largest")
    for label, row in noise.summary().items():
        table.add_row(label, *(f"{value:.2g}" for value in row))
    if table.rows:
        console.print(table, "")


def show_input(console: Console, account: dict[str, Any]) -> None:
    if account["unusable"]:
        console.print(f"Records not replayed: {counts(account['unusable'])}")
        for example in account["examples"]:
            console.print(f"  {example['source']}: {example['detail']}", soft_wrap=True)
        console.print()
    if account["stopped"]:
        console.print(f"Stopped early: {account['stopped']}\n")


def show_problems(console: Console, records: Iterable[Record]) -> None:
    """The worst violations, and the first audit that ended for each other reason."""
    worst: list[tuple[float, str]] = []
    others: dict[str, str] = {}
    for record in records:
        if record.findings:
            finding = record.findings[0]
            heapq.heappush(
                worst, (finding.value / (finding.limit or 1e-3), f"{record.source}: {finding.message}")
            )
            if len(worst) > _WORST_SHOWN:
                heapq.heappop(worst)
        elif record.outcome != "clean":
            why = record.reason or record.outcome
            others.setdefault(
                why, f"{record.source}: {why}" + (f": {record.detail}" if record.detail else "")
            )
    sections = {
        "Worst violations": [line for _, line in sorted(worst, reverse=True)],
        "Not checked, first of each kind": list(others.values()),
    }
    for title, lines in sections.items():
        if lines:
            console.print("\n  ".join([title, *lines]) + "\n", soft_wrap=True)


def show_verdict(console: Console, verdict: dict[str, Any]) -> None:
    table = _table("Slice", "audits", "violations", "")
    for name, row in verdict["slices"].items():
        table.add_row(
            printable(name), f"{row['audits']:,}", f"{row['violations']:,}", "over budget" * row["failed"]
        )
    if table.rows:
        console.print(table, "")
    console.print(
        f"Audits: {counts(verdict['audits'])}"
        + (f" ({counts(verdict['unaudited'])})" if verdict["unaudited"] else "")
    )
    if not verdict["scoring"]["trusted"]:
        console.print(verdict["scoring"]["message"])
    for waiver in verdict["waivers"]:
        about = f"{waiver['check']} on {waiver['build']}, until {waiver['expires']}: {waiver['reason']}"
        console.print(f"Waiver ({waiver['state']}): {printable(about)}")
    console.print(Text.assemble("Verdict: ", (verdict["verdict"], _STYLES[verdict["verdict"]])))
    for reason in verdict["reasons"]:
        console.print(Padding(reason["message"], (0, 0, 0, 2), expand=False))
