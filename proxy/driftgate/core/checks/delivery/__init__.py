"""Did the client get what the model wrote? The `text` and `structure` checks both report from here.

There are two ways to tell, in three modules:

expected   If the reference offers its parser, its reading of the tokens is what the client should have got.
prose      Otherwise the text and the reasoning are lined up with the decoded tokens, and
calls      each tool call is compared with the markup that the model wrote, whatever its format.

Some differences are normal for some parsers. For those the reference is made to write the same text (the
result is the `witness`), and the candidate is blamed only if the reference delivers that text properly.
"""

from dataclasses import replace

from driftgate.core.checks.delivery import calls, expected, prose
from driftgate.core.checks.delivery.fault import Fault
from driftgate.core.checks.markup import MARKER, marked_call, thought_end, thought_of, without_end_token
from driftgate.core.checks.result import CheckResult
from driftgate.core.evidence import Delivered, Finding, Transcript


def may_involve_parser(transcript: Transcript) -> bool:
    """Whether the reply has tools, reasoning, or any markup before its last token."""
    written, delivered = transcript.written or "", transcript.delivered
    marker = MARKER.search(written)
    parsed = any(each and each.parsed for each in (delivered, transcript.expected))
    return bool(transcript.asked.tools or parsed or (marker and marker.end() < len(written)))


def fault_in(transcript: Transcript) -> Fault | None:
    """The first thing that looks wrong in the delivery. It takes no account of `transcript.witness`."""
    delivered = transcript.delivered
    if delivered is None or transcript.decoded is None:
        return None
    own = prose.fault_in(transcript)
    if not ((oracle := transcript.expected) and expected.is_binding(transcript)):
        return own
    difference = expected.difference(transcript, expected.owed(transcript, oracle, own is None), delivered)
    if difference is None:
        return None
    if own is None and prose.fault_in(replace(transcript, delivered=oracle)):
        return None  # it is the reference's parser that strays from the tokens
    if delivered.parsed and not oracle.parsed:  # the reference may have been started without a parser
        return own or replace(difference, unconfirmed="pass")
    return own if own and own.check == "text" and own.certain else difference


def result_for(check: str, transcript: Transcript) -> CheckResult:
    """The result for `check`, "text" or "structure". It is empty if no fault belongs to that check."""
    fault, witness = fault_in(transcript), transcript.witness
    if fault is None or fault.check != check or (not fault.certain and transcript.reference_does_it_too):
        return CheckResult()
    confirmed = witness and fault.can_convict and not prose.fault_in(replace(transcript, delivered=witness))
    if fault.certain or confirmed:
        return CheckResult(findings=[Finding.counted(check, fault.what, fault.position, fault.explanation)])
    if fault.unconfirmed == "doubt" or (fault.unreadable and witness):
        return CheckResult.in_doubt(fault.explanation)
    return CheckResult(unverified=fault.unconfirmed == "unverified")


def is_same(transcript: Transcript, other: Delivered) -> bool:
    """Whether a client could not tell `other` from `transcript.delivered`."""
    assert transcript.delivered is not None
    other = expected.owed(transcript, other)
    return not (
        expected.difference(transcript, other, transcript.delivered, as_served=True)
        or expected.difference(transcript, transcript.delivered, other, as_served=True)
    )


def best_reading(transcript: Transcript) -> Delivered:
    """A best guess at what the client should have got, to show to an operator. No finding rests on it."""
    seen, text = transcript.delivered, without_end_token(transcript.written or "")
    assert seen is not None
    if transcript.expected and expected.is_binding(transcript):
        reading = transcript.expected
    elif transcript.witness:
        return transcript.witness
    else:
        thought, answer = (thought_of(text), text[thought_end(text) :]) if seen.reasoning else ("", text)
        start = marked_call(answer) or 0
        wrote = calls.as_delivered(transcript, answer[start:])
        before = answer[:start] if wrote else answer
        reading = Delivered(before.strip(), thought, wrote)
    fits = not expected.wrong_finish(transcript, replace(reading, finish_reason=seen.finish_reason))
    return replace(
        reading, finish_reason=seen.finish_reason if fits else "tool_calls" if reading.calls else "stop"
    )
