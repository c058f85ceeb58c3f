"""What makes two audits part of the same run.

A server's identity may end in a detail: a fingerprint, or the version of its weights. The detail is unknown
until the server reports it, and older ledgers store none. So an identity without a detail matches one with
any detail, and the run then adopts that detail.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

SELF = "self"
"""In place of the reference's URL: the candidate is its own reference."""

WITH_BASELINE = "baseline "
"""The prefix of `Binding.inputs` in a run that has a baseline."""

FLEET = "fleet "
"""In `Binding.inputs` of a live run, the fleet's name follows this."""

BEFORE_DETAIL = " | "
BETWEEN_BUILDS = " + "
"""Separates the builds in a detail, where several answer at one URL."""


@dataclass(frozen=True, slots=True)
class Binding:
    """What makes two audits part of the same run. A server's identity is None until it has answered."""

    command: str
    name: str
    policy_hash: str
    candidate_url: str
    reference_url: str
    candidate: str | None = None
    reference: str | None = None
    inputs: str = ""
    """Which logs or job an offline run reads. In a live run, its baseline and its fleet, if any."""

    @classmethod
    def of(cls, run: Mapping[str, Any]) -> Self:
        """From a run's row in the ledger, or from the `run` of a verdict object."""
        return cls(**{each.name: run[each.name] for each in fields(cls)})

    @property
    def reference_at(self) -> str:
        return self.candidate_url if self.reference_url == SELF else self.reference_url

    @property
    def fleet(self) -> str | None:
        return self.inputs.partition(FLEET)[2] or None if self.command == "serve" else None

    @property
    def fleet_or_url(self) -> str:
        """Where the candidate runs, which stays the same while one build follows another."""
        return self.fleet or self.candidate_url

    def merged(self, other: "Binding", any_reference: bool = False) -> Self | None:
        """Combine what both bindings know, or return None if they belong to different runs.

        A run that tripped the breaker passes `any_reference`, so that upgrading the reference does not reset
        the breaker. Such a run also goes on while any of its candidate's builds still answers.
        """
        if self.fleet and (self.reference_url == SELF) == (other.reference_url == SELF):
            other = replace(other, candidate_url=self.candidate_url, reference_url=self.reference_url)
        if any_reference:
            other = replace(other, reference=None)
            if _builds(self.candidate) & _builds(other.candidate):
                other = replace(other, candidate=None)
        if not (same_build(self.candidate, other.candidate) and same_build(self.reference, other.reference)):
            return None
        candidate, reference = (
            max(pair, key=lambda identity: len(identity or ""))
            for pair in ((self.candidate, other.candidate), (self.reference, other.reference))
        )
        merged = replace(self, candidate=candidate, reference=reference)
        return merged if merged == replace(other, candidate=candidate, reference=reference) else None


def without_detail(identity: str) -> str:
    """The identity without its detail, which is how waivers and recordings name a build."""
    return identity.partition(BEFORE_DETAIL)[0]


def same_build(one: str | None, other: str | None) -> bool:
    """Whether two identities agree, leaving aside whatever one of them lacks."""
    if not (one and other):
        return True
    return one in (other, without_detail(other)) or other == without_detail(one)


def _builds(identity: str | None) -> set[tuple[str, str]]:
    name, _, detail = (identity or "").partition(BEFORE_DETAIL)
    return {(name, each) for each in detail.split(BETWEEN_BUILDS) if each}
