"""`Ledger`: reading and writing runs and their audit records."""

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
from driftgate.runs.ledger import open_audits
from driftgate.runs.ledger import runs as run_rows
from driftgate.runs.ledger.database import Database
from driftgate.runs.ledger.migrations import migrate
from driftgate.runs.ledger.open_audits import OpenAudits
from driftgate.runs.ledger.runs import OtherBuild, StoredRun
from driftgate.runs.ledger.schema import audits, finished_shards, runs

PAGE = 200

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
        self._prepared = self._has_open_audits = False

    @property
    def missing(self) -> bool:
        """Whether the ledger is an SQLite file that does not exist yet. Any query would create the file."""
        return self.path is not None and not self.path.exists()

    def prepare(self) -> None:
        if not self._prepared:
            migrate(self.database)
            self._prepared = True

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
        """The most recently used run that has audits, with its policy. `name` is a run's name or id.

        A slow audit can be stored in a run that was already replaced. The successor still counts as later.
        """
        found = next(self.runs(command, name), None)
        if found and found[0].id != name:
            run = found[0]
            while run.successor:
                run = self.run(run.successor)
                found = next(self.runs(command, run.id), found)
        return found

    def runs(self, command: str | None = None, name: str = "") -> Iterator[tuple[StoredRun, Policy]]:
        """The runs that have audits, the most recently used first."""
        self.prepare()
        query = runs.select().where(runs.c.size > 0).order_by(runs.c.resumed.desc())
        if command:
            query = query.where(runs.c.command == command)
        if name:
            query = query.where((runs.c.name == name) | (runs.c.id == name))
        with self.database.reading() as db:
            rows = db.execute(query).all()
        return ((run_rows.from_row(row), stored_policy(row.policy)) for row in rows)

    def append(
        self, run: StoredRun, records: Sequence[Record], still_open: OpenAudits | None = None
    ) -> tuple[StoredRun, int]:
        """Store the records and update their run, atomically. Returns the run and the count of new records.

        A record that is already stored is skipped, so a call that may have failed is safe to repeat.
        `still_open` is this process's open audits, to share with the run's other processes (`open_audits`).
        """
        # After any failure, check again that the table of open audits exists: a restored backup may lack it.
        has_table, self._has_open_audits = self._has_open_audits, False
        if still_open and not has_table:
            with self.database.writing(exclusive=True) as db:
                open_audits.table.create(db, checkfirst=True)
        with self.database.writing() as db:
            was = run_rows.by_id(db, run.id, lock=True)
            tripped = was.tripped or run.tripped
            binding = was.binding.merged(run.binding, any_reference=tripped is not None)
            if binding is None:
                raise OtherBuild
            others = open_audits.exchange(db, run.id, still_open) if still_open else []
            for record in records:
                open_audits.add_to_record(others, record)
            known = set(db.scalars(_KNOWN, {"ids": [each.id for each in records]}))
            new = [each for each in records if each.id not in known]
            rows = [_row(run.id, position, each) for position, each in enumerate(new, was.size + 1)]
            changed: dict[str, Any] = {
                "tripped": tripped,
                "resumed": time.time(),
                "size": was.size + len(new),
            }
            db.execute(_UPDATE_RUN, {"run": run.id, **changed, **asdict(binding)})
            if rows:
                db.execute(_INSERT, rows)
        self._has_open_audits = has_table or still_open is not None
        return replace(was, binding=binding, **changed), len(new)

    def page(self, run_id: str, after: int) -> list[tuple[int, Record]]:
        """Up to `PAGE` records that follow position `after`, each with its position. Positions start at 1."""
        query = sql.select(audits.c.position, audits.c.id, audits.c.record).order_by(audits.c.position)
        query = query.where(audits.c.run == run_id, audits.c.position > after).limit(PAGE)
        with self.database.reading() as db:
            rows = db.execute(query).all()
        return [(position, _record(audit_id, text)) for position, audit_id, text in rows]

    def with_positions(self, run_id: str, after: int = 0) -> Iterator[tuple[int, Record]]:
        self.prepare()
        while page := self.page(run_id, after):
            yield from page
            after = page[-1][0]

    def records(self, run_id: str) -> Iterator[Record]:
        """A run's records that were not pruned, in order."""
        return (record for _, record in self.with_positions(run_id))

    def find(self, id_prefix: str) -> list[tuple[Record, Binding]]:
        """Up to two audits whose id starts with `id_prefix`, each with its run's binding."""
        self.prepare()
        if not id_prefix.isalnum():
            return []
        query = sql.select(runs, audits.c.id.label("audit"), audits.c.record).join(audits)
        starts = audits.c.id.between(id_prefix, id_prefix + "z" * 32)
        with self.database.reading() as db:
            rows = db.execute(query.where(starts).limit(2)).all()
        return [(_record(row.audit, row.record), run_rows.from_row(row).binding) for row in rows]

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


def _row(run_id: str, position: int, record: Record) -> dict[str, Any]:
    columns = {"id": record.id, "time": record.time, "outcome": record.outcome, "reason": record.reason}
    return columns | {"run": run_id, "position": position, "record": msgspec.json.encode(record).decode()}


def _record(audit_id: str, text: str) -> Record:
    try:
        return _RECORD.validate_json(text)
    except ValidationError:  # the damaged record may have been a violation, so it counts against a pass
        return Record("error", Reason.DAMAGED_RECORD, id=audit_id, flagged=True)
