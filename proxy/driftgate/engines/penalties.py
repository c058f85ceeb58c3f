"""Finding out, by trial, which penalties are among a server's default settings."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator

from driftgate.core.apis.asked import NO_PENALTIES
from driftgate.core.evidence import Served
from driftgate.core.evidence.penalties import Penalties
from driftgate.core.wire.jsontext import Json
from driftgate.engines.base import Engine
from driftgate.engines.capabilities import Scorer
from driftgate.engines.dialect import OBSERVED_TOP_K
from driftgate.engines.logprob_kind import NOISE_NATS
from driftgate.engines.rows import LOGIT

_TRIAL_TOKENS = 96
_LARGEST = 2.0
"""Engines refuse a presence or frequency penalty beyond this, in either direction."""


async def penalties_by_trial(engine: Engine, scorer: Scorer, model: str | None) -> Penalties:
    """Find the default penalties. `scorer` is the same server, used if its replies' logprobs are not raw."""
    await engine.learn_logprob_kind(model)
    kind = engine.logprob_kind
    raw = kind.mode == "raw" and not (kind.assumed or kind.after_penalties)
    length = min(_TRIAL_TOKENS, (engine.identity.context or 2 * _TRIAL_TOKENS) // 2)

    async def greedy(settings: Json) -> Served:
        settings = {"temperature": 0, "max_tokens": length, "ignore_eos": True} | settings
        reply = await engine.trial_reply(model, settings)
        if raw:
            return reply
        ids = reply.true_ids or reply.token_ids
        scoring = await scorer.score(model, reply.prompt_ids, ids, OBSERVED_TOP_K)
        return Served(0, reply.prompt_ids, ids, scoring.rows)

    with engine.connection.reading("a trial of its default penalties"):
        return await _measure(greedy, LOGIT if raw else NOISE_NATS)


async def _measure(greedy: Callable[[Json], Awaitable[Served]], noise: float) -> Penalties:
    """Estimate each penalty from a greedy reply in which it has its default and the others are off.

    `greedy` gives a reply under the given settings, with raw rows that are right to within `noise` nats.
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
    """For each alternative: its lead over the picked token, and how often each of the two came before."""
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
