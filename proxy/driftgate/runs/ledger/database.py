"""What differs between SQLite and PostgreSQL: connecting, locking, and which errors are transient."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError

from driftgate.core.config import ConfigError

_POSTGRES = ("postgresql://", "postgres://")
_TRANSIENT = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR")
_TIMEOUTS = {"connect_timeout": "3", "tcp_user_timeout": "10000", "keepalives_idle": "5"}
_KEYWORDS = re.compile(r"(^|\s)(host|dbname|password)\s*=")
"""libpq's `host=... password=...` form. Taken as a file name, it would put the password in messages."""
_STRAY_AT = re.compile(r"@.*@|\?\w+=.*@")
"""An unescaped @ in a password. The rest of the password would be taken as the host, and put in messages."""
_LEDGER_LOCK = int.from_bytes(b"driftgat")  # the 64-bit key of a PostgreSQL advisory lock


class LedgerError(Exception):
    """The ledger could not be read or written."""

    def __init__(self, message: str, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient
        """Whether a retry may succeed, as after a busy lock, a full disk or a lost connection."""


class Database:
    def __init__(self, location: str) -> None:
        self.path: Path | None = None  # None for PostgreSQL
        self._made_private = False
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
            sql.event.listen(self._engine, "connect", _relax_sync)

    @contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.begin() as db:
                yield db
        except DBAPIError as error:
            code = str(getattr(error.orig, "sqlite_errorname", ""))
            transient = code.startswith(_TRANSIENT) if self.path else isinstance(error, OperationalError)
            first_line = str(error.orig).partition("\n")[0]
            raise LedgerError(f"{self.name}: {first_line}", transient) from error

    @contextmanager
    def writing(self, exclusive: bool = False) -> Iterator[sql.Connection]:
        """A write transaction. `exclusive` ones run one at a time. In SQLite, every write is exclusive."""
        with self.reading() as db:
            if self.path:
                db.exec_driver_sql("BEGIN IMMEDIATE")
                if not self._made_private:
                    _make_private(self.name)
                    self._made_private = True
            else:  # a frozen proxy must not hold a run's lock, and so block the other proxies
                db.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '4s'")
                db.exec_driver_sql("SET LOCAL lock_timeout = '6s'")
                if exclusive:
                    db.execute(sql.select(sql.func.pg_advisory_xact_lock(_LEDGER_LOCK)))
            yield db

    def close(self) -> None:
        self._engine.dispose()


def _postgres(location: str) -> tuple[str, sql.Engine]:
    """A name that is safe to show, and the engine. The name omits the URL's user, password and query."""
    if _STRAY_AT.search(location):
        raise ConfigError("--ledger may have one @, before the host. Write any other as %40.")
    try:
        from driftgate.runs.ledger.postgres import Connection

        url = sql.make_url(location).set(drivername="postgresql+psycopg")
        url = url.set(query=_TIMEOUTS | dict(url.query))
        engine = sql.create_engine(url, pool_pre_ping=True, pool_size=2, hide_parameters=True)
    except (ArgumentError, ValueError):
        raise ConfigError("--ledger should look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE") from None
    except ImportError:
        raise ConfigError("a PostgreSQL ledger needs the postgres extra: pip install '.[postgres]'") from None
    sql.event.listen(engine, "do_connect", lambda _, __, args, options: Connection.connect(*args, **options))
    return str(sql.URL.create("postgresql", host=url.host, port=url.port, database=url.database)), engine


def _create_private(file: str) -> None:
    """Create the file for its owner only, as it may hold prompts. The -wal and -shm files copy its mode."""
    with suppress(OSError):  # it exists, or SQLite will say what is wrong
        Path(os.path.realpath(file)).touch(0o600, exist_ok=False)


def _make_private(file: str) -> None:
    """Stop other users from reading ledger files that we own and that still have SQLite's default mode.

    Any other mode is the operator's choice. So is a group other than ours, which keeps its read access.
    The files are not opened, because closing a file descriptor would release SQLite's locks on that file.
    """
    for ending in ("", "-wal", "-shm"):
        path = Path(os.path.realpath(file) + ending)
        with suppress(OSError):
            found = path.lstat()
            if found.st_mode == stat.S_IFREG | 0o644 and found.st_uid == os.geteuid():
                path.chmod(0o600 if found.st_gid == os.getegid() else 0o640)


def _relax_sync(connection: Any, _: object) -> None:
    """Do not wait for the disk on each commit. With a write-ahead log, commits still survive a kill."""
    connection.execute("PRAGMA synchronous = NORMAL")
