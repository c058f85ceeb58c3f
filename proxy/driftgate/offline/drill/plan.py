"""Which kinds of request a drill sends next, and the results so far for each kind.

Every kind is tried first. A violation earns its kind more requests at once, so that a fault in one kind fails
the run soon. That is fair to an honest build, whose chance of a violation is under the budget in every kind.
"""

import random
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from driftgate.core.evidence import Reason, Record
from driftgate.core.verdict.kinds import kinds_of
from driftgate.core.wire.jsontext import Json
from driftgate.offline.drill.kinds import Kind

FIRST_TRIES = 2
"""One streamed, and one not."""
MAX_TRIES = 6
"""A kind is given up if none of its first `MAX_TRIES` requests could be judged."""
FOLLOW_UPS = 8


@dataclass(slots=True)
class Tried:
    """What has become of one kind's requests."""

    sent: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    """`clean`, `violation`, `refused` by both servers, `waived` by the policy, and `unjudged`."""
    found: str | None = None
    """The first violation or, without one, the first reason for not judging a reply."""

    @property
    def covered(self) -> bool:
        """Whether the kind was judged, or need not be."""
        judged = self.outcomes["clean"] + self.outcomes["violation"]
        accounted = self.outcomes.total() - self.outcomes["unjudged"]
        return accounted >= FIRST_TRIES or (judged > 0 and self.sent >= MAX_TRIES)


class Plan:
    def __init__(self, kinds: list[Kind], rng: random.Random, waived: Iterable[str]) -> None:
        self.kinds = {kind: Tried() for kind in kinds}
        self._rng, self._waived = rng, set(waived)
        self._waiting = deque(kind for kind in kinds for _ in range(max(FIRST_TRIES, kind.at_once or 0)))

    def next_batch(self, size: int) -> list[Kind]:
        """A kind for each of the requests to send at once."""
        if not self._waiting:
            self._waiting += (
                kind for kind, seen in self.kinds.items() if not seen.covered and seen.sent < MAX_TRIES
            )
        if not self._waiting:
            usable = [kind for kind, seen in self.kinds.items() if kind.weight and seen.outcomes["clean"]]
            return self._rng.choices(usable, [kind.weight for kind in usable], k=size) if usable else []
        first, batch = self._waiting[0], list[Kind]()
        while self._waiting and len(batch) < (first.at_once or size):
            if (following := self._waiting[0]) is not first and (first.at_once or following.at_once):
                break
            batch.append(self._waiting.popleft())
        return batch

    def note(self, kind: Kind, record: Record) -> None:
        seen, own = self.kinds[kind], [each for each in record.findings if not each.shared]
        if own:
            seen.found = seen.found if seen.outcomes["violation"] else own[0].message
            if self._waiting.count(kind) < FOLLOW_UPS:
                self._waiting.extendleft([kind] * FOLLOW_UPS)
            outcome = "violation"
        elif record.outcome in ("clean", "violation"):
            seen.found, outcome = (
                seen.found or next((each.message for each in record.findings), None),
                "clean",
            )
        else:
            refused = record.neutral and record.reason == Reason.CLIENT_ERROR
            waived = record.outcome == "skipped" and not self._waived.isdisjoint(kinds_of(record))
            seen.found = seen.found or record.detail or record.reason
            outcome = "refused" if refused else "waived" if waived else "unjudged"
        seen.outcomes[outcome] += 1

    @property
    def has_suspects(self) -> bool:
        """Whether requests that follow up a violation are still to be sent."""
        return any(self.kinds[kind].outcomes["violation"] for kind in self._waiting)

    @property
    def is_complete(self) -> bool:
        """Whether every kind is covered or given up, and nothing is left to follow up."""
        return not self._waiting and all(
            seen.covered or seen.sent >= MAX_TRIES for seen in self.kinds.values()
        )

    def why_no_pass(self) -> str | None:
        """Why the drill cannot pass, whatever its audits add up to."""
        open_kinds = {kind.name: seen for kind, seen in self.kinds.items() if not seen.covered}
        unjudged = [name for name, seen in open_kinds.items() if seen.sent >= MAX_TRIES]
        untried = [name for name in open_kinds if name not in unjudged]
        sentences = [
            *[f"These kinds of request were not tried enough: {'; '.join(untried)}."] * bool(untried),
            *[f"These kinds of request could not be judged: {'; '.join(unjudged)}."] * bool(unjudged),
            *["A violation was not followed up to the end."] * self.has_suspects,
        ]
        return " ".join(sentences) or None

    def table(self) -> list[Json]:
        names = "clean", "violation", "refused", "waived", "unjudged"
        return [
            {"kind": kind.name, **{name: seen.outcomes[name] for name in names}, "found": seen.found}
            for kind, seen in self.kinds.items()
        ]
