"""A PostgreSQL server of the tests' own, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg

PASSWORD = "pg-secret-7Q"


def _program(name):
    found = shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None)
    assert found, "these tests need PostgreSQL's server programs"
    return found


class Postgres:
    def __init__(self, folder):
        self._folder = folder
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        (folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "-U", "driftgate", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "-N")

    def _run(self, name, *arguments):
        command = [_program(name), "-D", "data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self._run("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {self._port} -k ''", "start")

    def stop(self):
        """As in a crash."""
        self._run("pg_ctl", "-m", "immediate", "stop")

    def new_database(self):
        root, name = f"postgresql://driftgate:{PASSWORD}@127.0.0.1:{self._port}", f"t{uuid.uuid4().hex}"
        with psycopg.connect(f"{root}/postgres", autocommit=True) as db:
            db.execute(f"CREATE DATABASE {name}")
        return f"{root}/{name}"


@contextmanager
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()
