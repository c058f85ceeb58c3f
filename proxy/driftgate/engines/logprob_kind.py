"""Finds out by trial whether a server's logprobs are raw, processed by its sampler, or logits."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Literal

from driftgate.core.apis.asked import NO_PENALTIES
from driftgate.core.evidence import Row
from driftgate.core.wire.jsontext import Json
from driftgate.engines.connection import CallRefused
from driftgate.engines.rows import NotLogprobs

QUESTION = "Name some animals, and say where each of them lives."

Rows = Callable[[Json], Awaitable[list[Row]]]
"""Given sampler settings: the rows of the server's answer to `QUESTION`."""

_RANKS = 4
"""How many ranks are compared. The fifth alternative may be replaced by the token that was drawn."""
_LEAST_BEST = -10.0
NOISE_NATS = 0.3
"""How far an honest server's logprobs can move from one call to the next."""


@dataclass(frozen=True, slots=True)
class LogprobKind:
    """What the numbers that a server calls logprobs really are."""

    mode: Literal["raw", "processed", "logits"]
    """`raw` is the model's own distribution, and `processed` the one after the sampler's settings."""
    assumed: bool = False
    """A server flag can change `mode`, and neither a trial nor the operator has confirmed it yet."""
    always_after_penalties: bool = False
    """Even in `raw` mode, the logprobs are taken after penalties and `logit_bias`."""
    truncated: bool = True
    """In `processed` mode, the logprobs are renormalised after top-k and top-p."""
    penalised: bool = False
    """The logprobs are taken after penalties, and the server's default settings include a penalty."""

    @property
    def after_penalties(self) -> bool:
        return self.always_after_penalties or self.mode != "raw"


async def measure(rows: Rows, usual: LogprobKind) -> LogprobKind | None:
    """Find the kind from one token at each of two temperatures. None if the trial is inconclusive.

    Halving the temperature doubles the gaps between processed logprobs, and leaves raw ones alone. `usual` is
    what the engine's logprobs normally are.
    """
    found = replace(usual, assumed=False)
    try:
        plain, cool = [await _first_row(rows, temperature) for temperature in (1, 0.5)]
    except NotLogprobs:
        return replace(found, mode="logits")
    if plain and plain[0] < _LEAST_BEST:
        return replace(found, mode="logits")
    last = min(len(plain), len(cool), _RANKS) - 1
    if last < 1 or plain[0] == plain[last]:
        return None
    ratio = (cool[0] - cool[last]) / (plain[0] - plain[last])
    if not (abs(ratio - 1) < 0.3 or abs(ratio - 2) < 0.6):
        return None
    found = replace(found, mode="raw" if ratio < 1.3 else "processed")
    return replace(found, penalised=found.after_penalties and await _penalised(rows))


async def _first_row(rows: Rows, temperature: float) -> list[float]:
    (first, *_) = await rows({"temperature": temperature, "top_p": 1, "max_tokens": 1, "seed": 1}) or [{}]
    return sorted(first.values(), reverse=True)


async def _penalised(rows: Rows) -> bool:
    greedy = {"temperature": 0, "max_tokens": 32}
    try:
        as_is, without = await rows(greedy), await rows(greedy | NO_PENALTIES)
    except CallRefused:
        return False
    for one, other in zip(as_is, without, strict=False):
        if any(abs(one[token] - other[token]) > NOISE_NATS for token in one.keys() & other.keys()):
            return True
        if max(one, key=one.__getitem__, default=None) != max(other, key=other.__getitem__, default=None):
            break
    return False
