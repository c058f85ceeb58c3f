"""Compares a delivery with the decoded tokens, with no parser. The calls are left to `calls`."""

import re
from dataclasses import replace

from driftgate.core.checks.delivery import calls
from driftgate.core.checks.delivery.alignment import SEAM, align, cleaned
from driftgate.core.checks.delivery.expected import wrong_finish
from driftgate.core.checks.delivery.fault import Fault, of_calls, of_reasoning
from driftgate.core.checks.markup import (
    MARKER,
    THOUGHT_OPENS,
    bare_call,
    ends_in_thought,
    marked_call,
    thought_end,
)
from driftgate.core.evidence import Delivered, Transcript

_LONGEST_HELD = 256
_LONGEST_LABEL = 32
_LABEL = re.compile(rf"\A\s*[\w' ]{{1,{_LONGEST_LABEL}}}:")
_THOUGHT_LABEL = re.compile(rf"[\w' ]{{1,{_LONGEST_LABEL}}}:|(?:(?:{MARKER.pattern})\s*)+|\W+think\W+")
_TEXTLESS_TOKENS = 4
"""An end token, or part of a character."""


def fault_in(transcript: Transcript) -> Fault | None:
    delivered, decoded, guessed = transcript.delivered, transcript.decoded, transcript.guessed
    assert delivered is not None
    assert decoded is not None
    lenient, written = replace(transcript, plain_markers=frozenset()), guessed or decoded
    if fault := _compare(lenient, delivered, decoded):
        return fault if fault.unconfirmed != "pass" else wrong_finish(transcript, delivered) or fault
    if transcript.plain_markers and (fault := _compare(transcript, delivered, written)):
        why = "the text lacks something that looks like markup, and is no special token"
        return replace(fault, explanation=why, unconfirmed="doubt", can_convict=guessed is None)
    if guessed is not None and (
        fault := _in_guess(replace(lenient, guessed=None, decoded=guessed), delivered)
    ):
        return fault
    if delivered.reasoning.strip() and not _only_thoughts_as_reasoning(lenient, delivered, written):
        did = "delivered text as reasoning that the model wrote outside a thought"
        return of_reasoning("replies with misplaced reasoning", did, "doubt")
    return (
        wrong_finish(transcript, delivered)
        or _in_thought(transcript, delivered, written)
        or _in_rebuilt(transcript)
    )


def matches(transcript: Transcript, written: str) -> bool:
    """Whether the client's reply could have come from this text."""
    assert transcript.delivered is not None
    fault = _compare(replace(transcript, decoded=written, guessed=None), transcript.delivered, written)
    return fault is None or fault.unconfirmed == "pass"


def _in_guess(transcript: Transcript, delivered: Delivered) -> Fault | None:
    guessed = transcript.decoded or ""
    fault = _compare(transcript, delivered, guessed)
    # Tokens may be missing from a guessed list, so in a text only a loss counts.
    spelled = cleaned(MARKER.sub("", guessed)).replace("\ufffd", "").strip()
    if fault is None or (not delivered.calls and _in_order(spelled, delivered.text)):
        return None
    if not fault.certain:
        return replace(fault, can_convict=False)
    why = f"{fault.explanation}, but some of the tokens were guessed"
    return replace(fault, explanation=why, unconfirmed="doubt", can_convict=False)


def _in_thought(transcript: Transcript, delivered: Delivered, written: str) -> Fault | None:
    """A thought that was not delivered as reasoning. Only the reference can say whether it should be."""
    end = thought_end(written)
    if delivered.reasoning.strip() or transcript.asked.hides_reasoning or not transcript.asked.is_chat:
        return None
    opening = THOUGHT_OPENS.search(written)
    if (
        not end
        or not MARKER.sub("", written[:end]).strip()
        or (opening and written[: opening.start()].strip())
    ):
        return None
    left = thought_end(delivered.content) > 0
    fault = of_reasoning(
        "thoughts left in the content" if left else "thoughts that were not delivered as reasoning",
        "left the model's thought in the content"
        if left
        else "did not deliver the model's thought as reasoning",
        "unverified",
    )
    return replace(fault, is_setting=True)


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
        return _against(transcript, delivered, written) is not None
    unspelled = _TEXTLESS_TOKENS + max(
        (len(stop.encode(errors="replace")) for stop in asked.stops), default=0
    )
    withheld = asked.hides_reasoning or (transcript.cut and bool(asked.tools))
    return not (withheld or delivered.text) and len(transcript.served.token_ids) > unspelled


def _only_thoughts_as_reasoning(transcript: Transcript, delivered: Delivered, written: str) -> bool:
    """If so, the content alone is a whole reply, as from a server that hides the reasoning."""
    reasoning, opened = delivered.reasoning.strip(), transcript.opens_thought
    if opened or (opened is None and (transcript.cut or transcript.may_have_stopped)):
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
    """Some engines repeat a continued message or the reasoning, and some drop labels in plain words."""
    if (fault := _against(transcript, delivered, decoded)) is None:
        return None
    prefill, reasoning = transcript.asked.prefill, delivered.reasoning.strip()
    others = [(delivered, prefill + SEAM + decoded)] if prefill else []
    if reasoning and reasoning in delivered.content:
        others.append((replace(delivered, reasoning=""), decoded))
    if reasoning and reasoning in decoded:
        label, _, answer = decoded.partition(reasoning)
        if len(MARKER.sub("", label).strip()) <= _LONGEST_LABEL:
            others.append((delivered, reasoning + SEAM + _LABEL.sub("", answer)))
    return fault if all(_against(transcript, seen, written) for seen, written in others) else None


def _against(transcript: Transcript, delivered: Delivered, written: str) -> Fault | None:
    asked, required = transcript.asked, _required(transcript, delivered, written)
    marked, plain = marked_call(written), transcript.plain_markers
    start = marked
    if start is None and (asked.tools or delivered.calls):
        start = bare_call(written, (name for name, _ in delivered.calls))
    if start is None and delivered.calls and not transcript.partly_known:
        start = thought_end(written) if not delivered.content.strip() else len(written)
    if start is None or not delivered.calls:
        lost_at, extra = align(written, delivered, required, fenced=asked.schema is not None, plain=plain)
        if lost_at is None and extra and transcript.served.complete:
            lost_at = len(written)
        if lost_at is None:
            return None if marked is None else calls.left_as_text(transcript, written[marked:], marked)
        if start is None:
            return _mismatch(lost_at)
    if (marked is None or asked.must_call or "python_tag" in written) and not delivered.content.strip():
        required = min(required, thought_end(written))  # these parsers give no content beside a call
    lost_at, extra = align(written[:start], delivered, min(required, start), fenced=True, plain=plain)
    if lost_at is not None:
        return _mismatch(lost_at)
    return calls.fault_in(transcript, delivered, written[start:], start, extra)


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
        elif not transcript.served.complete:  # the list may end with the stop string's first tokens
            first = max(0, len(written) - min(len(stop), _LONGEST_HELD))
            ends += [at for at in range(first, len(written)) if stop.startswith(written[at:])][:1]
    return min(ends)


def _in_order(part: str, whole: str) -> bool:
    """Whether the characters of `part` come in that order in `whole`."""
    rest = iter(whole)
    return all(character in rest for character in part)


def _mismatch(at: int) -> Fault:
    why = f"the text that the client got is not what the tokens decode to, from character {at}"
    return Fault("text", "texts that the tokens do not decode to", why, at)
