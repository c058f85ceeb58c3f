"""Running a server on loopback until a block ends."""

import http.client
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from bench.relay import BenchError

HOST = "127.0.0.1"
ROOT = Path(__file__).parents[2]
_START_SECONDS = 60


def url(port: int) -> str:
    return f"http://{HOST}:{port}"


def module(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", f"bench.relay.{name}", *map(str, arguments)]


def free_ports(count: int) -> list[int]:
    probes = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


@contextmanager
def running(command: list[str], port: int, path: str = "/health") -> Iterator[int]:
    """Yield its process id once `path` answers 200. The caller's proxies and settings do not reach it."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith("DRIFTGATE_") or name.lower().endswith("_proxy"))
    }
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(port, path):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchError("a server did not start")
                time.sleep(0.05)
            yield process.pid
        except BenchError as error:
            log.seek(0)
            if tail := log.read()[-1500:].decode(errors="replace"):
                error.add_note(f"\nThe log of `{' '.join(command[:4])}` ends:\n{tail}")
            raise
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(port: int, path: str) -> bool:
    with closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
