"""Putting audits back in the order in which their requests arrived.

Quick replies are audited first. If the slow ones are the wrong ones, the audits that have ended are a biased
sample, and only those that arrived before the oldest open audit are a fair one. Each record says when that
audit arrived, so the order follows from the records alone.
"""

import heapq

from driftgate.evidence import Record
from driftgate.verdict.passing import Bearing

MAX_WAITING = 200_000


class ArrivalOrder:
    def __init__(self) -> None:
        self.waiting: list[tuple[float, int, Bearing]] = []
        """A heap, by arrival and then by the order of filing."""
        self.filed = 0
        self.oldest_open: float | None = None

    def add(self, record: Record, bearing: Bearing | None) -> list[Bearing]:
        """Returns the audits whose turn has come."""
        self.filed += 1
        self.oldest_open = oldest = record.oldest_open
        waiting, due = self.waiting, []
        if bearing:
            heapq.heappush(waiting, (bearing.time, self.filed, bearing))
        while waiting and (oldest is None or waiting[0][0] < oldest or len(waiting) > MAX_WAITING):
            due.append(heapq.heappop(waiting)[2])
        return due
