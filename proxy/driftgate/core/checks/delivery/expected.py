"""Compares a delivery with what the reference's own parser makes of the same tokens."""

from dataclasses import replace

from driftgate.core.checks.delivery import fault
from driftgate.core.checks.delivery.alignment import Alignment, align
from driftgate.core.checks.delivery.fault import Fault, of_calls, of_reasoning
from driftgate.core.checks.delivery.literals import BROKEN, parse_json, same_value
from driftgate.core.checks.markup import is_unfinished, marked_call, thought_end
from driftgate.core.evidence import Delivered, Transcript

_FINISHES_OF_CALLS = ("tool_calls", "length", "repetition", "abort", None)


def is_binding(transcript: Transcript) -> bool:
    """Whether the client was owed exactly `transcript.expected`.

    Honest parsers differ on a call that is cut short, is malformed, or names a tool that was not offered.
    """
    expected, delivered, asked = transcript.expected, transcript.delivered, transcript.asked
    assert expected is not None
    assert delivered is not None
    if transcript.partly_known or asked.prefill or not (expected.parsed or delivered.parsed):
        return False
    began_call = bool(asked.tools) and marked_call(transcript.decoded or "") is not None
    if is_unfinished(transcript):
        return not (began_call or expected.calls or delivered.calls or asked.must_call)
    bad = any(name not in asked.tools or parse_json(text) is BROKEN for name, text in expected.calls)
    return not (bad or ((began_call or asked.must_call) and not expected.calls))


def owed(transcript: Transcript, reading: Delivered, follows_tokens: bool = False) -> Delivered:
    """The reference's `reading`, without the parts that the request let the candidate leave out.

    The reference may itself leave out such a part where the candidate delivers it. The candidate's version is
    then accepted only if `follows_tokens`, which says that its delivery matches the decoded tokens.
    """
    asked, got = transcript.asked, transcript.delivered
    assert got is not None
    if asked.one_call and len(got.calls) == 1:
        reading = replace(reading, calls=reading.calls[:1])
    if asked.must_call and reading.calls and (follows_tokens or not got.content.strip()):
        reading = replace(reading, content=got.content)
    if asked.hides_reasoning and (follows_tokens or not got.reasoning.strip()):
        reading = replace(reading, reasoning=got.reasoning)
    return reading


def difference(
    transcript: Transcript, expected: Delivered, got: Delivered, as_served: bool = False
) -> Fault | None:
    """The first way in which `got` differs from `expected`.

    `as_served` says that `expected` is a server's real reply, and not only its parser's reading.
    """
    calls, plain = expected.calls, transcript.plain_markers
    for number, (wanted, call) in enumerate(zip(calls, got.calls, strict=False), 1):
        values = parse_json(wanted[1]), parse_json(call[1])
        if wanted[0] != call[0]:
            return fault.renamed(number)
        if values[1] is BROKEN and call[1].strip() != wanted[1].strip():
            return fault.broken(number)
        if not same_value(*values):
            return fault.altered(number)
    if len(calls) != len(got.calls):
        return fault.miscounted(len(calls), len(got.calls))
    if not _same_text(expected.reasoning, got.reasoning, plain):
        return of_reasoning(
            "replies with changed reasoning", "split the reply differently from the reference's"
        )
    if not _same_text(expected.content, got.content, plain):
        blame = of_calls if calls else of_reasoning
        return blame("replies with changed content", "left other content than the reference's does")
    if not as_served:
        wrong = wrong_finish(transcript, got)
        return wrong and replace(wrong, unconfirmed="violation")
    same_end = expected.finish_reason == got.finish_reason or transcript.cut or transcript.asked.must_call
    return None if same_end else _FINISH


_FINISH = of_calls("wrong finish reasons", "gave a finish reason that does not fit the calls", 0, "doubt")


def wrong_finish(transcript: Transcript, got: Delivered) -> Fault | None:
    """Agents act on calls only if the finish reason is `tool_calls`. A named call may end with `stop`."""
    asked = transcript.asked
    hidden = got.calls and got.finish_reason not in (
        *_FINISHES_OF_CALLS,
        "stop" if asked.named_tool else None,
    )
    missing = not got.calls and got.finish_reason == "tool_calls" and not asked.must_call
    return _FINISH if hidden or missing else None


def _same_text(expected: str, got: str, plain: frozenset[str]) -> bool:
    """Whether `got` is `expected`, apart from missing special tokens and white space at the ends."""
    if expected.strip() == got.strip():
        return True
    both = expected.strip() and got.strip()
    aligned = align(expected, Delivered(got), len(expected), fenced=False, plain=plain)
    return aligned == Alignment(None) and bool(both or not got.strip()) and not _lost_thought(expected, got)


def _lost_thought(expected: str, got: str) -> bool:
    """Whether `got` lacks the reasoning that `expected` starts with. `align` alone would allow that."""
    return thought_end(expected) > 0 and not thought_end(got)
