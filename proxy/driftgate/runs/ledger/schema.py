"""The ledger's tables. To change them, raise `VERSION` and add a step to `migrations`."""

import sqlalchemy as sql
from sqlalchemy import BigInteger, Column, Double, ForeignKey, Index, Integer, LargeBinary, Table, Text

VERSION = 2

metadata = sql.MetaData()

_Serial = BigInteger().with_variant(Integer, "sqlite")  # SQLite auto-increments only an INTEGER key

format_table = Table("driftgate_format", metadata, Column("version", Integer, primary_key=True))

runs = Table(
    "runs",
    metadata,
    Column("seq", _Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("started", Double, nullable=False),
    Column("resumed", Double, nullable=False),
    Column("command", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("policy_hash", Text, nullable=False),
    Column("candidate_url", Text, nullable=False),
    Column("reference_url", Text, nullable=False),
    Column("candidate", Text),
    Column("reference", Text),
    Column("inputs", Text, nullable=False),
    Column("policy", Text, nullable=False),
    Column("tripped", Double),
    Column("size", BigInteger, nullable=False, server_default="0"),
    Column("revision", Text),
    Column("successor", Text),
    Column("announced", Text),
)

audits = Table(
    "audits",
    metadata,
    Column("seq", _Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("run", Text, ForeignKey("runs.id"), nullable=False),
    Column("time", Double, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("reason", Text),
    Column("record", Text, nullable=False),
    Column("position", BigInteger, nullable=False),
    Index("audits_by_position", "run", "position", unique=True),
    Index("audits_by_time", "time"),
)

checkpoints = Table(
    "checkpoints",
    metadata,
    Column("run", Text, ForeignKey("runs.id"), primary_key=True),
    Column("position", BigInteger, nullable=False),
    Column("state", LargeBinary, nullable=False),
)

finished_shards = Table(
    "finished_shards",
    metadata,
    Column("run", Text, ForeignKey("runs.id"), primary_key=True),
    Column("shard", Integer, primary_key=True),
)
