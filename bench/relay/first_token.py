"""Time added before the first token, at half of saturation.

Saturation is the rate of streams at which the CPU would run out: either one single-threaded process fills
its core, or the relay, the mocks and the load generator together fill the machine. It comes from the CPU
that each uses per stream. Driving a relay until it falls behind would say less, since late events merge into
fewer reads and writes, and it then seems to cope.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from statistics import quantiles
from typing import NamedTuple

from bench.relay import audits, tree
from bench.relay.load import arrivals, open_loop
from bench.relay.relays import ALL_SAMPLED, ROUTER, SAMPLED, Relay
from bench.relay.rig import Rig, mock
from bench.relay.tables import Target, at_most, cell, show
from bench.relay.traffic import STREAM

_TRIAL_RATE = 64


class Saturation(NamedTuple):
    per_second: float
    limit: str


async def run(rig: Rig) -> list[Target]:
    rounds, seconds = rig.size((4, 8), (1, 2))
    async with rig.all_relays() as relays, _out_of_the_way(rig) as more:
        relays += more
        judged = [each for each in relays if each.name in (ROUTER, SAMPLED)] or relays[:1]
        saturation = min([await _saturation(rig, each) for each in judged])
        rate = saturation.per_second / 2
        direct: list[float] = []
        waits: dict[str, list[float]] = {relay.name: [] for relay in relays}
        for turn in range(rounds):
            direct += await _steady(rig.candidate.port, rate, seconds, turn)
            for relay in relays[::-1] if turn % 2 else relays:
                if relay.name != ALL_SAMPLED or not turn:  # its audits outlast the load
                    waits[relay.name] += await _steady(relay.port, rate, seconds, turn)
                    await rig.settle(relay)
        outcomes = {relay.name: await audits.outcomes(relay) for relay in relays}
    base = _percentiles(direct)
    added = {
        name: [own - floor for own, floor in zip(_percentiles(each), base, strict=True)]
        for name, each in waits.items()
    }

    def row(title: str, times: list[float], more: list[float] | list[None], audited: str) -> list[str]:
        return [title, cell(len(times)), *(cell(ms, 2) for ms in (*_percentiles(times), *more)), audited]

    show(
        "Time to first token",
        f"Every row gets the same seeded Poisson arrivals of {rate:.0f} streams a second, each of "
        f"{STREAM.tokens} events, {STREAM.gap_ms} ms apart. That is half of saturation: the rate at which, "
        f"going by the CPU used per stream, {saturation.limit}. Each round's first second is left out.",
        ["Relay", "Streams", "p50, ms", "p99, ms", "Added at p50", "Added at p99", "Audits"],
        [row("No relay", direct, [None, None], "")]
        + [row(each.title, waits[each.name], added[each.name], outcomes[each.name]) for each in relays],
    )
    if not {ROUTER, SAMPLED} <= added.keys():
        return []
    what = "Added time to first token at p99 and 5%, to vllm-router's"
    ours, theirs = added[SAMPLED][1], added[ROUTER][1]
    if theirs <= 0:
        return [Target(2, what, "none: noise hid what vllm-router adds", "2", met=False)]
    return [at_most(2, what, ours / theirs, 2, audits.sound(outcomes[SAMPLED]))]


@asynccontextmanager
async def _out_of_the_way(rig: Rig) -> AsyncIterator[list[Relay]]:
    """A second driftgate at 5%, whose auditor and mock reference give way to every other process.

    It tells how much of the added time comes from sharing the cores with those two. No target uses it.
    """
    if SAMPLED not in rig.names:
        yield []
        return
    with mock() as reference:
        async with replace(rig, reference=reference).relay(SAMPLED) as relay:
            tree.run_last(reference.pid)
            tree.run_last(tree.auditor(relay.pid))
            relay.name = f"{relay.title}, with its auditor and reference giving way"
            yield [relay]


async def _offer(port: int, rate: float, seconds: float, seed: int) -> list[float]:
    return await open_loop(port, STREAM, arrivals(rate, seconds, seed), spare=round(1.5 * rate))


async def _steady(port: int, rate: float, seconds: float, seed: int) -> list[float]:
    """A stream lasts a second, so those of the first second meet less than the full load."""
    return (await _offer(port, rate, seconds, seed))[round(rate) :]


def _percentiles(seconds: list[float]) -> tuple[float, float]:
    cuts = quantiles(seconds, n=100, method="inclusive")
    return 1000 * cuts[49], 1000 * cuts[98]


async def _saturation(rig: Rig, relay: Relay) -> Saturation:
    """A stream costs less under more load, so the estimate is made again at half of the first."""
    rough = await _estimate(rig, relay, _TRIAL_RATE, 1.5)
    return rough if rig.quick else await _estimate(rig, relay, rough.per_second / 2, 4)


async def _estimate(rig: Rig, relay: Relay, rate: float, seconds: float) -> Saturation:
    own = dict.fromkeys(tree.members(relay.pid), f"a process of {relay.title}")
    names = own | {
        os.getpid(): "the load generator",
        rig.candidate.pid: "the mock candidate",
        rig.reference.pid: "the mock reference",
    }
    before = {pid: tree.process_seconds(pid) for pid in names}
    streams = len(await _offer(relay.port, rate, seconds, seed=100))
    await rig.settle(relay)
    cost = {pid: (tree.process_seconds(pid) - before[pid]) / streams for pid in names}
    cores, total = len(os.sched_getaffinity(0)), sum(cost.values())
    together = (
        f"{relay.title}, the mocks and the load generator would fill the {cores} cores that they share "
        f"(the relay's part is {sum(map(cost.__getitem__, own)) / total:.0%})"
    )
    alone = [pid for pid in names if cost[pid] and not (relay.name == ROUTER and pid in own)]
    return min(
        Saturation(cores / total, together),
        *(Saturation(1 / cost[pid], f"{names[pid]} would fill its core") for pid in alone),
    )
