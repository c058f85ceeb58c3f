"""`driftgate export`: the ledger's audits as JSON Lines."""

import sys
from dataclasses import asdict, replace

import click
import orjson

from driftgate.cli.options import with_settings
from driftgate.config import ConfigError
from driftgate.ledger.history import existing
from driftgate.settings import LedgerSettings

VERSION = 1


@click.command()
@click.option("--with-content", is_flag=True, help="Include the prompts and replies that were kept.")
@with_settings(LedgerSettings)
def export(settings: LedgerSettings, with_content: bool) -> None:
    """Write one line of JSON for each audit to standard output. --run narrows it to a build or a run's id."""
    with existing(settings.ledger) as ledger:
        runs = sorted((run for run, _ in ledger.runs(name=settings.run)), key=lambda run: run.started)
        if settings.run and not runs:
            raise ConfigError(f"{ledger.name} holds no audits of a run named {settings.run!r}")
        try:
            for run in runs:
                about = {"id": run.id, "revision": run.revision, **asdict(run.binding)}
                for position, record in ledger.positioned(run.id):
                    shown = record if with_content else replace(record, content=None)
                    line = {"driftgate_export": VERSION, "run": about, "position": position, "audit": shown}
                    sys.stdout.buffer.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))
            sys.stdout.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise ConfigError(f"the export cannot be written: {error.strerror}") from error
