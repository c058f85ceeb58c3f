"""`driftgate export`: prints the ledger's audits as JSON Lines."""

import sys

import click
import msgspec

from driftgate.cli.options import with_settings
from driftgate.core.config import ConfigError
from driftgate.runs.ledger.history import open_existing
from driftgate.runs.report.audits import exported
from driftgate.settings import LedgerSettings

VERSION = 1


@click.command()
@click.option("--with-content", is_flag=True, help="Include the prompts and replies that were kept.")
@with_settings(LedgerSettings)
def export(settings: LedgerSettings, with_content: bool) -> None:
    """Print one line of JSON for each audit. --run selects runs by name, or one by the start of its id."""
    with open_existing(settings.ledger) as ledger:
        runs = sorted((run for run, _ in ledger.runs(name=settings.run)), key=lambda run: run.started)
        if settings.run and not runs:
            raise ConfigError(f"{ledger.name} holds no audits of a run named {settings.run!r}")
        try:
            for run in runs:
                for position, record in ledger.with_positions(run.id):
                    line = {"driftgate_export": VERSION, **exported(record, run, position, with_content)}
                    sys.stdout.buffer.write(msgspec.json.encode(line) + b"\n")
            sys.stdout.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise ConfigError(f"the export cannot be written: {error.strerror}") from error
