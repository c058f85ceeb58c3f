"""Asks the candidate for less evidence when the audit's fields make it fail or refuse requests.

A failure reaches the client, so after a few failures such requests are no longer edited. A refusal only costs
a second try, so a few refusals lower the evidence by one level. Both may have had another cause, so the
fields are tried again after a while.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import structlog

from driftgate.core.evidence import LARGE_REQUEST_BYTES, EvidenceLevel, Reason, Record, Traits
from driftgate.core.policy.traffic import kind_words

MAX_FAILURES = 3
MAX_REFUSALS = 3
RETRY_SECONDS = 600
"""How long until the fields are tried again. After failures, the wait doubles with each try."""

# The audit's fields are cleared of blame after this many successes in a row with them, or this many failures
# in a row without them.
_EDITED_ANSWERS = 10
_UNEDITED_FAILURES = 2

_MAX_SHAPES = 1000
_MAX_SHAPES_NAMED = 3
_LEVELS: tuple[EvidenceLevel, ...] = ("text", "ids", "logprobs")
_FAILURES = (Reason.CANDIDATE_ERROR, Reason.CANDIDATE_BROKE_OFF, Reason.CANDIDATE_STALLED)

log = structlog.get_logger()


class Shape(NamedTuple):
    """A class of requests that take one code path in an engine. The audit's fields may break only some."""

    api: str
    model: str | None
    large: bool
    options: tuple[str, ...]

    @classmethod
    def of(cls, traits: Traits) -> Self:
        return cls(traits.endpoint, traits.model, traits.request_bytes >= LARGE_REQUEST_BYTES, traits.options)

    def __str__(self) -> str:
        words = "large " * self.large + kind_words(f"api={self.api}")
        return words + (f" with {'+'.join(self.options)}" if self.options else "")


class Allowance(NamedTuple):
    """How much evidence may be asked of the candidate just now. The relays get a copy."""

    working: Mapping[Shape, int] = {}
    """For each shape on which the audit's fields have worked, how many more failures are allowed."""
    untried: int = MAX_FAILURES
    """How many more failures are allowed for all the other shapes together."""
    lowered: Mapping[Shape, EvidenceLevel] = {}

    def level(
        self, traits: Traits, wanted: EvidenceLevel, failed_since: Sequence[Shape] = ()
    ) -> EvidenceLevel:
        """The level to ask for. `failed_since` has the shape of each failure too recent for this copy."""
        shape = Shape.of(traits)
        if shape in self.working:
            left = self.working[shape] - failed_since.count(shape)
        else:
            left = self.untried - sum(each not in self.working for each in failed_since)
        return min(wanted, self.lowered.get(shape, wanted), key=_LEVELS.index) if left > 0 else "text"


def may_blame_fields(record: Record) -> bool:
    """Whether the candidate took an edited request, and failed on it."""
    return record.evidence != "text" and _failed(record)


def _failed(record: Record) -> bool:
    return record.reason in _FAILURES and not record.unavailable


class _Failures:
    """Counts the candidate's failures that the audit's fields may have caused."""

    def __init__(self) -> None:
        self.by_shape: Counter[Shape] = Counter()
        self.latest = float("-inf")
        self._allowed = MAX_FAILURES
        self._retries = 0

    def left(self, now: float) -> int:
        if self.by_shape.total() >= self._allowed and now >= self.latest + RETRY_SECONDS * 2**self._retries:
            self._allowed, self._retries = self.by_shape.total() + 1, self._retries + 1
        return self._allowed - self.by_shape.total()

    def add(self, shape: Shape, now: float) -> None:
        self.by_shape[shape] += 1
        self.latest = now
        if self.left(now) == 0:
            log.warning("evidence lowered", to="text", detail=f"The audit's fields may make {shape} fail.")

    def clear(self, shape: Shape) -> None:
        del self.by_shape[shape]
        if not self.by_shape:
            self._allowed, self._retries = MAX_FAILURES, 0


