"""The evidence for a pass: what each audit contributes, and the tests that the total must satisfy."""

import functools
import heapq
import math
from collections import deque
from typing import Literal, NamedTuple

from driftgate.core.evidence import Record
from driftgate.core.policy import VerdictRules
from driftgate.core.verdict.bets import under_budget
from driftgate.core.verdict.kinds import SampledRequest, Traffic

LAPSE_CHANCE = 0.95
"""The least chance that a pass is withdrawn within one window of audits once the rate is over the budget."""
_EXPECTED_IN_WINDOW = 20
"""A window is long enough to expect this many bad audits when the rate is at the budget. A shorter one could
not tell that rate from a quarter of it."""

RECENT_CONTROLS = 200
MAX_WAITING = 200_000

ControlResult = Literal["clean", "violation", "failed", "flagged", "unjudged"]


class Contribution(NamedTuple):
    """What one audit adds to the evidence for a pass."""

    time: float
    served: SampledRequest | None = None
    among_replies: bool | None = None
    """Whether it counts as bad in the rate among distinct replies. None if that rate leaves it out."""
    among_requests: bool | None = None
    """Like `among_replies`, for the rate among requests."""
    control: ControlResult | None = None


class UnderBudget:
    """Tests that the rate of bad audits is under the budget, both over the whole run and lately.

    A lifetime average would hide a regression after a long clean stretch. So too many bad audits within one
    window make the result lapse, and the rate must then be shown again on the audits that follow. The j-th
    try in a row uses 1/(j(j+1)) of `alpha`, so all the tries together use no more than `alpha`.
    """

    __slots__ = ("_bad_at", "_rules", "against", "audits", "lapses", "since_lapse")

    def __init__(self, rules: VerdictRules) -> None:
        self._rules = rules
        self.audits = 0
        self.against = 0
        self.lapses = 0
        """How many times in a row the result has lapsed. 0 again once the rate is shown under the budget."""
        self.since_lapse = (0, 0)
        """Since the last lapse: (audits, bad audits)."""
        self._bad_at: deque[int] = deque(maxlen=lapse_rule(rules.budget, rules.recent_audits)[0])

    def add(self, bad: bool) -> None:
        self.audits += 1
        if self.lapses:
            self.since_lapse = self.since_lapse[0] + 1, self.since_lapse[1] + bad
            if not bad and self._shown_since_lapse(0, 0):
                self.lapses = 0
        if bad:
            self.against += 1
            self._bad_at.append(self.audits)
            count, window = lapse_rule(self._rules.budget, self._rules.recent_audits)
            if len(self._bad_at) == count and self.audits - self._bad_at[0] < window:
                self.lapses, self.since_lapse = self.lapses + 1, (0, 0)
                self._bad_at.clear()

    def shown(self, more: int = 0, rate: float = 0) -> bool:
        """Whether the rate is shown to be under the budget, both overall and since the last lapse.

        To forecast, suppose `more` further audits, of which the share `rate` are bad.
        """
        return self.shown_overall(more, rate) and (not self.lapses or self._shown_since_lapse(more, rate))

    def shown_overall(self, more: int = 0, rate: float = 0) -> bool:
        rules, audits = self._rules, self.audits + more
        against = self.against + rate * more
        return audits >= rules.min_audits and under_budget(audits, against, rules.budget, rules.alpha)

    def _shown_since_lapse(self, more: int, rate: float) -> bool:
        (audits, against), rules = self.since_lapse, self._rules
        alpha = rules.alpha / (self.lapses * (self.lapses + 1))
        return under_budget(audits + more, against + rate * more, rules.budget, alpha)


@functools.cache
def lapse_rule(budget: float, recent_audits: int) -> tuple[int, int]:
    """Returns (count, window): a pass lapses when `count` of `window` audits in a row are bad.

    The count is the largest that a rate at the budget reaches within the window with `LAPSE_CHANCE`.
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
        """The rate among distinct replies, so that one popular clean reply cannot hide the wrong ones."""
        self.requests = UnderBudget(rules)
        """The rate among requests, which counts every repeat and the candidate's own failures."""
        self.traffic = Traffic(rules.recent_audits)
        self.controls: deque[ControlResult] = deque(maxlen=RECENT_CONTROLS)

    def add(self, contribution: Contribution) -> None:
        if contribution.served:
            self.traffic.add(contribution.served)
        if contribution.among_replies is not None:
            self.replies.add(contribution.among_replies)
        if contribution.among_requests is not None:
            self.requests.add(contribution.among_requests)
        if contribution.control:
            self.controls.append(contribution.control)

    def proves_budget(self, more: int = 0) -> bool:
        return self.replies.shown(more) and self.requests.shown(more)


class ArrivalOrder:
    """Puts finished audits back in the order in which their requests arrived.

    Quick replies are audited first. If the slow ones are the wrong ones, the finished audits are a biased
    sample. So each audit waits here until no older request's audit is open, as `Record.oldest_open` tells.
    """

    def __init__(self) -> None:
        self.waiting: list[tuple[float, int, Contribution]] = []
        """A heap, ordered by arrival time and then by `filed`, the count of records added so far."""
        self.filed = 0
        self.oldest_open: float | None = None

    def add(self, record: Record, contribution: Contribution | None) -> list[Contribution]:
        """Returns the contributions that need wait no longer, oldest first."""
        self.filed += 1
        self.oldest_open = oldest = record.oldest_open
        waiting, due = self.waiting, []
        if contribution:
            heapq.heappush(waiting, (contribution.time, self.filed, contribution))
        while waiting and (oldest is None or waiting[0][0] < oldest or len(waiting) > MAX_WAITING):
            due.append(heapq.heappop(waiting)[2])
        return due
