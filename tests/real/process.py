"""What the engines have in common: installing them once, and running one until a block ends."""

import contextlib
import fcntl
import http.client
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

HOST = "127.0.0.1"
SERVED_NAME = "smol"
CONTEXT_TOKENS = 2048

Command = Sequence[str | Path]


class EngineError(RuntimeError):
    """An engine could not be installed or started."""


def engines_folder() -> Path:
    if chosen := os.environ.get("DRIFTGATE_TEST_ENGINES"):
        return Path(chosen).expanduser().resolve()
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "driftgate", "engines").resolve()


def installed(name: str, install: Callable[[Path], None]) -> Path:
    """Return the folder `name`, calling `install` to create it unless an earlier call ran to its end.

    Environments record their own location, so they cannot be built aside and renamed. A marker
    written last tells a finished folder from the remains of an interrupted install.
    """
    root = engines_folder()
    root.mkdir(parents=True, exist_ok=True)
    folder = root / name
    marker = folder / ".finished"
    with (root / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            if folder.exists():
                shutil.rmtree(folder)
            install(folder)
            marker.touch()
    return folder


def conda_program(package: str, version: str, name: str) -> Path:
    """A program of conda-forge's CPU build of `package`."""

    def install(prefix: Path) -> None:
        conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
        if conda is None:
            raise EngineError(
                f"{package} is installed from conda-forge: put micromamba, mamba or conda on PATH."
            )
        channel = ["--override-channels", "--channel", "conda-forge"]
        run([conda, "create", "--yes", "--prefix", prefix, *channel, f"{package}={version}=cpu*"])

    return installed(f"{package}-{version}", install) / "bin" / name


def run(command: Command, env: Mapping[str, str] | None = None) -> None:
    """Run one step of an install, showing its output only if it fails."""
    step = subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if step.returncode:
        words = shlex.join(map(str, command))
        raise EngineError(f"`{words}` exited with status {step.returncode}:\n{_tail(step.stdout)}")


@contextlib.contextmanager
def serve(
    name: str,
    command: Command,
    *,
    timeout: float,
    env: Mapping[str, str] | None = None,
    warm_up: Callable[[str], None] | None = None,
    address_variable: str | None = None,
    health: str = "/health",
) -> Iterator[str]:
    """Run `command` on a free loopback port and yield its URL once it is ready for requests.

    The address is given as flags or, for a server that has none, in the variable `address_variable`.
    """
    port = _free_port()
    url = f"http://{HOST}:{port}"
    flags = [] if address_variable else ["--host", HOST, "--port", str(port)]
    descriptor, log = tempfile.mkstemp(prefix=f"driftgate-{name}-{port}-", suffix=".log")
    with os.fdopen(descriptor, "wb") as output:
        server = subprocess.Popen(
            [*command, *flags],
            env={**env, address_variable: url} if address_variable else env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        try:
            _wait_until_healthy(server, url, health, timeout)
            if warm_up:
                warm_up(url)
        except (EngineError, OSError, http.client.HTTPException) as error:
            tail = _tail(Path(log).read_bytes())
            raise EngineError(f"{name} did not start: {error}\nThe end of {log}:\n{tail}") from None
        yield url
    finally:
        _stop(server)


def request(url: str, path: str, body: object = None, *, timeout: float) -> None:
    """GET `path`, or POST `body` to it, and require status 200. Proxy variables do not apply."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=timeout)) as connection:
        if body is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer = response.read()
    if response.status != 200:
        raise EngineError(f"{path} answered {response.status}: {_tail(answer)}")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def _wait_until_healthy(server: subprocess.Popen[bytes], url: str, path: str, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while server.poll() is None:
        try:
            return request(url, path, timeout=5)
        except (EngineError, OSError, http.client.HTTPException) as error:
            if time.monotonic() > deadline:
                raise EngineError(f"it was not healthy after {timeout:g} s ({error})") from None
        time.sleep(0.2)
    raise EngineError(f"it exited with status {server.returncode}")


def _stop(server: subprocess.Popen[bytes]) -> None:
    """Ask the server to end, then kill what is left of its process group, such as vLLM's workers."""
    try:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(timeout=15)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _tail(output: bytes, lines: int = 60) -> str:
    return "\n".join(output.decode(errors="replace").splitlines()[-lines:])