class StepDown:
    """Tracks failures and refusals by shape. Every `now` is a Unix time, like `Record.time`."""

    def __init__(self) -> None:
        self._working: dict[Shape, _Failures] = {}
        self._untried = _Failures()
        # Each of these counts only what happened in a row.
        self._edited_answers: Counter[Shape] = Counter()
        self._unedited_failures: Counter[Shape] = Counter()
        self._refusals: Counter[Shape] = Counter()
        self._lowered: dict[Shape, tuple[EvidenceLevel, float]] = {}
        """Each shape's lowered level, and the time at which that expires."""

    def answered(self, record: Record) -> None:
        """Note that the candidate answered with 200 on the first try, with any added fields in place."""
        shape = Shape.of(record.traits)
        if record.evidence == "text":
            del self._unedited_failures[shape]
            return
        del self._refusals[shape]
        self._untried.clear(shape)
        if shape not in self._working and len(self._working) < _MAX_SHAPES:
            self._working[shape] = _Failures()
        if shape in self._working and self._working[shape].by_shape:
            self._edited_answers[shape] += 1
            if self._edited_answers[shape] >= _EDITED_ANSWERS:
                self._working[shape].clear(shape)

    def ended(self, record: Record, now: float) -> None:
        shape = Shape.of(record.traits)
        failures = self._working.get(shape, self._untried)
        if record.reason == Reason.FIELDS_REFUSED:
            self._refused(shape, record.evidence, now)
        elif may_blame_fields(record):
            del self._edited_answers[shape]
            # One crash fails every request in flight. Where the fields have worked, that counts once.
            if failures is self._untried or record.time > failures.latest:
                failures.add(shape, now)
        elif _failed(record) and not record.traits.media and shape in failures.by_shape:
            self._unedited_failures[shape] += 1
            if self._unedited_failures[shape] >= _UNEDITED_FAILURES:
                del self._unedited_failures[shape]
                failures.clear(shape)

    def allowance(self, now: float) -> Allowance:
        working = {shape: failures.left(now) for shape, failures in self._working.items()}
        self._lowered = {shape: each for shape, each in self._lowered.items() if now < each[1]}
        lowered = {shape: level for shape, (level, _) in self._lowered.items()}
        return Allowance(working, self._untried.left(now), lowered)

    def notes(self, now: float) -> Iterator[str]:
        """A sentence for the verdict about each step down that is in force."""
        allowance = self.allowance(now)
        failing = [shape for shape, left in allowance.working.items() if left <= 0]
        if failing or allowance.untried <= 0:
            others = ", and for any on which they have not yet worked" * (allowance.untried <= 0)
            named = _listed([*failing, *(self._untried.by_shape if others else ())])
            yield (
                "The candidate failed requests that had the audit's fields, so evidence is stepped down to "
                f"text for {named}{others}."
            )
        for level in sorted(set(allowance.lowered.values())):
            named = _listed([shape for shape, each in allowance.lowered.items() if each == level])
            yield (
                f"The candidate refuses the audit's fields, so evidence is stepped down to {level} "
                f"for {named}."
            )

    def _refused(self, shape: Shape, asked: EvidenceLevel, now: float) -> None:
        self._refusals[shape] += 1
        if self._refusals[shape] >= MAX_REFUSALS:
            del self._refusals[shape]
            level = _LEVELS[max(0, _LEVELS.index(asked) - 1)]
            self._lowered[shape] = level, now + RETRY_SECONDS
            log.warning("evidence lowered", to=level, detail=f"The candidate refuses the fields on {shape}.")


def _listed(shapes: Sequence[Shape]) -> str:
    more = len(shapes) - _MAX_SHAPES_NAMED
    return ", ".join(map(str, shapes[:_MAX_SHAPES_NAMED])) + (f" and {more:,} more kinds" if more > 0 else "")
