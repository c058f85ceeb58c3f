"""Does the reference, rendering the original request itself, get the same prompt tokens?"""

import re

from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.limits import Limits
from driftgate.core.checks.result import CheckResult, first_difference
from driftgate.core.evidence import Finding, Transcript

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_DATE = re.compile(
    rf"\d\d? {_MONTH},? \d{{4}}|{_MONTH} \d\d?,? \d{{4}}|\d{{4}}[-/]\d\d[-/]\d\d|\d\d/\d\d/\d{{4}}"
    r"|\d\d?:\d\d(?::\d\d)?(?: ?[AP]M)?|(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day"
)


def check(transcript: Transcript, limits: Limits) -> CheckResult:
    own, rendered = transcript.served.prompt_ids, transcript.rendered
    told, counted = transcript.served.prompt_count, transcript.counted
    if counted and counted != told:
        why = f"the candidate's usage counts {told:,} tokens in the prompt, and the reference's {counted:,}"
        finding = Finding.counted(
            "prompt", "tokens by which the prompts' lengths differ", 0, why, abs(told - counted)
        )
        return CheckResult({"differing": finding.value}, [finding])
    if rendered is None:
        return CheckResult(left_out="the reference could not render this request as the candidate would")
    if own == rendered:
        return CheckResult({"differing": 0})
    texts = transcript.prompt_texts
    if texts is None:
        return CheckResult.in_doubt("the prompts differ, but the reference could not confirm or read its own")
    if texts[0] != texts[1] and _DATE.sub("#", texts[0]) == _DATE.sub("#", texts[1]):
        return CheckResult({"differing": 0, "dates_differ": 1})
    start = first_difference(own, rendered)
    differing = (
        max(len(own), len(rendered)) - start - first_difference(own[start:][::-1], rendered[start:][::-1])
    )
    why = f"the candidate's prompt differs from the reference's at token {start} ({differing} such in all)"
    finding = Finding.counted(
        "prompt", "prompt tokens that differ from the reference's", start, why, differing
    )
    return CheckResult({"differing": differing}, [finding])


CHECK = Check(
    "prompt",
    Limits,
    on_transcript=check,
    needs=Fact.PROMPT,
    suggests="prompt construction: the chat template, a doubled BOS, the tokenizer or truncation",
)
