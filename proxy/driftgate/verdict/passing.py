"""The evidence for a pass: how each audit bears on it, and the tests that it must win."""

import functools
import math
from collections import deque
from typing import Literal, NamedTuple

from driftgate.policy import VerdictRules
from driftgate.verdict.bets import under_budget
from driftgate.verdict.kinds import Served, Traffic

LAPSE_CHANCE = 0.95
"""That a pass lapses within one window of the rate going over the budget."""
_EXPECTED_IN_WINDOW = 20
"""A window must expect this many bad audits at the budget, to tell that rate from a quarter of it."""

RECENT_CONTROLS = 200

ControlResult = Literal["clean", "violation", "failed", "flagged", "unjudged"]


class Bearing(NamedTuple):
    """What one audit adds to the evidence. For each rate, True is against a pass, and None no part of it."""

    time: float
    served: Served | None = None
    among_replies: bool | None = None
    among_requests: bool | None = None
    control: ControlResult | None = None


class UnderBudget:
    """Shows that a rate is under the budget, both over the whole run and lately.

    A lifetime average would hide a regression after a long clean stretch. So too many bad audits within one
    window make the proof lapse, and it must then be won again from the audits that follow. The j-th try in
    a row may spend 1/(j(j+1)) of `alpha`, so all the tries together spend no more than `alpha`.
    """

    __slots__ = ("_bad_at", "_rules", "against", "audits", "lapses", "since_lapse")

    def __init__(self, rules: VerdictRules) -> None:
        self._rules = rules
        self.audits = 0
        self.against = 0
        self.lapses = 0
        """In a row. 0 while the recent test holds."""
        self.since_lapse = (0, 0)
        """Audits, and those of them that are against a pass."""
        self._bad_at: deque[int] = deque(maxlen=lapse_rule(rules.budget, rules.recent_audits)[0])

    def add(self, bad: bool) -> None:
        self.audits += 1
        if self.lapses:
            self.since_lapse = self.since_lapse[0] + 1, self.since_lapse[1] + bad
            if not bad and self._won_again(0, 0):
                self.lapses = 0
        if bad:
            self.against += 1
            self._bad_at.append(self.audits)
            count, window = lapse_rule(self._rules.budget, self._rules.recent_audits)
            if len(self._bad_at) == count and self.audits - self._bad_at[0] < window:
                self.lapses, self.since_lapse = self.lapses + 1, (0, 0)
                self._bad_at.clear()

    def shown(self, more: int = 0, rate: float = 0) -> bool:
        """Whether both tests hold, or would after `more` audits of which a share `rate` is bad."""
        return self.shown_overall(more, rate) and (not self.lapses or self._won_again(more, rate))

    def shown_overall(self, more: int = 0, rate: float = 0) -> bool:
        rules, audits = self._rules, self.audits + more
        return audits >= rules.min_audits and under_budget(
            audits, self.against + rate * more, rules.budget, rules.alpha
        )

    def _won_again(self, more: int, rate: float) -> bool:
        (audits, against), rules = self.since_lapse, self._rules
        alpha = rules.alpha / (self.lapses * (self.lapses + 1))
        return under_budget(audits + more, against + rate * more, rules.budget, alpha)


@functools.cache
def lapse_rule(budget: float, recent_audits: int) -> tuple[int, int]:
    """How many bad audits, within how many, make a proof lapse.

    It is the largest count that a rate at the budget reaches within the window with `LAPSE_CHANCE`.
    """
    window = max(recent_audits, math.ceil(_EXPECTED_IN_WINDOW / budget))
    count, fewer, log_chance = -1, 0.0, window * math.log1p(-budget)
    while fewer <= 1 - LAPSE_CHANCE:
        count += 1
        fewer += math.exp(log_chance)
        log_chance += math.log((window - count) / (count + 1) * budget / (1 - budget))
    return count, window


class PassEvidence:
    def __init__(self, rules: VerdictRules) -> None:
        self.replies = UnderBudget(rules)
        """Distinct replies, so that a popular clean one cannot stand in for the rest."""
        self.requests = UnderBudget(rules)
        """Requests as served, with every repeat and the candidate's own failures."""
        self.traffic = Traffic(rules.recent_audits)
        self.controls: deque[ControlResult] = deque(maxlen=RECENT_CONTROLS)

    def add(self, bearing: Bearing) -> None:
        if bearing.served:
            self.traffic.add(bearing.served)
        if bearing.among_replies is not None:
            self.replies.add(bearing.among_replies)
        if bearing.among_requests is not None:
            self.requests.add(bearing.among_requests)
        if bearing.control:
            self.controls.append(bearing.control)

    def proves_budget(self, more: int = 0) -> bool:
        return self.replies.shown(more) and self.requests.shown(more)
