"""Do tool calls and `response_format` replies parse and fit their schemas?

A model that is bad at a schema is no fault of the engine's. So a reply is judged only where a grammar should
have held it, or where the model wrote a sound call and the client got a broken one.
"""

import json
import re
from typing import Any

from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.calls import were_altered
from driftgate.core.checks.limits import Limits
from driftgate.core.checks.markup import marked_call
from driftgate.core.checks.result import CheckResult
from driftgate.core.checks.schema import judged, misfits
from driftgate.core.evidence import Asked, Delivered, Finding, Transcript

_BROKEN = object()
_FENCE = re.compile(r"\A```(?:json)?|```\Z")
_ARGUMENTS = re.compile(r'"arguments"\s*:\s*(?=\{)')
_MAX_CALLS = 32
_EXPLANATIONS = {
    "replies that do not open as their schema's object": "the reply is not the object that was asked for",
    "replies that do not fit their schema": "the reply does not fit the request's schema",
    "tool calls left in the text as markup": "a required tool call reached the client as plain text",
    "required tool calls that do not fit their schema": "a required tool call does not fit its schema",
    "tool calls whose arguments the parser broke": "the model wrote valid JSON, but the client got it broken",
}
"""By the name under which a fault is stored."""

# A grammar may let a key come twice, or a control character into a string.
_DECODER = json.JSONDecoder(
    parse_int=float, strict=False, object_pairs_hook=lambda pairs: dict(reversed(pairs))
)


def check(transcript: Transcript, limits: Limits) -> CheckResult:
    asked, delivered = transcript.asked, transcript.delivered
    if delivered is None or not (asked.tools or asked.schema is not None):
        return CheckResult(left_out="the request has neither tools nor a schema")
    cut = transcript.cut or transcript.may_have_stopped
    fault = _calls_fault(transcript, delivered, cut) if asked.tools else _content_fault(asked, delivered, cut)
    if asked.tools and not fault and (doubt := _doubt_beside_tools(transcript, delivered, cut)):
        return CheckResult.in_doubt(doubt)
    findings = [Finding.counted("structure", fault, 0, _EXPLANATIONS[fault])] if fault else []
    return CheckResult({"faults": len(findings)}, findings)


def _doubt_beside_tools(transcript: Transcript, delivered: Delivered, cut: bool) -> str | None:
    """What is wrong for the client, though some sound engine or stock parser does it too."""
    asked = transcript.asked
    if not (delivered.calls or asked.must_call) and _content_fault(asked, delivered, cut):
        return "the reply does not fit its schema, which not every engine enforces beside tools"
    called = {name for name, _ in delivered.calls}
    lacks_call = not called or (asked.named_tool and asked.named_tool not in called)
    prose = delivered.content.removeprefix(asked.prefill).lstrip()[:1].isalnum()
    on_its_way = cut and (not prose or marked_call(transcript.decoded or "") is not None)
    if asked.must_call and transcript.enforces_calls and lacks_call and not on_its_way:
        return "the request required a tool call, and the reply has none"
    if not cut and were_altered(delivered.calls, transcript.decoded or "", asked):
        return "a tool call reached the client with another name or other arguments than the model wrote"
    return None


def _content_fault(asked: Asked, delivered: Delivered, cut: bool) -> str | None:
    """An engine that repeats a continued message may hold the whole to the schema, or only the rest."""
    content = delivered.content
    rest = content.lstrip().removeprefix(asked.prefill.strip())
    faults = [_format_fault(asked.schema, each, cut) for each in {content, rest, asked.prefill + rest}]
    return faults[0] if all(faults) else None


def _format_fault(schema: Any, content: str, cut: bool) -> str | None:
    text = _FENCE.sub("", content.strip()).strip()
    if (
        not text or text.startswith(("<", "`")) or not judged(schema)
    ):  # it may be reasoning that nothing parsed
        return None
    if cut:
        opens_wrongly = schema.get("type") == "object" and "enum" not in schema and not text.startswith("{")
        return "replies that do not open as their schema's object" if opens_wrongly else None
    return "replies that do not fit their schema" if _breaks(text, schema) else None


def _calls_fault(transcript: Transcript, delivered: Delivered, cut: bool) -> str | None:
    asked = transcript.asked
    if cut:
        return None
    if asked.must_call and transcript.enforces_calls:
        if not delivered.calls and written_arguments(delivered.content):
            return "tool calls left in the text as markup"
        if any(_breaks(arguments, asked.tools.get(name)) for name, arguments in delivered.calls):
            return "required tool calls that do not fit their schema"
    decoded = transcript.decoded or ""
    if len(spans := written_arguments(decoded)) == len(delivered.calls):
        edges = [0, *(edge for span in spans for edge in span), len(decoded)]
        elsewhere = "".join(decoded[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        for (start, end), (_, got) in zip(spans, delivered.calls, strict=True):
            sound = "".join(decoded[start:end].split())
            shortened = sound != "{}" and sound.startswith("".join(got.split()))
            if (shortened or got not in elsewhere) and _parse(got) is _BROKEN:
                return "tool calls whose arguments the parser broke"
    return None


def _breaks(text: str, schema: Any) -> bool:
    value = _parse(text)
    return judged(schema) and (misfits(value, schema) if value is not _BROKEN else _only_judged_nodes(schema))


def _only_judged_nodes(schema: Any, depth: int = 0) -> bool:
    """A pattern or an odd key can make an engine's own grammar write broken JSON."""
    if not judged(schema) or depth > 8:
        return False
    properties = schema.get("properties") if isinstance(schema.get("properties"), dict) else {}
    below = [*properties.values(), *([schema["items"]] if "items" in schema else [])]
    return all(name.isidentifier() for name in properties) and all(
        _only_judged_nodes(each, depth + 1) for each in below
    )


def _parse(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        return None
    except ValueError:
        return _BROKEN


def written_arguments(text: str) -> list[tuple[int, int]]:
    """Where the model's own text has calls' arguments, if all of them are sound JSON. Otherwise nothing."""
    starts = [match.end() for match in _ARGUMENTS.finditer(text)]
    try:
        return (
            [(start, _DECODER.raw_decode(text, start)[1]) for start in starts]
            if len(starts) <= _MAX_CALLS
            else []
        )
    except (ValueError, RecursionError):
        return []


CHECK = Check(
    "structure",
    Limits,
    on_transcript=check,
    uses=Fact.DECODED,
    suggests="the tool-call parser, or a grammar that is not enforced",
)
