"""Suggests where to look for the fault, from which check failed and on which traffic. It proves nothing."""

from driftgate.core.checks import CHECKS
from driftgate.core.verdict.slices import DEPTHS

_BY_SLICE = {
    "baseline": "the weights, their quantisation or a kernel, since it shows against the baseline",
    "control": "a fast path that asking for logprobs turns off, since it shows on untouched requests",
    "cache_hit": "the prefix cache, since it shows on cache hits",
    "repeated": "the prefix cache or other state, since replies that were clean no longer are",
    "load>=16": "leakage between requests in a batch, since it shows under load",
    "1<=load<16": "leakage between requests in a batch, since it shows under load",
    **dict.fromkeys(
        DEPTHS.values(), "a length threshold, such as RoPE scaling, since it shows on long prompts"
    ),
    "request_bytes>=4096": "a length threshold, such as RoPE scaling, since it shows on large requests",
    "reply_tokens>=256": "a length threshold or decode state, since it shows in long replies",
    "replica": "one replica's hardware or set-up, since the others do not show it",
    "model": "adapter routing, since it shows on one model",
}
_EVERYWHERE = (
    "the weights, their quantisation or a kernel, since it shows from the first token in all kinds of traffic"
)
_WHILE_DECODING = (
    "decode state, such as the KV cache or batching, since the first token is sound and later ones are not"
)


def suggestion(check: str, slices: list[str], first_token_sound: bool) -> str | None:
    """`slices` are those in which the violations are concentrated, the most telling first."""
    by_slice = (_BY_SLICE.get(name) or _BY_SLICE.get(name.partition("=")[0]) for name in slices)
    by_check = CHECKS[check].suggests if check in CHECKS else None
    kind = by_check or next(filter(None, by_slice), None)
    if not kind and check in CHECKS and not CHECKS[check].on_rows:
        return None  # the guesses below are about logprobs
    return (
        f"The pattern suggests a fault in {kind or (_WHILE_DECODING if first_token_sound else _EVERYWHERE)}."
    )
