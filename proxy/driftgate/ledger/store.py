"""Reading and writing runs and records."""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import orjson
import sqlalchemy as sql
from pydantic import TypeAdapter, ValidationError

from driftgate.config import ConfigError
from driftgate.evidence import Binding, Record
from driftgate.ledger.schema import VERSION, audits, format_table, metadata, runs
from driftgate.policy import Policy

_RECORD = TypeAdapter(Record)
_PASSING_FAULTS = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR")


class LedgerError(Exception):
    """The ledger cannot be used just now."""

    def __init__(self, message: str, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing
        """A lock or a full disk, which may clear by itself."""


@dataclass(frozen=True, slots=True)
class StoredRun:
    id: str
    binding: Binding
    tripped: float | None = None
    resumed: float = field(default_factory=time.time)


class Ledger:
    def __init__(self, location: str) -> None:
        """`location` is a file's path, or its `sqlite:///` URL."""
        if "://" in location and not location.startswith("sqlite:///"):
            raise ConfigError("--ledger should be a file, or a sqlite:/// URL")
        self.path = Path(location.removeprefix("sqlite:///")).expanduser().absolute()
        self._engine = sql.create_engine(
            sql.URL.create("sqlite", database=str(self.path)),
            connect_args={"timeout": 1},
            hide_parameters=True,
        )
        sql.event.listen(self._engine, "connect", _tune)
        self._prepared = False

    def prepare(self) -> None:
        """Create the tables, or make sure that those present are ones this release can read."""
        if self._prepared:
            return
        with self._transaction() as db:
            tables = set(sql.inspect(db).get_table_names())
            if tables and format_table.name not in tables:
                raise LedgerError(f"{self.path} is a database, but not a driftgate ledger")
            if not tables:
                db.exec_driver_sql("PRAGMA journal_mode = WAL")
                db.exec_driver_sql("BEGIN IMMEDIATE")
                metadata.create_all(db)
            version = db.scalar(sql.select(sql.func.max(format_table.c.version)))
            if version is None:
                db.execute(format_table.insert().values(version=VERSION))
            elif version > VERSION:
                raise LedgerError(f"{self.path} has format {version}, and this release reads up to {VERSION}")
        self._prepared = True

    def open_run(self, binding: Binding, policy: Policy, resume: bool) -> StoredRun:
        """The last-used run that `binding` can belong to if `resume`, or else a new one.

        Resuming only reads, so a tripped breaker is found even in a ledger that is locked or full.
        """
        self.prepare()
        now = time.time()
        with self._transaction() as db:
            latest = (
                runs.select().where(runs.c.policy_hash == binding.policy_hash).order_by(runs.c.resumed.desc())
            )
            for row in db.execute(latest).all() if resume else ():
                if merged := _binding(row).merged(binding, any_reference=row.tripped is not None):
                    return StoredRun(row.id, merged, row.tripped)
            run = StoredRun(uuid.uuid4().hex[:12], binding)
            values = {"id": run.id, "started": now, "resumed": now, "policy": policy.model_dump_json()}
            db.execute(runs.insert().values(**values, **asdict(binding)))
            return run

    def latest_run(self, command: str, name: str) -> tuple[StoredRun, Policy] | None:
        """The last-used run of a command that has audits, with its policy.

        A `name` narrows it to that build or id.
        """
        self.prepare()
        query = runs.select().where(runs.c.command == command, sql.exists().where(audits.c.run == runs.c.id))
        if name:
            query = query.where((runs.c.name == name) | (runs.c.id == name))
        with self._transaction() as db:
            row = db.execute(query.order_by(runs.c.resumed.desc())).first()
        if row is None:
            return None
        return StoredRun(row.id, _binding(row), row.tripped), Policy.model_validate_json(row.policy)

    def append(self, run: StoredRun, records: Sequence[Record]) -> None:
        """Store the records, and what is now known of their run, all or nothing."""
        rows = [
            {"id": each.id, "run": run.id, "time": each.time, "outcome": each.outcome, "reason": each.reason}
            | {"record": orjson.dumps(each, option=orjson.OPT_NON_STR_KEYS).decode()}
            for each in records
        ]
        with self._transaction() as db:
            db.execute(
                runs.update()
                .where(runs.c.id == run.id)
                .values(tripped=run.tripped, resumed=run.resumed, **asdict(run.binding))
            )
            if rows:
                db.execute(audits.insert(), rows)

    def records(self, run_id: str) -> Iterator[Record]:
        """A run's records, in the order in which they were added."""
        query = sql.select(audits.c.id, audits.c.record).where(audits.c.run == run_id).order_by(audits.c.seq)
        with self._transaction() as db:
            for audit_id, text in db.execution_options(yield_per=500).execute(query):
                yield _record(audit_id, text)

    def find(self, id_prefix: str) -> list[tuple[Record, Binding]]:
        """Up to two audits whose id starts so, each with its run's binding."""
        self.prepare()
        starts = audits.c.id.between(id_prefix, id_prefix + "~")
        with self._transaction() as db:
            rows = db.execute(
                sql.select(runs, audits.c.id.label("audit"), audits.c.record)
                .join(audits)
                .where(starts)
                .limit(2)
            ).all()
        return [(_record(row.audit, row.record), _binding(row)) for row in rows]

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _transaction(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.begin() as db:
                yield db
        except sql.exc.DBAPIError as error:
            passing = str(getattr(error.orig, "sqlite_errorname", "")).startswith(_PASSING_FAULTS)
            raise LedgerError(f"{self.path}: {error.orig}", passing) from error


def _record(audit_id: str, text: str) -> Record:
    try:
        return _RECORD.validate_json(text)
    except ValidationError:  # it may have been a violation, so it counts against a pass
        return Record("error", "damaged_record", id=audit_id, flagged=True)


def _binding(row: sql.Row[Any]) -> Binding:
    return Binding(**{each.name: getattr(row, each.name) for each in fields(Binding)})


def _tune(connection: Any, _: object) -> None:
    """With a write-ahead log, this survives a killed process without waiting for the disk on each commit."""
    connection.execute("PRAGMA synchronous = NORMAL")
