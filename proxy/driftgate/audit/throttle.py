"""Paces and counts the work that audits give the reference."""

import asyncio
import time

from driftgate.core.evidence import Cost
from driftgate.core.wire.jsontext import Json, dump

_BYTES_PER_TOKEN = 4


class Throttle:
    """Paces tokens to a rate, with a burst of one second's worth."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._busy_until = 0.0

    def delay(self, tokens: int, now: float) -> float:
        self._busy_until = max(self._busy_until, now - 1) + tokens / self._per_second
        return max(0.0, self._busy_until - now)


class CallMeter:
    """Throttles and counts one audit's calls that run the reference's model.

    A caller that knows a call's size calls `reserve` first. Any other call, such as a second try at a probe
    or a trial of the server's defaults, is sized from its body and counted as a probe.
    """

    def __init__(self, throttle: Throttle, cost: Cost) -> None:
        self._throttle = throttle
        self._cost = cost
        self._calls_reserved = 0
        self._last_prompt: tuple[object, object] | None = None

    async def reserve(self, tokens: int) -> None:
        if tokens:
            await self._spend(tokens)
            self._calls_reserved += 1

    async def before_call(self, body: Json) -> None:
        prompt = body.get("input_ids") or body.get("prompt") or body.get("messages")
        before, self._last_prompt = self._last_prompt, (prompt, body.get("cache_salt"))
        if self._calls_reserved:
            self._calls_reserved -= 1
            return
        are_ids = isinstance(prompt, list) and type(prompt[0]) is int
        read = len(prompt or ()) if are_ids else len(dump(prompt)) // _BYTES_PER_TOKEN
        lengths = body | (body.get("sampling_params") or {})
        written = lengths.get("max_tokens") or lengths.get("max_new_tokens") or lengths.get("n_predict")
        # A repeated prompt comes from the reference's prefix cache, so it costs nothing.
        await self._spend(
            (0 if before == self._last_prompt else read) + (written if type(written) is int else 1)
        )
        self._cost.probes += 1

    async def _spend(self, tokens: int) -> None:
        await asyncio.sleep(self._throttle.delay(tokens, time.monotonic()))
        self._cost.tokens += tokens
