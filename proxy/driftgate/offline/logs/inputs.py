"""The requests of several logs as one stream, with counts of the records that could not be used."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from driftgate.core.config import ConfigError
from driftgate.offline.logs.read import display_name, read_log
from driftgate.offline.logs.record import LoggedRequest, Problem, Unusable

EXAMPLES_PER_REASON = 5

_MAY_HIDE_MORE = (Problem.CUT_OFF, Problem.NOT_JSON, Problem.TOO_DEEP, Problem.TOO_LARGE)


@dataclass(frozen=True, slots=True)
class Entry:
    source: str  # FILE:LINE
    request: LoggedRequest
    progress: float | None  # share of all the logs read so far


class Inputs:
    def __init__(
        self, paths: Sequence[str | Path], body_field: str | None = None, limit: int | None = None
    ) -> None:
        """Reads each file up to its first request, so that an unusable file is refused before work starts."""
        self.requests = 0
        self.unusable: Counter[str] = Counter()
        self._hidden = 0
        """An estimate of how many records came after damage in a file, and so were never seen."""
        self.examples: list[dict[str, str]] = []
        self._paths = [str(path) for path in paths]
        self.names = ", ".join(display_name(p if p == "-" else Path(p).resolve()) for p in self._paths)
        self._body_field = body_field
        self._limit = limit
        for path in self._paths:
            if path != "-" and not Path(path).is_fifo():
                next(self._requests_in(path, count=False))

    def __iter__(self) -> Iterator[Entry]:
        for done, path in enumerate(self._paths):
            for request in self._requests_in(path, count=True):
                self.requests += 1
                progress = None if request.progress is None else (done + request.progress) / len(self._paths)
                if self._limit:
                    progress = max(progress or 0, self.requests / self._limit)
                yield Entry(f"{display_name(path)}:{request.line}", request, progress)
                if self.requests == self._limit:
                    return

    def account(self) -> dict[str, Any]:
        return {"requests": self.requests, "unusable": dict(self.unusable), "examples": self.examples}

    @property
    def unread(self) -> dict[str, int]:
        """The generation requests that could not be replayed so far, by kind of traffic."""
        images = self.unusable[Problem.REMOTE_MEDIA]
        unreadable = self.unusable.total() - self.unusable[Problem.NOT_GENERATION] - images + self._hidden
        return {kind: count for kind, count in (("unreadable", unreadable), ("images", images)) if count}

    def _requests_in(self, path: str, count: bool) -> Iterator[LoggedRequest]:
        first_problem, usable, progress = None, 0, None
        last_reasons: list[Problem] = []
        for entry in read_log(path, body_field=self._body_field):
            if isinstance(entry, LoggedRequest):
                usable, progress, last_reasons = usable + 1, entry.progress, []
                yield entry
            else:
                first_problem, last_reasons = first_problem or entry, [*last_reasons[-1:], entry.reason]
                if count:
                    self._count(path, entry)
        # A missing bracket or damaged gzip data is reported as one record, but hides the rest of the file.
        # Estimate how many requests that was, from the share of the file that had been read.
        damaged = Problem.DAMAGED in last_reasons[-1:]
        if count and usable and (damaged or (len(last_reasons) == 1 and last_reasons[0] in _MAY_HIDE_MORE)):
            remaining = round(usable * (1 - progress) / progress) if progress else 0
            self._hidden += max(remaining - 1, usable if damaged else 0)
        if not usable:
            why = f" Line {first_problem.line}: {first_problem.detail}" if first_problem else ""
            raise ConfigError(f"{display_name(path)}: holds no usable request.{why}")

    def _count(self, path: str, entry: Unusable) -> None:
        source, reason = f"{display_name(path)}:{entry.line}", entry.reason.value
        self.unusable[reason] += 1
        if self.unusable[reason] <= EXAMPLES_PER_REASON:
            self.examples.append({"source": source, "reason": reason, "detail": entry.detail})
