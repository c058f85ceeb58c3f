"""`driftgate record` saves a server's replies to a file, and `driftgate compare` judges such recordings."""

import sys
from pathlib import Path

import click

from driftgate.api import EXIT_STATUS
from driftgate.cli import results
from driftgate.cli.options import drill_option, json_option, output_options, require_one_source, with_settings
from driftgate.core.config import printable, require_writable
from driftgate.offline import commands
from driftgate.offline import compare as comparing
from driftgate.offline.logs import Inputs
from driftgate.settings import CompareSettings, RecordSettings


@click.command()
@click.argument("logs", metavar="[LOG...]", nargs=-1)
@drill_option
@output_options("The recording to write.")
@with_settings(RecordSettings)
def record(settings: RecordSettings, logs: tuple[str, ...], drill: bool, output: Path, force: bool) -> None:
    """Save one server's greedy replies to the logged requests, with their top logprobs.

    Exit status: 0 written, 2 bad input, 3 written, but the server failed some requests.
    """
    require_one_source(logs, drill)
    require_writable(output, replace=force, must_not_overwrite=logs)
    inputs = (
        results.inputs_of_drill(settings, "server")
        if drill
        else Inputs(logs, settings.body_field, settings.limit)
    )
    done = results.run_with_progress(
        settings.log_format, lambda report: comparing.record(settings, inputs, output, report)
    )
    console = results.plain_console()
    results.show_input(console, inputs.account())
    if done.left_out:
        results.show_list(console, f"Left out: {results.counts(done.left_out)}", done.examples.values())
    repeats = f", not counting {done.repeats:,} repeats" if done.repeats else ""
    console.print(f"Recorded {done.items:,} replies{repeats}, with the top {done.top_k} at each position.")
    console.print(f"Server: {printable(done.identity)}", soft_wrap=True)
    console.print(f"Wrote {printable(str(output))}, with digest {done.digest[:16]}", soft_wrap=True)
    sys.exit(EXIT_STATUS["undecided"] if done.failed else 0)


@click.command()
@click.argument("recordings", metavar="RECORDING [RECORDING]", nargs=-1, required=True)
@json_option
@with_settings(CompareSettings)
def compare(settings: CompareSettings, recordings: tuple[str, ...], as_json: bool) -> None:
    """Judge a build by recorded replies. Exit status: 0 pass, 1 fail, 2 bad input, 3 undecided.

    \b
    compare GOLDEN --candidate URL               a live candidate against a recorded reference
    compare CANDIDATE --reference URL            a recorded candidate against a live reference
    compare CONTROL CANDIDATE --reference URL    one GPU: the control server runs again at URL
    compare FIRST SECOND                         two runs, with no server; the policy defaults to fp32
    """
    verdict = results.run_with_progress(
        settings.log_format, lambda report: commands.compare(settings, recordings, report)
    )
    if not as_json:
        console = results.plain_console()
        console.print(f"Job: {verdict['job']}\nPolicy: {printable(verdict['policy'] or settings.policy)}")
        for each in verdict["recordings"]:
            left_out = (
                f" (left out: {printable(results.counts(each['left_out']))})" if each["left_out"] else ""
            )
            console.print(f"  {each['file']}: {printable(each['identity'])}{left_out}", soft_wrap=True)
        console.print()
        results.show_largest(console, verdict["largest"])
        results.show_problems(console, commands.item_records(settings.ledger, verdict["run"]["id"]))
    results.finish(verdict, as_json)
