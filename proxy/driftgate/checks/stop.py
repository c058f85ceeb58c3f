"""Do the finish reason, the end token, the stop strings and the usage counts agree with the tokens?"""

from collections.abc import Iterator

from driftgate.checks.result import CheckResult
from driftgate.evidence import Delivered, Finding, Transcript
from driftgate.policy import CheckLimits

_LONGEST_STEP = 64
"""With several stop strings in one step's text, an engine may cut at a later one and leave an earlier
one in. A speculative step has several tokens, and a reply does not show where its steps began."""


def check(transcript: Transcript, limits: CheckLimits) -> CheckResult:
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
        yield Finding("stop", "count of tokens, against max_tokens,", last, len(ids), asked.max_tokens)
    if not asked.passes_end:
        for at in [at for at, token in enumerate(ids[:-1]) if transcript.end_tokens.get(token)][:1]:
            yield Finding("stop", "count of tokens after the end token", at, last - at, 0)
    if any(len(asked.stops) == 1 or after > _LONGEST_STEP for _, after in _stops_left(transcript, delivered)):
        yield Finding("stop", "count of stop strings left in the text", last, 1, 0)
    if not served.complete or not ids:
        return
    if delivered.finish_reason == "stop" and transcript.end_tokens.get(ids[-1]) is False:
        yield Finding("stop", "count of stops with no end token or stop string", last, 1, 0)
    if transcript.usage:
        wrong = abs(transcript.usage[0] - len(served.prompt_ids)) + abs(transcript.usage[1] - len(ids))
        if wrong:
            yield Finding("stop", "difference between usage and the count of tokens", last, wrong, 0)


def _stops_left(transcript: Transcript, delivered: Delivered) -> Iterator[tuple[str, int]]:
    """Each stop string that should have ended the content, and how many characters follow it there."""
    asked, text = transcript.asked, delivered.content
    for stop in () if asked.stop_may_show or delivered.parsed else asked.stops:
        at = text.find(stop)
        # llama.cpp does not look while a character is unfinished, and sees special tokens that the text
        # lacks.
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
