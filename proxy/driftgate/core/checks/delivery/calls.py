"""Compares delivered tool calls with the model's text, with no parser: nothing invented, nothing lost."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

from driftgate.core.checks.delivery import fault, values
from driftgate.core.checks.delivery.alignment import SEAM, Alignment, align
from driftgate.core.checks.delivery.fault import Fault, gravest, of_calls
from driftgate.core.checks.delivery.literals import BROKEN, parse_json, same_value, whole_literal
from driftgate.core.checks.delivery.values import Likeness
from driftgate.core.checks.delivery.words import Words, is_spelled
from driftgate.core.checks.delivery.written_calls import FRAME, Raw, WrittenCall, calls_in
from driftgate.core.checks.markup import (
    CALL_CLOSES,
    CALL_OPENS,
    MARKER,
    is_unfinished,
    opens_bare,
    without_end_token,
)
from driftgate.core.evidence import Delivered, Transcript
from driftgate.core.wire.jsontext import dump

_LIST_GOES_ON = re.compile(r"\s*[,;]")


@dataclass(frozen=True, slots=True)
class Tail:
    """The model's text from where its first call begins."""

    text: str
    start: int
    calls: list[WrittenCall]
    between: list[str]
    """The text before each of `calls`, and after the last."""

    @classmethod
    def of(cls, transcript: Transcript, delivered: Delivered, written: str, start: int) -> "Tail":
        asked, text = transcript.asked, written[start:]
        calls = calls_in(text, {*asked.tools, *(name for name, _ in delivered.calls)}, asked.named_tool)
        edges = [0, *(edge for call in calls for edge in (call.start, call.end)), len(text)]
        return cls(text, start, calls, [text[begin:end] for begin, end in list(pairwise(edges))[::2]])

    @property
    def sound(self) -> bool:
        """Whether every call that the model began could be read."""
        return bool(self.calls) and not any(map(self.holds_a_call, self.between))

    def holds_a_call(self, stretch: str) -> bool:
        if FRAME.fullmatch(stretch):
            return False
        opening, closing = CALL_OPENS.search(stretch), CALL_CLOSES.search(stretch)
        return bool(
            (opening and not FRAME.fullmatch(stretch, opening.start()))
            or (closing and not FRAME.fullmatch(stretch, 0, closing.start()))
            or _LIST_GOES_ON.match(stretch)
            or ('{"' in stretch and not CALL_OPENS.match(self.text))
        )

    @property
    def begins_another(self) -> bool:
        """Whether a call begins after the last one that could be read."""
        rest = self.between[-1]
        return not self.calls or bool(CALL_OPENS.search(rest)) or self.holds_a_call(rest)

    @property
    def closed(self) -> int:
        """How many calls the model surely finished, with all of their markup."""
        ended = any("call" in each[0] for each in CALL_CLOSES.finditer(self.between[-1]))
        return len(self.calls) - (not (ended or self.begins_another))


def fault_in(transcript: Transcript, delivered: Delivered, tail: Tail, extra: str) -> Fault | None:
    """The gravest fault in the delivered calls. `extra` is the client's content from where `tail` starts."""
    asked, start = transcript.asked, tail.start
    if not delivered.calls:
        return _withheld(transcript, tail, extra)
    if not asked.tools:
        did = "made a call, and none was allowed"
        return of_calls("tool calls that were not allowed", did, start, "doubt")
    if is_unfinished(transcript) or transcript.partly_known:
        return _in_unfinished(transcript, delivered, tail)
    if not tail.sound:
        return gravest(_in_unreadable_calls(transcript, delivered, tail), _invented_text(tail, extra))
    pairs = enumerate(zip(tail.calls, delivered.calls, strict=False), 1)
    faults = [_in_call(transcript, number, call, got, tail) for number, (call, got) in pairs]
    if len(delivered.calls) not in (len(tail.calls), 1 if asked.one_call else None):
        faults.append(fault.miscounted(len(tail.calls), len(delivered.calls), start))
    return gravest(*faults, _in_prose(tail, extra))


