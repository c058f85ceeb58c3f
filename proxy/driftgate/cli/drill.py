"""`driftgate drill`: judges a server on requests that driftgate writes itself."""

import shlex
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table

from driftgate.cli import results
from driftgate.cli.options import json_option, with_settings
from driftgate.core.config import printable
from driftgate.offline import commands
from driftgate.settings import DrillSettings


@click.command()
@json_option
@with_settings(DrillSettings)
def drill(settings: DrillSettings, as_json: bool) -> None:
    """Judge a server with no traffic and no log, on requests made to find the usual faults.

    With --reference self it needs no second server. Exit status: 0 pass, 1 fail, 2 bad input, 3 undecided.
    """
    verdict = results.run_with_progress(settings.log_format, lambda report: commands.drill(settings, report))
    if not as_json:
        console = results.plain_console()
        _show_kinds(console, verdict["drill"]["kinds"])
        if not verdict["ledger"]["problem"]:
            _show_example(console, settings.ledger, verdict["run"]["id"])
        console.print(
            f"Stopped after {verdict['drill']['requests']:,} requests: {verdict['drill']['stopped']}.\n"
        )
    results.finish(verdict, as_json, slices=False)


def _show_kinds(console: Console, kinds: list[dict[str, Any]]) -> None:
    counts = (Column(name, justify="right") for name in ("clean", "violations", "not judged"))
    table = Table(Column("Tried", no_wrap=True), *counts, "Found", box=box.SIMPLE_HEAD, show_edge=False)
    untried = []
    for row in kinds:
        numbers = row["clean"], row["violation"], row["unjudged"] + row["waived"]
        found = "left out, as it was refused" if row["refused"] and not any(numbers) else row["found"]
        if found or any(numbers):
            cells = (f"{number:,}" if number else "" for number in numbers)
            table.add_row(
                printable(row["kind"]), *cells, printable(found or ""), style="red" * bool(row["violation"])
            )
        else:
            untried.append(printable(row["kind"]))
    if table.rows:
        console.print(table, "")
    if untried:
        console.print(f"Not reached: {'; '.join(untried)}.\n")


def _show_example(console: Console, ledger: str, run: str) -> None:
    first = next((each for each in commands.stored_records(ledger, run) if each.findings), None)
    if first and first.content:
        where = "" if "://" in ledger or ledger == "driftgate.db" else f" --ledger {shlex.quote(ledger)}"
        console.print(
            f"To see the first violation: driftgate explain {first.id[:12]}{printable(where)}\n",
            soft_wrap=True,
        )
    elif first:
        console.print(f"The first violation is of {first.source}: {first.findings[0].message}\n")
