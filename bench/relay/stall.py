"""What one huge audit does to other streams, and how an audit's time grows with its tokens.

Only requests of 4,096 bytes or more are sampled here, so the size of its prompt decides what is audited.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from bench.relay import BenchError, audits, tree
from bench.relay.client import Client, get
from bench.relay.load import connections
from bench.relay.receiver import receiver
from bench.relay.relays import RATES, UNSAMPLED, Relay
from bench.relay.rig import Rig
from bench.relay.tables import Target, at_most, cell, show
from bench.relay.traffic import STREAM, Chat

OTHERS = 16
_SMALL_PROMPT = 100
_OTHER = replace(STREAM, words=_SMALL_PROMPT)
_FLAGS = (
    *("--large-sample-rate", "1", "--reference-max-tokens", "200000"),
    *("--max-reply-mib", "512", "--queue-mib", "1024"),
)

Fetch = Callable[[Chat], Awaitable[None]]


class Stall(NamedTuple):
    seconds: float
    gap_ms: float
    direct_gap_ms: float
    healthz_ms: float


class Cost(NamedTuple):
    wall: float
    cpu: float


async def run(rig: Rig) -> list[Target]:
    if RATES.keys().isdisjoint(rig.names):
        return []
    tokens = rig.size(100_000, 20_000)
    stalls: dict[str, Stall] = {}
    costs: dict[str, tuple[Cost, Cost]] = {}
    async with rig.relay(UNSAMPLED, *_FLAGS) as relay, receiver(relay.port) as fetch:
        await _audit(rig, relay, fetch, Chat(tokens // 10, greedy=False))
        stalls["Nothing"] = await _beside(rig, relay, lambda: asyncio.sleep(rig.size(4, 1)))
        for kind, gap in (("not streamed", None), ("streamed", 0)):
            huge = Chat(tokens, gap, greedy=False)
            for fate, chat in (("only relayed", replace(huge, words=_SMALL_PROMPT)), ("audited", huge)):
                stalls[f"A reply, {kind}, {fate}"] = await _beside(
                    rig, relay, lambda chat=chat: _audit(rig, relay, fetch, chat)
                )
            tenth = replace(huge, tokens=tokens // 10)
            small = [await _audit(rig, relay, fetch, tenth) for _ in range(rig.size(3, 1))]
            costs[kind] = Cost(*map(median, zip(*small, strict=True))), await _audit(rig, relay, fetch, huge)
        outcomes = await audits.outcomes(relay)
    show(
        "Stalls",
        f"{OTHERS} unsampled streams, with events {STREAM.gap_ms} ms apart, run beside one reply of "
        f"{tokens:,} tokens that comes as fast as it is read. As many more go straight to the candidate, "
        f"and show what the machine itself adds. Audits: {outcomes}.",
        [
            "Beside them",
            "Seconds",
            "Longest gap beyond schedule, ms",
            "With no relay",
            "Slowest `/healthz`, ms",
        ],
        ([name, *(cell(value, 1) for value in stall)] for name, stall in stalls.items()),
    )
    show(
        "An audit's time by its length",
        "Seconds from the request to the audit's outcome, with no other load.",
        ["Reply", "Clock", f"{tokens // 10:,} tokens", f"{tokens:,} tokens", "Ratio"],
        (
            [kind.capitalize(), clock, cell(small, 2), cell(large, 2), cell(large / small, 1)]
            for kind, pair in costs.items()
            for clock, small, large in zip(("Wall", "CPU of the tree"), *pair, strict=True)
        ),
    )
    sound, targets = audits.sound(outcomes), []
    for kind, (small, large) in costs.items():
        gap_ms = stalls[f"A reply, {kind}, audited"].gap_ms
        targets += [
            at_most(3, f"Longest stall beside a {tokens:,}-token audit, {kind}, ms", gap_ms, 20, sound),
            at_most(3, f"Time for ten times the tokens, {kind}", large.wall / small.wall, 12, sound),
        ]
    return targets


async def _audit(rig: Rig, relay: Relay, fetch: Fetch, chat: Chat) -> Cost:
    """Nothing here reads /proc between the request and the outcome, as that would stall the timing."""
    pids = await asyncio.to_thread(tree.members, relay.pid)
    start, before = time.perf_counter(), sum(map(tree.process_seconds, pids))
    await fetch(chat)
    if await rig.audited(relay, poll_seconds=0.02) != (chat.words > _SMALL_PROMPT):
        raise BenchError("driftgate did not sample exactly the large requests")
    return Cost(time.perf_counter() - start, sum(map(tree.process_seconds, pids)) - before)


async def _beside(rig: Rig, relay: Relay, work: Callable[[], Awaitable[object]]) -> Stall:
    """The wait for a stream's first event counts as a gap too."""
    assert relay.admin
    assert STREAM.gap_ms
    over = asyncio.Event()
    probe_seconds: list[float] = []

    async def stream(at: int, client: Client) -> None:
        await asyncio.sleep(at * 0.013)
        while not over.is_set():
            await client.chat(_OTHER)

    async def probe(admin: int) -> None:
        """Each probe has its own connection, since the admin port closes one after its reply."""
        while not over.is_set():
            start = time.perf_counter()
            await get(admin, "/healthz")
            probe_seconds.append(time.perf_counter() - start)
            await asyncio.sleep(0.02)

    async def timed(clients: list[Client]) -> float:
        await asyncio.sleep(0.3)
        for client in clients:
            client.longest_wait = 0
        probe_seconds.clear()
        start = time.perf_counter()
        try:
            await work()
        finally:
            over.set()
        return time.perf_counter() - start

    async with (
        connections(relay.port, OTHERS) as others,
        connections(rig.candidate.port, OTHERS) as direct,
    ):
        streams = (stream(*each) for group in (others, direct) for each in enumerate(group))
        seconds, *_ = await asyncio.gather(timed([*others, *direct]), probe(relay.admin), *streams)
    gaps = (1000 * max(each.longest_wait for each in group) - STREAM.gap_ms for group in (others, direct))
    return Stall(seconds, *gaps, 1000 * max(probe_seconds))
