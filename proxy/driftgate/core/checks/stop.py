"""Do the finish reason, the end token, the stop strings and the usage counts agree with the tokens?"""

from collections.abc import Iterator

from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.limits import Limits
from driftgate.core.checks.result import CheckResult
from driftgate.core.evidence import Delivered, Finding, Transcript

_LONGEST_STEP = 64
"""The most characters that one decoding step may add.

With several stop strings in one step's text, an engine may cut at a later one and leave an earlier one in. A
speculative step has several tokens, and a reply does not show where its steps began.
"""


def check(transcript: Transcript, limits: Limits) -> CheckResult:
    if transcript.delivered is None:
        return CheckResult(left_out="what the client got is not known")
    findings = list(_findings(transcript, transcript.delivered))
    left = _stops_left(transcript, transcript.delivered)
    if not findings and not all(_last_token_explains(transcript, stop) for stop, _ in left):
        return CheckResult.in_doubt("a stop string is left in the text, before the token that ended it")
    return CheckResult({"faults": len(findings)}, findings)


def _findings(transcript: Transcript, delivered: Delivered) -> Iterator[Finding]:
    asked, served = transcript.asked, transcript.served
    ids, last = served.token_ids[: served.certain], max(0, served.certain - 1)
    if asked.max_tokens and len(ids) > asked.max_tokens:
        why = f"the reply has {len(ids)} tokens, but max_tokens was {asked.max_tokens}"
        measure = "count of tokens, against max_tokens,"
        yield Finding("stop", measure, last, len(ids), asked.max_tokens, explanation=why)
    if not asked.passes_end:
        for at in [at for at, token in enumerate(ids[:-1]) if transcript.end_tokens.get(token)][:1]:
            why = f"the reply goes on after the end token at position {at}"
            yield Finding.counted("stop", "tokens after the end token", at, why, last - at)
    if any(len(asked.stops) == 1 or after > _LONGEST_STEP for _, after in _stops_left(transcript, delivered)):
        why = "the text that the client got contains one of the request's stop strings"
        yield Finding.counted("stop", "stop strings left in the text", last, why)
    if not served.complete or not ids:
        return
    if delivered.finish_reason == "stop" and transcript.end_tokens.get(ids[-1]) is False:
        why = "the finish reason is stop, but the reply ends with no end token or stop string"
        yield Finding.counted("stop", "stops with no end token or stop string", last, why)
    if usage := transcript.usage:
        real = len(served.prompt_ids), len(ids)
        if wrong := abs(usage[0] - real[0]) + abs(usage[1] - real[1]):
            why = f"usage says {usage[0]} prompt and {usage[1]} reply tokens, not {real[0]} and {real[1]}"
            measure = "difference between usage and the count of tokens"
            yield Finding("stop", measure, last, wrong, 0, explanation=why)


def _stops_left(transcript: Transcript, delivered: Delivered) -> Iterator[tuple[str, int]]:
    """Each stop string that should have ended the content, and how many characters follow it there."""
    asked, text = transcript.asked, delivered.content
    for stop in () if asked.stop_may_show or delivered.parsed else asked.stops:
        at = text.find(stop)
        # llama.cpp misses a stop string next to an unfinished character, or one split by a special token.
        if (
            at >= 0
            and stop not in asked.prefill
            and text[max(0, at - 4) : at + len(stop) + 8].isascii()
            and stop in (transcript.decoded or "")
        ):
            yield stop, len(text) - at - len(stop)


def _last_token_explains(transcript: Transcript, stop: str) -> bool:
    """Whether the last token completed both this stop string and another."""
    decoded = transcript.decoded or ""
    before = decoded.removesuffix(transcript.ending)
    completed = {each for each in transcript.asked.stops if each in decoded and each not in before}
    return stop in completed and len(completed) > 1


CHECK = Check(
    "stop",
    Limits,
    on_transcript=check,
    needs=Fact.TOKENS | Fact.END_TOKENS,
    uses=Fact.DECODED,
    suggests="the handling of end tokens and stop strings",
)
