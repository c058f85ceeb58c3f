"""Counts and throttles one audit's calls to the reference, by the tokens that each has it compute.

A call is paced by an estimate of what the reference has cached. If the answer tells, that corrects it.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from itertools import takewhile

from driftgate.audit.throttle import Throttle
from driftgate.core.evidence import Cost
from driftgate.core.wire.jsontext import Json
from driftgate.engines.call_size import SHORT_TOKENS, CallSize, cached_tokens_in, prompt_tokens_in

_BLOCK_TOKENS = 128
_MAX_BLOCKS = 100_000


class SentPrefixes:
    """The long prompts that the reference has lately read, and so has probably cached."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def known(self, blocks: list[int]) -> int:
        """How many of a prompt's first tokens it has read."""
        return _BLOCK_TOKENS * len(list(takewhile(self._blocks.__contains__, blocks)))

    def note(self, blocks: list[int]) -> None:
        for block in blocks:
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > _MAX_BLOCKS:
            self._blocks.popitem(last=False)


class CallMeter:
    def __init__(self, throttle: Throttle, prefixes: SentPrefixes, cost: Cost) -> None:
        self.cache_reads = 0
        """How many answers said that they had read the cache."""
        self._throttle, self._prefixes, self._cost = throttle, prefixes, cost
        self._longest: dict[str, int] = {}
        """By salt. An audit's calls under one salt are all prefixes of one sequence of tokens."""

    async def __call__(self, body: Json, size: CallSize) -> Callable[[Json | None], None]:
        """Wait until the call may be made. Then pass the result its answer, or None if it was refused."""
        salt, cost = str(body.get("cache_salt") or ""), self._cost
        longest = self._longest.get(salt, 0)
        blocks = _blocks(salt, size.ids or []) if salt and size.prompt > max(longest, SHORT_TOKENS) else []
        expected = min(size.prompt, max(longest, self._prefixes.known(blocks)))
        if body.get("cache_prompt"):  # llama.cpp, whose answer always tells
            expected = size.prompt
        paced, scores = size.prompt - expected + size.written, _is_scoring(body)
        await asyncio.sleep(self._throttle.delay(paced, time.monotonic()))

        def count(calls: int, computed: int, cached: int) -> None:
            cost.scoring_calls += calls * scores
            cost.probes += calls * (not scores)
            cost.tokens += computed
            cost.cached_tokens += cached

        def correct(answer: Json | None) -> None:
            prompt = cached = computed = 0
            if answer is not None:
                told, counted = cached_tokens_in(answer), None if size.ids else prompt_tokens_in(answer)
                prompt = size.prompt if counted is None else min(counted, SHORT_TOKENS + 4 * size.prompt)
                cached = min(prompt, expected if told is None else told)
                computed = prompt - cached + size.written
                self.cache_reads += bool(told)
                self._prefixes.note(blocks)
            if salt:
                self._longest[salt] = max(self._longest.get(salt, 0), prompt)
            self._throttle.correct(computed - paced)
            count(-(answer is None), computed - paced, cached - expected)

        count(1, paced, expected)
        return correct


def _blocks(salt: str, prompt: list[int]) -> list[int]:
    """For each whole block, a hash of the salt and of all the tokens up to its end."""
    chain = hash(salt)
    ends = range(_BLOCK_TOKENS, len(prompt), _BLOCK_TOKENS)
    return [chain := hash((chain, *prompt[end - _BLOCK_TOKENS : end])) for end in ends]


def _is_scoring(body: Json) -> bool:
    fields = body.keys() | (body.get("sampling_params") or {}).keys()
    return not fields.isdisjoint(
        ("prompt_logprobs", "prompt_logprob_start", "logprob_start_len", "completion_token_ids")
    )
