"""`driftgate report`: writes a run from the ledger as one HTML file."""

import logging
from pathlib import Path

import click

from driftgate.cli.logs import logging_to_stderr
from driftgate.cli.options import with_settings
from driftgate.runs.ledger.history import open_existing
from driftgate.runs.report import View, require_page_path, stored_view, write_page
from driftgate.runs.report.wording import when
from driftgate.settings import LedgerSettings


@click.command()
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    default="driftgate-report.html",
    show_default=True,
    metavar="FILE",
    help="The file to write, or to replace.",
)
@click.option("--no-content", is_flag=True, help="Leave out the prompts and replies that were kept.")
@with_settings(LedgerSettings)
def report(settings: LedgerSettings, output: Path, no_content: bool) -> None:
    """Write the latest run's dashboard as one HTML file. --run picks another, by name or id."""
    with logging_to_stderr(settings.log_format, logging.WARNING):
        view = write_report(settings.ledger, settings.run, output, with_content=not no_content)
    verdict = "undecided" if view.expired else view.verdict["verdict"]  # a script may gate on this line
    click.echo(f"Wrote {output}: run {view.verdict['run']['id']}, verdict {verdict}.")
    if view.expired:
        click.echo(f"It passed as of {when(view.time)}, as the page says. A gate needs a fresh pass.")
    if view.previous and not view.overview.audits:
        click.echo(f"That run has no audits yet. For the one before it, give --run {view.previous.id}.")
    if view.holds_content:
        click.echo("It holds prompts and replies. To leave them out, give --no-content.")


def write_report(location: str, run: str, output: Path, with_content: bool = True) -> View:
    with open_existing(location) as ledger:
        ledger_files = [f"{ledger.path}{end}" for end in ("", "-wal", "-shm") if ledger.path]
        require_page_path(output, must_not_overwrite=ledger_files)
        view = stored_view(ledger, run)
    view.show_content = with_content
    write_page(output, view)
    return view
