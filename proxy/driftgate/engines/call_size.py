"""How many tokens a call makes a model compute: estimated from the request, then read from the answer."""

import re
from typing import NamedTuple

from driftgate.core.wire.jsontext import Json

_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1000
_IMAGE = re.compile(rb'(?:;base64,|"data": ?")[\w+/=\\]{256,}')

SHORT_TOKENS = 4096
"""Up to this many tokens a prefill is cheap, and vLLM's `prompt_logprobs` is safe to ask for."""


class CallSize(NamedTuple):
    prompt: int
    """The prompt's length in tokens. For a text prompt, it is estimated from the request's bytes."""
    written: int
    """The most tokens that the call generates, apart from the first, which the prefill gives."""
    ids: list[int] | None = None

    @classmethod
    def of(cls, body: Json, sent: bytes) -> "CallSize":
        prompt = body.get("input_ids") or body.get("token_ids") or body.get("prompt")
        ids = prompt if isinstance(prompt, list) and prompt and type(prompt[0]) is int else None
        lengths = body | (body.get("sampling_params") or {})
        names = "max_tokens", "max_output_tokens", "max_new_tokens", "n_predict"
        most = next((lengths[name] for name in names if type(lengths.get(name)) is int), 1)
        return cls(len(ids) if ids else tokens_in(sent), max(0, most - 1), ids)

    def seconds_allowed(self, usual: float) -> float:
        """`usual` is the timeout for a short prompt. A longer one gets more, in case nothing is cached."""
        return usual * max(1, self.prompt / SHORT_TOKENS)


def tokens_in(request: bytes) -> int:
    """An estimate of the request's prompt length, in tokens."""
    images = [each.end() - each.start() for each in _IMAGE.finditer(request)]
    return (len(request) - sum(images)) // _BYTES_PER_TOKEN + _TOKENS_PER_IMAGE * len(images)


def prompt_tokens_in(answer: Json) -> int | None:
    return _count(answer, "usage", "prompt_tokens")


def cached_tokens_in(answer: Json) -> int | None:
    """How many of the prompt's tokens came from the cache, on any engine. None if the answer does not say."""
    told = (
        _count(answer, "usage", "prompt_tokens_details", "cached_tokens"),
        _count(answer, "meta_info", "cached_tokens"),
        _count(answer, "timings", "cache_n"),
    )
    return next((count for count in told if count is not None), None)


def _count(value: object, *keys: str) -> int | None:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if type(value) is int and value >= 0 else None
