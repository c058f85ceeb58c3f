"""What makes two audits part of the same run."""

from dataclasses import dataclass, replace
from typing import Self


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
    """Offline, which logs or which job."""

    def merged(self, other: "Binding", any_reference: bool = False) -> Self | None:
        """The binding that holds what both know, or None if they belong to different runs.

        A run that tripped the breaker takes `any_reference`, so that upgrading the reference does not
        reset it.
        """
        if any_reference:
            other = replace(other, reference=None)
        merged = replace(
            self, candidate=self.candidate or other.candidate, reference=self.reference or other.reference
        )
        filled = replace(
            other, candidate=other.candidate or self.candidate, reference=other.reference or self.reference
        )
        return merged if merged == filled else None
