"""Do the drawn tokens follow the distribution that the request's sampler asks for?

Given that a token fell within a known top set, its distribution is the softmax of that set's logprobs at the
request's temperature, whatever the tail holds. One reply seldom settles it, so the check only measures the
log-likelihood ratio of each of several wrong samplers, and the verdict adds those up over replies. The check
uses the candidate's own logprobs, so that numeric noise between the two servers cannot add up too.

Engines differ on whether top-p and min-p come before the temperature, so a token is inside or outside them
only if it is so in both orders.

Penalties and a logit bias apply before the temperature, top-k, top-p and min-p. If a request has any, the top
set holds only tokens that they cannot have moved. Which tokens those are does not depend on the draw.
"""

import numpy as np
from numpy.typing import NDArray

from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.limits import Limits
from driftgate.core.checks.result import CheckResult
from driftgate.core.evidence import Finding, Floats, Ints, Sampler, Scores, Served, Transcript
from driftgate.core.evidence.penalty_bounds import move_bounds

Mask = NDArray[np.bool_]

LISTED = 5
MARGIN = 0.01
"""Room for rounding at the edge of top-p and min-p."""

_MASS_ROUNDING = 1e-3
_HEAT = {"hotter": 1.25, "much_hotter": 2.0, "colder": 0.8, "much_colder": 0.5, "greedy": 0.1}
_WITHOUT_BEST = 0.1


def check(transcript: Transcript, limits: Limits) -> CheckResult:
    served, sampler = transcript.listed or transcript.served, transcript.sampler
    if sampler is None:
        return CheckResult(
            left_out="the request is greedy or steered, or leaves a setting to an unknown default"
        )
    # Renormalised logprobs show what a grammar allowed. Raw ones do not, so use them only up to its start.
    grammar = None if transcript.served.rows_show_grammar else transcript.served.steered_from
    draws = enumerate(zip(served.token_ids[: served.certain][:grammar], served.rows, strict=False))
    penalties = served.penalties
    if penalties.raises and (sampler.top_k or sampler.top_p < 1 or sampler.min_p):
        return CheckResult(left_out="a raised token may have pushed any other out of top-k, top-p or min-p")
    positions = [
        at for at, (token, row) in draws if token in row and len(row) >= 3 and at >= penalties.min_tokens
    ]
    tokens = [served.token_ids[at] for at in positions]
    scores = Scores.of([served.rows[at] for at in positions], tokens)
    ids, values = scores.ranked(LISTED)
    may_go_unreported = np.isin(ids, list(served.may_go_unreported))
    drawn = ids == np.reshape(tokens, (-1, 1))
    touched = _touched(served, positions, ids)
    inside = _inside(values, sampler, touched) & ~may_go_unreported
    fresh = ~np.isin(positions, list(transcript.repeated_draws))
    bets = fresh & (inside & drawn).any(axis=1) & (inside.sum(axis=1) > 1)
    ratios = _log_ratios(np.where(inside, values, -np.inf)[bets], drawn[bets], sampler.temperature)
    if sampler.observed and sampler.temperature <= 1 and not penalties.raises:
        full = fresh & np.isfinite(values[:, -1]) & ~(may_go_unreported | touched)[:, :-1].any(axis=1)
        for name in ("hotter", "much_hotter"):
            ratios[name] += _tail_log_ratio(
                values[full, :-1], scores.served[full], sampler.temperature, _HEAT[name]
            )
    rivals = scores if not penalties else _untouched(scores, ids, values, touched)
    outside = [positions[at] for at in np.flatnonzero(_outside(rivals, sampler))]
    if not any(ratios.values()) and not outside:
        return CheckResult(left_out="no position had two unpenalised tokens that were certainly allowed")
    findings = []
    if outside:
        why = f"top-k or top-p forbids the token drawn at position {outside[0]} ({len(outside)} such in all)"
        findings = [
            Finding.counted("sampling", "tokens outside top-k or top-p", outside[0], why, len(outside))
        ]
    return CheckResult({"positions": int(bets.sum()), **ratios}, findings)


def _touched(served: Served, positions: list[int], ids: Ints) -> Mask:
    """Which of the tokens `ids`, a row for each of `positions`, a penalty or a bias may have moved."""
    touched = np.zeros(ids.shape, dtype=np.bool_)
    rows = {at: row for row, at in enumerate(positions)}
    for at, most in enumerate(move_bounds(served.penalties, served) if served.penalties else ()):
        if at in rows:
            touched[rows[at]] = [most(token, 1) + most(token, -1) > 0 for token in ids[rows[at]].tolist()]
    return touched


