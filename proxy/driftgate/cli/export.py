"""`driftgate export`: prints the ledger's audits as JSON Lines."""

import sys
from dataclasses import asdict, replace

import click
import msgspec

from driftgate.cli.options import with_settings
from driftgate.core.config import ConfigError
from driftgate.core.evidence import Record
from driftgate.core.wire.credentials import without_credentials
from driftgate.runs.ledger.history import open_existing
from driftgate.settings import LedgerSettings

VERSION = 1


@click.command()
@click.option("--with-content", is_flag=True, help="Include the prompts and replies that were kept.")
@with_settings(LedgerSettings)
def export(settings: LedgerSettings, with_content: bool) -> None:
    """Print one line of JSON for each audit. --run selects runs by name or id."""
    with open_existing(settings.ledger) as ledger:
        runs = sorted((run for run, _ in ledger.runs(name=settings.run)), key=lambda run: run.started)
        if settings.run and not runs:
            raise ConfigError(f"{ledger.name} holds no audits of a run named {settings.run!r}")
        try:
            for run in runs:
                about = {"id": run.id, "revision": run.revision, **asdict(run.binding)}
                for position, record in ledger.with_positions(run.id):
                    shown = _without_credentials(record) if with_content else replace(record, content=None)
                    line = {"driftgate_export": VERSION, "run": about, "position": position, "audit": shown}
                    sys.stdout.buffer.write(msgspec.json.encode(line) + b"\n")
            sys.stdout.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise ConfigError(f"the export cannot be written: {error.strerror}") from error


def _without_credentials(record: Record) -> Record:
    """The first release stored requests with their credentials, so remove them here."""
    if not record.content:
        return record
    request = without_credentials(str(record.content.get("request")))
    return replace(record, content=record.content | {"request": request})
