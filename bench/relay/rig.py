"""The mock candidate and reference, and the chosen relays in front of them."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from bench.relay import audits, relays, tree
from bench.relay.client import get
from bench.relay.load import CONNECTIONS, closed_loop
from bench.relay.processes import free_ports, module, running, url
from bench.relay.relays import ALL_SAMPLED, Relay
from bench.relay.traffic import SHORT, Chat

Size = TypeVar("Size")

_IDLE_SHARE = 0.05


class Server(NamedTuple):
    pid: int
    port: int


@contextmanager
def mock() -> Iterator[Server]:
    (port,) = free_ports(1)
    with running(module("mock", port), port) as pid:
        yield Server(pid, port)


@dataclass(frozen=True)
class Rig:
    candidate: Server
    reference: Server
    names: Sequence[str]
    quick: bool
    flags: Sequence[str]
    """For every driftgate."""

    def size(self, full: Size, quick: Size) -> Size:
        return quick if self.quick else full

    @asynccontextmanager
    async def relay(self, name: str, *flags: str) -> AsyncIterator[Relay]:
        """A new one, warmed up."""
        with self._start(name, flags) as relay:
            await self._warm_up(relay)
            yield relay

    @asynccontextmanager
    async def all_relays(self) -> AsyncIterator[list[Relay]]:
        with ExitStack() as stack:
            started = [stack.enter_context(self._start(name, ())) for name in self.names]
            for relay in started:
                await self._warm_up(relay)
            yield started

    async def audited(self, relay: Relay, poll_seconds: float = 0.1) -> int:
        """Wait for the audits of the load that just ended, and return their number."""
        count = (await get(self.candidate.port, "/sampled"))["count"]
        if count:
            relay.sampled += count
            await audits.finished(relay, poll_seconds)
        return count

    async def settle(self, relay: Relay) -> int:
        """Like `audited`, and then wait for what follows them, such as the ledger's writes."""
        count = await self.audited(relay)
        for _ in range(20):
            before = tree.cpu_seconds(relay.pid)
            await asyncio.sleep(0.1)
            if tree.cpu_seconds(relay.pid).since(before).whole < 0.1 * _IDLE_SHARE:
                break
        return count

    def _start(self, name: str, flags: Sequence[str]) -> AbstractContextManager[Relay]:
        if name in relays.OTHERS:
            return relays.OTHERS[name](self.candidate.port)
        urls = url(self.candidate.port), url(self.reference.port)
        return relays.driftgate(name, *urls, [*self.flags, *flags])

    async def _warm_up(self, relay: Relay) -> None:
        few = relay.name == ALL_SAMPLED
        for chat in (SHORT, Chat(20, gap_ms=2)):
            await closed_loop(relay.port, chat, 8 if few else 3 * CONNECTIONS)
        await self.settle(relay)
