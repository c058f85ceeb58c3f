"""Compares a delivery with the decoded tokens, with no parser. The calls are left to `calls`."""

import re
from dataclasses import replace

from driftgate.core.checks.delivery import calls
from driftgate.core.checks.delivery.alignment import SEAM, align, cleaned
from driftgate.core.checks.delivery.expected import wrong_finish
from driftgate.core.checks.delivery.fault import Fault, gravest, of_calls, of_reasoning
from driftgate.core.checks.markup import (
    CALL_OPENS,
    MARKER,
    THOUGHT_OPENS,
    bare_call,
    ends_in_thought,
    is_unfinished,
    marked_call,
    opens_bare,
    starts_with_thought,
    thought_end,
    thought_of,
    unknown_markers,
)
from driftgate.core.evidence import Delivered, Transcript
from driftgate.core.evidence.transcript import TEXTLESS_TOKENS, most_tokens_in

_LONGEST_HELD = 256
_NEAR = 2
_LONGEST_LABEL = 32
_LABEL = re.compile(rf"\A\s*[\w' ]{{1,{_LONGEST_LABEL}}}:")
_THOUGHT_LABEL = re.compile(rf"[\w' ]{{1,{_LONGEST_LABEL}}}:|(?:(?:{MARKER.pattern})\s*)+|\W+think\W+")


def fault_in(transcript: Transcript) -> Fault | None:
    delivered, decoded, guessed = transcript.delivered, transcript.decoded, transcript.guessed
    assert delivered is not None
    assert decoded is not None
    lenient, written = replace(transcript, plain_markers=frozenset()), guessed or decoded
    first = _compare(lenient, delivered, decoded)
    if first and first.unconfirmed in ("violation", "doubt"):
        return first
    if transcript.plain_markers and (fault := _compare(transcript, delivered, written)) and fault != first:
        why = "the text lacks something that looks like markup, and is no special token"
        return replace(fault, explanation=why, unconfirmed="doubt", can_convict=guessed is None)
    return gravest(
        first,
        None if guessed is None else _in_guess(replace(lenient, guessed=None, decoded=guessed), delivered),
        _misplaced_reasoning(lenient, delivered, written),
        wrong_finish(transcript, delivered),
        _in_thought(transcript, delivered, written),
        _in_rebuilt(transcript),
    )


def matches(transcript: Transcript, written: str) -> bool:
    """Whether the client's reply could have come from this text."""
    assert transcript.delivered is not None
    fault = _compare(replace(transcript, decoded=written, guessed=None), transcript.delivered, written)
    return fault is None or fault.unconfirmed == "pass"


def _in_guess(transcript: Transcript, delivered: Delivered) -> Fault | None:
    guessed = transcript.decoded or ""
    fault = _compare(transcript, delivered, guessed)
    # Guessed tokens may be incomplete, so extra text at the client is no fault. Only lost text is.
    spelled = cleaned(MARKER.sub("", guessed)).replace("\ufffd", "").strip()
    if fault is None or (not delivered.calls and _in_order(spelled, delivered.text)):
        return None
    if not fault.certain:
        return replace(fault, can_convict=False)
    why = f"{fault.explanation}, but some of the tokens were guessed"
    return replace(fault, explanation=why, unconfirmed="doubt", can_convict=False)


def _misplaced_reasoning(transcript: Transcript, delivered: Delivered, written: str) -> Fault | None:
    if not delivered.reasoning.strip() or _only_thoughts_as_reasoning(transcript, delivered, written):
        return None
    did = "delivered text as reasoning that the model wrote outside a thought"
    return of_reasoning("replies with misplaced reasoning", did, "doubt")


