"""Paces the tokens that the reference computes, and says how much of the sample it can keep up with."""

import math
from collections import deque
from statistics import fmean

_TOLERATED_BACKLOG_SECONDS = 10
"""Beyond this backlog, each further span of this length halves the share of the sample that is audited."""
_RECENT_AUDITS = 100

OWN_SHARE = 0.1
"""The largest share of a candidate's time that audit calls may take while it also serves clients."""
_OWN_BURST_SECONDS = 60


class Throttle:
    """Paces tokens to a rate, with a burst of one second's worth.

    With `shares_time`, calls also take no more than `OWN_SHARE` of the time, over a minute. A busy server
    answers more slowly, so it is then asked less.
    """

    def __init__(self, per_second: float, shares_time: bool = False) -> None:
        self._per_second = per_second
        self._shares_time = shares_time
        self._burst = _OWN_BURST_SECONDS if shares_time else 1
        self._busy_until = 0.0
        self._audits: deque[float] = deque(maxlen=_RECENT_AUDITS)
        """How long each recent audit made later ones wait, in seconds."""
        self._extra_seconds = 0.0

    def delay(self, tokens: int, now: float) -> float:
        self._busy_until = max(self._busy_until, now - self._burst) + tokens / self._per_second
        return max(0.0, self._busy_until - now)

    def took(self, seconds: float) -> None:
        if self._shares_time:
            self._busy_until += seconds / OWN_SHARE
            self._extra_seconds += seconds / OWN_SHARE

    def correct(self, tokens: int) -> None:
        """A call computed this many more tokens than it was paced for, or fewer if that is negative."""
        self._busy_until += tokens / self._per_second

    def audited(self, tokens: int) -> None:
        self._audits.append(tokens / self._per_second + self._extra_seconds)
        self._extra_seconds = 0

    def admitted_share(self, waiting: int, now: float) -> float:
        """The chance with which to audit a sampled request, while `waiting` audits are queued.

        It does not depend on the request, so the audits stay a fair sample. It moves in steps, since every
        change is sent to the relays.
        """
        backlog = max(0.0, self._busy_until - now) + waiting * fmean(self._audits or [0])
        half_steps = math.ceil(2 * max(0.0, backlog / _TOLERATED_BACKLOG_SECONDS - 1))
        return math.pow(0.5, half_steps / 2)
