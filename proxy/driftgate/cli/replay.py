"""`driftgate replay`: logged requests through the auditor, to a verdict."""

import asyncio
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import click

from driftgate.audit import Auditor
from driftgate.calibration import Noise
from driftgate.cli.logs import logging_to_stderr
from driftgate.cli.options import with_settings
from driftgate.cli.results import (
    EXIT_STATUS,
    plain_console,
    progress_bar,
    show_input,
    show_noise,
    show_problems,
    show_verdict,
)
from driftgate.config import ConfigError
from driftgate.evidence import Record
from driftgate.ledger import Ledger, LedgerError
from driftgate.policy import Policy, load_policy
from driftgate.replay import Inputs, Replay
from driftgate.settings import ReplaySettings

body_field_option = click.option(
    "--body-field", metavar="KEY", help="Where each record of an access log holds the request."
)


def run_replay(settings: ReplaySettings, policy: Policy, inputs: Inputs, command: str) -> dict[str, Any]:
    """The verdict of a new run. On a terminal, a progress bar takes the place of the log."""

    async def run() -> dict[str, Any]:
        async with Auditor(settings, policy, command=command, resume=False) as auditor:
            with progress_bar() as report:
                return await Replay(auditor, settings, inputs).run(report)

    quiet = settings.log_format == "auto" and sys.stderr.isatty()
    with logging_to_stderr(settings.log_format, logging.CRITICAL if quiet else logging.INFO):
        return asyncio.run(run())


def stored_records(location: str, run_id: str) -> Iterator[Record]:
    try:
        with closing(Ledger(location)) as ledger:
            yield from ledger.records(run_id)
    except LedgerError as error:
        raise ConfigError(f"the ledger cannot be read: {error}") from error


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print the verdict object and nothing else.")
@body_field_option
@with_settings(ReplaySettings)
def replay(settings: ReplaySettings, logs: tuple[str, ...], as_json: bool, body_field: str | None) -> None:
    """Send logged requests to the candidate, and audit every reply on the reference.

    A LOG of - is standard input. Exit status: 0 pass, 1 fail, 2 bad input, 3 undecided.
    """
    verdict = run_replay(settings, load_policy(settings.policy), Inputs(logs, body_field), "replay")
    if as_json:
        click.echo(json.dumps(verdict, indent=2))
    else:
        console = plain_console()
        show_input(console, verdict["input"])
        if verdict["ledger"]["problem"]:
            console.print(f"Not all audits were stored: {verdict['ledger']['problem']}\n")
        else:
            show_noise(console, Noise(stored_records(settings.ledger, verdict["run"]["id"])))
            show_problems(console, stored_records(settings.ledger, verdict["run"]["id"]))
        show_verdict(console, verdict)
    sys.exit(EXIT_STATUS[verdict["verdict"]])
