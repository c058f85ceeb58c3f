"""Penalties among a server's default settings: finding them out, and allowing for them.

A penalty makes a greedy decoder pass over its best token, but only one that has come before, and a presence
or frequency penalty only by a known amount. Any other disagreement is still a fault.
"""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass

from driftgate.evidence import Row, Served
from driftgate.wire.jsontext import Json

NO_PENALTIES: Json = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}

_LARGEST = 2.0
"""Engines refuse a presence or frequency penalty beyond this, in either direction."""


@dataclass(frozen=True, slots=True)
class Penalties:
    """Each is positive if it holds repeats back, and negative if it favours them."""

    presence: float = 0
    frequency: float = 0
    repetition: float = 0
    """Only its sign is used. It scales logits, whose size logprobs do not tell, so it has no bound."""
    count_prompt: bool = False
    """Whether presence and frequency count the prompt's tokens too. Repetition is always taken to."""

    @classmethod
    def of(cls, settings: Mapping[str, float]) -> "Penalties":
        return cls(
            settings["presence_penalty"], settings["frequency_penalty"], settings["repetition_penalty"] - 1
        )

    def __bool__(self) -> bool:
        return bool(self.presence or self.frequency or self.repetition)

    def allowed_for(self, served: Served, rows: Mapping[int, Row]) -> dict[int, Row]:
        """`rows`, with each token's lead over the served one cut by as much as the penalties could cut it.

        A request may switch a penalty off, so the best token is never made to look wrong.
        """
        prompt = set(served.prompt_ids)
        counts = Counter(served.prompt_ids if self.count_prompt else ())

        def most(token: int, sign: int) -> float:
            if sign * self.repetition > 0 and (token in prompt or counts[token]):
                return math.inf
            once, each = max(0, sign * self.presence), max(0, sign * self.frequency)
            return once + each * counts[token] if counts[token] else 0

        allowed = dict(rows)
        for at, token in enumerate(served.token_ids):
            if (own := rows.get(at, {}).get(token)) is not None:
                favoured = most(token, -1)
                allowed[at] = {
                    other: max(min(own, value), value - most(other, 1) - favoured)
                    for other, value in rows[at].items()
                }
            counts[token] += 1
        return allowed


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
