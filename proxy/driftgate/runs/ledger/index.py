"""An index of the audits, to list them by outcome, check, slice, model or replica, and to find one by any id.

It repeats what the records hold, so it is not part of the ledger's format: it is created when first needed,
and an older release can still use the ledger. It covers each run up to some position, with no gap. Records
that an older release stored without indexing them are added by later writes and searches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sql

from driftgate.core.config import printable
from driftgate.core.evidence import BASELINE, Record
from driftgate.core.verdict.slices import DESCRIPTIONS, SCOPES, slices_of

_NAME_CHARACTERS = 256

table = sql.Table(
    "audit_index",
    sql.MetaData(),
    sql.Column("run", sql.Text, primary_key=True),
    sql.Column("position", sql.BigInteger, primary_key=True),
    *(sql.Column(name, sql.Text) for name in ("outcome", "model", "replica", "request_id", "reply_id")),
    sql.Column("checks", sql.Text),  # in checks and slices, each name has a space on either side
    sql.Column("slices", sql.Text),
    *(
        sql.Index(f"audit_index_by_{name}", "run", name, "position")
        for name in ("outcome", "model", "replica")
    ),
    *(sql.Index(f"audit_index_by_{name}", name) for name in ("request_id", "reply_id")),
    sqlite_with_rowid=False,
)

_LAST = sql.select(sql.func.max(table.c.position)).where(table.c.run == sql.bindparam("run"))
_INSERT = table.insert()


@dataclass(frozen=True, slots=True)
class Filter:
    """An empty field matches every audit."""

    outcome: str = ""
    check: str = ""
    slice: str = ""
    model: str = ""
    replica: str = ""

    def conditions(self) -> list[sql.ColumnElement[bool]]:
        equal = [(name, getattr(self, name)) for name in ("outcome", "model", "replica")]
        equal += [("outcome", "violation")] * bool(self.check)  # this lets the search use an index
        listed = [("checks", self.check)]
        kind, _, member = self.slice.partition("=")
        if kind in SCOPES and member:
            equal.append((kind, member))
        else:
            listed.append(("slices", self.slice))
        return [
            *(table.c[name] == stored_name(value) for name, value in equal if value),
            *(
                table.c[name].contains(f" {stored_name(value)} ", autoescape=True)
                for name, value in listed
                if value
            ),
        ]


def stored_name(name: str) -> str:
    """The name as it is indexed. PostgreSQL cannot store a NUL, or index a long text."""
    return printable(name)[:_NAME_CHARACTERS]


def last_position(db: sql.Connection, run_id: str) -> int:
    return db.scalar(_LAST, {"run": run_id}) or 0


def add(db: sql.Connection, run_id: str, records: Sequence[tuple[int, Record]]) -> None:
    """Index `records`, which must be the next ones after `last_position`. The caller holds the run's lock."""
    if records:
        db.execute(_INSERT, [{"run": run_id, "position": at, **_row(each)} for at, each in records])


def _row(record: Record) -> dict[str, Any]:
    traits = record.traits
    slices = [BASELINE] if BASELINE in traits.drawn else slices_of(traits)
    names = {"model": traits.model, "replica": traits.replica}
    names |= {"request_id": record.request_id, "reply_id": record.reply_id}
    return {
        "outcome": record.outcome,
        **{column: name and stored_name(name) for column, name in names.items()},
        "checks": f" {' '.join({each.check for each in record.findings})} ",
        "slices": f" {' '.join(filter(DESCRIPTIONS.__contains__, slices))} ",
    }
