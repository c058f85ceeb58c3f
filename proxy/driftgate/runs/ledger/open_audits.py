"""How the processes that share a run tell each other of their open audits: begun, but not yet stored.

Audits end out of order, so the verdict needs to know which earlier requests are still open in any process.
The table holds only temporary state, so it is not part of the ledger's format: it is created when first
needed, and an older release can still use the ledger.
"""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import sqlalchemy as sql

from driftgate.core.evidence import Record

SILENCE_SECONDS = 30
"""A process that has not written its row for this long is assumed to have died."""
_MAX_ARRIVALS = 8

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
    """A summary of one process's open audits."""

    process: str
    total: int = 0
    arrivals: Sequence[float] = ()
    """A sample of their requests' arrival times: the oldest, then evenly spaced through the sorted rest."""

    @classmethod
    def of(cls, process: str, arrivals: Iterable[float]) -> Self:
        in_order = sorted(arrivals)
        return cls(process, len(in_order), in_order[:: len(in_order) // _MAX_ARRIVALS + 1])

    def before(self, moment: float) -> int:
        """An upper bound on the number of open audits whose requests arrived before `moment`."""
        sampled = sum(arrival < moment for arrival in self.arrivals)
        return min(self.total, sampled * (self.total // _MAX_ARRIVALS + 1))


def add_to_record(others: Sequence[OpenAudits], process: str, record: Record) -> None:
    """Extend the record's `oldest_open` and `outran` counts, which cover only `process`, to the `others`."""
    if others:
        oldest = min(each.arrivals[0] for each in others)
        record.oldest_open = oldest if record.oldest_open is None else min(oldest, record.oldest_open)
    for each in others if record.findings else ():
        record.outran += (count := each.before(record.time))
        if record.outran_in_replica is not None and each.process.split()[:1] == process.split()[:1]:
            record.outran_in_replica += count


def exchange(db: sql.Connection, run_id: str, mine: OpenAudits) -> list[OpenAudits]:
    """Write this process's row, and return the other processes' rows. The caller holds the run's lock."""
    now, others = time.time(), []
    for row in db.execute(_OF_RUN, {"run": run_id}).all():
        if row.process == mine.process or now - row.heard > SILENCE_SECONDS:
            db.execute(_DELETE, {"of": run_id, "name": row.process})
        else:
            others.append(OpenAudits(row.process, row.total, row.arrivals))
    if mine.total:
        db.execute(_INSERT, {"run": run_id, "heard": now, **mine._asdict()})
    return others
