"""Loading and saving a run's `Fold` (the running totals of its records), and pruning old records.

A checkpoint is a stored fold. Loading needs only the records after it, so the earlier ones can be deleted.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import sqlalchemy as sql
import structlog

from driftgate.core.config import ConfigError
from driftgate.core.policy import Policy
from driftgate.core.verdict import Fold
from driftgate.runs.ledger import index
from driftgate.runs.ledger.database import LedgerError
from driftgate.runs.ledger.migrations import holds_ledger
from driftgate.runs.ledger.runs import by_id
from driftgate.runs.ledger.schema import audits, checkpoints
from driftgate.runs.ledger.store import Ledger

_PRUNE_BATCH = 1000

log = structlog.get_logger()


@contextmanager
def open_existing(location: str) -> Iterator[Ledger]:
    """Open a ledger for a command that only reads. Raises ConfigError if it is missing or unreadable."""
    with closing(Ledger(location)) as ledger:
        try:
            if ledger.missing or not holds_ledger(ledger.database):
                raise ConfigError(f"there is no ledger at {ledger.name}. Name it with --ledger.")
            yield ledger
        except LedgerError as error:
            raise ConfigError(f"the ledger cannot be read: {error}") from error


def load(ledger: Ledger, run_id: str, policy: Policy) -> Fold:
    for _ in range(2):  # retry once: another proxy may prune after we have read the checkpoint
        size = ledger.run(run_id).size
        fold = _checkpoint(ledger, run_id, policy)
        for position, record in ledger.with_positions(run_id, fold.size):
            if position != fold.size + 1:
                break
            fold.add(record)
        if fold.size >= size:
            return fold
    raise LedgerError(
        f"{ledger.name}: run {run_id} lacks record {fold.size + 1}, and no checkpoint covers it"
    )


def _checkpoint(ledger: Ledger, run_id: str, policy: Policy) -> Fold:
    with ledger.database.reading() as db:
        state = db.scalar(sql.select(checkpoints.c.state).where(checkpoints.c.run == run_id))
    try:
        return Fold.resumed(policy, state) if state else Fold(policy)
    except ValueError as error:
        log.warning("checkpoint not used", run=run_id, detail=str(error).partition("\n")[0])
        return Fold(policy)


def save(ledger: Ledger, run_id: str, fold: Fold, min_gap: int = 1) -> None:
    """Store the fold as the run's checkpoint, if it is at least `min_gap` records ahead of the stored one."""
    mine = checkpoints.c.run == run_id
    recent = sql.select(checkpoints.c.position).where(mine, checkpoints.c.position > fold.size - min_gap)
    with ledger.database.reading() as db:
        if db.scalar(recent) is not None:
            return
    state = fold.checkpoint()
    with ledger.database.writing() as db:
        by_id(db, run_id, lock=True)
        if db.scalar(recent) is None:
            db.execute(checkpoints.delete().where(mine))
            db.execute(checkpoints.insert().values(run=run_id, position=fold.size, state=state))


def prune(ledger: Ledger, before: float) -> Iterator[int]:
    """Delete the records of live traffic older than the time `before`. Yields the size of each batch.

    Offline runs keep their records, which are needed to resume them.
    """
    for run, policy in ledger.runs("serve"):
        old = sql.select(audits.c.position).where(audits.c.run == run.id, audits.c.time < before)
        with ledger.database.reading() as db:
            if db.scalar(old.limit(1)) is None:
                continue
        try:
            fold = load(ledger, run.id, policy)
        except LedgerError as error:
            if error.transient:
                raise
            log.warning("not pruned", run=run.id, detail=str(error))
            continue  # one damaged run must not stop the pruning of the others
        save(ledger, run.id, fold, min_gap=0)
        ledger.create_side_tables()
        batch = old.where(audits.c.position <= fold.size).limit(_PRUNE_BATCH)
        deleted = _PRUNE_BATCH
        while deleted == _PRUNE_BATCH:
            with ledger.database.writing() as db:
                deleted = len(positions := db.scalars(batch).all())
                for table in (audits, index.table):
                    db.execute(table.delete().where(table.c.run == run.id, table.c.position.in_(positions)))
            yield deleted
