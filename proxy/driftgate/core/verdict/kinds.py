"""The kinds of traffic that a request belongs to, and counts of the requests that went unchecked."""

import functools
from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from driftgate.core.evidence import CANDIDATE_FAILURES, Record
from driftgate.core.policy.traffic import KINDS_BY_SKIP, MODEL, PROMPT_LENGTHS, REPLICA, REPLY_LENGTHS


class SampledRequest(NamedTuple):
    """The two facts about a sampled request that coverage needs."""

    kinds: tuple[str, ...]
    cause: str | None
    """The reason code that says why the request was not checked, or None if it was checked."""

    @property
    def failed(self) -> bool:
        return self.cause in CANDIDATE_FAILURES


def kinds_of(record: Record) -> tuple[str, ...]:
    traits = record.traits
    return _kinds(
        traits.endpoint,
        record.reason if record.reason in KINDS_BY_SKIP else None,
        traits.model,
        traits.replica,
        (traits.media, traits.tools, traits.greedy, traits.streamed),
        bisect(PROMPT_LENGTHS, traits.prompt_tokens or 0),
        bisect(REPLY_LENGTHS, traits.reply_tokens or 0),
    )


@functools.lru_cache(4096)
def _kinds(
    api: str,
    skip: str | None,
    model: str | None,
    replica: str | None,
    flags: tuple[bool | None, ...],
    prompt_steps: int,
    reply_steps: int,
) -> tuple[str, ...]:
    media, tools, greedy, streamed = flags
    kinds = (
        f"api={api}",
        skip,
        None if model is None else MODEL + model,
        None if replica is None else REPLICA + replica,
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
    """Counts some sampled requests. `unjudged` and `failed` count the unchecked ones by reason code."""

    requests: int = 0
    unjudged: Counter[str] = field(default_factory=Counter)
    failed: Counter[str] = field(default_factory=Counter)
    """Requests that the candidate itself failed, such as with a 5xx. `unjudged` leaves these out."""

    def add(self, served: SampledRequest, count: int) -> None:
        self.requests += count
        if served.cause:
            (self.failed if served.failed else self.unjudged)[served.cause] += count

    @property
    def checked(self) -> int:
        return self.requests - self.unjudged.total() - self.failed.total()

    @property
    def coverage(self) -> float:
        return self.checked / self.requests if self.requests else 0.0


class Traffic:
    """The sampled requests that count for coverage: the `latest` in order, and totals of all (`ever`)."""

    def __init__(self, size: int) -> None:
        self.latest: deque[SampledRequest] = deque(maxlen=size)
        self.ever: Counter[SampledRequest] = Counter()

    def add(self, served: SampledRequest) -> None:
        self.latest.append(served)
        self.ever[served] += 1

    def requests_until(self, matches: Callable[[SampledRequest], bool], share: float) -> int:
        """How many more checked requests it takes until `matches` holds for at most `share` of `latest`."""
        flags = [matches(each) for each in self.latest]
        size, count, steps, dropped = len(flags), sum(flags), 0, 0
        while count > share * size + 1e-9:
            if size == self.latest.maxlen:
                count, dropped = count - flags[dropped], dropped + 1
            else:
                size += 1
            steps += 1
        return steps
