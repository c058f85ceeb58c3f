"""The kinds of traffic that a request belongs to, and how much of each kind went unchecked."""

import functools
from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from driftgate.evidence import CANDIDATE_FAILURES, Record
from driftgate.policy.traffic import (
    KINDS,
    KINDS_BY_SKIP,
    MODEL,
    PROMPT_LENGTHS,
    REPLY_LENGTHS,
    UNCHECKED_REFUSAL,
)

_ORDER = {name: at for at, name in enumerate(KINDS)}


class Served(NamedTuple):
    """One sampled request, as far as coverage goes."""

    kinds: tuple[str, ...]
    cause: str | None
    """Why it was not checked, or None if it was."""

    @property
    def failed(self) -> bool:
        return self.cause in CANDIDATE_FAILURES


def kinds_of(record: Record) -> tuple[str, ...]:
    traits = record.traits
    return _kinds(
        traits.endpoint,
        record.reason if record.reason in KINDS_BY_SKIP else None,
        traits.model,
        (traits.media, traits.tools, traits.greedy, traits.streamed),
        bisect(PROMPT_LENGTHS, traits.prompt_tokens or 0),
        bisect(REPLY_LENGTHS, traits.reply_tokens or 0),
    )


@functools.lru_cache(4096)
def _kinds(
    api: str,
    skip: str | None,
    model: str | None,
    flags: tuple[bool | None, ...],
    prompt_steps: int,
    reply_steps: int,
) -> tuple[str, ...]:
    media, tools, greedy, streamed = flags
    kinds = (
        f"api={api}",
        skip,
        None if model is None else MODEL + model,
        "images" if media else None,
        "tools" if tools else None,
        None if greedy is None else "greedy" if greedy else "sampled",
        None if streamed is None else "streamed" if streamed else "unstreamed",
        *(f"prompt_tokens>={least}" for least in PROMPT_LENGTHS[:prompt_steps]),
        *(f"reply_tokens>={least}" for least in REPLY_LENGTHS[:reply_steps]),
    )
    return tuple(filter(None, kinds))


@dataclass(slots=True)
class Counts:
    """Of some sampled requests: how many there were, and why those that were not checked were not."""

    requests: int = 0
    unjudged: Counter[str] = field(default_factory=Counter)
    failed: Counter[str] = field(default_factory=Counter)
    """By the candidate's own failures."""

    def add(self, served: Served, count: int) -> None:
        self.requests += count
        if served.cause:
            (self.failed if served.failed else self.unjudged)[served.cause] += count

    @property
    def checked(self) -> int:
        return self.requests - self.unjudged.total() - self.failed.total()

    @property
    def coverage(self) -> float:
        return self.checked / self.requests if self.requests else 0.0


class Breakdown:
    """Some sampled requests by kind. One of a waived kind that was not judged is only in `waived`."""

    def __init__(self, requests: Mapping[Served, int], waived_kinds: list[str]) -> None:
        self.overall = Counts()
        self.waived = dict.fromkeys(waived_kinds, 0)
        by_kind: dict[str, Counts] = {}
        for served, count in requests.items():
            if kind := self.waiver_for(served):
                self.waived[kind] += count
                continue
            self.overall.add(served, count)
            for kind in served.kinds:
                by_kind.setdefault(kind, Counts()).add(served, count)
        in_order = sorted(by_kind, key=lambda kind: (_ORDER.get(kind, _ORDER["tools"] - 0.5), kind))
        self.kinds = {kind: by_kind[kind] for kind in in_order}

    def waiver_for(self, served: Served) -> str | None:
        """No waiver covers the candidate's own failures. A refusal may be one, so it needs its own."""
        if served.cause is None or served.failed:
            return None
        kinds = (UNCHECKED_REFUSAL,) if served.cause == UNCHECKED_REFUSAL else served.kinds
        return next((kind for kind in self.waived if kind in kinds), None)


class Traffic:
    """The sampled requests that bear on a pass: the latest few in order, and all of them as counts."""

    def __init__(self, size: int) -> None:
        self.latest: deque[Served] = deque(maxlen=size)
        self.ever: Counter[Served] = Counter()

    def add(self, served: Served) -> None:
        self.latest.append(served)
        self.ever[served] += 1

    def requests_until(self, matches: Callable[[Served], bool], share: float) -> int:
        """How many more checked requests it takes until at most `share` of the latest ones match."""
        flags = [matches(each) for each in self.latest]
        size, count, steps, dropped = len(flags), sum(flags), 0, 0
        while count > share * size + 1e-9:
            if size == self.latest.maxlen:
                count, dropped = count - flags[dropped], dropped + 1
            else:
                size += 1
            steps += 1
        return steps
