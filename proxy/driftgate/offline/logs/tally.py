"""What the records of one log say about the file as a whole, such as how many requests damage has hidden."""

from collections import Counter

from driftgate.offline.logs.record import LoggedRequest, Problem, Unusable

_MAY_HIDE_MORE = (Problem.CUT_OFF, Problem.NOT_JSON, Problem.TOO_DEEP, Problem.TOO_LARGE)
_NOT_PARSED = (*_MAY_HIDE_MORE, Problem.NOT_UTF8)
_NOT_UNDERSTOOD = (*_NOT_PARSED, Problem.DAMAGED, Problem.MALFORMED)


class FileTally:
    def __init__(self) -> None:
        self.requests = 0
        self.read_to_end = False
        self.main_problem: Unusable | None = None
        """The first unusable record that may be a generation request, or else the first of any kind."""
        self._reasons: Counter[Problem] = Counter()
        self._latest: LoggedRequest | None = None
        self._reasons_since_latest: list[Problem] = []  # the last two at most
        self._largest_batch = 1
        self._steps_back_in_time = 0

    def add(self, item: LoggedRequest | Unusable) -> None:
        if isinstance(item, Unusable):
            only_other_routes = self._reasons.keys() == {Problem.NOT_GENERATION}
            if self.main_problem is None or (only_other_routes and item.reason != Problem.NOT_GENERATION):
                self.main_problem = item
            self._reasons[item.reason] += 1
            self._reasons_since_latest = [*self._reasons_since_latest[-1:], item.reason]
            return
        if self._latest and self._latest.arrival and item.arrival:
            self._steps_back_in_time += item.arrival < self._latest.arrival
        self.requests += 1
        self._latest, self._reasons_since_latest = item, []
        self._largest_batch = max(self._largest_batch, item.batch_size)

    @property
    def understood(self) -> bool:
        """Whether each record is known to be one request or none, so that none can have gone uncounted."""
        return self.read_to_end and self._reasons.keys().isdisjoint(_NOT_UNDERSTOOD)

    @property
    def newest_first(self) -> bool:
        return self._steps_back_in_time > 0.75 * self.requests

    @property
    def hidden_requests(self) -> int:
        """An estimate of the requests that were lost to damage, beyond one for each unusable record."""
        in_lost_batches = sum(self._reasons[reason] for reason in _NOT_PARSED) * (self._largest_batch - 1)
        return max(in_lost_batches, self._hidden_at_end())

    def _hidden_at_end(self) -> int:
        """A lost bracket or damaged gzip data is reported as one record, but hides the rest of the file."""
        last = self._reasons_since_latest
        damaged = Problem.DAMAGED in last[-1:]
        if self._latest is None or not (damaged or (len(last) == 1 and last[0] in _MAY_HIDE_MORE)):
            return 0
        progress = self._latest.progress
        remaining = round(self.requests * (1 - progress) / progress) if progress else 0
        return max(remaining - 1, self.requests if damaged else 0)
