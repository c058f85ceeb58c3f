"""Do the token ids decode to what the client received? Positions here count characters."""

import re
from dataclasses import replace

from driftgate.core.checks.alignment import align, cleaned
from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.limits import Limits
from driftgate.core.checks.markup import (
    CALL_CLOSES,
    CALL_OPENS,
    MARKER,
    SPECIAL,
    THOUGHT_OPENS,
    bare_call,
    ends_in_thought,
    marked_call,
    thought_end,
)
from driftgate.core.checks.result import CheckResult
from driftgate.core.checks.structure import written_arguments
from driftgate.core.evidence import Delivered, Finding, Transcript

_SEAM = "<|seam|>"
"""Joins two texts as a marker that no client gets, so that white space may differ there."""

_LONGEST_HELD = 256
_LONGEST_LABEL = 32
_LABEL = re.compile(rf"\A\s*[\w' ]{{1,{_LONGEST_LABEL}}}:")
_THOUGHT_LABEL = re.compile(rf"[\w' ]{{1,{_LONGEST_LABEL}}}:|(?:(?:{MARKER.pattern})\s*)+|\W+think\W+")
_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}|\\.")
_WORD = re.compile(r"[^\W\d_]{4,}")
_NO_SUBSTANCE = re.compile(rf"{SPECIAL.pattern}|{_ESCAPE.pattern}|[^0-9A-Za-z]")
_TEXTLESS_TOKENS = 4
"""An end token, or part of a character."""
_CALL_FRAME = 40
"""Letters and digits that a call's frame may take, with keys such as `name`, its id and its type."""


def check(transcript: Transcript, limits: Limits) -> CheckResult:
    delivered, decoded, guessed = transcript.delivered, transcript.decoded, transcript.guessed
    if decoded is None or delivered is None:
        return CheckResult(left_out="the reference has no way to decode the tokens")
    lenient = replace(transcript, plain_markers=frozenset())
    result, written = _compare(lenient, delivered, decoded), guessed or decoded
    if not result.passed:
        return result
    if transcript.plain_markers and not _compare(transcript, delivered, written).passed:
        return CheckResult.in_doubt(
            "the text lacks something that looks like markup, and is no special token"
        )
    if delivered.reasoning.strip() and not _only_thoughts_as_reasoning(lenient, delivered, written):
        return CheckResult.in_doubt("the client got text as reasoning that the model wrote outside a thought")
    if guessed is None or _compare(lenient, delivered, guessed).passed:
        return result
    # Tokens may be missing from a guessed list, so only a loss counts.
    if _in_order(cleaned(MARKER.sub("", guessed)).replace("\ufffd", "").strip(), delivered.text):
        return result
    return CheckResult.in_doubt("the text lacks some of what the tokens spell, but their ids were guessed")


def swallowed(transcript: Transcript) -> bool:
    """Whether the client got nothing, though the tokens held text that it was owed."""
    asked, delivered = transcript.asked, transcript.delivered
    if delivered is None or delivered.text.strip() or not transcript.whole:
        return False
    if (written := transcript.guessed or transcript.decoded) is not None:
        return not _against(transcript, delivered, written).passed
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
    return _compare(transcript, replace(delivered, reasoning=""), written).passed


def _compare(transcript: Transcript, delivered: Delivered, decoded: str) -> CheckResult:
    """Some engines repeat a continued message or the reasoning, and some drop labels in plain words."""
    result = _against(transcript, delivered, decoded)
    if result.passed:
        return result
    prefill, reasoning = transcript.asked.prefill, delivered.reasoning.strip()
    others = [(delivered, prefill + _SEAM + decoded)] if prefill else []
    if reasoning and reasoning in delivered.content:
        others.append((replace(delivered, reasoning=""), decoded))
    if reasoning and reasoning in decoded:
        label, _, answer = decoded.partition(reasoning)
        if len(MARKER.sub("", label).strip()) <= _LONGEST_LABEL:
            others.append((delivered, reasoning + _SEAM + _LABEL.sub("", answer)))
    results = (_against(transcript, seen, written) for seen, written in others)
    return next((each for each in results if each.passed), result)