def _in_thought(transcript: Transcript, delivered: Delivered, written: str) -> Fault | None:
    """A fault if the model's thought was left in the content, or was not delivered as reasoning.

    A server may be set up to do either, so only the reference can show that it is wrong.
    """
    thought, answer = thought_of(written), written[thought_end(written) :].lstrip()
    opened = starts_with_thought(written) or transcript.opens_thought
    mere_mention = opened is False or (not opened and THOUGHT_OPENS.search(written, 0, thought_end(written)))
    if not (thought and transcript.asked.is_chat) or mere_mention:
        return None
    content = delivered.content.lstrip()
    left = thought_end(content) > 0 or (content.startswith(thought) and not answer.startswith(thought))
    if left:
        what, did = "thoughts left in the content", "left the model's thought in the content"
    elif delivered.reasoning.strip() or transcript.asked.hides_reasoning:
        return None
    else:
        what = "thoughts that were not delivered as reasoning"
        did = "did not deliver the model's thought as reasoning"
    return replace(of_reasoning(what, did, "unverified"), is_setting=bool(opened))


def _in_rebuilt(transcript: Transcript) -> Fault | None:
    """Tokens that were rebuilt from the delivered calls cannot show that those calls are right."""
    if not transcript.rebuilt_from_calls:
        return None
    did = "delivered a call that the reference would not write, and the stream hid the call's tokens"
    fault = of_calls("unverified tool calls", did, 0, "doubt" if transcript.decoding.greedy else "unverified")
    return replace(fault, can_convict=False)


def swallowed(transcript: Transcript) -> bool:
    """Whether the client got nothing, though the tokens held text that it was owed."""
    asked, delivered = transcript.asked, transcript.delivered
    if delivered is None or delivered.text.strip() or not transcript.whole:
        return False
    if (written := transcript.guessed or transcript.decoded) is not None:
        fault = _against(transcript, delivered, written)
        return fault is not None and fault.certain
    unspelled = TEXTLESS_TOKENS + most_tokens_in(asked.stops)
    withheld = asked.hides_reasoning or (transcript.cut and bool(asked.tools))
    return not (withheld or delivered.text) and len(transcript.served.token_ids) > unspelled


def _only_thoughts_as_reasoning(transcript: Transcript, delivered: Delivered, written: str) -> bool:
    """Whether all of the delivered reasoning is text that the model wrote inside a thought.

    If so, the content alone must be a whole reply, like one from a server that hides the reasoning.
    """
    reasoning, opened = delivered.reasoning.strip(), transcript.opens_thought
    if opened or (opened is None and is_unfinished(transcript)):
        written = "<think>" + written
    if not (thought_end(written) or THOUGHT_OPENS.search(transcript.asked.prefill + written)):
        # Other models set a thought off with a label, or with markers of their own.
        label, found, answer = written.partition(reasoning)
        closed = MARKER.match(answer.lstrip()) and (delivered.content.strip() or delivered.calls)
        if "<|channel|>" not in written:
            return bool(found and (closed or _THOUGHT_LABEL.fullmatch(label.strip())))
    if transcript.guessed:  # tokens may be missing, so the texts cannot be lined up
        answer = "" if ends_in_thought(written) else written[thought_end(written) :]
        return bool(delivered.content.strip() or delivered.calls or not MARKER.sub("", answer).strip())
    fault = _compare(transcript, replace(delivered, reasoning=""), written)
    return fault is None or fault.check != "text"


