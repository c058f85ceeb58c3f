"""Caches each run's summary, so that listing the runs need not load every run's records again.

Like the index, the table repeats what the records hold, and is not part of the ledger's format.
"""

from contextlib import suppress
from typing import Any

import sqlalchemy as sql

from driftgate.runs.ledger.database import Database, LedgerError

table = sql.Table(
    "run_summaries",
    sql.MetaData(),
    sql.Column("run", sql.Text, primary_key=True),
    sql.Column("stamp", sql.Text, nullable=False),
    sql.Column("summary", sql.JSON, nullable=False),
)


def kept(database: Database, run_id: str, stamp: str) -> dict[str, Any] | None:
    """The cached summary, or None if there is none with this `stamp`. The stamp changes when the run does."""
    summary: dict[str, Any] | None = None
    with suppress(LedgerError), database.reading() as db:  # the table may not exist yet
        summary = db.scalar(sql.select(table.c.summary).filter_by(run=run_id, stamp=stamp))
    return summary


def keep(database: Database, run_id: str, stamp: str, summary: dict[str, Any]) -> None:
    """Cache a summary. A failure is ignored, since it only makes the next listing slower."""
    with suppress(LedgerError), database.writing(exclusive=True) as db:
        table.create(db, checkfirst=True)
        db.execute(table.delete().filter_by(run=run_id))
        db.execute(table.insert().values(run=run_id, stamp=stamp, summary=summary))
