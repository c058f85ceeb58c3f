"""The mock candidate and reference, and the chosen relays in front of them."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from bench.relay import audits, relays, tree
from bench.relay.client import get
from bench.relay.load import CONNECTIONS, closed_loop
from bench.relay.processes import free_ports, module, running, url
from bench.relay.relays import ALL_SAMPLED, PROGRAM, Relay
from bench.relay.traffic import Chat

Size = TypeVar("Size")

_IDLE_SHARE = 0.02
_WARM_UP = Chat(16, words=100), Chat(20, gap_ms=2, words=100)


class Server(NamedTuple):
    pid: int
    port: int


@contextmanager
def mock() -> Iterator[Server]:
    (port,) = free_ports(1)
    with running(module("mock", port), port) as pid:
        yield Server(pid, port)


async def until_idle(relay: Relay, seconds: float, at_most: float) -> None:
    """Wait for a span of `seconds` in which it hardly runs."""
    for _ in range(round(at_most / seconds)):
        with suppress(OSError):  # a `dg-edit` ended, so the relay was not idle
            pids = tree.members(relay.pid)
            before = sum(map(tree.process_seconds, pids))
            await asyncio.sleep(seconds)
            if sum(map(tree.process_seconds, pids)) - before < seconds * _IDLE_SHARE:
                return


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
    async def relay(self, name: str, *flags: str, program: Sequence[str] = PROGRAM) -> AsyncIterator[Relay]:
        """A new one, warmed up."""
        with self._start(name, flags, program) as relay:
            await self._warm_up(relay)
            yield relay

    @asynccontextmanager
    async def all_relays(self) -> AsyncIterator[list[Relay]]:
        with ExitStack() as stack:
            started = [stack.enter_context(self._start(name, (), PROGRAM)) for name in self.names]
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
        """Like `audited`, but it asks only once the relay is idle, since asking costs the auditor CPU."""
        await until_idle(relay, 0.1, at_most=10)
        count = await self.audited(relay)
        await until_idle(relay, 0.1, at_most=2)
        return count

    def _start(
        self, name: str, flags: Sequence[str], program: Sequence[str]
    ) -> AbstractContextManager[Relay]:
        if name in relays.OTHERS:
            return relays.OTHERS[name](self.candidate.port)
        urls = url(self.candidate.port), url(self.reference.port)
        return relays.driftgate(name, *urls, [*self.flags, *flags], program)

    async def _warm_up(self, relay: Relay) -> None:
        few = relay.name == ALL_SAMPLED
        for chat in _WARM_UP:
            await closed_loop(relay.port, chat, 8 if few else 3 * CONNECTIONS)
        await self.settle(relay)
