"""`driftgate replay`: logged requests through the auditor, to a verdict."""

import click

from driftgate import offline
from driftgate.calibration import Noise
from driftgate.cli.options import json_option, with_settings
from driftgate.cli.results import (
    finish,
    plain_console,
    run_with_progress,
    show_input,
    show_noise,
    show_problems,
)
from driftgate.offline import stored_records
from driftgate.settings import ReplaySettings


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, required=True)
@json_option
@with_settings(ReplaySettings)
def replay(settings: ReplaySettings, logs: tuple[str, ...], as_json: bool) -> None:
    """Send logged requests to the candidate, and audit every reply on the reference.

    A LOG of - is standard input. Exit status: 0 pass, 1 fail, 2 bad input, 3 undecided.
    """
    verdict = run_with_progress(settings.log_format, lambda report: offline.replay(settings, logs, report))
    if not as_json:
        console = plain_console()
        show_input(console, verdict["input"])
        if verdict["ledger"]["problem"]:
            console.print(f"Not all audits were stored: {verdict['ledger']['problem']}\n")
        else:
            show_noise(console, Noise(stored_records(settings.ledger, verdict["run"]["id"])))
            show_problems(console, stored_records(settings.ledger, verdict["run"]["id"]))
    finish(verdict, as_json)
