"""The ways of checking a reply against the reference's logprobs. Each works in two steps:

screen    Get the reference's logprobs cheaply, run the checks on them, and return what looks wrong.
confirm   Ask again by a second route, usually a cold probe, and keep only the findings that hold.

The ways are `scoring`, `probing`, `regenerating` and `recorded`. `judge` runs the checks for them.
A new way is one module with those two methods, and one line in `LIVE_REFERENCES`.
"""

from collections.abc import Callable
from typing import Protocol

from driftgate.audit.calls.session import Session
from driftgate.audit.references.judge import Judge
from driftgate.audit.references.probing import ProbingReference
from driftgate.audit.references.regenerating import RegeneratingReference
from driftgate.audit.references.scoring import ScoringReference
from driftgate.core.evidence import Finding, Reason, Unauditable
from driftgate.engines import Prober


class Reference(Protocol):
    async def screen(self) -> list[Finding]: ...

    async def confirm(self, findings: list[Finding]) -> None:
        """Also called with no findings, so that a reference can spot-check a clean screen."""


LIVE_REFERENCES: list[tuple[Callable[[Session], object], Callable[[Judge], Reference]]] = [
    (lambda session: session.scorer and session.server.trust.fault is None, ScoringReference),
    (lambda session: isinstance(session.engine, Prober), ProbingReference),
    (lambda session: True, RegeneratingReference),
]
"""Cheapest first. The first one whose condition holds for the reference server is used."""


async def judge_against(reference: Reference) -> None:
    await reference.confirm(await reference.screen())


async def judge_live(judge: Judge) -> None:
    """Fill in the judge's judgement, in the cheapest way that the reference server offers."""
    kind = next(kind for suits, kind in LIVE_REFERENCES if suits(judge.session))
    judge.served = judge.session.fit(judge.served)
    if judge.served.unjudged.issuperset(range(len(judge.served.token_ids))):
        raise Unauditable(
            Reason.NO_CHECK_APPLIED, "every token of the reply is markup that had to be guessed"
        )
    judge.shared_salt = judge.session.shared_salt(judge.served)
    await judge_against(kind(judge))
    judge.require_known_penalties()
