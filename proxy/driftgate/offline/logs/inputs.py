"""The requests of several logs as one stream, with counts of the records that could not be used."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog

from driftgate.offline.logs.read import display_name, read_log
from driftgate.offline.logs.record import LoggedRequest, NoRequestsError, Problem
from driftgate.offline.logs.tally import FileTally

log = structlog.get_logger()

EXAMPLES_PER_REASON = 5

_SKIPPED_FILE = "skipped_file"  # a key of `Inputs.unusable`, beside the values of `Problem`


@dataclass(frozen=True, slots=True)
class Entry:
    source: str  # FILE:LINE
    request: LoggedRequest
    progress: float | None  # share of all the logs read so far


class Inputs:
    def __init__(
        self, paths: Sequence[str | Path], body_field: str | None = None, limit: int | None = None
    ) -> None:
        """Reads each file up to its first request, so that bad input is refused before work starts."""
        self.why_no_pass: str | None = None
        """Why a pass is ruled out: a file was skipped that may hold any number of requests."""
        self.requests = 0
        self.unusable: Counter[str] = Counter()
        self._hidden = 0
        """An estimate of how many records came after damage in a file, and so were never seen."""
        self.examples: list[dict[str, str]] = []
        self._paths = [str(path) for path in paths]
        self.names = ", ".join(display_name(p if p == "-" else Path(p).resolve()) for p in self._paths)
        self._body_field = body_field
        self._limit = limit
        empty = {path: error for path in self._paths if (error := self._why_empty(path))}
        if empty and empty.keys() == set(self._paths):
            raise empty[self._paths[0]]
        # Files with no request go first, so that a replay that stops early has still accounted for them.
        self._paths.sort(key=lambda path: path not in empty)

    def __iter__(self) -> Iterator[Entry]:
        for done, path in enumerate(self._paths):
            tally = FileTally()
            try:
                for request in self._requests_in(path, tally, count=True):
                    yield self._entry(path, request, done)
                    if self.requests == self._limit:
                        return
            except NoRequestsError as error:
                if done == len(self._paths) - 1 and not self.requests:
                    raise
                self._skip(path, error, tally)

    def account(self) -> dict[str, Any]:
        return {"requests": self.requests, "unusable": dict(self.unusable), "examples": self.examples}

    @property
    def unread(self) -> dict[str, int]:
        """The generation requests that could not be replayed so far, by kind of traffic."""
        images = self.unusable[Problem.REMOTE_MEDIA]
        no_requests = self.unusable[Problem.NOT_GENERATION] + self.unusable[_SKIPPED_FILE]
        unreadable = self.unusable.total() - no_requests - images + self._hidden
        return {kind: count for kind, count in (("unreadable", unreadable), ("images", images)) if count}

    def _entry(self, path: str, request: LoggedRequest, files_done: int) -> Entry:
        self.requests += 1
        progress = None if request.progress is None else (files_done + request.progress) / len(self._paths)
        if self._limit:
            progress = max(progress or 0, self.requests / self._limit)
        return Entry(f"{display_name(path)}:{request.line}", request, progress)

    def _why_empty(self, path: str) -> NoRequestsError | None:
        """None if the file has a request, or is a pipe, which can be read only once."""
        try:
            if path != "-" and not Path(path).is_fifo():
                next(self._requests_in(path, FileTally(), count=False))
        except NoRequestsError as error:
            return error
        return None

    def _requests_in(self, path: str, tally: FileTally, count: bool) -> Iterator[LoggedRequest]:
        for item in read_log(path, body_field=self._body_field):
            tally.add(item)
            if isinstance(item, LoggedRequest):
                yield item
            elif count:
                self._count(f"{display_name(path)}:{item.line}", item.reason.value, item.detail)
        tally.read_to_end = True
        if not tally.requests:
            problem = tally.main_problem
            why = f" Line {problem.line}: {problem.detail}" if problem else ""
            raise NoRequestsError(f"{display_name(path)}: holds no usable request.{why}")
        if count:
            self._hidden += tally.hidden_requests
            if tally.newest_first:
                log.warning(
                    "the log lists its newest requests first; sort it by time", file=display_name(path)
                )

    def _skip(self, path: str, error: NoRequestsError, tally: FileTally) -> None:
        name = display_name(path)
        why = str(error).removeprefix(f"{name}: ")
        log.warning("skipped a log", file=name, reason=why)
        self._count(name, _SKIPPED_FILE, f"Warning: this file was skipped: {why}")
        if not tally.understood:
            self.why_no_pass = (
                f"{name} could not be read, and may hold any number of requests. Fix it or leave it out."
            )

    def _count(self, source: str, reason: str, detail: str) -> None:
        self.unusable[reason] += 1
        if self.unusable[reason] <= EXAMPLES_PER_REASON:
            self.examples.append({"source": source, "reason": reason, "detail": detail})
