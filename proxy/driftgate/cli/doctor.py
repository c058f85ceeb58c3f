"""`driftgate doctor`: tests what the candidate and the reference support, and prints a table."""

import asyncio
import json
import logging
import sys
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from driftgate.audit.doctor import check_up
from driftgate.cli.logs import logging_to_stderr
from driftgate.cli.options import with_settings
from driftgate.cli.results import plain_console
from driftgate.core.config import printable
from driftgate.settings import DoctorSettings

_STYLES = {"ok": "green", "absent": "", "gap": "bold yellow", "unfit": "bold red", "unknown": "dim"}
_METHODS = {
    "scoring": "scoring each reply in one call",
    "probes": "probing a sample of each reply's positions",
    "regeneration": "regenerating each reply, up to the first token that differs",
}
_PIPED_WIDTH = 110


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the report as one object and nothing else.")
@with_settings(DoctorSettings)
def doctor(settings: DoctorSettings, as_json: bool) -> None:
    """Test what each server supports, and say which checks can run on the pair.

    One trial can wipe the logprobs of the reference's other users. --probe top-k leaves it out.
    Exit status: 0 fit, 1 a server is unfit to audit with, 2 bad usage.
    """
    with (
        logging_to_stderr(settings.log_format, logging.ERROR),
        plain_console(stderr=True).status("identity") as status,
    ):
        report = asyncio.run(check_up(settings, status.update))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        console = plain_console()
        if not console.is_terminal:
            console.width = _PIPED_WIDTH
        _show(console, report)
    sys.exit(0 if report["fit"] else 1)


def _show(console: Console, report: dict[str, Any]) -> None:
    names = (Column(name, no_wrap=True) for name in ("Trial", "Of", "Result"))
    table = Table(*names, Column("Seen", overflow="fold"), box=box.SIMPLE_HEAD, show_edge=False)
    fixes: dict[str, list[str]] = {}
    for each in report["results"]:
        status = Text(each["status"], _STYLES[each["status"]])
        table.add_row(each["trial"], each["server"], status, Text(printable(each["detail"])))
        if each["fix"]:
            fixes.setdefault(each["fix"], []).append(each["trial"])
    console.print(table)
    _section(console, "To fix", [f"{', '.join(trials)}: {fix}" for fix, trials in fixes.items()])
    if advice := report["advice"]:
        checks = [f"{', '.join(advice['checks'])}, by {_METHODS[advice['method']]}"]
        _section(console, "Can be audited", checks)
        _section(console, "Cannot be audited", [f"{name}: {why}" for name, why in advice["left_out"].items()])
        _section(console, "Start from", [f"{' '.join(advice['flags'])} ({advice['why']})"])
        console.print(Text("\nFit to audit with.", "bold green"))
    else:
        unfit = dict.fromkeys(each["server"] for each in report["results"] if each["status"] == "unfit")
        console.print(Text(f"\nUnfit to audit with: the {' and the '.join(unfit)}.", "bold red"))


def _section(console: Console, title: str, lines: list[str]) -> None:
    if lines:
        console.print(f"\n{title}")
    for line in lines:
        console.print(Padding(printable(line), (0, 0, 0, 2), expand=False))
