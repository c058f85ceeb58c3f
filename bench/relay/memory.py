"""Memory under many streams, and behind a reader that has stopped. One relay runs at a time, since
processes that share libraries lower each other's PSS."""

import asyncio

from bench.relay import audits, tree
from bench.relay.client import Client
from bench.relay.load import connections
from bench.relay.relays import ALL_SAMPLED, SAMPLED, UNSAMPLED, Relay
from bench.relay.rig import Rig, until_idle
from bench.relay.tables import Target, at_most, cell, show
from bench.relay.traffic import Chat

_RAMP_SECONDS = 2
_SLOW = Chat(20, gap_ms=200)
_ENDLESS = Chat(10**12, gap_ms=0)


async def many_streams(rig: Rig) -> list[Target]:
    count, rows, targets = rig.size(2000, 200), [], []
    for name in rig.names:
        async with rig.relay(name) as relay:
            idle = tree.megabytes(relay.pid)
            peak, together = await _peak(relay, count)
            await rig.settle(relay)
            outcomes = await audits.outcomes(relay)
        each = 1000 * (peak.whole - idle.whole) / count
        rows.append([relay.title, *map(cell, (together, idle.whole, *peak, each)), outcomes])
        if name in (UNSAMPLED, SAMPLED):
            what = f"MB with {together:,} concurrent streams, {relay.title}"
            target = at_most(4, what, peak.whole, 250, audits.sound(outcomes))
            targets.append(target._replace(met=target.met and together == count))
    show(
        f"Memory with {count:,} streams",
        f"The peak PSS of the process tree. Each stream has a 4 KB request, and {_SLOW.tokens} events, "
        f"{_SLOW.gap_ms} ms apart.",
        ["Relay", "Open at once", "Idle, MB", "Peak, MB", "MB in `dg-relay`", "KB per stream", "Audits"],
        rows,
    )
    return targets


async def _peak(relay: Relay, count: int) -> tuple[tree.Amount, int]:
    """Also the most streams that had begun and not ended at one time."""

    async def stream(at: int, client: Client) -> None:
        await asyncio.sleep(at * _RAMP_SECONDS / count)
        await client.chat(_SLOW)
        client.first_token = None

    samples, together = [], 0
    async with connections(relay.port, count) as clients:
        streams = asyncio.gather(*(stream(*each) for each in enumerate(clients)))
        while not streams.done():
            together = max(together, sum(client.first_token is not None for client in clients))
            samples.append(await asyncio.to_thread(tree.megabytes, relay.pid))
            await asyncio.wait([streams], timeout=0.25)
        await streams
    return max(samples, key=lambda each: each.whole), together


async def stopped_reader(rig: Rig) -> list[Target]:
    seconds, rows, targets = rig.size(2, 1), [], []
    for name in [name for name in (UNSAMPLED, ALL_SAMPLED) if name in rig.names]:
        async with rig.relay(name) as relay:
            sizes = [tree.megabytes(relay.pid).whole]
            async with connections(relay.port, 1) as (client,):
                reply = client.send(_ENDLESS.request())
                while client.first_token is None and not reply.done():
                    await asyncio.sleep(0.001)
                client.transport.pause_reading()
                await until_idle(relay, 0.5, at_most=10)
                sizes.append(tree.megabytes(relay.pid).whole)
                for _ in range(2):
                    await asyncio.sleep(seconds)
                    sizes.append(tree.megabytes(relay.pid).whole)
                if reply.done():
                    await reply
            await rig.settle(relay)
            outcomes = await audits.outcomes(relay, expected="client_left")
        rows.append([relay.title, *(cell(size, 1) for size in sizes), outcomes])
        what = f"MB gained in {2 * seconds} s behind a stopped reader, {relay.title}"
        targets.append(at_most(4, what, sizes[-1] - sizes[1], 2, audits.sound(outcomes)))
    if rows:
        show(
            "A reader that stops",
            "MB of PSS, while a client does not read an endless stream that comes as fast as it is taken. "
            "The buffers count as full when the relay goes idle, or after 10 s.",
            ["Relay", "Before", "Buffers full", f"{seconds} s later", f"{2 * seconds} s later", "Audits"],
            rows,
        )
    return targets
