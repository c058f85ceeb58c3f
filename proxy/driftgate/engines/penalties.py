"""Finding out, by trial, which penalties are among a server's default settings."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator

from driftgate.evidence import Served
from driftgate.evidence.penalties import Penalties
from driftgate.wire.jsontext import Json

NO_PENALTIES: Json = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}

_LARGEST = 2.0
"""Engines refuse a presence or frequency penalty beyond this, in either direction."""


async def measure_penalties(greedy: Callable[[Json], Awaitable[Served]], noise: float) -> Penalties:
    """Watch a server decode with each penalty in turn left to its default.

    `greedy` gives a reply under those settings, with raw rows that are right to within `noise` nats.
    """
    if not any(lead > noise for lead, _, _ in _rivals(await greedy({}))):
        return Penalties()

    async def with_only(name: str) -> Served:
        return await greedy({other: value for other, value in NO_PENALTIES.items() if other != name})

    presence = _size(await with_only("presence_penalty"), noise, lambda count: min(count, 1))
    frequency = _size(await with_only("frequency_penalty"), noise, lambda count: count)
    rivals = _rivals(await with_only("repetition_penalty"), count_prompt=True)
    signs = (bool(theirs) - bool(own) for lead, own, theirs in rivals if lead > noise)
    return Penalties(presence, frequency, repetition=sum(signs))


def _rivals(reply: Served, count_prompt: bool = False) -> Iterator[tuple[float, int, int]]:
    """For each listed token: its lead over the picked one, and how often that one and it came before."""
    counts = Counter(reply.prompt_ids if count_prompt else ())
    for token, row in zip(reply.token_ids, reply.rows, strict=False):
        if token in row:
            yield from ((value - row[token], counts[token], counts[other]) for other, value in row.items())
        counts[token] += 1


def _size(reply: Served, noise: float, weight: Callable[[int], int]) -> float:
    """The largest penalty that fits every pick, or 0 if the picks need none."""
    least, most = -_LARGEST, _LARGEST
    for lead, own, theirs in _rivals(reply):
        if (extra := weight(theirs) - weight(own)) > 0:
            least = max(least, (lead - noise) / extra)
        elif extra < 0:
            most = min(most, (lead - noise) / extra)
    if least <= 0 <= most:
        return 0
    return max(least, most) if least > 0 else min(least, most)
