"""Memory while many long replies are sampled at once, against the same load unsampled."""

import asyncio
from contextlib import suppress

from bench.relay import audits, tree
from bench.relay.load import connections
from bench.relay.relays import ALL_SAMPLED, UNSAMPLED
from bench.relay.rig import Rig
from bench.relay.tables import Target, at_most, cell, show
from bench.relay.traffic import Chat

FEW, MANY = 8, 32
_BYTES_PER_TOKEN = 690
"""Of an unstreamed reply with five logprobs."""
_QUEUES, _REPLIES = 4, 12
"""The bound in docs/reference/relay.md, as multiples of --queue-mib and of the largest reply."""


async def run(rig: Rig) -> list[Target]:
    if ALL_SAMPLED not in rig.names:
        return []
    tokens, queue_mib = rig.size((40_000, 32), (10_000, 8))
    bound = (_QUEUES * queue_mib * 2**20 + _REPLIES * tokens * _BYTES_PER_TOKEN) / 1e6
    flags = "--queue-mib", str(queue_mib)
    rows, targets = [], []
    for kind, gap in (("not streamed", None), ("streamed", 0)):
        chat = Chat(tokens, gap, greedy=False)
        unsampled, _ = await _peak(rig, UNSAMPLED, flags, chat, MANY)
        for mode in ("log", "block"):
            few, outcomes_of_few = await _peak(rig, ALL_SAMPLED, (*flags, "--mode", mode), chat, FEW)
            many, outcomes = await _peak(rig, ALL_SAMPLED, (*flags, "--mode", mode), chat, MANY)
            ratios = cell(many / unsampled, 1), cell(many / few, 2)
            rows.append([kind.capitalize(), mode, *map(cell, (unsampled, few, many)), *ratios, outcomes])
            what, sound = f"{kind}, {mode} mode", audits.sound(outcomes_of_few, outcomes)
            targets += [
                at_most(4, f"MB added by {MANY} long replies, {what}", many - unsampled, round(bound), sound),
                at_most(4, f"Memory with {MANY} long replies, to {FEW}, {what}", many / few, 1.25, sound),
            ]
    show(
        "Memory with long replies",
        f"The peak PSS of the process tree in MB, until the last audit ends, with `--queue-mib {queue_mib}`. "
        f"Replies of {tokens:,} tokens are asked for all at once, and come as fast as they are read.",
        [
            *("Replies", "Mode", f"{MANY} unsampled", f"{FEW} sampled", f"{MANY} sampled"),
            *("To unsampled", f"{MANY} to {FEW}", f"Audits of the {MANY}, and of the warm-up"),
        ],
        rows,
    )
    return targets


async def _peak(rig: Rig, name: str, flags: tuple[str, ...], chat: Chat, count: int) -> tuple[float, str]:
    """Of a new relay. Also how its audits came out."""
    async with rig.relay(name, *flags) as relay, connections(relay.port, count) as clients:

        async def load() -> None:
            await asyncio.gather(*(client.chat(chat) for client in clients))
            await rig.settle(relay)

        peak, loading = 0.0, asyncio.create_task(load())
        while not loading.done():
            with suppress(OSError):  # a `dg-edit` ended while the tree was being read
                peak = max(peak, (await asyncio.to_thread(tree.megabytes, relay.pid)).whole)
            await asyncio.wait([loading], timeout=0.03)
        await loading
        return peak, await audits.outcomes(relay, expected=("queue_full", "too_long"))
