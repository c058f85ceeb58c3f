"""CPU time per request and per streamed event."""

from dataclasses import dataclass, field
from statistics import median

from bench.relay import audits, tree
from bench.relay.load import CONNECTIONS, closed_loop
from bench.relay.relays import ALL_SAMPLED, BARE, ROUTER, SAMPLED, UNSAMPLED, Relay
from bench.relay.rig import Rig
from bench.relay.tables import Target, at_most, cell, show
from bench.relay.traffic import AGENT, SHORT, STREAM, Chat


@dataclass
class Rounds:
    micros: list[tree.Amount] = field(default_factory=list)
    megabytes: list[float] = field(default_factory=list)
    requests: int = 0
    sampled: int = 0

    @property
    def whole(self) -> float:
        return median(each.whole for each in self.micros)

    @property
    def relay(self) -> float | None:
        shares = [each.relay for each in self.micros if each.relay is not None]
        return median(shares) if shares else None


async def run(rig: Rig) -> list[Target]:
    rounds = rig.size(5, 1)
    requests, agents, events = ({name: Rounds() for name in rig.names} for _ in range(3))
    agents.pop(ALL_SAMPLED, None)
    async with rig.all_relays() as relays:
        for turn in range(rounds):
            for relay in relays[::-1] if turn % 2 else relays:
                short, streams = _counts(rig, relay.name)
                await _measure(rig, relay, SHORT, short, requests[relay.name])
                await _measure(rig, relay, STREAM, streams, events[relay.name])
                if relay.name in agents:
                    await _measure(rig, relay, AGENT, rig.size(320, 128), agents[relay.name])
        outcomes = {relay.name: await audits.outcomes(relay) for relay in relays}
    method = (
        f"The median of {rounds} interleaved rounds on {CONNECTIONS} connections. CPU is that of the whole "
        "process tree, until its last audit is recorded. Memory is its PSS as the load ends. The outcomes "
        "are those of all three tables and the warm-up."
    )
    short = f"4 KB chat requests, with replies of {SHORT.tokens} tokens, not streamed."
    _show("request", f"{short} {method}", relays, requests, outcomes)
    large = f"The same with 500 KB requests, of {AGENT.words:,} tokens."
    _show("agent's request", large, [each for each in relays if each.name in agents], agents, outcomes)
    streams = f"4 KB chat requests, with streams of {STREAM.tokens} events, {STREAM.gap_ms} ms apart."
    _show(
        "streamed event", f"{streams} The request's own cost is spread over them.", relays, events, outcomes
    )
    compared = [
        ("CPU per request of 4 KB, unsampled, to vllm-router's", requests, UNSAMPLED, ROUTER, 0.9),
        ("CPU per request of 500 KB, unsampled, to vllm-router's", agents, UNSAMPLED, ROUTER, 0.9),
        ("CPU per event, unsampled, to bare aiohttp's", events, UNSAMPLED, BARE, 0.6),
        ("CPU per request at 5%, to vllm-router's", requests, SAMPLED, ROUTER, 2.5),
        ("CPU per event at 5%, to unsampled", events, SAMPLED, UNSAMPLED, 1.2),
    ]
    return [
        at_most(1, what, results[ours].whole / results[theirs].whole, limit, audits.sound(outcomes[ours]))
        for what, results, ours, theirs, limit in compared
        if {ours, theirs} <= results.keys()
    ]


def _counts(rig: Rig, name: str) -> tuple[int, int]:
    """Short requests and streams in a round. At 5% there are more streams, to even out the draw."""
    short = {ALL_SAMPLED: 64}.get(name, 5000)
    streams = {SAMPLED: 12, ALL_SAMPLED: 1}.get(name, 3)
    return rig.size((short, streams * CONNECTIONS), (short // 4, max(1, streams // 4) * CONNECTIONS))


async def _measure(rig: Rig, relay: Relay, chat: Chat, count: int, rounds: Rounds) -> None:
    before = tree.cpu_seconds(relay.pid)
    await closed_loop(relay.port, chat, count)
    rounds.megabytes.append(tree.megabytes(relay.pid).whole)
    rounds.sampled += await rig.settle(relay)
    rounds.requests += count
    units = count * (chat.tokens if chat.events else 1)
    rounds.micros.append(tree.cpu_seconds(relay.pid).since(before).times(1e6 / units))


def _show(
    unit: str, method: str, relays: list[Relay], results: dict[str, Rounds], outcomes: dict[str, str]
) -> None:
    def row(relay: Relay) -> list[str]:
        own = results[relay.name]
        spread = sorted(each.whole for each in own.micros)
        share = f"{own.sampled / own.requests:.1%} of {own.requests:,}"
        return [
            relay.title,
            cell(own.whole, 1),
            f"{spread[0]:,.1f} to {spread[-1]:,.1f}",
            cell(own.relay, 1),
            *(cell(own.whole / results[name].whole, 2) if name in results else "" for name in (ROUTER, BARE)),
            cell(median(own.megabytes)),
            share if relay.admin else "",
            outcomes[relay.name],
        ]

    heads = ["Relay", "µs", "Range", "µs in `dg-relay`", "To vllm-router", "To bare aiohttp", "MB"]
    show(f"CPU per {unit}", method, [*heads, "Sampled", "Audits"], map(row, relays))