def _compare(transcript: Transcript, delivered: Delivered, decoded: str) -> Fault | None:
    """Like `_against`, but allows for the habits of some engines.

    They repeat a prefilled message, repeat the reasoning in the content, or drop a label such as "Answer:".
    """
    if (fault := _against(transcript, delivered, decoded)) is None:
        return None
    prefill, reasoning = transcript.asked.prefill, delivered.reasoning.strip()
    others = [(delivered, prefill + SEAM + decoded)] if prefill else []
    if reasoning and reasoning in delivered.content:
        others.append((replace(delivered, reasoning=""), decoded))
    draft = CALL_OPENS.search(decoded, 0, thought_end(decoded))
    if reasoning and reasoning in decoded and (not draft or draft[0] in reasoning):
        label, _, answer = decoded.partition(reasoning)
        if len(MARKER.sub("", label).strip()) <= _LONGEST_LABEL:
            others.append((delivered, reasoning + SEAM + _LABEL.sub("", answer)))
    for seen, written in others:
        other = _against(transcript, seen, written)
        if other is None or (fault.check == "text" and other.check != "text"):
            return other
    if draft and delivered.calls and fault.certain:
        lost_at, _ = align(decoded[: draft.start()], delivered, 0, fenced=False, plain=frozenset())
        if lost_at is None and not thought_end(delivered.content) and draft[0] not in delivered.reasoning:
            return of_calls(
                "tool calls taken from a thought", "took a call from the model's thought", 0, "doubt"
            )
    return fault


def _against(transcript: Transcript, delivered: Delivered, written: str) -> Fault | None:
    asked, required = transcript.asked, _required(transcript, delivered, written)
    marked, plain, fenced = marked_call(written), transcript.plain_markers, asked.schema is not None
    start = marked
    if start is None and (asked.tools or delivered.calls):
        start = bare_call(written, (name for name, _ in delivered.calls))
    if start is None and delivered.calls and not transcript.partly_known:
        start = thought_end(written) if not delivered.content.strip() else len(written)
    if start is None or not delivered.calls:
        lost_at, extra = align(written, delivered, required, fenced, plain)
        if lost_at is None and extra and transcript.served.complete:
            lost_at = len(written)
        if start is None:
            return None if lost_at is None else _mismatch(delivered, written, lost_at)
        if lost_at is None:
            is_call = marked is not None or (not fenced and opens_bare(written[thought_end(written) :]))
            tail = calls.Tail.of(transcript, delivered, written, start)
            return calls.left_as_text(transcript, tail) if is_call else None
    if (marked is None or asked.must_call or "python_tag" in written) and not delivered.content.strip():
        required = min(required, thought_end(written))  # these parsers give no content beside a call
    lost_at, extra = align(written[:start], delivered, min(required, start), fenced, plain)
    if lost_at is not None:
        return _mismatch(delivered, written, lost_at)
    return calls.fault_in(transcript, delivered, calls.Tail.of(transcript, delivered, written, start), extra)


def _required(transcript: Transcript, delivered: Delivered, written: str) -> int:
    """How much of the written text must have reached the client."""
    asked = transcript.asked
    if not transcript.whole or (asked.hides_reasoning and not delivered.text and not thought_end(written)):
        return 0
    if not delivered.text and any(f" {written}".startswith(stop) for stop in asked.stops):
        return 0  # a tokeniser may drop the space that a text starts with
    ends = [len(written) - len(transcript.ending)]
    plain = MARKER.sub("", written)  # a stop string can span a special token
    for stop in asked.stops:
        if stop in written or stop in plain:
            ends.append(written.find(stop) if stop in written else plain.find(stop))
        elif not transcript.served.complete:  # the known tokens may end partway through the stop string
            first = max(0, len(written) - min(len(stop), _LONGEST_HELD))
            ends += [at for at in range(first, len(written)) if stop.startswith(written[at:])][:1]
    return min(ends)


def _in_order(part: str, whole: str) -> bool:
    """Whether the characters of `part` come in that order in `whole`."""
    rest = iter(whole)
    return all(character in rest for character in part)


def _mismatch(delivered: Delivered, written: str, at: int) -> Fault:
    why = f"the text that the client got is not what the tokens decode to, from character {at}"
    fault = Fault("text", "texts that the tokens do not decode to", why, at)
    # In an unknown format, the words beside a special token may be markup too.
    beside = (each for each in unknown_markers(written) if each.start() - _NEAR <= at <= each.end() + _NEAR)
    if delivered.parsed and any(beside):
        return replace(fault, unconfirmed="doubt", can_convict=False, unreadable=True)
    return fault
