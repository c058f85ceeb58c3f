"""Computes the coordinates of the page's charts, which `templates/charts.html` draws.

Positions are percentages of the plot, from its left and its top. So a chart stretches to any width, and its
text stays the same size.
"""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from driftgate.core.policy import Policy, Spread
from driftgate.core.verdict.fail_tests import TESTS
from driftgate.core.verdict.overview import BINS_PER_DECADE, LEAST_BIN, Overview, Totals

THRESHOLD_HEIGHT = 38
"""How far from the middle of the evidence chart each threshold lies."""
_OVERSHOOT = 1.25
"""A line is cut off at this multiple of its threshold's height."""
_MAX_TICKS = 5
_THINNEST_BAR = 2.5

_MEASURES = {
    "kl": ("Mean KL of a reply", "kl", "max_mean_kl", "mean_kl"),
    "drift": ("Mean drift of a reply", "drift", "max_mean_abs_logprob_diff", "mean_drift"),
    "peak": ("Largest drift in a reply", "drift", "max_abs_logprob_diff", "largest_drift"),
}
"""For each measure of the overview: (title, check, policy key of its limit, key under `[noise]`)."""


class Tick(NamedTuple):
    at: float
    value: float


@dataclass(frozen=True, slots=True)
class BetLine:
    points: list[tuple[float, float]]
    wealth: float
    threshold: float


@dataclass(frozen=True, slots=True)
class EvidenceChart:
    toward_fail: BetLine
    toward_pass: BetLine
    ticks: list[Tick]


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    choices: int
    low: float
    high: float
    over_limit: bool


@dataclass(frozen=True, slots=True)
class Histogram:
    title: str
    totals: Totals
    bars: list[Bar]
    ticks: list[Tick]
    quantiles: list[float]
    """Upper bounds on the median and the 99th percentile."""
    limit: float | None
    limit_at: float | None
    noise: Spread | None
    noise_span: tuple[float, float] | None
    """From the calibrated median to the largest calibrated value."""


class Span(NamedTuple):
    first: int
    last: int
    choices: int
    mean: float
    largest: float
    mean_width: float
    largest_at: float


def evidence(overview: Overview, policy: Policy) -> EvidenceChart | None:
    """The bet on `fail` rises from the middle and the bet on `pass` falls, each on its own log scale."""
    if not overview.moments:
        return None

    def bet(wealths: list[float], threshold: float, direction: int) -> BetLine:
        points = [(0.0, 50.0)]
        for moment, wealth in zip(overview.moments, wealths, strict=True):
            share = min(math.log(max(1, wealth)) / math.log(threshold), _OVERSHOOT)
            points.append((100 * moment.audits / overview.audits, 50 + direction * THRESHOLD_HEIGHT * share))
        return BetLine(points, wealths[-1], threshold)

    alpha, audits = policy.verdict.alpha, overview.audits
    steps = (each * 10**power for power in range(19) for each in (1, 2, 5))
    step = next(each for each in steps if audits / each < _MAX_TICKS)
    return EvidenceChart(
        bet([each.toward_fail for each in overview.moments], TESTS / alpha, -1),
        bet([each.toward_pass for each in overview.moments], 1 / alpha, 1),
        [Tick(100 * count / audits, count) for count in range(0, audits + 1, step)],
    )


def histograms(overview: Overview, policy: Policy) -> list[Histogram]:
    """A histogram for each measure that has any values."""
    charts = []
    for name, (title, check, key, noise_key) in _MEASURES.items():
        if overview.totals[name].count:
            limit, noise = _limit(policy, check, key), getattr(policy.noise, noise_key, None)
            charts.append(_histogram(title, overview.bins[name], overview.totals[name], limit, noise))
    return charts


def _limit(policy: Policy, check: str, key: str) -> float | None:
    limit: float = getattr(getattr(policy, check), key)
    return None if policy.action(check) == "off" or limit == math.inf else limit


def _histogram(
    title: str, bins: Counter[int], totals: Totals, limit: float | None, noise: Spread | None
) -> Histogram:
    """Both axes are logarithmic, so that one outlier among a million replies can be seen."""
    marks = [*([] if limit is None else [limit]), *((noise.median, noise.largest) if noise else ())]
    decades = [min(bins) / BINS_PER_DECADE, (max(bins) + 1) / BINS_PER_DECADE, *map(_decade, marks)]
    first, last = math.floor(min(decades) - 0.2), math.ceil(max(decades) + 0.1)

    def at(decade: float) -> float:
        return 100 * (decade - first) / (last - first)

    tallest, bars = math.log1p(max(bins.values())), []
    for index, count in sorted(bins.items()):
        low = 0 if index == LEAST_BIN else 10 ** (index / BINS_PER_DECADE)
        high = 10 ** ((index + 1) / BINS_PER_DECADE)
        # The last bar ends at the largest value, so that it crosses the limit only if a reply did.
        right = at(_decade(min(high, totals.largest) if low else high))
        left = min(at(index / BINS_PER_DECADE), right - _THINNEST_BAR)
        over = limit is not None and low > limit
        bars.append(Bar(left, right - left, 100 * math.log1p(count) / tallest, count, low, high, over))
    so_far = list(zip(accumulate(bar.choices for bar in bars), bars, strict=True))
    quantiles = [
        next(min(bar.high, totals.largest) for seen, bar in so_far if seen >= share * bins.total())
        for share in (0.5, 0.99)
    ]
    step = math.ceil((last - first + 1) / _MAX_TICKS)
    ticks = [Tick(at(decade), 10.0**decade) for decade in range(first, last + 1, step)]
    limit_at = None if limit is None else at(_decade(limit))
    noise_span = (at(_decade(noise.median)), at(_decade(noise.largest))) if noise else None
    return Histogram(title, totals, bars, ticks, quantiles, limit, limit_at, noise, noise_span)


def _decade(value: float) -> float:
    return math.log10(min(max(value, 1e-9), 1e9))


def by_position(overview: Overview) -> list[Span]:
    """Drift by position in the reply. The spans are 0, 1, 2 to 3, 4 to 7, and so on."""
    measured = [
        (index, count, total / count, max(total / count, overview.largest_by_position.get(index, 0)))
        for index, (total, count) in enumerate(overview.drift_by_position)
        if count
    ]
    scale = 100 / (max((largest for *_, largest in measured), default=0) or 1)
    return [
        Span(2**index // 2, 2**index - 1, count, mean, largest, scale * mean, scale * largest)
        for index, count, mean, largest in measured
    ]
