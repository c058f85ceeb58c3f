"""`driftgate replay`: sends logged requests to the candidate, audits the replies, and prints the verdict."""

import click

from driftgate.cli import results
from driftgate.cli.options import json_option, with_settings
from driftgate.offline import commands
from driftgate.offline.calibration import Noise
from driftgate.offline.commands import stored_records
from driftgate.settings import ReplaySettings


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, required=True)
@json_option
@with_settings(ReplaySettings)
def replay(settings: ReplaySettings, logs: tuple[str, ...], as_json: bool) -> None:
    """Send logged requests to the candidate, and audit every reply on the reference.

    A LOG of - is standard input. Exit status: 0 pass, 1 fail, 2 bad input, 3 undecided.
    """
    verdict = results.run_with_progress(
        settings.log_format, lambda report: commands.replay(settings, logs, report)
    )
    if not as_json:
        console = results.plain_console()
        results.show_input(console, verdict["input"])
        if verdict["ledger"]["problem"]:
            console.print(f"Not all audits were stored: {verdict['ledger']['problem']}\n")
        else:
            results.show_noise(console, Noise(stored_records(settings.ledger, verdict["run"]["id"])))
            results.show_problems(console, stored_records(settings.ledger, verdict["run"]["id"]))
    results.finish(verdict, as_json)
