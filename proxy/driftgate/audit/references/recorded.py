"""A reference that is a recording. Its logprobs came from generation, so they need no confirming."""

from dataclasses import dataclass

from driftgate.audit.references.judge import Judgement, Rows, findings_in
from driftgate.core.checks import REFERENCE_CHECKS
from driftgate.core.evidence import Decoding, Evidence, Finding, Served
from driftgate.core.policy import Policy, run_checks


@dataclass(frozen=True, slots=True)
class RecordedReference:
    rows: Rows
    served: Served
    decoding: Decoding
    policy: Policy
    judgement: Judgement

    async def screen(self) -> list[Finding]:
        evidence = Evidence.of(self.served, self.rows, self.decoding)
        self.judgement.rows = self.rows
        self.judgement.results = run_checks(REFERENCE_CHECKS, evidence, self.policy)
        return findings_in(self.judgement.results)

    async def confirm(self, findings: list[Finding]) -> None:
        self.judgement.confirmed = findings
