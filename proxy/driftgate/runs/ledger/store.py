"""`Ledger`: reading and writing runs and their audit records."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import msgspec
import sqlalchemy as sql
from pydantic import TypeAdapter, ValidationError

from driftgate.core.evidence import Binding, Reason, Record
from driftgate.core.policy import Policy, stored_policy
from driftgate.runs.ledger import index, open_audits
from driftgate.runs.ledger import runs as run_rows
from driftgate.runs.ledger.database import Database
from driftgate.runs.ledger.migrations import migrate
from driftgate.runs.ledger.open_audits import OpenAudits
from driftgate.runs.ledger.runs import OtherBuild, StoredRun
from driftgate.runs.ledger.schema import audits, finished_shards, runs

PAGE = 200
_LATE_SECONDS = 300
"""A run that gets audits for up to this long after a new run began still counts as replaced by that run."""

_RECORD = TypeAdapter(Record)
_FINISHED = sql.select(finished_shards.c.shard).where(finished_shards.c.run == sql.bindparam("run"))

# Built once, because every audit runs these statements, and building one costs more than running it.
_KNOWN = sql.select(audits.c.id).where(audits.c.id.in_(sql.bindparam("ids", expanding=True)))
_UPDATE_RUN = runs.update().where(runs.c.id == sql.bindparam("run"))
_INSERT = audits.insert()


class Ledger:
    def __init__(self, location: str) -> None:
        """`location` is a file's path, or a `sqlite:///` or `postgresql://` URL."""
        self.database = Database(location)
        self.path, self.name = self.database.path, self.database.name
        self._prepared = self._has_side_tables = False

    @property
    def missing(self) -> bool:
        """Whether the ledger is an SQLite file that does not exist yet. Any query would create the file."""
        return self.path is not None and not self.path.exists()

    def prepare(self) -> None:
        if not self._prepared:
            migrate(self.database)
            self._prepared = True

    def create_side_tables(self) -> None:
        """Create the tables of open audits and of the index, which a ledger from an older release lacks."""
        for table in (open_audits.table, index.table) if not self._has_side_tables else ():
            with self.database.reading() as db:
                exists = sql.inspect(db).has_table(table.name)
            if not exists:
                with self.database.writing(exclusive=True) as db:
                    table.create(db, checkfirst=True)
        self._has_side_tables = True

    def open_run(self, binding: Binding, policy: Policy, resume: bool) -> StoredRun:
        """If `resume`, return the most recently used run that fits `binding`. Otherwise create a run.

        Resuming only reads, so a tripped breaker is found even in a ledger that is locked or full.
        """
        self.prepare()
        with self.database.reading() as db:
            found = run_rows.matching(db, binding) if resume else None
        if found is None:
            with self.database.writing(exclusive=True) as db:
                found = (resume and run_rows.matching(db, binding)) or run_rows.create(db, binding, policy)
        return replace(found, binding=found.binding.merged(binding, found.tripped is not None) or binding)

    def start_successor(
        self, run_id: str | None, binding: Binding, policy: Policy, revision: str | None
    ) -> StoredRun:
        """Start a run that replaces `run_id` (default: the run that fits `binding`) for all its proxies."""
        self.prepare()
        with self.database.writing(exclusive=True) as db:
            if run_id is None and (found := run_rows.matching(db, binding)):
                if revision is not None and found.revision == revision:
                    return found
                run_id = found.id
            with suppress(OtherBuild):
                if run_id:
                    return run_rows.start_successor(db, run_id, binding, policy, revision)
            return run_rows.create(db, binding, policy, revision)

    def run(self, run_id: str) -> StoredRun:
        with self.database.reading() as db:
            return run_rows.by_id(db, run_id)

    def latest_run(self, command: str | None, name: str) -> tuple[StoredRun, Policy] | None:
        """The most recently used run that has audits, with its policy. `name` is as for `runs`.

        A slow audit can be stored in a run that was already replaced. The successor still counts as later.
        """
        found = next(self.runs(command, name), None)
        if found and not (name and found[0].id.startswith(name)):
            run = found[0]
            while run.successor:
                run = self.run(run.successor)
                found = next(self.runs(command, run.id), found)
        return found

    def runs(self, command: str | None = None, name: str = "") -> Iterator[tuple[StoredRun, Policy]]:
        """The runs that have audits, the most recently used first. `name` is a run's name or id prefix."""
        query = runs.select().where(runs.c.size > 0).order_by(runs.c.resumed.desc())
        return self._runs(query.filter_by(command=command) if command else query, name)

    def newest_runs(self, name: str = "", before: float = math.inf) -> Iterator[tuple[StoredRun, Policy]]:
        """Like `runs`, but ordered by start time, and including the runs that have no audits."""
        return self._runs(runs.select().where(runs.c.started < before).order_by(runs.c.started.desc()), name)

    def run_before(self, run_id: str, binding: Binding, since: float) -> StoredRun | None:
        """The last `serve` run with audits that began before `since`, on the same candidate URL or fleet."""
        if binding.command != "serve":
            return None
        earlier = runs.select().where(runs.c.id != run_id, runs.c.size > 0, runs.c.started < since)
        rows = self._rows(earlier.filter_by(command="serve").order_by(runs.c.started.desc()))
        found = (
            each for each in map(run_rows.from_row, rows) if each.binding.fleet_or_url == binding.fleet_or_url
        )
        return next(found, None)

    def empty_run_after(self, run: StoredRun) -> tuple[StoredRun, Policy] | None:
        """The newest run that has taken the place of `run`, and has no audits yet."""
        query = runs.select().filter_by(size=0, command=run.binding.command).order_by(runs.c.started.desc())
        since = run.started if run.successor else max(run.started, run.resumed - _LATE_SECONDS)
        later = self._runs(query.where(runs.c.started > since))
        return next(
            (each for each in later if each[0].binding.fleet_or_url == run.binding.fleet_or_url), None
        )

    def _runs(self, query: sql.Select[Any], name: str = "") -> Iterator[tuple[StoredRun, Policy]]:
        return ((run_rows.from_row(row), stored_policy(row.policy)) for row in self._rows(query, name))

    def _rows(self, query: sql.Select[Any], name: str = "") -> Sequence[sql.Row[Any]]:
        self.prepare()
        with self.database.reading() as db:
            return db.execute(query.where(run_rows.named(db, name)) if name else query).all()

    def append(
        self, run: StoredRun, records: Sequence[Record], still_open: OpenAudits | None = None
    ) -> tuple[StoredRun, int]:
        """Store the records and update their run, atomically. Returns the run and the count of new records.

        A record that is already stored is skipped, so a call that may have failed is safe to repeat.
        `still_open` is this process's open audits, to share with the run's other processes (`open_audits`).
        """
        self.create_side_tables()
        self._has_side_tables = False  # after a failure, check again: a restored backup may lack them
        with self.database.writing() as db:
            was = run_rows.by_id(db, run.id, lock=True)
            tripped = was.tripped or run.tripped
            binding = was.binding.merged(run.binding, any_reference=tripped is not None)
            if binding is None:
                raise OtherBuild
            others = open_audits.exchange(db, run.id, still_open) if still_open else []
            for record in records:
                open_audits.add_to_record(others, still_open.process if still_open else "", record)
            known = set(db.scalars(_KNOWN, {"ids": [each.id for each in records]}))
            new = list(enumerate((each for each in records if each.id not in known), was.size + 1))
            changed: dict[str, Any] = {
                "tripped": tripped,
                "resumed": time.time(),
                "size": was.size + len(new),
            }
            db.execute(_UPDATE_RUN, {"run": run.id, **changed, **asdict(binding)})
            if new:
                db.execute(_INSERT, [_row(run.id, *each) for each in new])
                self.extend_index(db, run.id, new)
        self._has_side_tables = True
        return replace(was, binding=binding, **changed), len(new)

    def extend_index(self, db: sql.Connection, run_id: str, new: Sequence[tuple[int, Record]] = ()) -> None:
        """Index the `new` records or, if the index is further behind, the next page of stored ones."""
        last = index.last_position(db, run_id)
        index.add(db, run_id, new if new and new[0][0] == last + 1 else _page(db, run_id, last))

    def page(self, run_id: str, after: int) -> list[tuple[int, Record]]:
        """Up to `PAGE` records that follow position `after`, each with its position. Positions start at 1."""
        with self.database.reading() as db:
            return _page(db, run_id, after)

    def with_positions(self, run_id: str, after: int = 0) -> Iterator[tuple[int, Record]]:
        self.prepare()
        while page := self.page(run_id, after):
            yield from page
            after = page[-1][0]

    def records(self, run_id: str) -> Iterator[Record]:
        """A run's records that were not pruned, in order."""
        return (record for _, record in self.with_positions(run_id))

    def announce(self, run_id: str, verdict: str) -> bool:
        """Whether the caller should send the webhook. Only the first proxy to see a new verdict gets True."""
        unannounced = runs.c.id == run_id, runs.c.announced.is_distinct_from(verdict)
        with self.database.writing() as db:
            return db.execute(runs.update().where(*unannounced).values(announced=verdict)).rowcount > 0

    def forget_announcement(self, run_id: str, verdict: str) -> None:
        """Undo `announce` after the webhook failed, so that the next proxy to see this verdict sends it."""
        with self.database.writing() as db:
            db.execute(runs.update().filter_by(id=run_id, announced=verdict).values(announced=None))

    def finished_shards(self, run_id: str) -> set[int]:
        with self.database.reading() as db:
            return set(db.scalars(_FINISHED, {"run": run_id}))

    def finish_shard(self, run_id: str, shard: int) -> set[int]:
        """Note that a shard has stored all its records. Returns all the finished shards."""
        with self.database.writing(exclusive=True) as db:
            done = set(db.scalars(_FINISHED, {"run": run_id}))
            if shard not in done:
                db.execute(finished_shards.insert().values(run=run_id, shard=shard))
            return done | {shard}

    def reopen_shard(self, run_id: str, shard: int) -> None:
        """Mark a resumed shard as unfinished."""
        with self.database.writing(exclusive=True) as db:
            db.execute(finished_shards.delete().filter_by(run=run_id, shard=shard))

    def close(self) -> None:
        self.database.close()


def _page(db: sql.Connection, run_id: str, after: int) -> list[tuple[int, Record]]:
    query = sql.select(audits.c.position, audits.c.id, audits.c.record).order_by(audits.c.position)
    rows = db.execute(query.where(audits.c.run == run_id, audits.c.position > after).limit(PAGE)).all()
    return [(position, record_from(audit_id, text)) for position, audit_id, text in rows]


def _row(run_id: str, position: int, record: Record) -> dict[str, Any]:
    columns = {"id": record.id, "time": record.time, "outcome": record.outcome, "reason": record.reason}
    return columns | {"run": run_id, "position": position, "record": msgspec.json.encode(record).decode()}


def record_from(audit_id: str, text: str) -> Record:
    try:
        return _RECORD.validate_json(text)
    except ValidationError:  # the damaged record may have been a violation, so it counts against a pass
        return Record("error", Reason.DAMAGED_RECORD, id=audit_id, flagged=True)
