"""Creating the ledger's tables, or upgrading the tables of an earlier release, in one transaction."""

import sqlalchemy as sql

from driftgate.runs.ledger.database import Database, LedgerError
from driftgate.runs.ledger.schema import VERSION, format_table, metadata

# The statements that upgrade a ledger to each version. They are plain SQL, and never edited, because the
# tables in `schema` describe only the latest version.
_STEPS = {
    2: [  # only SQLite ever held version 1
        "ALTER TABLE runs ADD COLUMN size BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE runs ADD COLUMN revision TEXT",
        "ALTER TABLE runs ADD COLUMN successor TEXT",
        "ALTER TABLE runs ADD COLUMN announced TEXT",
        "ALTER TABLE audits ADD COLUMN position BIGINT NOT NULL DEFAULT 0",
        """UPDATE audits SET position = numbered.position
           FROM (SELECT seq, row_number() OVER (PARTITION BY run ORDER BY seq) AS position FROM audits)
           AS numbered WHERE audits.seq = numbered.seq""",
        "UPDATE runs SET size = (SELECT count(*) FROM audits WHERE run = runs.id)",
        "DROP INDEX audits_by_run",
        "CREATE UNIQUE INDEX audits_by_position ON audits (run, position)",
        "CREATE INDEX audits_by_time ON audits (time)",
        """CREATE TABLE checkpoints (run TEXT NOT NULL PRIMARY KEY REFERENCES runs (id),
           position BIGINT NOT NULL, state BLOB NOT NULL)""",
        """CREATE TABLE finished_shards (run TEXT NOT NULL REFERENCES runs (id), shard INTEGER NOT NULL,
           PRIMARY KEY (run, shard))""",
    ],
}


def migrate(database: Database) -> None:
    """Create or upgrade the tables. Nothing is written to a ledger that is already up to date."""
    with database.reading() as db:
        version = _version(database, db)
        if version is None and database.path:
            db.exec_driver_sql("PRAGMA journal_mode = WAL")
    if version == VERSION:
        return
    with database.writing(exclusive=True) as db:
        version = _version(database, db)
        if version is None:
            metadata.create_all(db)
        for step in range((version or VERSION) + 1, VERSION + 1):
            for statement in _STEPS[step]:
                db.exec_driver_sql(statement)
        db.execute(format_table.delete())
        db.execute(format_table.insert().values(version=VERSION))


def holds_ledger(database: Database) -> bool:
    with database.reading() as db:
        return _version(database, db) is not None


def _version(database: Database, db: sql.Connection) -> int | None:
    tables = set(sql.inspect(db).get_table_names())
    if format_table.name not in tables:
        # A PostgreSQL database may be shared with other programs, as long as no table names clash.
        if tables if database.path else tables & metadata.tables.keys():
            raise LedgerError(f"{database.name} is a database, but not a driftgate ledger")
        return None
    version: int | None = db.scalar(sql.select(sql.func.max(format_table.c.version)))
    if version and version > VERSION:
        raise LedgerError(f"{database.name} has format {version}, and this release reads up to {VERSION}")
    return version
