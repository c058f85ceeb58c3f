"""Could the reference have drawn these tokens? This is for sampled replies that come without logprobs.

A token's *surprise* is minus its logprob on the reference. Its *excess* is that, less the surprise to be
expected of the request's sampler at that position. A sound build's excess is about 0 on average. Wrong
weights or a hotter sampler raise it, and a colder sampler lowers it. One reply seldom shows that, so the
verdict adds up this check's measures, and only a reply that is absurd by itself is a finding.

A text can be spelled with several sequences of tokens, and driftgate may know only the text. So listed tokens
that begin alike, such as " in" and " into", count as one outcome.
"""

import functools
import math
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.draws import possible_draws
from driftgate.core.checks.limits import Limits
from driftgate.core.checks.markup import SPECIAL, is_parser_markup
from driftgate.core.checks.result import CheckResult, Series
from driftgate.core.evidence import Evidence, Floats, Sampler

MAX_SURPRISE = 6.0
"""Caps one token's surprise, in nats, so that a wrong guess at a spelling does bounded harm."""

_SHARPER, _COLDEST = 0.75, 0.5
"""Surprise is computed at `_SHARPER` times the request's temperature, or at `_COLDEST` if that is higher. On
SmolLM2 that gives each build about the same excess at any temperature."""

_FEWEST_LISTED = 5
_ABSURD_NATS = 12
"""The chance that an honest reply gets a finding is under exp(-_ABSURD_NATS)."""
_UNUSUAL_DEVIATIONS = 2.5
_END = b"\0end"


class SurpriseLimits(Limits):
    max_excess_nats: Annotated[float, Field(gt=0, le=1)]


class _Draw(NamedTuple):
    excess: float = math.nan
    """NaN if the reference's top list is not enough to judge the token."""
    variance: float = 0
    unlisted: float = 0
    """1 if the token is outside the top list, else 0, minus an upper bound on the chance of such a token.
    Always 0 if that bound is 0 or 1, or if the token cannot be judged."""
    chance_unlisted: float = 0


def check(evidence: Evidence, limits: SurpriseLimits) -> CheckResult:
    if (sampler := evidence.sampler) is None:
        return CheckResult(
            left_out="it is for sampled replies with no logprobs, whose settings are all known"
        )
    ids, logprobs = evidence.reference.ranked(sampler.listed)
    free = math.inf if evidence.steered_from is None else evidence.steered_from
    draws = [
        _draw(evidence, int(at), ids[row][ids[row] >= 0].tolist(), logprobs[row], sampler)
        if at < free
        else _Draw()
        for row, at in enumerate(evidence.positions)
    ]
    excess, variance, unlisted, chance = np.array(draws).reshape(-1, 4).T
    counted, certain = ~np.isnan(excess), evidence.positions < evidence.certain
    scores = np.where(counted | (unlisted > 0), np.nan_to_num(excess) + MAX_SURPRISE * unlisted, np.nan)
    series = Series.of("surprise", evidence, scores, spare_fraction=0)
    if not len(series):
        return CheckResult(left_out="no token was among those that the sampler certainly allows or forbids")
    spread = variance.sum() + MAX_SURPRISE**2 * chance.sum()
    absurd = math.sqrt(2 * _ABSURD_NATS * spread) + MAX_SURPRISE * _ABSURD_NATS / 3  # Bernstein's inequality
    measures = {
        **_sums("", excess[counted]),
        **_sums("certain_", excess[counted & certain]),
        "unlisted": float(np.count_nonzero(unlisted[certain] > 0)),
        "unlisted_at_most": float(chance[certain].sum()),
    }
    findings = series.mean_over("mean excess surprise", limits.max_excess_nats + absurd / len(series))
    return CheckResult(measures, findings, scores)


def is_unusual(measures: Mapping[str, float]) -> bool:
    """Whether a reply would move the verdict's bets so far that a cold-cache probe should check it."""
    beyond = measures["unlisted"] - measures["unlisted_at_most"]
    spreads = math.sqrt(measures["squares"] + 1), math.sqrt(measures["unlisted_at_most"] + 1)
    return max(abs(measures["excess"]) / spreads[0], beyond / spreads[1]) > _UNUSUAL_DEVIATIONS


def _sums(prefix: str, excess: Floats) -> dict[str, float]:
    sums = {"positions": len(excess), "excess": excess.sum(), "squares": (excess**2).sum()}
    return {prefix + name: float(value) for name, value in sums.items()}


def _draw(evidence: Evidence, at: int, ids: list[int], logprobs: Floats, sampler: Sampler) -> _Draw:
    if len(ids) < _FEWEST_LISTED:
        return _Draw()
    logprobs, token = logprobs[: len(ids)], evidence.token_ids[at]
    allowed, left_open, tail = possible_draws(logprobs, sampler)
    pieces = [_piece(each, evidence.pieces) for each in ids]
    outcomes = _outcomes(pieces)
    gaps = logprobs - logprobs[0]
    chances = np.bincount(outcomes, np.exp(gaps / sampler.temperature) * allowed, len(ids))
    chances = chances / chances.sum()
    weights = np.bincount(outcomes, np.exp(gaps / max(_SHARPER * sampler.temperature, _COLDEST)), len(ids))
    surprise = -np.log(np.maximum(weights / weights.sum(), math.exp(-MAX_SURPRISE)))
    expected = float(chances @ surprise)
    variance, bounded = float(chances @ (surprise - expected) ** 2), tail if tail < 1 else 0

    own = _piece(token, evidence.pieces)
    if token in ids or own == _END in pieces:
        place = ids.index(token) if token in ids else pieces.index(own)
        outcome = outcomes[place]
        if left_open[place] or (not chances[outcome] and left_open[outcomes == outcome].any()):
            return _Draw()
        return _Draw(float(surprise[outcome]) - expected, variance, -bounded, bounded)
    if not tail:
        rest = b"".join(_piece(each, evidence.pieces) for each in evidence.token_ids[at : at + 8])
        drawable = (piece for piece, may in zip(pieces, allowed | left_open, strict=True) if may)
        # If a token that the sampler may draw starts the same text, the real draw may have been that token.
        return _Draw() if any(map(rest.startswith, drawable)) else _Draw(MAX_SURPRISE - expected, variance)
    return _Draw(unlisted=1 - tail, chance_unlisted=bounded)


def _piece(token: int, pieces: Mapping[int, bytes]) -> bytes:
    return _alike(pieces[token]) if token in pieces else b"\0%d\0" % token


@functools.lru_cache(1 << 16)
def _alike(piece: bytes) -> bytes:
    """Maps every token that could end a reply to `_END`, since which of them did is not known."""
    text = piece.decode(errors="replace")
    return _END if not piece or (SPECIAL.fullmatch(text) and not is_parser_markup(text)) else piece


def _outcomes(pieces: list[bytes]) -> np.typing.NDArray[np.int64]:
    """For each token, the index of the shortest listed token that it begins with."""
    roots, root = np.zeros(len(pieces), np.int64), None
    for index in sorted(range(len(pieces)), key=pieces.__getitem__):
        if root is None or not pieces[index].startswith(pieces[root]):
            root = index
        roots[index] = root
    return roots


CHECK = Check(
    "surprise",
    SurpriseLimits,
    on_rows=check,
    needs=Fact.SAMPLER,
    suggests="the weights, their quantisation or the sampler. Text alone cannot tell these apart",
)
