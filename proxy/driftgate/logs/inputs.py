"""The requests of several logs as one stream, and an account of the records that hold none."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from driftgate.config import ConfigError, printable
from driftgate.logs.read import read_log
from driftgate.logs.record import Logged, Unusable

EXAMPLES_PER_REASON = 5

_MAY_HIDE_THE_REST = [[reason] for reason in ("cut_off", "not_json", "too_deep", "too_large")]


@dataclass(frozen=True, slots=True)
class Entry:
    source: str
    """The file and line."""
    request: Logged
    progress: float | None
    """Share of all the logs that has been read."""


class Inputs:
    def __init__(
        self, paths: Sequence[str | Path], body_field: str | None = None, limit: int | None = None
    ) -> None:
        """Each file is read up to its first request, so that a useless one is refused before any work
        is done."""
        self.requests = 0
        self.unusable: Counter[str] = Counter()
        self._hidden = 0
        """An estimate of the records that lie behind damage, and so were not even counted."""
        self.examples: list[dict[str, str]] = []
        self._paths = [str(path) for path in paths]
        self.names = ", ".join(
            _name(path if path == "-" else str(Path(path).resolve())) for path in self._paths
        )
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
                yield Entry(f"{_name(path)}:{request.line}", request, progress)
                if self.requests == self._limit:
                    return

    def account(self) -> dict[str, Any]:
        return {"requests": self.requests, "unusable": dict(self.unusable), "examples": self.examples}

    @property
    def unread(self) -> dict[str, int]:
        """The generation requests that could not be replayed so far, by kind of traffic."""
        images = self.unusable["remote_media"]
        unreadable = self.unusable.total() - self.unusable["not_generation"] - images + self._hidden
        return {kind: count for kind, count in (("unreadable", unreadable), ("images", images)) if count}

    def _requests_in(self, path: str, count: bool) -> Iterator[Logged]:
        first_problem, usable, progress = None, 0, None
        at_the_end: list[str] = []
        for entry in read_log(path, body_field=self._body_field):
            if isinstance(entry, Logged):
                usable, progress, at_the_end = usable + 1, entry.progress, []
                yield entry
            else:
                first_problem, at_the_end = first_problem or entry, [*at_the_end[-1:], entry.reason]
                if count:
                    self._count(path, entry)
        # A lost bracket or damaged gzip data is one record, however much of the file lies behind it.
        if count and usable and (at_the_end[-1:] == ["damaged"] or at_the_end in _MAY_HIDE_THE_REST):
            behind = round(usable * (1 - progress) / progress) if progress else 0
            self._hidden += max(behind - 1, usable if at_the_end[-1] == "damaged" else 0)
        if not usable:
            why = f" Line {first_problem.line}: {first_problem.detail}" if first_problem else ""
            raise ConfigError(f"{_name(path)}: holds no usable request.{why}")

    def _count(self, path: str, entry: Unusable) -> None:
        self.unusable[entry.reason] += 1
        if self.unusable[entry.reason] <= EXAMPLES_PER_REASON:
            self.examples.append(
                {"source": f"{_name(path)}:{entry.line}", "reason": entry.reason, "detail": entry.detail}
            )


def _name(path: str) -> str:
    return "standard input" if path == "-" else printable(path)
