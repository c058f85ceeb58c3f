"""Do the token ids decode to the text and the reasoning that the client got? See `delivery`."""

from dataclasses import replace

from driftgate.core.checks import delivery
from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.limits import Limits
from driftgate.core.checks.result import CheckResult
from driftgate.core.evidence import Transcript


def check(transcript: Transcript, limits: Limits) -> CheckResult:
    if transcript.decoded is None or transcript.delivered is None:
        return CheckResult(left_out="the reference has no way to decode the tokens")
    result = delivery.result_for("text", transcript)
    return replace(result, measures={"mismatches": len(result.findings)})


CHECK = Check(
    "text", Limits, on_transcript=check, needs=Fact.TOKENS | Fact.DECODED, suggests="the detokeniser"
)