def left_as_text(transcript: Transcript, tail: Tail) -> Fault | None:
    """Judges a reply whose call reached the client as content. A parser is right to do that with a bad call.

    It is also right to do that with a call that has no markup, unless it is meant to read that form.
    """
    good = all(call.name in transcript.asked.tools and not call.sloppy for call in tail.calls)
    if is_unfinished(transcript) or not (tail.sound and good):
        return None
    what, did = "tool calls left in the text as markup", "left a well-formed call in the text"
    return of_calls(what, did, tail.start, "doubt" if CALL_OPENS.match(tail.text) else "pass")


def as_delivered(transcript: Transcript, text: str) -> tuple[tuple[str, str], ...]:
    """The well-formed calls in `text`, as a parser would most likely deliver them."""
    asked = transcript.asked
    return tuple(
        (call.name, dump(values.likeliest(call.arguments, asked.tools.get(call.name))).decode())
        for call in (calls_in(text, asked.tools, asked.named_tool) if asked.tools else ())
    )


def _withheld(transcript: Transcript, tail: Tail, extra: str) -> Fault | None:
    """Judges a reply in which the model began a call that the client got neither as a call nor as text."""
    unfinished = is_unfinished(transcript)
    owed = tail.closed and transcript.whole and not transcript.partly_known
    if (unfinished or transcript.partly_known) and not (extra or owed):
        return None
    if tail.sound and transcript.asked.tools and not (unfinished or any(each.sloppy for each in tail.calls)):
        return fault.miscounted(len(tail.calls), 0, tail.start)
    return of_calls("replies with lost tool calls", "dropped what may be a call", tail.start, "doubt")


def _in_call(
    transcript: Transcript, number: int, call: WrittenCall, got: tuple[str, str], tail: Tail
) -> Fault | None:
    name, arguments, at = got[0], parse_json(got[1]), tail.start + call.start
    if name != call.name:
        return fault.renamed(number, at)
    if not isinstance(arguments, dict):
        found = fault.broken(number, at) if arguments is BROKEN else fault.altered(number, at)
        return replace(found, unconfirmed="unverified") if _is_passed_on(call, got[1], tail) else found
    likeness = values.of_arguments(call.arguments, arguments, transcript.asked.tools.get(name))
    if likeness is Likeness.CONVERTED:
        return replace(fault.altered(number, at), unconfirmed="unverified")
    return fault.altered(number, at) if likeness is Likeness.CHANGED else None


def _is_passed_on(call: WrittenCall, arguments: str, tail: Tail) -> bool:
    """Whether the delivered `arguments`, though not a JSON object, are exactly what the model wrote."""
    text = arguments.strip()
    if text not in tail.text[call.start : call.end + 1]:
        return False
    readings = [whole_literal(text), *([whole_literal(text[:-1])] if call.sloppy else [])]
    readings += [whole_literal(each) for each in readings if isinstance(each, str)]
    return any(same_value(each, call.arguments) for each in readings)


def _in_unfinished(transcript: Transcript, delivered: Delivered, tail: Tail) -> Fault | None:
    """Judges a reply that was cut short or is only partly known.

    Its last call may be incomplete, but may hold only what the model wrote.
    """
    last, closed, faults = len(delivered.calls), tail.closed, []
    for number, (call, got) in enumerate(zip(tail.calls, delivered.calls, strict=False), 1):
        # A stream's parser may hold the end of the last call back, and a cut may leave tagged values out.
        unclosed = not got[1].strip() or parse_json(got[1]) is BROKEN
        tagged = all(isinstance(each, Raw) for each in call.arguments.values())
        cut_in_values = tagged and number == len(tail.calls) and not CALL_CLOSES.search(tail.between[-1])
        in_progress = not transcript.whole or cut_in_values or (number > closed and unclosed)
        if not (number == last and got[0] == call.name and in_progress):
            faults.append(_in_call(transcript, number, call, got, tail))
    if transcript.partly_known:
        return gravest(*faults)
    name, arguments = delivered.calls[-1]
    most = len(tail.calls) + tail.begins_another
    if last > most or (last < closed and transcript.whole and not transcript.asked.one_call):
        wrote = most if last > most else closed
        faults.append(replace(fault.miscounted(wrote, last, tail.start), unconfirmed="doubt"))
    if name not in tail.text and name != transcript.asked.named_tool:
        faults.append(fault.renamed(last, tail.start))
    elif last > closed and not is_spelled(arguments, tail.text):
        faults.append(fault.altered(last, tail.start))
    return gravest(*faults)


