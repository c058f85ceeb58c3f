"""Finding, creating and replacing runs. Each function works inside its caller's transaction."""

import time
import uuid
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import sqlalchemy as sql

from driftgate.core.config import ConfigError
from driftgate.core.evidence import Binding
from driftgate.core.evidence.record import identifier
from driftgate.core.policy import Policy
from driftgate.runs.ledger.schema import runs

_BY_ID = runs.select().where(runs.c.id == sql.bindparam("run"))
_BY_ID_LOCKING = _BY_ID.with_for_update()


class OtherBuild(Exception):
    """Another proxy has bound the run to a different candidate or reference than this proxy sees."""


class RunGone(OtherBuild):
    """The ledger was replaced, or restored from a backup, and no longer has the run."""


@dataclass(frozen=True, slots=True)
class StoredRun:
    id: str
    binding: Binding
    tripped: float | None = None  # when the run tripped the breaker
    resumed: float = field(default_factory=time.time)  # when the run was last written to
    size: int = 0  # the number of records, including pruned ones
    revision: str | None = None  # a rollout controller's name for the candidate
    successor: str | None = None  # the id of the run that replaced this one
    started: float = field(default_factory=time.time)
    announced: str | None = None  # the last verdict that was sent to the webhook

    @property
    def as_json(self) -> dict[str, Any]:
        """The run as it appears in a verdict object, an exported audit or the list of runs."""
        return {"id": self.id, "revision": self.revision, **asdict(self.binding)}


def from_row(row: sql.Row[Any]) -> StoredRun:
    rest = {each.name: getattr(row, each.name) for each in fields(StoredRun) if each.name != "binding"}
    return StoredRun(binding=Binding.of(row._asdict()), **rest)


def by_id(db: sql.Connection, run_id: str, lock: bool = False) -> StoredRun:
    row = db.execute(_BY_ID_LOCKING if lock else _BY_ID, {"run": run_id}).first()
    if row is None:
        raise RunGone
    return from_row(row)


def starts_with(column: sql.ColumnElement[str], start: str) -> sql.ColumnElement[bool]:
    """A prefix match on a column of ids. The range lets it use an index, whatever the collation."""
    if not identifier(start):
        return sql.false()
    return column.between(start, start + "z" * 32) & (sql.func.substr(column, 1, len(start)) == start)


def named(db: sql.Connection, name: str) -> sql.ColumnElement[bool]:
    """Selects the runs with this name or, if there are none, the one run whose id starts with it."""
    if name.isprintable() and db.scalar(sql.select(runs.c.id).filter_by(name=name).limit(1)):
        return runs.c.name == name
    ids = db.scalars(sql.select(runs.c.id).where(starts_with(runs.c.id, name)).limit(4)).all()
    if len(ids) > 1:
        raise ConfigError(f"several runs have an id that starts with {name!r}, such as {', '.join(ids)}")
    return runs.c.id.in_(ids)


def matching(db: sql.Connection, binding: Binding) -> StoredRun | None:
    """The most recently used run that fits `binding` and has not been replaced."""
    query = runs.select().filter_by(policy_hash=binding.policy_hash, name=binding.name, successor=None)
    found = map(from_row, db.execute(query.order_by(runs.c.resumed.desc())).all())
    return next((run for run in found if run.binding.merged(binding, run.tripped is not None)), None)


def create(db: sql.Connection, binding: Binding, policy: Policy, revision: str | None = None) -> StoredRun:
    run = StoredRun(uuid.uuid4().hex[:12], binding, revision=revision)
    values = {"id": run.id, "started": run.started, "resumed": run.resumed, "revision": revision}
    db.execute(runs.insert().values(**values, policy=policy.model_dump_json(), **asdict(binding)))
    return run


def start_successor(
    db: sql.Connection, run_id: str, binding: Binding, policy: Policy, revision: str | None
) -> StoredRun:
    """Replace run `run_id` with a new run, or join the one that another proxy started for this revision."""
    last = by_id(db, run_id)
    while last.successor:
        last = by_id(db, last.successor)
    if last.id != run_id and last.revision == revision and last.binding.merged(binding):
        return last
    run = create(db, binding, policy, revision)
    db.execute(runs.update().where(runs.c.id == last.id).values(successor=run.id))
    return run
