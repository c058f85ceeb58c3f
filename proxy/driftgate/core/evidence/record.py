"""The result of an audit. Records are stored, so a change here must keep old ones readable."""

import hashlib
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

from driftgate.core.evidence.reasons import AuditError, Neutral, Reason, Unauditable, Unavailable

Outcome = Literal["clean", "violation", "reference_fault", "skipped", "error"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)

Method = Literal["scoring", "probes", "regeneration"]

EvidenceLevel = Literal["logprobs", "ids", "text"]

Stage = Literal["prompt", "model", "delivery"]
"""In order: request to prompt tokens, prompt tokens to reply tokens, reply tokens to what the client got."""

SAMPLING_BETS = {
    "hotter": "hotter than asked",
    "much_hotter": "much hotter than asked",
    "colder": "colder than asked",
    "much_colder": "much colder than asked",
    "greedy": "almost greedily",
    "missing_best": "as if the best token were missing",
}
"""Wrong samplers that the verdict tests for. Each key is a measure of the sampling check."""

CONTROL = "control"
"""Marks a control: an unsampled request that is relayed untouched, and audited from its text alone."""
SAMPLED_PER_CONTROL = 10

BASELINE = "baseline"
"""Marks a request from a trusted build's recording, whose reply is compared with the recorded one."""
DRILL = "drill"
"""Marks a request that a drill wrote. It is counted like one that was sampled at the base rate."""

LARGE_REQUEST_BYTES = 4096
"""About 1,000 tokens of English. Unlike its tokens, a request's size is known when it is sampled."""

_IDENTIFIER = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)


def identifier(value: object) -> str | None:
    """The value, if it looks like an id. Anything else could be private text, and is not stored."""
    return value if isinstance(value, str) and _IDENTIFIER.fullmatch(value) else None


