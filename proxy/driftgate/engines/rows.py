"""Turning the numbers that engines report into rows, whatever stands in them for "none"."""

import heapq
import math
from collections.abc import Collection, Iterable
from typing import Any

from driftgate.evidence import STAND_IN, Row

SENTINEL = -9999.0
"""At or below this, a logprob means minus infinity or missing. llama.cpp uses about -3.4e38."""

LOGIT = 1e-3
"""Above this, a value is no logprob, even allowing for rounding."""

MAX_ALTERNATIVES = 128


class NotLogprobs(ValueError):
    pass


def is_nan(logprob: Any) -> bool:
    """JSON has no NaN, so engines write null."""
    return logprob is None or math.isnan(logprob)


def token_id(value: Any) -> int:
    if type(value) is not int or not 0 <= value < STAND_IN:
        raise ValueError("not a token id")
    return value


def token_ids(values: Any) -> list[int]:
    ids = list(values)
    _require_ids(ids, STAND_IN)
    return ids


def _require_ids(ids: Collection[Any], limit: int) -> None:
    if ids and not (set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < limit):
        raise ValueError("not a token id")


def make_row(entries: Iterable[tuple[Any, Any]], served: int) -> Row:
    listed = {token: float(value) for token, value in entries if value is not None}
    _require_ids(listed, 2 * STAND_IN)
    return sound_row({token: value for token, value in listed.items() if value > SENTINEL}, served)  # nor NaN


def sound_row(row: Row, served: int) -> Row:
    """`row` has only token ids, and values above `SENTINEL`."""
    if row and max(row.values()) > LOGIT:
        raise NotLogprobs
    if len(row) > MAX_ALTERNATIVES + 1:
        kept = {served, *heapq.nlargest(MAX_ALTERNATIVES, row, key=row.__getitem__)}
        return {token: value for token, value in row.items() if token in kept}
    return row
