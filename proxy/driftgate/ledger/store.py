"""Reading and writing runs and records."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace

import msgspec
import sqlalchemy as sql
from pydantic import TypeAdapter, ValidationError

from driftgate.evidence import Binding, Reason, Record
from driftgate.ledger import open_audits
from driftgate.ledger import runs as run_rows
from driftgate.ledger.database import Database
from driftgate.ledger.migrations import migrate
from driftgate.ledger.open_audits import OpenAudits
from driftgate.ledger.runs import OtherBuild, StoredRun
from driftgate.ledger.schema import audits, finished_shards, runs
from driftgate.policy import Policy, stored_policy

PAGE = 200

_RECORD = TypeAdapter(Record)
_FINISHED = sql.select(finished_shards.c.shard).where(finished_shards.c.run == sql.bindparam("run"))

# Each audit runs these, and building a statement costs more than running it.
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
        """Whether it is a file that is not there. Using it would create it."""
        return self.path is not None and not self.path.exists()

    def prepare(self) -> None:
        if not self._prepared:
            migrate(self.database)
            self._prepared = True

    def open_run(self, binding: Binding, policy: Policy, resume: bool) -> StoredRun:
        """The last-used run that `binding` can belong to if `resume`, or else a new one.

        Resuming only reads, so a tripped breaker is found even in a ledger that is locked or full.
        """
        self.prepare()
        with self.database.reading() as db:
            found = run_rows.matching(db, binding) if resume else None
        if found is None:
            with self.database.writing(alone=True) as db:
                found = (resume and run_rows.matching(db, binding)) or run_rows.create(db, binding, policy)
        return replace(found, binding=found.binding.merged(binding, found.tripped is not None) or binding)

    def succeed(
        self, run_id: str | None, binding: Binding, policy: Policy, revision: str | None
    ) -> StoredRun:
        """A new run, to which every proxy on `run_id`, or else on the run that it would resume, moves."""
        self.prepare()
        with self.database.writing(alone=True) as db:
            if run_id is None and (found := run_rows.matching(db, binding)):
                if revision is not None and found.revision == revision:
                    return found
                run_id = found.id
            with suppress(OtherBuild):
                if run_id:
                    return run_rows.succeed(db, run_id, binding, policy, revision)
            return run_rows.create(db, binding, policy, revision)

    def run(self, run_id: str) -> StoredRun:
        with self.database.reading() as db:
            return run_rows.by_id(db, run_id)

    def latest_run(self, command: str | None, name: str) -> tuple[StoredRun, Policy] | None:
        """The last-used run that has audits, with its policy. A `name` narrows it to that build or id.

        A late audit may have used a run after its successor was, and then the successor is the latest.
        """
        found = next(self.runs(command, name), None)
        if found and found[0].id != name:
            run = found[0]
            while run.successor:
                run = self.run(run.successor)
                found = next(self.runs(command, run.id), found)
        return found

    def runs(self, command: str | None = None, name: str = "") -> Iterator[tuple[StoredRun, Policy]]:
        """Those that have audits, the last-used first."""
        self.prepare()
        query = runs.select().where(runs.c.size > 0).order_by(runs.c.resumed.desc())
        if command:
            query = query.where(runs.c.command == command)
        if name:
            query = query.where((runs.c.name == name) | (runs.c.id == name))
        with self.database.reading() as db:
            rows = db.execute(query).all()
        return ((run_rows.stored(row), stored_policy(row.policy)) for row in rows)

    def append(
        self, run: StoredRun, records: Sequence[Record], still_open: OpenAudits | None = None
    ) -> tuple[StoredRun, int]:
        """Store the records, and what is now known of their run, all or nothing. Says how many were new.

        A record that is there already is passed over, so a call whose outcome is in doubt can be repeated.
        Given this process's audits that are `still_open`, the records are amended with the other processes'.
        """
        # The table is looked for again after any failure, since a restored backup may lack it.
        has_table, self._has_open_audits = self._has_open_audits, False
        if still_open and not has_table:
            with self.database.writing(alone=True) as db:
                open_audits.table.create(db, checkfirst=True)
        with self.database.writing() as db:
            was = run_rows.by_id(db, run.id, lock=True)
            tripped = was.tripped or run.tripped
            binding = was.binding.merged(run.binding, any_reference=tripped is not None)
            if binding is None:
                raise OtherBuild
            others = open_audits.exchange(db, run.id, still_open) if still_open else []
            for record in records:
                open_audits.allow_for(others, record)
            texts = {each.id: msgspec.json.encode(each).decode() for each in records}
            known = set(db.scalars(_KNOWN, {"ids": list(texts)}))
            rows = [
                {"id": each.id, "run": run.id, "position": position, "time": each.time}
                | {"outcome": each.outcome, "reason": each.reason, "record": texts[each.id]}
                for position, each in enumerate(
                    (each for each in records if each.id not in known), was.size + 1
                )
            ]
            now = replace(
                was, binding=binding, tripped=tripped, resumed=time.time(), size=was.size + len(rows)
            )
            changed = {"tripped": tripped, "resumed": now.resumed, "size": now.size, **asdict(binding)}
            db.execute(_UPDATE_RUN, {"run": run.id, **changed})
            if rows:
                db.execute(_INSERT, rows)
        self._has_open_audits = has_table or still_open is not None
        return now, len(rows)

    def page(self, run_id: str, after: int) -> list[tuple[int, Record]]:
        """The next few records, each with its position. Positions start at 1."""
        query = sql.select(audits.c.position, audits.c.id, audits.c.record).order_by(audits.c.position)
        with self.database.reading() as db:
            rows = db.execute(
                query.where(audits.c.run == run_id, audits.c.position > after).limit(PAGE)
            ).all()
        return [(position, _record(audit_id, text)) for position, audit_id, text in rows]

    def positioned(self, run_id: str, after: int = 0) -> Iterator[tuple[int, Record]]:
        self.prepare()
        while page := self.page(run_id, after):
            yield from page
            after = page[-1][0]

    def records(self, run_id: str) -> Iterator[Record]:
        """A run's records that were not pruned, in order."""
        return (record for _, record in self.positioned(run_id))

    def find(self, id_prefix: str) -> list[tuple[Record, Binding]]:
        """Up to two audits whose id starts so, each with its run's binding."""
        self.prepare()
        if not id_prefix.isalnum():
            return []
        query = sql.select(runs, audits.c.id.label("audit"), audits.c.record).join(audits)
        starts = audits.c.id.between(id_prefix, id_prefix + "z" * 32)
        with self.database.reading() as db:
            rows = db.execute(query.where(starts).limit(2)).all()
        return [(_record(row.audit, row.record), run_rows.stored(row).binding) for row in rows]

    def announce(self, run_id: str, verdict: str) -> bool:
        """Whether the caller is the first of the run's proxies to come to this verdict since the last."""
        news = runs.c.announced.is_distinct_from(verdict)
        with self.database.writing() as db:
            return (
                db.execute(runs.update().where(runs.c.id == run_id, news).values(announced=verdict)).rowcount
                > 0
            )

    def forget_announcement(self, run_id: str, verdict: str) -> None:
        """Note that it was not delivered, so that the next proxy to come to this verdict announces it."""
        mine = runs.c.id == run_id, runs.c.announced == verdict
        with self.database.writing() as db:
            db.execute(runs.update().where(*mine).values(announced=None))

    def finished_shards(self, run_id: str) -> set[int]:
        with self.database.reading() as db:
            return set(db.scalars(_FINISHED, {"run": run_id}))

    def finish_shard(self, run_id: str, shard: int) -> set[int]:
        """Note that a shard has stored all its records. Returns every shard that has."""
        with self.database.writing(alone=True) as db:
            done = set(db.scalars(_FINISHED, {"run": run_id}))
            if shard not in done:
                db.execute(finished_shards.insert().values(run=run_id, shard=shard))
            return done | {shard}

    def reopen_shard(self, run_id: str, shard: int) -> None:
        """Note that a shard is at work again."""
        mine = finished_shards.c.run == run_id, finished_shards.c.shard == shard
        with self.database.writing(alone=True) as db:
            db.execute(finished_shards.delete().where(*mine))

    def close(self) -> None:
        self.database.close()


def _record(audit_id: str, text: str) -> Record:
    try:
        return _RECORD.validate_json(text)
    except ValidationError:  # it may have been a violation, so it counts against a pass
        return Record("error", Reason.DAMAGED_RECORD, id=audit_id, flagged=True)
