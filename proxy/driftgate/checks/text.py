"""Do the token ids decode to what the client received? Positions here count characters."""

import re

from driftgate.checks.result import CheckResult, first_difference
from driftgate.evidence import Finding, Transcript
from driftgate.policy import CheckLimits

SPECIAL = re.compile(r"<[^<>]{1,60}>|\[[\w/]{1,60}\]")
"""What special tokens look like. Engines leave them out of the text, and parsers act on them."""

_ENDS_SPECIAL = re.compile(rf"(?:{SPECIAL.pattern})\Z")
_CLEANED = re.compile(r"(?<! ) +(?=[.,!?']|n't)|(?<=') +")
"""Spaces that some tokenisers drop when they decode a whole text, and keep when they stream it."""

_LONGEST_END_TOKEN = 32


def check(transcript: Transcript, limits: CheckLimits) -> CheckResult:
    asked, delivered, decoded = transcript.asked, transcript.delivered, transcript.decoded
    if decoded is None or delivered is None:
        return CheckResult(left_out="the reference could not decode the tokens")
    if delivered.calls or asked.continues or transcript.decoding.exotic:
        return CheckResult(left_out="tool calls, a continued message or an unknown option reshape the text")
    # Decoders differ on bytes that are no character, so nothing after the first of them is compared.
    whole, broken, _ = decoded.partition("\ufffd")
    partial = bool(broken or asked.stops or asked.stop_tokens) or not transcript.served.complete
    expected = _ENDS_SPECIAL.sub("", whole)
    if SPECIAL.search(expected) or delivered.parsed or asked.tools or asked.schema is not None:
        if partial:
            return CheckResult(left_out="the text was both cut and open to a parser")
        # A parser may have dropped anything around the markup, but cannot have made text up.
        return _result(None if _within(delivered.content, whole) else 0)
    want, got = (_CLEANED.sub("", text).strip() for text in (expected, delivered.content))
    at = first_difference(want, got)
    extra, lost = got[at:].strip("\ufffd \n"), want[at:]
    if partial:
        return _result(at if extra and lost else None)
    ended_by_token = (
        delivered.finish_reason == "stop" and expected == whole and len(lost) <= _LONGEST_END_TOKEN
    )
    kept_end = SPECIAL.fullmatch(extra) is not None
    return _result(at if (extra and not kept_end) or (lost and not ended_by_token) else None)


def _within(part: str, whole: str) -> bool:
    """Whether the characters of `part`, white space aside, come in that order in `whole`."""
    rest = iter(whole)
    return all(character in rest for character in "".join(part.split()))


def _result(at: int | None) -> CheckResult:
    findings = (
        [] if at is None else [Finding("text", "count of texts that the tokens do not decode to", at, 1, 0)]
    )
    return CheckResult({"mismatches": len(findings)}, findings)
