"""Turns the logprobs that engines report into rows, dropping the values that mean "missing"."""

import heapq
import math
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from driftgate.core.evidence import STAND_IN, Row

SENTINEL = -9999.0
"""At or below this, a logprob means minus infinity or missing. llama.cpp uses about -3.4e38."""

LOGIT = 1e-3
"""A value above this cannot be a logprob, even allowing for rounding."""

MAX_ALTERNATIVES = 128

ID_LIMIT = 2 * STAND_IN
"""Every id and stand-in is below this."""

_TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=STAND_IN)]]


class NotLogprobs(ValueError):
    pass


def is_nan(logprob: Any) -> bool:
    """Whether a reported logprob is NaN. JSON has no NaN, so engines write null."""
    return logprob is None or math.isnan(logprob)


def token_id(value: Any) -> int:
    if type(value) is not int or not 0 <= value < STAND_IN:
        raise ValueError("not a token id")
    return value


def token_ids(values: list[Any]) -> list[int]:
    """Raises `ValueError` unless `values` is a list of token ids."""
    return msgspec.convert(values, _TokenIds)


def make_row(entries: Iterable[tuple[Any, Any]], served: int) -> Row:
    """Build a row from (token, logprob) pairs. If a token is listed twice, its last value is used."""
    row: Row = {}
    for token, value in entries:
        if value is None:
            continue
        if type(token) is not int or not 0 <= token < ID_LIMIT:
            raise ValueError("not a token id")
        row[token] = value = float(value)
        if not value > SENTINEL:  # or is NaN
            del row[token]
    return sound_row(row, served)


def sound_row(row: Row, served: int) -> Row:
    """Refuse logits, and cut an overlong row. The caller has already dropped the missing values."""
    if row and max(row.values()) > LOGIT:
        raise NotLogprobs
    if len(row) > MAX_ALTERNATIVES + 1:
        kept = {served, *heapq.nlargest(MAX_ALTERNATIVES, row, key=row.__getitem__)}
        return {token: value for token, value in row.items() if token in kept}
    return row
