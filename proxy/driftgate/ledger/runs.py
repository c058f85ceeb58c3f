"""Finding, creating and succeeding runs, within a transaction."""

import time
import uuid
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import sqlalchemy as sql

from driftgate.evidence import Binding
from driftgate.ledger.schema import runs
from driftgate.policy import Policy

_BY_ID = runs.select().where(runs.c.id == sql.bindparam("run"))
_BY_ID_LOCKING = _BY_ID.with_for_update()


class OtherBuild(Exception):
    """Another proxy has tied the run to other servers than these."""


class RunGone(OtherBuild):
    """The ledger was replaced, or restored from a backup, and no longer has the run."""


@dataclass(frozen=True, slots=True)
class StoredRun:
    id: str
    binding: Binding
    tripped: float | None = None
    resumed: float = field(default_factory=time.time)
    size: int = 0
    """How many records it has had, pruned ones included."""
    revision: str | None = None
    """What a rollout controller calls the candidate."""
    successor: str | None = None
    """The run that was started in its place."""
    started: float = field(default_factory=time.time)
    announced: str | None = None
    """The verdict that a webhook was last sent for."""


def stored(row: sql.Row[Any]) -> StoredRun:
    binding = Binding(**{each.name: getattr(row, each.name) for each in fields(Binding)})
    rest = {each.name: getattr(row, each.name) for each in fields(StoredRun) if each.name != "binding"}
    return StoredRun(binding=binding, **rest)


def by_id(db: sql.Connection, run_id: str, lock: bool = False) -> StoredRun:
    row = db.execute(_BY_ID_LOCKING if lock else _BY_ID, {"run": run_id}).first()
    if row is None:
        raise RunGone
    return stored(row)


def matching(db: sql.Connection, binding: Binding) -> StoredRun | None:
    """The last-used run that `binding` can belong to."""
    alike = (
        runs.c.policy_hash == binding.policy_hash,
        runs.c.name == binding.name,
        runs.c.successor.is_(None),
    )
    found = map(stored, db.execute(runs.select().where(*alike).order_by(runs.c.resumed.desc())).all())
    return next((run for run in found if run.binding.merged(binding, run.tripped is not None)), None)


def create(db: sql.Connection, binding: Binding, policy: Policy, revision: str | None = None) -> StoredRun:
    run = StoredRun(uuid.uuid4().hex[:12], binding, revision=revision)
    values = {"id": run.id, "started": run.started, "resumed": run.resumed, "revision": revision}
    db.execute(runs.insert().values(**values, policy=policy.model_dump_json(), **asdict(binding)))
    return run


def succeed(
    db: sql.Connection, run_id: str, binding: Binding, policy: Policy, revision: str | None
) -> StoredRun:
    """A run in place of `run_id`. If another proxy has just started one for the same revision, that one."""
    last = by_id(db, run_id)
    while last.successor:
        last = by_id(db, last.successor)
    if last.id != run_id and last.revision == revision and last.binding.merged(binding):
        return last
    run = create(db, binding, policy, revision)
    db.execute(runs.update().where(runs.c.id == last.id).values(successor=run.id))
    return run
