"""Reading the request fields that change only known tokens' logits: penalties, bias and minimum length."""

import math
import re
from dataclasses import replace
from typing import Any

from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence.penalties import Penalties
from driftgate.core.wire.jsontext import without

_NUMBERS = ("presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty", "min_tokens")
_FIELDS = (*_NUMBERS, "logit_bias", "ignore_eos")

_TOKEN_ID = re.compile("0|[1-9][0-9]{0,8}")


def split_penalties(
    request: GenerationRequest, ignore_eos_bans: bool = True
) -> tuple[GenerationRequest, Penalties]:
    """Split a request into its penalties and the rest. If a penalty cannot be read, nothing is split off.

    `ignore_eos_bans` says whether the engine may forbid the end tokens for `ignore_eos`.
    """
    stated = {name: request.body[name] for name in _FIELDS if request.sets(name)}
    bias = _bias(stated.get("logit_bias", {}))
    if not stated or bias is None or not all(_is_number(stated.get(name, 0)) for name in _NUMBERS):
        return request, Penalties()
    scales = [stated[name] for name in ("repetition_penalty", "repeat_penalty") if name in stated] or [1]
    if min(scales) <= 0 or min(scales) < 1 < max(scales):
        return request, Penalties()
    stops = request.body.get("stop_token_ids")
    penalties = Penalties(
        presence=stated.get("presence_penalty", 0),
        frequency=stated.get("frequency_penalty", 0),
        repetition=scales[0] - 1,
        count_prompt=True,
        bias=bias,
        min_tokens=math.inf if "ignore_eos" in stated and ignore_eos_bans else stated.get("min_tokens", 0),
        ends=frozenset(each for each in stops if type(each) is int)
        if isinstance(stops, list)
        else frozenset(),
    )
    rest = without(request.body, stated)
    return replace(request, body=rest), penalties


def _bias(stated: Any) -> dict[int, float] | None:
    """`logit_bias` by token id. None if a token is repeated or not given by id. llama.cpp takes pairs too."""
    pairs = list(stated.items()) if isinstance(stated, dict) else stated
    if not isinstance(pairs, list):
        return None
    bias: dict[int, float] = {}
    for pair in pairs:
        if not (isinstance(pair, list | tuple) and len(pair) == 2):
            return None
        token, amount = pair
        by_id = _TOKEN_ID.fullmatch(token) if isinstance(stated, dict) else type(token) is int
        if not by_id or int(token) in bias or not (amount is False or _is_number(amount)):
            return None
        bias[int(token)] = -math.inf if amount is False else amount
    return bias


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30
