"""Asking the candidate for less evidence when the audit's fields make it fail or refuse requests.

A failure reaches the client, so a few of them end all editing of such requests. A refusal only costs a second
try, so a few of them lower the evidence by one level. Either may have had another cause, so the fields are
tried again after a while.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, Self

import structlog

from driftgate.evidence import EvidenceLevel, Record, Traits
from driftgate.policy.traffic import kind_words

MAX_FAILURES = 3
MAX_REFUSALS = 3
RETRY_SECONDS = 600
"""After failures, it doubles with each try."""
_FAILURES_THAT_CLEAR_THE_FIELDS = 2
"""In a row, among requests that were not edited."""

_LEVELS: tuple[EvidenceLevel, ...] = ("text", "ids", "logprobs")

log = structlog.get_logger()


class Shape(NamedTuple):
    """Requests that an engine serves by the same code. It may mind the fields in some shapes only."""

    api: str
    streamed: bool
    tools: bool
    model: str | None

    @classmethod
    def of(cls, traits: Traits) -> Self:
        return cls(traits.endpoint, bool(traits.streamed), bool(traits.tools), traits.model)

    def __str__(self) -> str:
        words = f"{'streamed' if self.streamed else 'unstreamed'} {kind_words(f'api={self.api}')}"
        return words + " with tools" * self.tools + (f" for {self.model!r}" if self.model else "")


class Allowance(NamedTuple):
    """What may be asked of the candidate just now. The relays get a copy."""

    failures_left: int = MAX_FAILURES
    sound: frozenset[Shape] = frozenset()
    """The shapes whose last edited request was answered. These stay edited, whatever the others do."""
    lowered: Mapping[Shape, EvidenceLevel] = {}

    def level(
        self, traits: Traits, wanted: EvidenceLevel, failed_since: Collection[Shape] = ()
    ) -> EvidenceLevel:
        """`failed_since` has the shape of each failure that this copy may not include."""
        shape = Shape.of(traits)
        if len(failed_since) >= self.failures_left and (shape in failed_since or shape not in self.sound):
            return "text"
        return min(wanted, self.lowered.get(shape, wanted), key=_LEVELS.index)


def may_blame_fields(record: Record) -> bool:
    """Whether the candidate took an edited request, and failed on it."""
    return record.evidence != "text" and _crashed(record)


def _crashed(record: Record) -> bool:
    return record.reason in ("candidate_error", "candidate_broke_off") and not record.unavailable


class StepDown:
    def __init__(self) -> None:
        self._sound: set[Shape] = set()
        # Each of these counts only what happened in a row.
        self._failures: Counter[Shape] = Counter()
        self._refusals: Counter[Shape] = Counter()
        self._unedited_failures: Counter[Shape] = Counter()
        self._allowed_failures = MAX_FAILURES
        self._retries = 0
        self._retry_at: float | None = None
        self._lowered: dict[Shape, tuple[EvidenceLevel, float]] = {}
        """Each with the time until which it holds."""

    def answered(self, record: Record) -> None:
        """The candidate answered the request as it was first sent."""
        shape = Shape.of(record.traits)
        if record.evidence == "text":
            del self._unedited_failures[shape]
        else:
            self._sound.add(shape)
            del self._refusals[shape]
            self._clear(shape)

    def ended(self, record: Record, now: float) -> None:
        shape = Shape.of(record.traits)
        if record.reason == "fields_refused":
            self._refused(shape, record.evidence, now)
        elif may_blame_fields(record):
            self._sound.discard(shape)
            self._failures[shape] += 1
            if self._retry_at is None and self._failures.total() >= self._allowed_failures:
                self._retry_at = now + RETRY_SECONDS * 2**self._retries
                log.warning(
                    "evidence lowered", to="text", detail="The candidate fails on the audit's fields."
                )
        elif _crashed(record) and not record.traits.media:
            self._unedited_failures[shape] += 1
            if self._unedited_failures[shape] >= _FAILURES_THAT_CLEAR_THE_FIELDS:
                self._clear(shape)

    def allowance(self, now: float) -> Allowance:
        if self._retry_at is not None and now >= self._retry_at:
            self._allowed_failures = self._failures.total() + 1
            self._retries, self._retry_at = self._retries + 1, None
        lowered = {shape: level for shape, (level, until) in self._lowered.items() if now < until}
        return Allowance(self._allowed_failures - self._failures.total(), frozenset(self._sound), lowered)

    def notes(self, now: float) -> Iterator[str]:
        """For the verdict."""
        allowance = self.allowance(now)
        if allowance.failures_left <= 0:
            yield (
                f"The candidate failed {self._failures.total():,} requests that had the audit's fields, so "
                f"evidence is stepped down to text for {', '.join(map(str, self._failures))}, and for any "
                "others on which the fields have not been seen to work."
            )
        for shape, level in allowance.lowered.items():
            yield (
                f"The candidate refuses the audit's fields, so evidence is stepped down to {level} "
                f"for {shape}."
            )

    def _refused(self, shape: Shape, asked: EvidenceLevel, now: float) -> None:
        self._refusals[shape] += 1
        if self._refusals[shape] >= MAX_REFUSALS:
            del self._refusals[shape]
            level = _LEVELS[max(0, _LEVELS.index(asked) - 1)]
            self._lowered[shape] = level, now + RETRY_SECONDS
            log.warning("evidence lowered", to=level, detail=f"The candidate refuses the fields on {shape}.")

    def _clear(self, shape: Shape) -> None:
        del self._failures[shape]
        if self._failures.total() < self._allowed_failures:
            self._retry_at = None
        if not self._failures:
            self._allowed_failures, self._retries = MAX_FAILURES, 0
