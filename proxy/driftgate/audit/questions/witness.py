"""Has the reference write the same text as the candidate, to see how its own parsers deliver it.

That separates a fault of the candidate from the engine's normal behaviour. If the two deliver the same faulty
reply, the fault is *shared*: the candidate is no worse than the reference.
"""

from dataclasses import replace
from weakref import WeakKeyDictionary

from driftgate.audit.calls.session import Session
from driftgate.core.apis import APIS, PATHS
from driftgate.core.apis.request import GenerationRequest, is_grammar
from driftgate.core.checks import delivery
from driftgate.core.checks.delivery.fault import Fault
from driftgate.core.checks.markup import marked_call, thought_end, thought_of, without_end_token
from driftgate.core.evidence import (
    AuditError,
    Delivered,
    Reason,
    Served,
    Transcript,
    Unauditable,
    fingerprint,
)
from driftgate.core.wire.jsontext import Json, dump, without
from driftgate.core.wire.reply import delivered, parts_by_choice
from driftgate.core.wire.resending import NOT_FOR_TRIALS, without_routing
from driftgate.engines import Engine
from driftgate.engines.spelling import with_real_ids

_MAX_REMEMBERED = 1024
_SPARE_TOKENS = 16

_settings: WeakKeyDictionary[Engine, set[str]] = WeakKeyDictionary()
"""For each build of the reference, the faults that it has been seen to have because of its flags."""


async def with_witness(
    transcript: Transcript, fault: Fault, request: GenerationRequest, session: Session
) -> Transcript:
    """Add what the reference delivers for the same text. Unchanged if it cannot be made to write that."""
    known = _settings.setdefault(session.engine, set())
    prompt_options = without(request.prompt_options, ("tools",))
    key = fingerprint(dump([session.model, request.api, request.streamed, fault.what, prompt_options]))
    if fault.is_setting and key in known and transcript.delivered and transcript.delivered.text:
        return replace(transcript, reference_does_it_too=True)
    if not (session.tokenizer and session.server.separate):
        return transcript
    for text in _texts_to_force(transcript, request, session):
        try:
            own, written, seen = await _reply(transcript, text, request, session)
        except (AuditError, Unauditable):
            continue
        if (answer := _compared(transcript, fault, own, written, seen)) is not None:
            if answer.reference_does_it_too and fault.is_setting and len(known) < _MAX_REMEMBERED:
                known.add(key)
            return answer
    return transcript


def _texts_to_force(transcript: Transcript, request: GenerationRequest, session: Session) -> list[str | None]:
    """None stands for letting the reference answer freely, in the hope that it writes the same."""
    text = without_end_token(transcript.written or "")
    # A call with no markup is read by another parser, which runs only while the request requires a call.
    bare = request.must_call and marked_call(text) is None
    if bare or transcript.rebuilt_from_calls or not session.engine.forcing(request, text):
        return [None]
    # A server with a reasoning parser applies a grammar only once it has finished its own thought.
    answer = text[thought_end(text) :].lstrip()
    return [text, answer] if answer and answer != text.lstrip() else [text]


def _compared(
    transcript: Transcript, fault: Fault, own: Served, written: str, seen: Delivered
) -> Transcript | None:
    ours, text = transcript.delivered, without_end_token(transcript.written or "")
    assert ours is not None
    written = without_end_token(written)
    # The reference's stream hides tokens too, so compare only its delivery and its token count.
    if own.after_gap:
        same = own.generated == transcript.served.generated and delivery.is_same(transcript, seen)
        return replace(transcript, witness=seen, reference_does_it_too=True) if same else None
    same_answer = written[thought_end(written) :].strip() == text[thought_end(text) :].strip()
    if written.strip() != text.strip() and same_answer and (ours.calls or seen.calls):
        written, seen = text, replace(seen, reasoning=thought_of(text) if seen.reasoning else "")
    if written.strip() == text.strip():
        return replace(transcript, witness=seen, reference_does_it_too=delivery.is_same(transcript, seen))
    theirs = Transcript(own, transcript.decoding, transcript.asked, seen, decoded=written)
    theirs = replace(theirs, opens_thought=transcript.opens_thought)
    habit = (
        not (fault.certain or fault.unreadable)
        and (found := delivery.fault_in(theirs))
        and found.what == fault.what
    )
    return replace(transcript, reference_does_it_too=True) if habit else None


async def _reply(
    transcript: Transcript, text: str | None, request: GenerationRequest, session: Session
) -> tuple[Served, str, Delivered]:
    """The reference's tokens, their text, and its delivery, through the client's API and streaming mode."""
    engine, served = session.engine, transcript.served
    assert session.tokenizer is not None
    length = max(served.generated, len(served.token_ids))
    room = session.max_tokens - served.prompt_tokens
    if length > room:
        raise Unauditable(Reason.TOO_LONG)
    if not (text is None and transcript.cut):
        length = len(text.encode(errors="replace")) + _SPARE_TOKENS if text else length + _SPARE_TOKENS
    trial = GenerationRequest.of(request.api, _body(request, served.index, text, min(length, room), session))
    body = trial.sent | engine.dialect.observe(trial, logprobs=False).fields
    async with session.caching(served) as warm:
        payloads = await engine.connection.call_streamed(PATHS[trial.api], body | warm, length)
    with engine.connection.reading("a request to write a given text"):
        chunks = trial.as_chunks(payloads)
        seen = delivered(parts_by_choice(chunks))[0]
        own = await with_real_ids((await engine.read(trial, chunks)).choices[0], session.tokenizer)
    return own, await session.tokenizer.decode(own.token_ids), seen


def _body(request: GenerationRequest, choice: int, text: str | None, length: int, session: Session) -> Json:
    api, single = APIS[request.api], request if request.translated_from else request.single(choice)
    left = {*NOT_FOR_TRIALS, *request.opaque} - {"stream"}
    body = without(without_routing(single.sent), left)
    body |= {"model": session.model, api.length_field: length, **api.unstored}
    if text is None:
        return body if request.sets("seed") else body | {"temperature": 0}
    body = {name: value for name, value in body.items() if not is_grammar(name) and name != "min_tokens"}
    if request.tools:  # any other grammar would compete with the one that forces the text
        body["tools"] = [_not_strict(tool) for tool in body["tools"]]
        body["tool_choice"] = "none" if body.get("tool_choice") == "none" else "auto"
    return body | {"temperature": 0} | session.engine.forcing(request, text)


def _not_strict(tool: Json) -> Json:
    if isinstance(tool.get("function"), dict):
        return tool | {"function": _not_strict(tool["function"])}
    return tool | {"strict": False} if tool.get("strict") else tool
