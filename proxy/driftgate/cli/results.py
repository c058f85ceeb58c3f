"""Prints a run on a terminal: its progress, its measures and its verdict."""

import asyncio
import heapq
import json
import logging
import sys
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from driftgate.api import EXIT_STATUS
from driftgate.cli.logs import logging_to_stderr
from driftgate.core.config import printable
from driftgate.core.evidence import Progress as Step
from driftgate.core.evidence import Record
from driftgate.core.evidence.reasons import Role
from driftgate.offline.calibration import Noise
from driftgate.offline.commands import OnProgress
from driftgate.offline.drill import drill_inputs
from driftgate.offline.logs import Inputs
from driftgate.settings import LogSettings

T = TypeVar("T")

VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "undecided": "bold yellow"}
_WORST_SHOWN = 5
_FITTING_SECONDS = 60


def plain_console(stderr: bool = False) -> Console:
    """A console that never reads what it prints as rich markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def counts(outcomes: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in outcomes.items() if count) or "none"


def run_with_progress(log_format: str, work: Callable[[OnProgress], Coroutine[Any, Any, T]]) -> T:
    """Run `work` to its end. On a terminal, show a progress bar instead of the log."""
    console = plain_console(stderr=True)
    shown = log_format == "auto" and sys.stderr.isatty()
    columns = BarColumn(24), TaskProgressColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    with (
        logging_to_stderr(log_format, logging.CRITICAL if shown else logging.INFO),
        Progress(*columns, "{task.description}", console=console, transient=True, disable=not shown) as bar,
    ):
        task = bar.add_task("starting", total=None)

        def report(step: Step) -> None:
            bar.update(
                task, description=" · ".join(filter(None, [counts(step.counts), printable(step.doing)]))
            )
            if step.share is not None:
                bar.update(task, total=1, completed=max(step.share, bar.tasks[0].completed))

        return asyncio.run(work(report))


def inputs_of_drill(settings: LogSettings, role: Role) -> Inputs:
    """The drill's requests, written for the models and the context length of the server in `role`."""

    async def fitted() -> Inputs:
        return await drill_inputs(settings.connect(role, _FITTING_SECONDS), settings.model, settings.limit)

    with logging_to_stderr(settings.log_format, logging.ERROR):
        return asyncio.run(fitted())


def finish(verdict: dict[str, Any], as_json: bool, slices: bool = True) -> NoReturn:
    if as_json:
        print(json.dumps(verdict, indent=2))
    else:
        _show_verdict(plain_console(), verdict if slices else verdict | {"slices": {}})
    sys.exit(EXIT_STATUS[verdict["verdict"]])


def table_of(first: str, *numbers: str) -> Table:
    columns = (Column(name, justify="right") for name in numbers)
    return Table(first, *columns, box=box.SIMPLE_HEAD, show_edge=False)


def show_list(console: Console, title: str, lines: Iterable[str]) -> None:
    console.print("\n  ".join([title, *lines]) + "\n", soft_wrap=True)


def show_noise(console: Console, noise: Noise) -> None:
    table = table_of("Per reply, in nats", "mean", "median", "99%", "largest")
    for label, row in noise.summary().items():
        table.add_row(label, *(f"{value:.2g}" for value in row))
    if table.rows:
        console.print(table, "")


def show_largest(console: Console, largest: dict[str, dict[str, Any]]) -> None:
    table = table_of("Largest", "value", "in")
    for name, entry in largest.items():
        table.add_row(name, f"{entry['value']:.3g}", entry["source"])
    if table.rows:
        console.print(table, "")


def show_input(console: Console, account: dict[str, Any]) -> None:
    if account["unusable"]:
        examples = (f"{each['source']}: {each['detail']}" for each in account["examples"])
        show_list(console, f"Records not replayed: {counts(account['unusable'])}", examples)
    if account.get("resumed"):
        console.print(f"Resumed: {account['resumed']:,} requests had been audited already.\n")
    if account.get("stopped"):
        console.print(f"Stopped early: {account['stopped']}\n")


def show_problems(console: Console, records: Iterable[Record]) -> None:
    """Print the worst violations, and one example of each reason why a reply was not checked."""
    worst: list[tuple[float, str]] = []
    others: dict[str, str] = {}
    for record in records:
        if record.findings:
            finding = record.findings[0]
            heapq.heappush(worst, (finding.severity, f"{record.source}: {finding.message}"))
            if len(worst) > _WORST_SHOWN:
                heapq.heappop(worst)
        elif record.outcome != "clean":
            why = record.reason or record.outcome
            detail = f": {record.detail}" if record.detail else ""
            others.setdefault(why, f"{record.source}: {why}{detail}")
    if worst:
        show_list(console, "Worst violations", [line for _, line in sorted(worst, reverse=True)])
    if others:
        show_list(console, "Not checked, first of each kind", others.values())


def _show_verdict(console: Console, verdict: dict[str, Any]) -> None:
    table = table_of("Slice", "audits", "violations", "")
    for name, row in verdict.get("slices", {}).items():
        note = "over budget" if row["failed"] else ""
        table.add_row(printable(name), f"{row['audits']:,}", f"{row['violations']:,}", note)
    if table.rows:
        console.print(table, "")
    unaudited = f" ({counts(verdict['unaudited'])})" if verdict["unaudited"] else ""
    console.print(f"Audits: {counts(verdict['audits'])}{unaudited}")
    if verdict.get("scoring", {}).get("message"):
        console.print(verdict["scoring"]["message"])
    for waiver in verdict["waivers"]:
        about = f"{waiver['check']} on {waiver['build']}, until {waiver['expires']}: {waiver['reason']}"
        console.print(f"Waiver ({waiver['state']}): {printable(about)}")
    console.print(Text.assemble("Verdict: ", (verdict["verdict"], VERDICT_STYLES[verdict["verdict"]])))
    messages = [reason["message"] for reason in verdict["reasons"]]
    other_blind_spots = [spot for spot in verdict.get("blind_spots", ()) if spot not in messages[0]]
    for message in filter(None, [*messages, verdict.get("suggestion"), *other_blind_spots]):
        console.print(Padding(printable(message), (0, 0, 0, 2), expand=False))
