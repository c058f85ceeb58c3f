"""What differs between SQLite and PostgreSQL: connecting, locking, and which errors pass."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from driftgate.config import ConfigError

_POSTGRES = ("postgresql://", "postgres://")
_PASSING_FAULTS = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR")
_PATIENCE = {"connect_timeout": "3", "tcp_user_timeout": "10000", "keepalives_idle": "5"}
_KEYWORDS = re.compile(r"(^|\s)(host|dbname|password)\s*=")
"""libpq's other way to name a database, which would be taken for a file, and shown."""
_STRAY_AT = re.compile(r"@.*@|\?\w+=.*@")
"""What follows it would be taken for the host, and shown."""
_LEDGER_LOCK = int.from_bytes(b"driftgat")


class LedgerError(Exception):
    """The ledger cannot be used just now."""

    def __init__(self, message: str, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing
        """A lock, a full disk or a lost connection, which may clear by itself."""


class Database:
    def __init__(self, location: str) -> None:
        self.path: Path | None = None
        """None for PostgreSQL."""
        self._written = False
        if location.startswith(_POSTGRES):
            self.name, self._engine = _postgres(location)
        elif ("://" in location or _KEYWORDS.search(location)) and not location.startswith("sqlite:///"):
            raise ConfigError("--ledger should be a file, or a sqlite:/// or postgresql:// URL")
        else:
            self.path = Path(location.removeprefix("sqlite:///")).expanduser().absolute()
            self.name = str(self.path)
            url = sql.URL.create("sqlite", database=self.name)
            self._engine = sql.create_engine(url, connect_args={"timeout": 1}, hide_parameters=True)
            sql.event.listen(self._engine, "do_connect", lambda *_: _create_private(self.name))
            sql.event.listen(self._engine, "connect", _tune)

    @contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.begin() as db:
                yield db
        except sql.exc.DBAPIError as error:
            passing = (
                str(getattr(error.orig, "sqlite_errorname", "")).startswith(_PASSING_FAULTS)
                if self.path
                else isinstance(error, sql.exc.OperationalError)
            )
            raise LedgerError(f"{self.name}: {str(error.orig).partition(chr(10))[0]}", passing) from error

    @contextmanager
    def writing(self, alone: bool = False) -> Iterator[sql.Connection]:
        """`alone` waits for all others who asked for that. SQLite has one writer at a time anyway."""
        with self.reading() as db:
            if self.path:
                db.exec_driver_sql("BEGIN IMMEDIATE")
                if not self._written:
                    _make_private(self.name)
                    self._written = True
            else:  # a proxy that freezes must not keep the others from their run
                db.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '4s'")
                db.exec_driver_sql("SET LOCAL lock_timeout = '6s'")
                if alone:
                    db.execute(sql.select(sql.func.pg_advisory_xact_lock(_LEDGER_LOCK)))
            yield db

    def close(self) -> None:
        self._engine.dispose()


def _postgres(location: str) -> tuple[str, sql.Engine]:
    """Its name leaves out the user, the password and the query, which may hold another."""
    if _STRAY_AT.search(location):
        raise ConfigError("--ledger may have one @, before the host. Write any other as %40.")
    try:
        from driftgate.ledger.postgres import Connection

        url = sql.make_url(location).set(drivername="postgresql+psycopg")
        url = url.set(query=_PATIENCE | dict(url.query))
        engine = sql.create_engine(url, pool_pre_ping=True, pool_size=2, hide_parameters=True)
    except (sql.exc.ArgumentError, ValueError):
        raise ConfigError("--ledger should look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE") from None
    except ImportError:
        raise ConfigError("a PostgreSQL ledger needs the postgres extra: pip install '.[postgres]'") from None
    sql.event.listen(engine, "do_connect", lambda _, __, args, options: Connection.connect(*args, **options))
    return str(sql.URL.create("postgresql", host=url.host, port=url.port, database=url.database)), engine


def _create_private(file: str) -> None:
    """A ledger may hold prompts. SQLite gives its -wal and -shm files the same mode."""
    with suppress(OSError):  # it exists, or SQLite will say what is wrong
        Path(os.path.realpath(file)).touch(0o600, exist_ok=False)


def _make_private(file: str) -> None:
    """Close our files to other users if they have SQLite's default mode. Any other is the operator's choice.

    So is a group other than ours, which may go on reading. This goes by path, because closing a descriptor of
    the file would release SQLite's locks on it.
    """
    for ending in ("", "-wal", "-shm"):
        path = Path(os.path.realpath(file) + ending)
        with suppress(OSError):
            found = path.lstat()
            if found.st_mode == stat.S_IFREG | 0o644 and found.st_uid == os.geteuid():
                path.chmod(0o600 if found.st_gid == os.getegid() else 0o640)


def _tune(connection: Any, _: object) -> None:
    """With a write-ahead log, this survives a killed process without waiting for the disk on each commit."""
    connection.execute("PRAGMA synchronous = NORMAL")
