"""Paces the tokens that the reference computes, and says how much of the sample it can keep up with."""

import math
from collections import deque
from statistics import fmean

_TOLERATED_BACKLOG_SECONDS = 10
"""Each further span of this length halves the share of the sample that is audited."""
_RECENT_AUDITS = 100


class Throttle:
    """Paces tokens to a rate, with a burst of one second's worth."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._busy_until = 0.0
        self._audits: deque[int] = deque(maxlen=_RECENT_AUDITS)

    def delay(self, tokens: int, now: float) -> float:
        self._busy_until = max(self._busy_until, now - 1) + tokens / self._per_second
        return max(0.0, self._busy_until - now)

    def correct(self, tokens: int) -> None:
        """A call computed this many more tokens than it was paced for, or fewer if that is negative."""
        self._busy_until += tokens / self._per_second

    def audited(self, tokens: int) -> None:
        self._audits.append(tokens)

    def admitted_share(self, waiting: int, now: float) -> float:
        """The chance with which to audit a sampled request, while `waiting` audits are queued.

        It does not depend on the request, so the audits stay a fair sample. It moves in steps, since every
        change is sent to the relays.
        """
        backlog = max(0.0, self._busy_until - now) + waiting * fmean(self._audits or [0]) / self._per_second
        half_steps = math.ceil(2 * max(0.0, backlog / _TOLERATED_BACKLOG_SECONDS - 1))
        return math.pow(0.5, half_steps / 2)
