"""Lists a run's audits, and finds audits by the ids that operators and their customers have."""

import math
import time
from typing import NamedTuple

import sqlalchemy as sql

from driftgate.core.evidence import Record
from driftgate.runs.ledger import index
from driftgate.runs.ledger import runs as run_rows
from driftgate.runs.ledger.index import Filter
from driftgate.runs.ledger.runs import StoredRun
from driftgate.runs.ledger.schema import audits, runs
from driftgate.runs.ledger.store import Ledger, record_from

PAGE = 50
NOT_FOUND = "No request or reply has such an id either. Only a sample of the requests is audited."
TELLING_CHARACTERS = 6
"""The shortest prefix that `by_any_id` searches for. Two ids seldom share so many characters by chance."""
_MAX_NAMES = 200
_SAME_AUDIT = (audits.c.run == index.table.c.run) & (audits.c.position == index.table.c.position)


class Found(NamedTuple):
    record: Record
    run: StoredRun
    position: int


def catch_up(ledger: Ledger, run_id: str | None = None, seconds: float = math.inf) -> bool:
    """Index what an older release stored, in one run or in all. False if `seconds` were not enough."""
    ledger.prepare()
    ledger.create_side_tables()
    deadline = time.monotonic() + seconds
    stored, indexed = (
        sql.select(sql.func.max(table.c.position)).where(table.c.run == runs.c.id).scalar_subquery()
        for table in (audits, index.table)
    )
    behind = sql.select(runs.c.id).where(stored > sql.func.coalesce(indexed, 0)).order_by(runs.c.seq.desc())
    while True:
        with ledger.database.reading() as db:
            run = db.scalar((behind.where(runs.c.id == run_id) if run_id else behind).limit(1))
        if run is None or time.monotonic() > deadline:
            return run is None
        with ledger.database.writing() as db:
            run_rows.by_id(db, run, lock=True)
            ledger.extend_index(db, run)


def listed(ledger: Ledger, run: StoredRun, wanted: Filter, before: int | None = None) -> list[Found]:
    """The latest matching audits below the position `before`: a `PAGE`, and one more if there are more."""
    at = index.table.c.position
    query = sql.select(at, audits.c.id, audits.c.record).join_from(index.table, audits, _SAME_AUDIT)
    query = query.where(index.table.c.run == run.id, *wanted.conditions(), *([at < before] if before else []))
    with ledger.database.reading() as db:
        rows = db.execute(query.order_by(at.desc()).limit(PAGE + 1)).all()
    return [Found(record_from(audit_id, text), run, position) for position, audit_id, text in rows]


def names_in(ledger: Ledger, run: StoredRun, column: str) -> list[str]:
    """The run's distinct models or replicas, sorted, up to `_MAX_NAMES`. Each costs one index look-up."""
    names, of = [""], index.table.c[column]
    following = sql.select(sql.func.min(of)).where(index.table.c.run == run.id, of > sql.bindparam("last"))
    with ledger.database.reading() as db:
        while len(names) <= _MAX_NAMES and (name := db.scalar(following, {"last": names[-1]})):
            names.append(name)
    return names[1:]


def by_audit_id(ledger: Ledger, start: str) -> list[Found]:
    """Up to a `PAGE` of audits whose id starts with `start`. This does not need the `index` table."""
    ledger.prepare()
    return _found(ledger, audits, run_rows.starts_with(audits.c.id, start))


def by_any_id(ledger: Ledger, text: str) -> list[Found]:
    """Audits whose `X-Request-Id` or reply id is `text`, or else those with any id that starts with `text`.

    Most requests have no audit, so `ticket-41` must not find `ticket-412` instead. A request or reply id
    therefore matches by prefix only if it is more than `TELLING_CHARACTERS` longer than `text`.
    """
    names = index.table.c.request_id, index.table.c.reply_id
    indexed, name = index.table.join(audits, _SAME_AUDIT), index.stored_name(text)
    exact = _found(ledger, indexed, sql.or_(*(each == name for each in names)))
    if exact or len(text) < TELLING_CHARACTERS:
        return exact
    begun = by_audit_id(ledger, text)
    for column in names:
        much_longer = sql.func.length(column) > len(text) + TELLING_CHARACTERS
        begun += _found(ledger, indexed, run_rows.starts_with(column, text) & much_longer)
    return list({each.record.id: each for each in begun}.values())[:PAGE]


def _found(ledger: Ledger, source: sql.FromClause, condition: sql.ColumnElement[bool]) -> list[Found]:
    columns = audits.c.run, audits.c.position, audits.c.id, audits.c.record
    with ledger.database.reading() as db:
        rows = db.execute(sql.select(*columns).select_from(source).where(condition).limit(PAGE)).all()
        their_runs = {run: run_rows.by_id(db, run) for run in {row.run for row in rows}}
    found = (Found(record_from(row.id, row.record), their_runs[row.run], row.position) for row in rows)
    return sorted(found, key=lambda each: -each.record.time)
