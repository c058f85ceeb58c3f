"""How a check describes itself. The policy, the audit, the verdict and the doctor all read this."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto
from typing import Generic, TypeVar

from driftgate.core.checks.limits import Limits
from driftgate.core.checks.result import CheckResult
from driftgate.core.evidence import Evidence, Transcript

OwnLimits = TypeVar("OwnLimits", bound=Limits)


class Fact(Flag):
    """What a check can ask for. A fact that costs a call to the reference is fetched only if asked for."""

    NONE = 0
    TOKENS = auto()
    """The candidate reported the reply's tokens, so they were not rebuilt from its text."""
    LOGPROBS = auto()
    """The candidate reported its logprobs."""
    GREEDY = auto()
    """The candidate can be made to pick the likeliest token."""
    PROMPT = auto()
    """The candidate's prompt ids, and `Transcript.rendered`."""
    DECODED = auto()
    """`Transcript.decoded`."""
    END_TOKENS = auto()
    """`Transcript.end_tokens`, which needs real token ids from the candidate."""
    SAMPLER = auto()
    """`Transcript.sampler`."""


@dataclass(frozen=True, slots=True)
class Check(Generic[OwnLimits]):
    name: str
    """The name of the check's table in a policy, and its label in records and metrics."""
    limits: type[OwnLimits]
    on_transcript: Callable[[Transcript, OwnLimits], CheckResult] | None = None
    """Judges what was asked, generated and delivered. Its findings count without being confirmed."""
    on_rows: Callable[[Evidence, OwnLimits], CheckResult] | None = None
    """Judges the two servers' logprobs. A finding counts only once the reference has confirmed it."""
    needs: Fact = Fact.NONE
    """The facts that the check cannot judge without. If the reference failed to give one, that field of the
    transcript is None, and the check must return `left_out`."""
    uses: Fact = Fact.NONE
    """The facts that help the check find more faults, but that it can run without."""
    judges_picks: bool = False
    """`on_rows` judges which token was picked, so it gets the reference's logprobs after any penalties."""
    for_recordings: bool = False
    """The check is meant for `compare`, so a verdict on traffic does not list it as untested."""
    suggests: str | None = None
    """Completes "The pattern suggests a fault in ...". If None, the kind of traffic that failed decides."""
