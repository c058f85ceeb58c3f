"""The audits that each process of a run has begun and not yet stored, so that the others can allow for them.

The table holds nothing that outlives its processes. So it is no part of the ledger's format: it is created
when first needed, and a release that does not know it can still use the ledger.
"""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import sqlalchemy as sql

from driftgate.evidence import Record

SILENCE_SECONDS = 30
"""A process that has not written its row for this long is taken to have died."""
_POINTS = 8

table = sql.Table(
    "open_audits",
    sql.MetaData(),
    sql.Column("run", sql.Text, primary_key=True),
    sql.Column("process", sql.Text, primary_key=True),
    sql.Column("heard", sql.Double, nullable=False),
    sql.Column("total", sql.Integer, nullable=False),
    sql.Column("arrivals", sql.JSON, nullable=False),
)

_OF_RUN = table.select().where(table.c.run == sql.bindparam("run"))
_DELETE = table.delete().where(table.c.run == sql.bindparam("of"), table.c.process == sql.bindparam("name"))
_INSERT = table.insert()


class OpenAudits(NamedTuple):
    """Those of one process."""

    process: str
    total: int = 0
    arrivals: Sequence[float] = ()
    """When a few of them arrived: the oldest, and others evenly spaced through the rest."""

    @classmethod
    def of(cls, process: str, arrivals: Iterable[float]) -> Self:
        in_order = sorted(arrivals)
        return cls(process, len(in_order), in_order[:: len(in_order) // _POINTS + 1])

    def before(self, moment: float) -> int:
        """At most how many of them arrived before then."""
        points = sum(arrival < moment for arrival in self.arrivals)
        return min(self.total, points * (self.total // _POINTS + 1))


def allow_for(others: Sequence[OpenAudits], record: Record) -> None:
    """Extend what a record says of its own process's open audits to those of the `others`."""
    if others:
        oldest = min(each.arrivals[0] for each in others)
        record.oldest_open = oldest if record.oldest_open is None else min(oldest, record.oldest_open)
        record.outran += sum(each.before(record.time) for each in others) if record.findings else 0


def exchange(db: sql.Connection, run_id: str, mine: OpenAudits) -> list[OpenAudits]:
    """Write this process's row, and return those of the others. The caller holds the run's lock."""
    now, others = time.time(), []
    for row in db.execute(_OF_RUN, {"run": run_id}).all():
        if row.process == mine.process or now - row.heard > SILENCE_SECONDS:
            db.execute(_DELETE, {"of": run_id, "name": row.process})
        else:
            others.append(OpenAudits(row.process, row.total, row.arrivals))
    if mine.total:
        db.execute(_INSERT, {"run": run_id, "heard": now, **mine._asdict()})
    return others