def _untouched(scores: Scores, ids: Ints, values: Floats, touched: Mask) -> Scores:
    rows, places = np.nonzero(~touched)
    return Scores(scores.served, rows, ids[rows, places], values[rows, places])


def _inside(values: Floats, sampler: Sampler, touched: Mask) -> Mask:
    """Which listed tokens the sampler certainly allowed.

    The last listed token is left out, since the drawn token may have taken its place in the list. Penalties
    on other tokens cannot push a token out of top-k or min-p, but can push it out of top-p. The worst case is
    assumed: that they remove every penalised token that ranks below it.
    """
    allowed = min(sampler.top_k or LISTED, LISTED)
    first_out = np.minimum(np.isfinite(values).sum(axis=1, keepdims=True) - 1, allowed)
    inside: Mask = values > np.take_along_axis(values, first_out, axis=1)
    inside &= ~touched
    if sampler.top_p >= 1 and not sampler.min_p:
        return inside
    as_good = values[:, None, :allowed] >= values[:, :, None]
    for temperature in (sampler.temperature, 1):
        weights = np.exp((values - values[:, :1]) / temperature)
        inside &= weights >= sampler.min_p * (1 + MARGIN)
        if sampler.top_p < 1:
            before = (as_good * weights[:, None, :allowed]).sum(axis=2) - weights
            total = ((as_good | ~touched[:, None, :allowed]) * weights[:, None, :allowed]).sum(axis=2)
            inside &= (before <= 0) | (before < total * (sampler.top_p - MARGIN))
    return inside


def _outside(scores: Scores, sampler: Sampler) -> Mask:
    better = scores.logprobs > scores.served[scores.rows] + MARGIN
    rows, count = scores.rows[better], len(scores.served)
    outside = np.zeros(count, dtype=np.bool_)
    if sampler.top_k:
        outside |= np.bincount(rows, minlength=count) >= sampler.top_k
    if sampler.top_p < 1 and sampler.temperature <= 1:
        # A temperature below 1 only moves mass to the better tokens, so they hold at least their raw mass.
        outside |= np.bincount(rows, np.exp(scores.logprobs[better]), count) > sampler.top_p + MARGIN
    return outside


def _log_ratios(inside: Floats, drawn: Mask, temperature: float) -> dict[str, float]:
    """Each wrong sampler's log-likelihood ratio. `inside` has minus infinity for a token to leave out."""
    gaps = (inside - inside.max(axis=1, keepdims=True)) / temperature

    def likelihood(logits: Floats) -> float:
        return float((logits[drawn] - np.log(np.exp(logits).sum(axis=1))).sum())

    best = np.arange(LISTED) == gaps.argmax(axis=1, keepdims=True)
    alternatives = {name: gaps / heat for name, heat in _HEAT.items()}
    alternatives["missing_best"] = gaps + best * np.log(_WITHOUT_BEST)
    honest = likelihood(gaps)
    return {name: likelihood(logits) - honest for name, logits in alternatives.items()}


def _tail_log_ratio(top: Floats, drawn: Floats, temperature: float, heat: float) -> float:
    """The log-likelihood ratio of a bet that too many draws fall in the tail, outside the top four tokens.

    At a temperature up to 1, the tail weighs most if it is all made of tokens as likely as the fourth. Top-k,
    top-p and min-p can only make it lighter.
    """
    rest = np.log(np.maximum(1 - np.exp(top).sum(axis=1), 0) + _MASS_ROUNDING)

    def chance(at: float) -> Floats:
        tail = rest + top[:, -1] * (1 / at - 1)
        share: Floats = np.exp(tail - np.logaddexp(tail, np.logaddexp.reduce(top / at, axis=1)))
        return share.clip(1e-9, 1 - 1e-9)

    most = chance(temperature)
    bet = np.maximum(most, chance(temperature * heat))
    return float(np.log(np.where(drawn < top[:, -1], bet / most, (1 - bet) / (1 - most))).sum())


CHECK = Check(
    "sampling",
    Limits,
    on_transcript=check,
    needs=Fact.LOGPROBS | Fact.SAMPLER,
    suggests="the sampler, its defaults, or biased acceptance in speculative decoding",
)