def fingerprint(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


@dataclass(frozen=True, slots=True)
class Finding:
    """One limit that one choice exceeded. Positions count the choice's tokens from 0."""

    check: str
    measure: str
    position: int
    value: float
    limit: float
    suspects: tuple[int, ...] = ()
    """The positions that weigh most in the value, worst first."""
    pooled: bool = False
    """The value is a mean over positions, not the value at one."""
    choice: int = 0
    gross: bool = False
    explanation: str | None = None
    """What went wrong and where, if the measure and its limit do not say so. Never a client's text."""
    shared: bool = False
    """The reference delivered the same faulty reply when it wrote the same text."""

    @classmethod
    def counted(cls, check: str, what: str, position: int, explanation: str, count: int = 1) -> Self:
        """A finding of something that should never happen, and happened `count` times."""
        return cls(check, f"count of {what}", position, count, 0, explanation=explanation)

    @property
    def severity(self) -> float:
        return self.value / (self.limit or 1e-3)

    @property
    def message(self) -> str:
        if self.explanation:
            notes = (
                f" (choice {self.choice})" * bool(self.choice)
                + ", and the reference does the same" * self.shared
            )
            return f"{self.check}: {self.explanation}{notes}"
        where = f"position {self.position}" + (f" of choice {self.choice}" if self.choice else "")
        return (
            f"{self.check}: {self.measure} is {self.value:.4g}, over the limit of {self.limit:.4g}, "
            f"{'worst at' if self.pooled else 'at'} {where}"
        )


@dataclass(frozen=True, slots=True)
class ChoiceResult:
    """The numbers of one audited choice."""

    index: int
    tokens: int
    checked: int
    """Positions at which a check compared the two servers."""
    method: Method | None
    measures: dict[str, dict[str, float]]
    """By check, then by measure."""
    left_out: dict[str, str]
    """Why each of the other checks did not apply."""
    self_diff: float | None = None
    """The largest difference between the reference's scoring and its probes, where both were taken."""
    drift_by_position: tuple[float | None, ...] = ()
    """Mean drift at position 0, at 1, at 2 to 3, at 4 to 7, and so on. None where it was not measured."""


@dataclass(slots=True)
class Traits:
    """What kind of request was audited. A field is None if the audit ended before it could tell."""

    endpoint: str = "chat"
    request_bytes: int = 0
    load: int = 0
    """Other requests in flight when it arrived."""
    drawn: tuple[str, ...] = ("base",)
    """Why it was audited: `base` for the ordinary sample rate, `large`, `tools` or both if only those higher
    rates picked it, `CONTROL`, or `BASELINE`. A drill's request has `base` and `DRILL`."""
    streamed: bool | None = None
    greedy: bool | None = None
    tools: bool | None = None
    media: bool | None = None
    options: tuple[str, ...] = ()
    """The known fields that the request sets. Unknown names are left out, as they are a client's own text."""
    model: str | None = None
    """Only ever a name that the candidate lists, so never a client's own text."""
    replica: str | None = None
    """The `--replica` of the proxy that relayed it."""
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    cache_hit: bool | None = None


@dataclass(slots=True)
class Cost:
    """What the audit asked of the reference."""

    scoring_calls: int = 0
    probes: int = 0
    tokens: int = 0
    """Tokens that the reference computed. If it does not report its cache hits, they are estimated."""
    cached_tokens: int = 0


@dataclass(slots=True)
class Record:
    """One audit. It is filled in as the audit goes, and not changed once it has an outcome."""

    outcome: Outcome = "error"
    reason: str | None = None
    """A `Reason`'s value. It is a string, since a newer release that shares the ledger may know others."""
    detail: str | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    time: float = field(default_factory=time.time)
    """When the request arrived."""
    source: str | None = None
    """For a replayed request, its file and line."""
    item: str | None = None
    """Names the logged request or the recorded item, so that a resumed run can skip it."""
    traceparent: str | None = None
    request_id: str | None = None
    """The request's `X-Request-Id`, or else the reply's."""
    reply_id: str | None = None
    """The `id` field of the reply's body."""
    urls: tuple[str, str] | None = None
    """In a fleet, this replica's candidate and reference URLs. The run stores only the first replica's."""
    traits: Traits = field(default_factory=Traits)
    findings: list[Finding] = field(default_factory=list)
    choices: list[ChoiceResult] = field(default_factory=list)
    flagged: bool = False
    """The screen exceeded a limit, and no probe confirmed or cleared that."""
    neutral: bool = False
    """The audit was skipped for a reason that says nothing about the candidate."""
    unavailable: bool = False
    """The request failed because the candidate was down or overloaded."""
    withheld: bool = False
    fingerprint: str | None = None
    """Equal for the same prompt and reply."""
    prompt_fingerprint: str | None = None
    """Equal for the same prompt, whatever the reply."""
    seed_fingerprint: str | None = None
    conversation: str | None = None
    """Equal for the steps of one conversation."""
    earlier_steps: int = 0
    """How many requests of the same conversation the auditor had seen before this one."""
    evidence: EvidenceLevel = "logprobs"
    unverified: tuple[Stage, ...] = ()
    """The stages that the engines or the API give no way to verify. The verdict names them as blind spots."""
    counted_choice: int = 0
    """The one choice, drawn at random, whose ordinary findings count toward `fail`."""
    build_changed: bool = False
    """The candidate was replaced around this time, so the reply may be either build's."""
    ends_round: bool = False
    """This is the last request of a completed round of baseline prompts."""
    by_itself: bool = False
    """The candidate was its own reference."""
    waived: tuple[str, ...] = ()
    scoring_fault: str | None = None
    """Why the reference's scoring was not trusted when this audit ended."""
    cache_fault: str | None = None
    """Why the reference's prefix cache was not trusted when this audit ended."""
    oldest_open: float | None = None
    """The arrival time of the run's oldest request whose audit was still open when this record was stored."""
    outran: int = 0
    """For a violation: how many requests that arrived before this one still had open audits."""
    outran_in_replica: int | None = None
    """Like `outran`, but counting only the requests of this record's replica."""
    cost: Cost = field(default_factory=Cost)
    content: dict[str, Any] | None = None
    """The request, the reply and its rows. Kept only under `--keep-content`."""

    @property
    def work_done(self) -> Cost:
        """`cost`, unless the reference never answered what was asked."""
        return (
            Cost() if self.reason in (Reason.REFERENCE_TIMEOUT, Reason.REFERENCE_UNREACHABLE) else self.cost
        )

    @property
    def could_not_finish(self) -> bool:
        """Whether the audit broke down. A replay or a drill gives up after many such audits in a row."""
        return self.outcome == "error" or self.reason == Reason.ENGINE_UNKNOWN

    def end_with(self, why: Unauditable | AuditError) -> None:
        self.outcome = "skipped" if isinstance(why, Unauditable) else "error"
        self.reason, self.detail = why.reason.value, why.detail
        self.neutral, self.unavailable = isinstance(why, Neutral), isinstance(why, Unavailable)


@dataclass(frozen=True, slots=True)
class Progress:
    """An offline command's progress so far."""

    share: float | None
    counts: Mapping[str, int]
    doing: str = ""
