"""Counts and throttles one audit's calls to the reference, by the tokens that the reference computes.

A call is paced by an estimate of how much of its prompt is cached. The answer's own count of cached tokens,
if it has one, then corrects the estimate.
"""

import asyncio
import time
from collections.abc import Callable

from driftgate.audit.calls.prefixes import SentPrefixes, blocks_of
from driftgate.audit.calls.throttle import Throttle
from driftgate.core.evidence import Cost
from driftgate.core.wire.jsontext import Json
from driftgate.engines.call_size import SHORT_TOKENS, CallSize, cached_tokens_in, prompt_tokens_in

_LEAST_TIMED_SECONDS = 1
"""A prefill faster than this cannot be told from a cache hit by timing."""


class CallMeter:
    def __init__(self, throttle: Throttle, prefixes: SentPrefixes, cost: Cost) -> None:
        self.cache_reads = 0
        """How many answers said that they had read the cache."""
        self._throttle, self._prefixes, self._cost = throttle, prefixes, cost
        self._longest: dict[str, int] = {}
        """The longest prompt sent under each salt. One audit's prompts under a salt share one sequence."""
        self._prefill_seconds = 0.0
        """How long this audit's cold prefill took, until a quicker call shows that it was cached."""

    async def __call__(self, body: Json, size: CallSize) -> Callable[[Json | None], None]:
        """Wait for the throttle. Returns a callback to call with the answer, or with None on a refusal."""
        salt, cost = str(body.get("cache_salt") or ""), self._cost
        longest = self._longest.get(salt, 0)
        blocks = blocks_of(salt, size.ids or []) if salt and size.prompt > max(longest, SHORT_TOKENS) else []
        expected = min(size.prompt, max(longest, self._prefixes.known(blocks)))
        if body.get("cache_prompt"):  # llama.cpp, whose answer always reports the cached tokens
            expected = size.prompt
        paced, scores = size.prompt - expected + size.written, _is_scoring(body)
        await asyncio.sleep(self._throttle.delay(paced, time.monotonic()))
        start = time.monotonic()

        def count(calls: int, computed: int, cached: int) -> None:
            cost.scoring_calls += calls * scores
            cost.probes += calls * (not scores)
            cost.tokens += computed
            cost.cached_tokens += cached

        def correct(answer: Json | None) -> None:
            prompt = cached = computed = 0
            seconds = time.monotonic() - start
            self._throttle.took(seconds)
            if answer is not None:
                told, counted = cached_tokens_in(answer), None if size.ids else prompt_tokens_in(answer)
                prompt = size.prompt if counted is None else min(counted, SHORT_TOKENS + 4 * size.prompt)
                cached = min(prompt, self._by_time(expected, prompt, seconds) if told is None else told)
                computed = prompt - cached + size.written
                self.cache_reads += bool(told)
                self._prefixes.note(blocks)
            if salt:
                self._longest[salt] = max(self._longest.get(salt, 0), prompt)
            self._throttle.correct(computed - paced)
            count(-(answer is None), computed - paced, cached - expected)

        count(1, paced, expected)
        return correct

    def _by_time(self, expected: int, prompt: int, seconds: float) -> int:
        """Guess the cached tokens by timing: `expected`, or 0 if the call was about as slow as a prefill."""
        if expected < prompt / 2:
            self._prefill_seconds = seconds if prompt > SHORT_TOKENS and seconds > _LEAST_TIMED_SECONDS else 0
        elif seconds > self._prefill_seconds / 2 > 0:
            return 0
        else:
            self._prefill_seconds = 0
        return expected


def _is_scoring(body: Json) -> bool:
    fields = body.keys() | (body.get("sampling_params") or {}).keys()
    return not fields.isdisjoint(
        ("prompt_logprobs", "prompt_logprob_start", "logprob_start_len", "completion_token_ids")
    )
