"""Asking the reference for single positions of a reply, by having it generate one token after each prefix."""

import asyncio
import random
from collections.abc import Iterable, Mapping, Sequence

from driftgate.audit.calls.session import Session
from driftgate.core.evidence import Reason, Row, Served, Unauditable
from driftgate.engines import SaltedCache
from driftgate.engines.call_size import SHORT_TOKENS
from driftgate.engines.capabilities import Probe

_BATCH = 8
"""Probes in flight at once. Each holds a copy of the prompt, so this bounds an audit's memory."""

_MAX_MISSES = 2
_NO_CACHE = (
    "the reference does not reuse its cache, so each probe of a long prompt would cost a whole prefill. "
    "Turn its prefix caching on, or give --reference-cache cold with --reference-max-tokens"
)


def spread(positions: Sequence[int], count: int, rng: random.Random) -> list[int]:
    """One position at random from each of `count` equal stretches, so that no part of a reply is missed."""
    total = len(positions)
    if total <= count:
        return list(positions)
    return [positions[rng.randrange(at * total // count, (at + 1) * total // count)] for at in range(count)]


async def cold(
    session: Session, served: Served, positions: Iterable[int], screen: Mapping[int, Row]
) -> dict[int, Row]:
    """Probe each position with a cold cache, at a whole prefill each. Also asks for `screen`'s tokens."""
    rows = {}
    for at in sorted(set(positions)):
        async with session.probing(None) as probe:
            rows[at] = await _ask(probe, served, at, screen.get(at, {}))
    return rows


async def in_series(session: Session, served: Served, positions: Iterable[int], salt: str) -> dict[int, Row]:
    """Probe the positions under one `salt`, so that they share a cache. Rows are in the order probed.

    For a long prompt on a `SaltedCache` engine, the last position goes first and fills the cache, and the
    others follow in batches. Other caches can only be extended, so positions go one at a time, in rising
    order.
    """
    long, cache = session.is_long(served), session.server.cache
    batched = long and isinstance(session.engine, SaltedCache)
    first, *rest = sorted(set(positions), reverse=batched)
    if long and cache.missing:
        raise Unauditable(Reason.TOO_LONG, _NO_CACHE)
    async with session.probing(salt) as probe:
        async with session.server.prefixes.prefilling(salt, served.prompt_ids if batched else []):
            rows = {first: await _ask(probe, served, first)}
        misses = 0
        while long and rest:  # one at a time, until the cache has been seen to work
            at, cached_before = rest.pop(0), session.cost.cached_tokens
            rows[at] = await _ask(probe, served, at)
            shared = served.prompt_tokens + min(first, at)
            if shared < SHORT_TOKENS / 2 or session.cost.cached_tokens - cached_before >= shared / 2:
                break
            if (misses := misses + 1) == _MAX_MISSES:
                cache.found_missing()
                raise Unauditable(Reason.TOO_LONG, _NO_CACHE)
        size = _BATCH if batched else 1
        for start in range(0, len(rest), size):
            batch = rest[start : start + size]
            answers = await asyncio.gather(*(_ask(probe, served, at) for at in batch), return_exceptions=True)
            for at, answer in zip(batch, answers, strict=True):
                if isinstance(answer, BaseException):
                    raise answer
                rows[at] = answer
    return rows


async def _ask(probe: Probe, served: Served, at: int, also: Iterable[int] = ()) -> Row:
    prefix = served.prompt_ids + served.token_ids[:at]
    return await probe(prefix, served.token_ids[at], [*also, *served.rows[at]])
