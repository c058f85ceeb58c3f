"""Tests that driftgate's own calls miss the prefix cache.

A count of 0 cached tokens proves that only if the server has also been seen to report a hit.
"""

import random

from driftgate.audit.doctor.fixes import restart_with
from driftgate.audit.doctor.result import Result
from driftgate.audit.doctor.subject import Subject
from driftgate.core.wire.jsontext import Json
from driftgate.engines.base import fresh_salt
from driftgate.engines.call_size import cached_tokens_in
from driftgate.engines.connection import InvalidCall

_WORDS = ("the", "sea", "and", "sun", "of", "a", "to", "in", "is", "it")
_LENGTH = 270
"""Over 256 tokens, since only whole blocks are cached, and under the 512 of a small llama.cpp slot."""


async def cold_cache(subject: Subject) -> list[Result]:
    request = subject.request(text=" ".join(random.SystemRandom().choices(_WORDS, k=_LENGTH)))
    salt, warm = await _salt(subject, request.body)
    if not warm:
        return [salt, subject.found("cold_cache", "unknown", "no cache hit was seen, so none is known cold")]
    body = subject.engine.for_recording(request, max(1, subject.top_k))
    switch = next((name for name in ("cache_salt", "cache_prompt") if name in body), None)
    if switch == "cache_salt" and salt.status != "unknown":
        cached = salt.measured.get("fresh_salt", warm)
    else:
        cached = await _cached(subject, body) or 0
    if not cached:
        how = "with cache_prompt: false" if switch == "cache_prompt" else "on driftgate's own calls"
        return [salt, subject.found("cold_cache", "ok", f"nothing is cached {how}", cached=0)]
    detail = f"driftgate's own calls reuse {cached} cached tokens, so a cache fault can repeat itself"
    status = subject.serious if switch else "gap"  # worse if the engine claims to bypass its cache
    fix = restart_with(subject.engine, "cache")
    return [salt, subject.found("cold_cache", status, detail, fix, cached=cached)]


async def _salt(subject: Subject, body: Json) -> tuple[Result, int | None]:
    """Test `cache_salt`. Also returns the most tokens that were seen to come from the cache."""
    salted = body | {"cache_salt": fresh_salt()}
    try:
        await subject.post(salted)
    except InvalidCall:
        await subject.post(body)
        return subject.found("salt", "absent", "cache_salt is refused"), await _cached(subject, body)
    same = await _cached(subject, salted)
    fresh = await _cached(subject, body | {"cache_salt": fresh_salt()}) or 0
    counts = {"same_salt": same, "fresh_salt": fresh}
    if fresh:
        detail = f"cache_salt is ignored: {fresh} tokens cached under a fresh one"
        return Result("salt", subject.role, "absent", detail, measured=counts), fresh
    if same:
        detail = f"{same} tokens cached under the same salt, 0 under a fresh one"
        return Result("salt", subject.role, "ok", detail, measured=counts), same
    if same is None:
        fix = restart_with(subject.engine, "cache_counts")
        return subject.found("salt", "unknown", "it does not report cached tokens", fix), None
    return subject.found("salt", "unknown", "it reports no cached tokens even under the same salt"), 0


async def _cached(subject: Subject, body: Json) -> int | None:
    return cached_tokens_in(await subject.post(body))