def _in_unreadable_calls(transcript: Transcript, delivered: Delivered, tail: Tail) -> Fault:
    """Judges calls in malformed or unknown markup, by seeking each delivered name and value in the text."""
    asked, start, words, matched = transcript.asked, tail.start, Words(tail.text), 0
    for number, (name, arguments) in enumerate(delivered.calls, 1):
        if matched < len(tail.calls) and not _in_call(
            transcript, 0, tail.calls[matched], (name, arguments), tail
        ):
            matched += 1
            continue
        if name != asked.named_tool and not words.has(name):
            return fault.renamed(number, start)
        value = parse_json(arguments)
        if value is BROKEN and not is_spelled(arguments, tail.text):
            return fault.broken(number, start)
        if value is not BROKEN and not words.has_all_of(value):
            return fault.altered(number, start)
    if matched < len(tail.calls) and not (asked.one_call and matched):
        return of_calls("replies with lost tool calls", "lost or changed a well-formed call", start, "doubt")
    named = Counter(name for name, _ in delivered.calls)
    repeated = any(count > max(1, tail.text.count(name)) for name, count in named.items())
    if repeated or not (opens_bare(tail.text) or MARKER.search(without_end_token(tail.text))):
        did = "delivered a call that the model does not seem to have written"
        return of_calls("replies with invented tool calls", did, start, "doubt")
    did = "cannot be checked in full, since the model's markup is malformed or of an unknown format"
    return replace(
        of_calls("unreadable tool calls", did, start, "unverified"), can_convict=False, unreadable=True
    )


def _invented_text(tail: Tail, extra: str) -> Fault | None:
    plain = MARKER.sub("", tail.text)
    if all(word in plain or word in tail.text for word in {*extra.split()} - {*plain.split()}):
        return None
    why = f"the text that the client got is not what the tokens decode to, after character {tail.start}"
    return Fault("text", "texts that the tokens do not decode to", why, tail.start)


def _in_prose(tail: Tail, extra: str) -> Fault | None:
    """Judges the text between and after the calls.

    Many parsers drop that text, so losing it is a violation only if the reference delivers it.
    """
    if CALL_OPENS.search(extra) or CALL_CLOSES.search(extra):
        did = "left a call's markup in the text"
        return of_calls("tool calls left in the text as markup", did, tail.start, "doubt")
    if invented := _invented_text(tail, extra):
        return invented
    text = SEAM.join(_without_frame(each) for each in tail.between if not FRAME.fullmatch(each))
    if align(text, Delivered(extra), len(text), fenced=True, plain=frozenset()) == Alignment(None):
        return None
    if extra:
        did = "changed the text that follows a call"
        return of_calls("changed texts after a call", did, tail.start, "doubt")
    lost = of_calls("texts lost after a call", "dropped the text that follows a call", tail.start, "pass")
    return replace(lost, is_setting=True)


def _without_frame(text: str) -> str:
    """Drop the end of the previous call's markup, and the start of the next one's."""
    opening = CALL_OPENS.search(text)
    return re.sub(r"""\A(?:["']?>|\s*[\]}])+""", "", text[: opening.start() if opening else None])