def _against(transcript: Transcript, delivered: Delivered, written: str) -> CheckResult:
    asked, required = transcript.asked, _required(transcript, delivered, written)
    marked, plain = marked_call(written), transcript.plain_markers
    start = marked
    if start is None and (asked.tools or delivered.calls):
        start = bare_call(written, (name for name, _ in delivered.calls))
    if start is None or not delivered.calls:
        lost_at, extra = align(written, delivered, required, fenced=asked.schema is not None, plain=plain)
        if lost_at is None and extra and transcript.served.complete:
            lost_at = len(written)
        if lost_at is None or start is None:
            return _result(lost_at)
    if (marked is None or asked.must_call or "python_tag" in written) and not delivered.content.strip():
        required = min(required, thought_end(written))  # these parsers give no content beside a call
    lost_at, extra = align(written[:start], delivered, min(required, start), fenced=True, plain=plain)
    if lost_at is not None:
        return _result(lost_at)
    judge = _of_calls if delivered.calls else _of_withheld_call
    return judge(transcript, delivered, written, start, extra)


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


def _of_withheld_call(
    transcript: Transcript, delivered: Delivered, written: str, start: int, extra: str
) -> CheckResult:
    """The model began a call, and the client got it neither as a call nor as text."""
    if not extra and (transcript.cut or transcript.may_have_stopped):
        return _result(None)
    call = written[start:]
    offered = any(f'"{name}"' in call for name in transcript.asked.tools)
    if offered and _is_sound(call) and not (transcript.cut or transcript.may_have_stopped):
        return _result(start)
    return CheckResult.in_doubt("the model wrote what may be a tool call, and the client did not get it")


def _is_sound(call: str) -> bool:
    """Whether it is one call, whose arguments are JSON and end its object."""
    spans = written_arguments(call)
    return len(spans) == 1 and MARKER.sub("", call[spans[0][1] :]).strip() == "}"


def _of_calls(
    transcript: Transcript, delivered: Delivered, written: str, start: int, extra: str
) -> CheckResult:
    """Parsers rewrite calls, and may drop the text after the first. Lost spaces and gross loss still show."""
    tail, calls = written[start:], [name + " " + arguments for name, arguments in delivered.calls]
    if transcript.served.complete and not _in_order("".join(extra.split()), tail):
        return _result(start)
    squeezed = written.replace(" ", "")
    words = set(_WORD.findall(_ESCAPE.sub(" ", " ".join([extra, *calls]))))
    if transcript.served.complete and any(word not in written and word in squeezed for word in words):
        return _result(start)
    if transcript.cut or transcript.may_have_stopped or transcript.asked.one_call:
        return _result(None)
    closed = [
        part[each.start() :] for part in CALL_CLOSES.split(tail)[:-1] if (each := CALL_OPENS.search(part))
    ]
    if len(closed) > len(calls) and not CALL_OPENS.search(delivered.text):
        return CheckResult.in_doubt("the model wrote more tool calls than the client got")
    wrote = closed or [tail[first:last] for first, last in written_arguments(tail)[: len(calls)]]
    lost = _substance(wrote) > 2 * _substance([extra, *calls]) + _CALL_FRAME * len(calls)
    return _result(start if lost else None)


def _substance(texts: list[str]) -> int:
    """How many letters and digits they have, outside markup and escapes."""
    return sum(len(_NO_SUBSTANCE.sub("", text)) for text in texts)


def _in_order(part: str, whole: str) -> bool:
    """Whether the characters of `part` come in that order in `whole`."""
    rest = iter(whole)
    return all(character in rest for character in part)


def _result(at: int | None) -> CheckResult:
    why = f"the text that the client got is not what the tokens decode to, from character {at}"
    findings = (
        [] if at is None else [Finding.counted("text", "texts that the tokens do not decode to", at, why)]
    )
    return CheckResult({"mismatches": len(findings)}, findings)


CHECK = Check(
    "text", Limits, on_transcript=check, needs=Fact.TOKENS | Fact.DECODED, suggests="the detokeniser"
)
