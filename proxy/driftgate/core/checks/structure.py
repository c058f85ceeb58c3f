"""Did the parsers deliver the calls and reasoning that the model wrote, and did the grammar hold the reply?

The `delivery` package answers the first question. For the second, a model that is bad at following a schema
is not the engine's fault, so a breach is a violation only if the reference's own grammar forbids that text.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from driftgate.core.checks import delivery
from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.delivery.literals import BROKEN, parse_json
from driftgate.core.checks.limits import Limits
from driftgate.core.checks.markup import (
    UNFINISHED,
    ends_in_thought,
    is_unfinished,
    marked_call,
    starts_with_thought,
    thought_end,
)
from driftgate.core.checks.result import CheckResult
from driftgate.core.checks.schema import Unchecked, broken_keywords
from driftgate.core.evidence import Delivered, Finding, Transcript

_FENCE = re.compile(r"\A```(?:json)?|```\Z")
_NOT_JSON = "syntax"
_ALWAYS_ENFORCED = frozenset((_NOT_JSON, "type", "required", "enum"))


class Breach(NamedTuple):
    what: str
    explanation: str
    basic: bool
    """Any grammar should prevent this breach, so the reply is not clean unless the reference's allows it."""
    of_call: bool = False


def check(transcript: Transcript, limits: Limits) -> CheckResult:
    parsers = transcript.delivered is not None and delivery.may_involve_parser(transcript)
    if not parsers and (transcript.delivered is None or transcript.asked.schema is None):
        return CheckResult(left_out="the reply has no tools, reasoning or schema")
    result = delivery.result_for("structure", transcript) if parsers else CheckResult()
    if result.passed and transcript.grammar_forbids is not False:
        try:
            result = _judged(breach_in(transcript), transcript.grammar_forbids) or result
        except Unchecked:
            result = CheckResult(unverified=True)
    return replace(result, measures={"faults": len(result.findings)})


def _judged(breach: Breach | None, forbidden: bool | None) -> CheckResult | None:
    if breach is None:
        return None
    if forbidden:
        why = f"{breach.explanation}, and the reference's grammar forbids that text"
        return CheckResult(findings=[Finding.counted("structure", breach.what, 0, why)])
    why = f"{breach.explanation}, but the reference did not show that its grammar forbids that text"
    return CheckResult.in_doubt(why) if breach.basic else CheckResult(unverified=True)


def breach_in(transcript: Transcript) -> Breach | None:
    """How the reply breaks its request's schema or `tool_choice`. Raises `Unchecked`."""
    asked, delivered = transcript.asked, transcript.delivered
    if delivered is None:
        return None
    cut = is_unfinished(transcript)
    if asked.must_call or delivered.calls:
        return _in_calls(transcript, delivered, cut)
    if asked.schema is None:
        return None
    # A reply may continue a prefilled message, which some engines repeat. The schema may then apply to the
    # whole message or only to the new text, so there is a breach only if no reading fits.
    rest = delivered.content.lstrip().removeprefix(asked.prefill.strip())
    breaches = [
        _in_content(asked.schema, each, cut) for each in {delivered.content, rest, asked.prefill + rest}
    ]
    return breaches[0] if all(breaches) else None


def _in_content(schema: Any, content: str, cut: bool) -> Breach | None:
    answer = content[thought_end(content) :].strip()  # there may be reasoning that nothing parsed
    text = _FENCE.sub("", answer).strip()
    if not text or (starts_with_thought(answer) and ends_in_thought(answer)):
        return None
    what = "replies that do not fit their schema"
    if not cut:
        fenced = Breach(what, "the reply is in a code fence", basic=False) if text != answer else None
        return _misfit(text, schema, what, "the reply") or fenced
    if UNFINISHED.fullmatch(text):
        return None
    if isinstance(schema, dict) and schema.get("type") == "object" and not text.startswith("{"):
        what = "replies that do not open as their schema's object"
        return Breach(what, "the reply is not the object that was asked for", basic=True)
    return None


def _in_calls(transcript: Transcript, delivered: Delivered, cut: bool) -> Breach | None:
    asked = transcript.asked
    enforced = asked.must_call and transcript.enforces_calls
    called = {name for name, _ in delivered.calls}
    prose = delivered.content.removeprefix(asked.prefill).lstrip()[:1].isalnum()
    on_its_way = cut and (not prose or marked_call(transcript.decoded or "") is not None)
    if (not called or (asked.named_tool and asked.named_tool not in called)) and not on_its_way:
        why = "the request required a tool call, and the reply has none"
        return Breach("replies without their required tool call", why, enforced, of_call=True)
    for name, arguments in () if cut or transcript.decoded is None else delivered.calls:
        what = "required tool calls that do not fit their schema"
        if name in asked.strict_tools and (misfit := _misfit(arguments, asked.tools[name], what, "a call")):
            return misfit._replace(basic=misfit.basic and enforced, of_call=True)
    return None


def _misfit(text: str, schema: Any, what: str, subject: str) -> Breach | None:
    value = parse_json(text, strict=False)
    broken = {_NOT_JSON} if value is BROKEN else broken_keywords(value, {} if schema is None else schema)
    why = f"{subject} does not fit its schema ({', '.join(sorted(broken))})"
    return Breach(what, why, basic=bool(broken & _ALWAYS_ENFORCED)) if broken else None


CHECK = Check(
    "structure",
    Limits,
    on_transcript=check,
    uses=Fact.DECODED,
    suggests="the tool-call or reasoning parser, or a grammar that is not enforced",
)
