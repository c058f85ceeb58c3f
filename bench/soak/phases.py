"""The soak's course. The clients, and the faults of single requests, go on through every phase."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from bench.soak.clients import Client
from bench.soak.connection import Got
from bench.soak.findings import Check, Findings
from bench.soak.judge import reconcile
from bench.soak.proxy import SILENCE_SECONDS, Proxy, eventually, exported, send_signal, serving
from bench.soak.servers import Candidate, Reference
from driftgate.serve.processes.heartbeat import HUNG_SECONDS

CLIENTS = 24
OPEN_STREAMS = 16
SHARES = 8
"""The time is divided into this many, of which each phase gets one or two."""
EXIT_SECONDS = 30


class Soak:
    def __init__(self, seconds: float, seed: int, flags: list[str], folder: Path) -> None:
        self.findings = Findings()
        self._share = seconds / SHARES
        self._seed = seed
        self._folder = folder
        self._candidate = Candidate(self.findings)
        self._reference = Reference(self.findings, seed)
        self._flags = ["--candidate", self._candidate.url, "--reference", self._reference.url, *flags]

    async def run(self) -> None:
        await self._candidate.start()
        await self._reference.start()
        async with serving(self._folder, self._flags) as first:
            async with self._traffic(first, "first"):
                await asyncio.sleep(self._share)
                await self._break_reference()
                await self._fill_disk(first)
                await self._kill_candidate()
            await self._terminate(first, "sigterm")
        async with serving(self._folder, self._flags) as second:
            has_auditor = second.auditor() is not None
            async with self._traffic(second, "restarted"):
                await asyncio.sleep(self._share)
            await self._terminate(second, "sigterm2")
        logged = first.events("audit") + second.events("audit")
        reconcile(self.findings, self._candidate.orders, await exported(self._folder), logged)
        if has_auditor:  # after the sum, since the audits that are in flight are lost
            async with serving(self._folder, self._flags) as third, self._traffic(third, "auditor"):
                await self._break_auditor(third)
        self._candidate.stop()
        self._reference.stop()

    @asynccontextmanager
    async def _traffic(self, proxy: Proxy, name: str) -> AsyncIterator[None]:
        stop = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            for number in range(CLIENTS):
                group.create_task(self._client(proxy, f"{name}.{number}").run(stop))
            yield
            stop.set()

    def _client(self, proxy: Proxy, name: str) -> Client:
        return Client(name, self._seed, proxy.port, self._candidate)

    def _note(self, fault: str) -> None:
        self.findings.done["Phases"][fault] += 1

    async def _break_reference(self) -> None:
        for faults, shares in ((Reference.FAULTS, 1), (("silent",), 0.5)):
            self._reference.faults = faults
            await asyncio.sleep(self._share * shares)
        self._reference.faults = ("none",)
        self._note("reference_dead")
        await self._reference.die(self._share / 2)

    async def _fill_disk(self, proxy: Proxy) -> None:
        self._note("full_disk")
        with proxy.full_disk():
            await asyncio.sleep(self._share)
            noticed = await eventually(lambda: proxy.events("ledger unavailable"), 5)
        idle = not proxy.events("audit")
        self.findings.expect(Check.EXERCISED, noticed or idle, "the full disk", "the log does not mention it")

    async def _kill_candidate(self) -> None:
        for _ in range(3):
            self._note("candidate_dead")
            await self._candidate.die(min(0.3, self._share / 6))
            await asyncio.sleep(self._share / 2)

    async def _terminate(self, proxy: Proxy, name: str) -> None:
        """With streams open, and their audits stuck on the reference."""
        self._note("sigterm")
        self._reference.faults = ("silent",)
        self._candidate.release.clear()
        streams = [Got() for _ in range(OPEN_STREAMS)]
        async with asyncio.TaskGroup() as group:
            for number, got in enumerate(streams):
                group.create_task(self._client(proxy, f"{name}.{number}").held_stream(got))
            opened = await eventually(lambda: all(got.status for got in streams), SILENCE_SECONDS / 2)
            self.findings.expect(Check.EXERCISED, opened, name, "not every stream had its headers")
            if proxy.process.returncode is None:
                proxy.process.terminate()
            unready = await proxy.becomes(503, SILENCE_SECONDS / 2)
            self.findings.expect(Check.DRAINED, unready, name, "/readyz did not answer 503")
            await asyncio.sleep(0.5)
            self._candidate.release.set()
        await eventually(lambda: proxy.process.returncode is not None, EXIT_SECONDS)
        status = proxy.process.returncode
        self.findings.expect(Check.DRAINED, status == 0, name, f"the exit status is {status}")
        self._reference.faults = ("none",)

    async def _break_auditor(self, proxy: Proxy) -> None:
        await asyncio.sleep(self._share / 4)
        for number in (signal.SIGSTOP, signal.SIGCONT, signal.SIGKILL):
            pid = proxy.auditor()
            self.findings.expect(Check.EXERCISED, pid, number.name, "there is no dg-audit process")
            if pid:
                self._note(f"auditor_{number.name.lower()}")
                send_signal(pid, number)
            pause = self._share / (4 if number is signal.SIGCONT else 2)
            await asyncio.sleep(min(pause, HUNG_SECONDS / 2))
