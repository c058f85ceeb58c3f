"""`driftgate calibrate`: measures a known-good server's noise, and writes a policy that allows it."""

from contextlib import closing
from pathlib import Path

import click

from driftgate.cli.options import drill_option, output_options, require_one_source, with_settings
from driftgate.cli.results import (
    inputs_of_drill,
    plain_console,
    run_with_progress,
    show_input,
    show_noise,
    show_problems,
)
from driftgate.core.config import ConfigError, require_writable
from driftgate.core.evidence import Binding
from driftgate.core.policy import Policy, load_policy
from driftgate.offline import calibration, commands
from driftgate.offline.calibration.text import bound_sentence
from driftgate.offline.commands import stored_records
from driftgate.runs.ledger import Ledger, LedgerError, StoredRun
from driftgate.settings import CalibrateSettings


@click.command()
@click.argument("logs", metavar="[LOG...]", nargs=-1)
@drill_option
@output_options("The policy to write.")
@with_settings(CalibrateSettings)
def calibrate(
    settings: CalibrateSettings, logs: tuple[str, ...], drill: bool, output: Path, force: bool
) -> None:
    """Measure the noise of a known-good server (the control), and write a policy that fits it.

    With no LOG and no --drill, it reads the latest run of `serve` in the ledger, or the one that --run names.
    """
    require_writable(output, replace=force, must_not_overwrite=[*logs, Ledger(settings.ledger).path])
    run, base = _measure(settings, logs, drill) if logs or drill else _live_run(settings)
    noise = calibration.Noise(stored_records(settings.ledger, run.id))
    fit = calibration.calibrate(noise, base, yardstick=load_policy("default"))
    try:
        output.write_text(calibration.policy_text(fit, run.binding), encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{output}: cannot be written: {error.strerror}") from error

    console = plain_console()
    show_noise(console, noise)
    console.print(bound_sentence(fit))
    console.print(f"Wrote {output}. Use it with --policy {output}", soft_wrap=True)
    for warning in fit.warnings:
        plain_console(stderr=True).print(f"Warning: {warning}", style="yellow", soft_wrap=True)


def _measure(settings: CalibrateSettings, logs: tuple[str, ...], drill: bool) -> tuple[StoredRun, Policy]:
    require_one_source(logs, drill)
    base = load_policy(settings.policy)
    replaying, policy = settings.as_replay(), calibration.measuring(base)
    inputs = inputs_of_drill(replaying, "candidate") if drill else None
    verdict = run_with_progress(
        settings.log_format,
        lambda report: commands.replay(replaying, logs, report, policy, "calibrate", inputs),
    )
    if verdict["ledger"]["problem"]:
        raise ConfigError(f"the audits could not be stored: {verdict['ledger']['problem']}")
    about = verdict["run"]
    show_input(plain_console(), verdict["input"])
    show_problems(plain_console(), stored_records(settings.ledger, about["id"]))
    return StoredRun(about["id"], Binding.of(about)), base


def _live_run(settings: CalibrateSettings) -> tuple[StoredRun, Policy]:
    """The latest run of `serve` and its policy, which is the one to fit: the measures were taken under it."""
    with closing(Ledger(settings.ledger)) as ledger:
        if ledger.missing:
            raise ConfigError(
                f"give a LOG to calibrate on, or the --ledger of a live run: {ledger.name} does not exist"
            )
        try:
            found = ledger.latest_run("serve", settings.run)
        except LedgerError as error:
            raise ConfigError(f"the ledger cannot be read: {error}") from error
    if found is None:
        named = f" named {settings.run!r}" if settings.run else ""
        raise ConfigError(f"{ledger.name} holds no audits from a run of serve{named}")
    return found
