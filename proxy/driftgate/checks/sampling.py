"""Do the drawn tokens follow the distribution that the request's sampler asks for?

Given that a token fell within a known top set, its distribution is the softmax of that set's logprobs at the
request's temperature, whatever the tail holds. One reply seldom settles it, so the check only measures the
log-likelihood ratio of each alternative, and the verdict adds those up. It uses the candidate's own logprobs,
so that numeric noise cannot add up too.

Engines differ on whether top-p and min-p come before the temperature, so a token is inside or outside them
only if it is so in both orders.
"""

import math

from driftgate.checks.result import CheckResult
from driftgate.evidence import SAMPLING_BETS, Finding, Row, Sampler, Transcript, top
from driftgate.policy import CheckLimits

LISTED = 5
MARGIN = 0.01
"""Room for rounding at the edge of top-p and min-p."""

_MASS_ROUNDING = 1e-3
_HEAT = {"hotter": 1.25, "much_hotter": 2.0, "colder": 0.8, "much_colder": 0.5, "greedy": 0.1}
_WITHOUT_BEST = math.log(0.1)


def check(transcript: Transcript, limits: CheckLimits) -> CheckResult:
    served, sampler = transcript.listed or transcript.served, transcript.sampler
    if sampler is None:
        return CheckResult(
            left_out="the request is greedy or steered, or leaves a setting to an unknown default"
        )
    ratios = dict.fromkeys(SAMPLING_BETS, 0.0)
    bets, outside = 0, []
    for at, (token, row) in enumerate(zip(served.token_ids[: served.certain], served.rows, strict=False)):
        if token not in row or len(row) < 3:
            continue
        if _outside(token, row, sampler):
            outside.append(at)
        if (
            sampler.observed
            and sampler.temperature <= 1
            and len(row) >= LISTED
            and served.elusive.isdisjoint(top(row, LISTED - 1))
        ):
            for name in ("hotter", "much_hotter"):
                ratios[name] += _tail_log_ratio(token, row, sampler.temperature, _HEAT[name])
        inside = {each: row[each] for each in _inside(row, sampler) if each not in served.elusive}
        if token in inside and len(inside) > 1:
            bets += 1
            for name, ratio in _log_ratios(token, inside, sampler.temperature).items():
                ratios[name] += ratio
    if not any(ratios.values()) and not outside:
        return CheckResult(left_out="no position had two tokens that were certainly allowed")
    findings = [
        Finding("sampling", "count of tokens outside top-k or top-p", at, len(outside), 0)
        for at in outside[:1]
    ]
    return CheckResult({"positions": bets, **ratios}, findings)


def _inside(row: Row, sampler: Sampler) -> list[int]:
    """The last of the list is left out, since whether it is listed depends on the draw."""
    ranked = sorted(row, key=row.__getitem__, reverse=True)[:LISTED]
    values = [row[token] for token in ranked]
    allowed = values[: sampler.top_k or LISTED]
    floor = values[min(len(allowed), len(values) - 1)]
    if sampler.top_p >= 1 and not sampler.min_p:
        return [token for token in ranked if row[token] > floor]
    inside = []
    for token in ranked:
        orders = [_weights(allowed, row[token], values[0], heat) for heat in (sampler.temperature, 1)]
        if row[token] > floor and all(
            (sampler.top_p >= 1 or not before or before / total < sampler.top_p - MARGIN)
            and own >= sampler.min_p * (1 + MARGIN)
            for own, before, total in orders
        ):
            inside.append(token)
    return inside


def _weights(
    values: list[float], value: float, best: float, temperature: float
) -> tuple[float, float, float]:
    """Against the best token: one token's weight, that of the others which are as good or better, and
    the total."""
    weights = [math.exp((each - best) / temperature) for each in values]
    own = math.exp((value - best) / temperature)
    return (
        own,
        max(0.0, sum(w for each, w in zip(values, weights, strict=True) if each >= value) - own),
        sum(weights),
    )


def _outside(token: int, row: Row, sampler: Sampler) -> bool:
    better = [value for value in row.values() if value > row[token] + MARGIN]
    if sampler.top_k and len(better) >= sampler.top_k:
        return True
    if sampler.top_p >= 1 or sampler.temperature > 1 or not better:
        return False
    # Cooling only moves mass toward the better tokens, so their raw mass is the least that they hold.
    return sum(map(math.exp, better)) > sampler.top_p + MARGIN


def _log_ratios(token: int, inside: Row, temperature: float) -> dict[str, float]:
    best = max(inside, key=inside.__getitem__)

    gaps = [(value - inside[best]) / temperature for value in inside.values()]
    own = (inside[token] - inside[best]) / temperature
    total = sum(map(math.exp, gaps))
    honest = own - math.log(total)
    ratios = {
        name: own / heat - math.log(sum([math.exp(gap / heat) for gap in gaps])) - honest
        for name, heat in _HEAT.items()
    }
    without_best = own + _WITHOUT_BEST * (token == best) - math.log(total - 1 + math.exp(_WITHOUT_BEST))
    return ratios | {"missing_best": without_best - honest}


def _tail_log_ratio(token: int, row: Row, temperature: float, heat: float) -> float:
    """A bet that draws leave the top four more often than they can.

    At a temperature up to 1, the tail weighs most if it is all made of tokens as likely as the fourth. Top-k,
    top-p and min-p only take from it.
    """
    values = sorted(row.values(), reverse=True)[: LISTED - 1]
    rest = max(0.0, 1 - sum(map(math.exp, values))) + _MASS_ROUNDING

    def chance(at: float) -> float:
        tail = rest * math.exp(values[-1] * (1 / at - 1) - values[0] / at)
        share = tail / (tail + sum(math.exp((value - values[0]) / at) for value in values))
        return min(max(share, 1e-9), 1 - 1e-9)

    most = chance(temperature)
    bet = max(most, chance(temperature * heat))
    return math.log(bet / most if row[token] < values[-1] else (1 - bet) / (1 - most))
