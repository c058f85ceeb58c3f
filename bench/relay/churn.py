"""Whether memory, descriptors and tasks stay flat over many requests, some of them ill-behaved."""

import asyncio
import random

from bench.relay import audits, tree
from bench.relay.client import Client, get
from bench.relay.load import CONNECTIONS, connections
from bench.relay.relays import SAMPLED
from bench.relay.rig import Rig
from bench.relay.tables import Target, at_most, cell, show
from bench.relay.traffic import Chat

_WORDS = 100
_PLAIN, _STREAMED = Chat(16, words=_WORDS), Chat(16, gap_ms=0, words=_WORDS)
_ABORTED, _READ_SLOWLY = Chat(100, gap_ms=50, words=_WORDS), Chat(1000, gap_ms=0, words=_WORDS)
_MIX = {_PLAIN: 78.8, _STREAMED: 20, _ABORTED: 1, _READ_SLOWLY: 0.2}
_IDLE_SECONDS = 2.5
"""Long enough for idle connections to the mocks to be closed."""


async def run(rig: Rig) -> list[Target]:
    if SAMPLED not in rig.names:
        return []
    fifth, rng = rig.size(20_000, 1000), random.Random(0)
    rows = []
    async with rig.relay(SAMPLED) as relay:
        assert relay.admin
        for step in range(1, 6):
            await _send(relay.port, rng.choices(list(_MIX), list(_MIX.values()), k=fifth))
            await rig.settle(relay)
            await asyncio.sleep(_IDLE_SECONDS)
            used = *tree.megabytes(relay.pid), tree.descriptors(relay.pid).whole
            tasks = ((await get(relay.admin, "/verdict")).get("relay") or {}).get("tasks")
            rows.append((step * fifth, *used, tasks))
        outcomes = await audits.outcomes(relay, expected="client_left")
    show(
        f"Over {5 * fifth:,} requests",
        f"driftgate at 5%, at rest after each fifth. Prompts have {_WORDS} tokens. {_MIX[_STREAMED]}% of the "
        f"replies are short streams, {_MIX[_ABORTED]}% are streams that the client leaves, and "
        f"{_MIX[_READ_SLOWLY]}% are long ones that it reads late. Audits: {outcomes}.",
        ["Requests", "MB", "MB in `dg-relay`", "Descriptors", "Tasks"],
        ([cell(sent), cell(mb, 1), cell(part, 1), *map(cell, counts)] for sent, mb, part, *counts in rows),
    )
    second, last, sound = rows[1], rows[-1], audits.sound(outcomes)
    return [
        at_most(4, f"{what} after the last fifth, to the second", last[at] / max(second[at], 1), limit, sound)
        for what, at, limit in (("Memory", 1, 1.05), ("Descriptors", 3, 1.1), ("Tasks", 4, 1.1))
        if last[at] is not None
    ]


async def _send(port: int, chats: list[Chat]) -> None:
    turns = iter(chats)

    async def work(client: Client) -> None:
        for chat in turns:
            if chat is _ABORTED:
                await _abort(port)
                continue
            if chat is _READ_SLOWLY:
                client.transport.pause_reading()
                asyncio.get_running_loop().call_later(0.3, client.transport.resume_reading)
            await client.chat(chat)

    async with connections(port, CONNECTIONS) as clients:
        await asyncio.gather(*map(work, clients))


async def _abort(port: int) -> None:
    async with connections(port, 1) as (client,):
        reply = client.send(_ABORTED.request())
        while client.first_token is None and not reply.done():
            await asyncio.sleep(0.01)
        if reply.done():
            await reply
