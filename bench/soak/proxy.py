"""`driftgate serve` as a tree of processes, seen only through its ports, its log and its ledger."""

import asyncio
import json
import os
import resource
import signal
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp

SILENCE_SECONDS = 3
"""The proxy's `--candidate-timeout`."""

_DRIFTGATE = (sys.executable, "-m", "driftgate")
_FLAGS = f"""--listen 127.0.0.1:0 --admin 127.0.0.1:0 --mode log --log-format json --sample-rate 0.5
    --preflight off --candidate-logprobs raw --candidate-timeout {SILENCE_SECONDS} --reference-timeout 1
    --drain-seconds 20 --drain-audit-seconds 1""".split()
_START_SECONDS = 60


async def eventually(condition: Callable[[], object], seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(0.02)
    return bool(condition())


def _environment() -> dict[str, str]:
    """No setting comes from outside, and no bytecode is written, which a full disk would cut short."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("DRIFTGATE_")}
    return kept | {"PYTHONDONTWRITEBYTECODE": "1", "OPENBLAS_NUM_THREADS": "1"}


class Proxy:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process
        self._events: dict[str, list[dict[str, Any]]] = {}

    @property
    def port(self) -> int:
        return int(self.events("listening")[0]["url"].rpartition(":")[2])

    def events(self, name: str) -> list[dict[str, Any]]:
        return self._events.setdefault(name, [])

    async def read_log(self, copy: Path) -> None:
        """It comes through a pipe, so the full disk does not reach it."""
        assert self.process.stderr is not None
        with copy.open("ab", buffering=0) as file:
            async for line in self.process.stderr:
                file.write(line)
                with suppress(ValueError, LookupError, TypeError):
                    event = json.loads(line)
                    self.events(event["event"]).append(event)

    async def becomes(self, readiness: int, seconds: float) -> bool:
        """Whether `/readyz` gives that status in time."""
        url = self.events("listening")[0]["admin"] + "/readyz"
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(seconds), aiohttp.ClientSession() as session:
                while True:
                    async with session.get(url) as reply:
                        if reply.status == readiness:
                            return True
                    await asyncio.sleep(0.02)
        return False

    def tree(self) -> dict[int, str]:
        """The name of the process that was started, and of each of its descendants, by id."""
        children: dict[int, list[int]] = {}
        names = {}
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError, IndexError):
                name, _, rest = path.read_text(errors="replace").partition("(")[2].rpartition(")")
                names[pid := int(path.parent.name)] = name
                children.setdefault(int(rest.split()[1]), []).append(pid)
        found = [self.process.pid] if self.process.returncode is None else []
        for pid in found:
            found += children.get(pid, ())
        return {pid: names.get(pid, "") for pid in found}

    def auditor(self) -> int | None:
        return next((pid for pid, name in self.tree().items() if name == "dg-audit"), None)

    @contextmanager
    def full_disk(self) -> Iterator[None]:
        """Every write to a file fails."""
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        self._limit_files((0, usual[1]))
        try:
            yield
        finally:
            self._limit_files(usual)

    def _limit_files(self, limits: tuple[int, int]) -> None:
        for pid in self.tree():
            with suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)


def send_signal(pid: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


@asynccontextmanager
async def serving(folder: Path, flags: list[str]) -> AsyncIterator[Proxy]:
    """Ready, with its ledger in `folder`. What is left of it at the end is killed."""
    process = await asyncio.create_subprocess_exec(
        *_DRIFTGATE, "serve", *_FLAGS, *flags, cwd=folder, env=_environment(), stderr=asyncio.subprocess.PIPE
    )
    proxy, log = Proxy(process), folder / "serve.log"
    reading = asyncio.create_task(proxy.read_log(log))
    try:
        await eventually(lambda: proxy.events("listening") or reading.done(), _START_SECONDS)
        if not (proxy.events("listening") and await proxy.becomes(200, _START_SECONDS)):
            raise ChildProcessError(f"driftgate serve did not become ready:\n{log.read_text()[-2000:]}")
        yield proxy
    finally:
        for pid in proxy.tree():
            send_signal(pid, signal.SIGKILL)
        await asyncio.wait([reading], timeout=5)


async def exported(folder: Path) -> list[dict[str, Any]]:
    process = await asyncio.create_subprocess_exec(
        *_DRIFTGATE, "export", cwd=folder, env=_environment(), stdout=asyncio.subprocess.PIPE
    )
    lines, _ = await process.communicate()
    return [json.loads(line)["audit"] for line in lines.splitlines()]
