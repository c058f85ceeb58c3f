"""Adds up the `surprise` check over replies: to fail a run, and to let such replies support a pass.

No honest build's excess surprise is exactly 0, so the policy gives a tolerance. A run fails once the mean
excess is shown to be beyond the tolerance, on either side. The replies support a pass once it is shown to be
within twice the tolerance. Between the two, either may happen.
"""

import math
from collections.abc import Mapping

from driftgate.core.apis import APIS
from driftgate.core.checks.surprise import MAX_SURPRISE
from driftgate.core.evidence import CONTROL
from driftgate.core.policy.traffic import kind_words

GROUPS = (*(name for name, api in APIS.items() if not api.only_on), CONTROL)
"""Each API is tested alone, and so are controls, since each may have a code path of its own.

An API that only one engine has is tested together with chat, since that engine builds chat on top of it.
"""

MAX_GAIN = 3.0
"""The most nats that one reply adds to a bet. A prompt or conversation whose replies have added this many
stops counting toward a fail."""

WAYS = {
    "higher": "more surprising than the request's sampler would make them",
    "lower": "less surprising than the request's sampler would make them",
    "unlisted": "outside the reference's likeliest tokens more often than the request's sampler allows",
}

_STAKES = (1.5, 4)
"""The stakes of the bets to fail, as multiples of the tolerance. The first suits an excess of 3 times the
tolerance, and the second an excess of 6 times."""
_BETS = 2 * len(_STAKES) + 1
_MOST_EXPECTED = 4.0
"""About the most surprise that can be expected among 20 listed tokens. It bounds an excess from below."""
_LARGEST_STAKE = 0.12
_PRIOR_TOKENS = 5000
"""Steadies the early stakes of the bets for a pass. The mean excess is estimated as if this many tokens with
no excess had come first, and the variance as if a tenth as many with variance 1 had."""
_CAUTION = 1.2
_UNLISTED_ODDS = 1.5
_MARGIN_NATS = 10
"""Evidence for a pass is kept up to this much over its threshold, so that a later fault soon undoes it."""


def group_words(group: str) -> str:
    return "untouched requests (controls)" if group == CONTROL else kind_words(f"api={group}")


class Surprise:
    def __init__(self, tolerance: float, fail_at: float, pass_at: float) -> None:
        self._tolerance = tolerance
        self._fail_at, self._pass_at = fail_at * len(GROUPS), math.log(pass_at)
        self._wealth = [0.0] * _BETS
        self._within = [0.0, 0.0]
        """The log wealth of two bets: that the excess is under 2 * tolerance, and over -2 * tolerance."""
        self.replies = 0
        self.tokens = 0.0
        self.excess = 0.0
        self._squares = 0.0
        self.shown: str | None = None
        """Once the bets to fail have won: the key of `WAYS` whose bet led. It never changes again."""
        self.supporting = 0
        """How many of the replies that count for a pass were judged only by their surprise."""

    def add(self, measures: Mapping[str, float], toward_fail: bool = True) -> float:
        """Count one reply. Returns the most nats that it added to any bet to fail."""
        self.replies = t = self.replies + 1
        tolerance, ways = self._tolerance, []
        for side, (sign, held) in enumerate(zip((-1, 1), self._within, strict=True)):
            gain = _gain(measures, "", sign, -2 * tolerance, self._stake_on_within(sign))
            self._within[side] = min(max(held + min(gain, MAX_GAIN), -700), self._pass_at + _MARGIN_NATS)
        self.tokens += measures["positions"]
        self.excess += measures["excess"]
        self._squares += measures["squares"]
        for way, sign in (("higher", 1), ("lower", -1)):
            ways += [
                (way, _gain(measures, "certain_", sign, tolerance, each * tolerance)) for each in _STAKES
            ]
        expected = measures["unlisted_at_most"] + measures["certain_positions"] * tolerance / 3
        ways.append(
            ("unlisted", measures["unlisted"] * math.log(_UNLISTED_ODDS) - expected * (_UNLISTED_ODDS - 1))
        )
        if self.shown is None and toward_fail:
            stake = 1 / (t * (t + 1))
            pairs = zip(self._wealth, ways, strict=True)
            self._wealth = [(held + stake) * math.exp(min(gain, MAX_GAIN)) for held, (_, gain) in pairs]
            if self.odds >= self._fail_at:
                self.shown = ways[self._wealth.index(max(self._wealth))][0]
        return min(MAX_GAIN, max(gain for _, gain in ways))

    def _stake_on_within(self, sign: int) -> float:
        """The stake that would have won fastest so far, given the mean and the variance of the excess.

        The variance is measured, since it is larger under a hotter sampler.
        """
        room = 2 * self._tolerance + sign * self.excess / (self.tokens + _PRIOR_TOKENS)
        variance = (self._squares + _PRIOR_TOKENS / 10) / (self.tokens + _PRIOR_TOKENS / 10)
        return min(max(room, self._tolerance / 2), 2 * self._tolerance) / max(variance, 0.5) / _CAUTION

    @property
    def odds(self) -> float:
        """The evidence that the excess is beyond the tolerance."""
        return sum(self._wealth) / _BETS

    @property
    def wealth(self) -> float:
        """`odds`, on the scale of the other tests that can fail a run."""
        return self.odds / len(GROUPS)

    @property
    def within(self) -> bool:
        """Whether the excess is shown to be within twice the tolerance."""
        return min(self._within) >= self._pass_at

    @property
    def mean(self) -> float:
        return self.excess / self.tokens if self.tokens else 0.0

    def tokens_needed(self) -> int | None:
        """About how many more tokens it takes until `within`, at the pace so far. None without progress."""
        least = min(self._within)
        return math.ceil((self._pass_at - least) * self.tokens / least) if least > 0 else None


def _gain(measures: Mapping[str, float], prefix: str, sign: int, limit: float, stake: float) -> float:
    """The log of one reply's factor, for a bet that `sign` times each token's excess is over `limit`.

    The result is a lower bound (empirical Bernstein), which needs only the sums that a record keeps.
    """
    count, total, squares = (measures[prefix + name] for name in ("positions", "excess", "squares"))
    stake = min(stake, _LARGEST_STAKE)
    worst = stake * ((_MOST_EXPECTED if sign > 0 else MAX_SURPRISE) + abs(limit))
    caution = (-math.log1p(-worst) - worst) / worst**2
    over, over_squared = sign * total - limit * count, squares - 2 * sign * limit * total + limit**2 * count
    return stake * over - caution * stake**2 * over_squared
