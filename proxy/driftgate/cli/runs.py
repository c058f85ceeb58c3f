"""`driftgate runs`: lists the ledger's runs, with what each concluded."""

import json
import logging
from itertools import islice

import click
from rich.table import Table
from rich.text import Text

from driftgate.cli.logs import logging_to_stderr
from driftgate.cli.options import with_settings
from driftgate.cli.results import VERDICT_STYLES, plain_console, table_of
from driftgate.core.config import ConfigError, printable
from driftgate.core.verdict.situation import percent
from driftgate.core.wire.jsontext import Json
from driftgate.runs.conclusion import summary
from driftgate.runs.ledger.history import open_existing
from driftgate.runs.report.wording import figure, when
from driftgate.settings import LedgerSettings


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True, help="List only so many.")
@with_settings(LedgerSettings)
def runs(settings: LedgerSettings, as_json: bool, limit: int) -> None:
    """List the runs, the newest first. --run selects runs by name, or one by the start of its id."""
    with logging_to_stderr(settings.log_format, logging.WARNING), open_existing(settings.ledger) as ledger:
        found = list(islice(ledger.newest_runs(settings.run), limit + 1))
        if settings.run and not found:
            raise ConfigError(f"{ledger.name} holds no run named {settings.run!r}")
        listed = [summary(ledger, *each) for each in found[:limit]]
    if as_json:
        click.echo(json.dumps({"runs": listed, "more": len(found) > limit}, indent=2))
        return
    console = plain_console()
    if not console.is_terminal:
        console.width = 1000  # a pipe gets one line for each run
    console.print(_table(listed) if listed else "The ledger holds no runs.")
    if len(found) > limit:
        console.print("There are older runs. To see them, raise --limit.")


def _table(listed: list[Json]) -> Table:
    table = table_of(
        "Run", "Verdict", "As of, UTC", "Audits", "Violations", "KL", "Drift", "Surprise", "Build"
    )
    for at, column in enumerate(table.columns):
        column.no_wrap, column.overflow = at in (0, 1), "fold"
        column.justify = "left" if at in (0, 1, 2, 8) else "right"
    for run in listed:
        measures, rate = run["measures"], run["measures"]["violation_rate"]
        numbers = (measures[name] for name in ("mean_kl", "mean_drift", "excess_surprise"))
        build = " ".join(filter(None, (run["name"], run["revision"], run["candidate"])))
        table.add_row(
            run["id"],
            Text(run["verdict"] or "none", VERDICT_STYLES.get(run["verdict"], "")),
            when(run["concluded"] or run["started"])[:16],
            f"{sum(run['audits'].values()):,}",
            "" if rate is None else percent(rate),
            *("" if each is None else figure(each) for each in numbers),
            f"{run['command']}: {printable(build or 'not identified')}",
        )
    return table
