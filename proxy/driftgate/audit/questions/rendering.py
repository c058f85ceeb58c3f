"""Has the reference render a request into prompt tokens, using every field that affects the prompt."""

import re
from dataclasses import replace
from typing import Any

from driftgate.audit.calls.session import Session
from driftgate.core.apis import APIS
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Reason, Transcript, Unauditable
from driftgate.core.wire.jsontext import without
from driftgate.core.wire.reply import usage
from driftgate.core.wire.resending import NOT_FOR_TRIALS, without_routing
from driftgate.engines import Engine, Prober
from driftgate.engines.base import fresh_salt

_SHORT_CHARACTERS = 8
_SHORT_TURNS = 4
_LAYOUT = re.compile(r"(?:\\(?:u....|.)|[^0-9A-Za-z\x80-\U0010ffff])")
"""What a template may trim or escape."""
_SHORTEST_REPLY = 1
_NOT_FOR_COUNTING = {*NOT_FOR_TRIALS, "min_tokens"}


async def render(session: Session, request: GenerationRequest) -> list[int]:
    """The reference's prompt ids, by its cheapest route. `request` must have only one prompt."""
    prompt = request.prompts[0]
    if isinstance(prompt, list) and all(type(each) is int for each in prompt):
        return prompt
    return await _rendered(session, request, None)


async def with_rendered(
    transcript: Transcript, request: GenerationRequest, candidate: Engine, session: Session
) -> Transcript:
    """Add the reference's prompt, unless the two servers cannot be expected to make the same one."""
    engine, tokenizer, own = session.engine, session.tokenizer, transcript.served.prompt_ids
    single = request.single(transcript.served.index)
    same_code = candidate.name == engine.name and not request.translated_from
    affordable = tokenizer or len(own) < session.max_tokens
    if not (isinstance(engine, Prober) and affordable and (request.portable or same_code)):
        return transcript
    rendered = await render(session, single)
    if rendered == own:
        return replace(transcript, rendered=rendered)
    if len(rendered) < session.max_tokens:
        rendered = await _rendered(session, single, session.shared_salt(transcript.served) or fresh_salt())
    elif not await _routes_agree(session, shortened(single)):
        return replace(transcript, rendered=rendered)
    if rendered == own or not tokenizer:
        return replace(transcript, rendered=rendered)
    texts = await tokenizer.decode(own), await tokenizer.decode(rendered)
    return replace(transcript, rendered=rendered, prompt_texts=texts)


async def with_earlier_turns(
    transcript: Transcript, request: GenerationRequest, session: Session
) -> Transcript:
    """Like `with_rendered`, for a request with a `previous_response_id`.

    Engines differ in which parts of earlier turns they keep. So if the candidate's prompt differs but has the
    text of every turn other than the assistant's, it is left unverified. If it lacks some of that text, the
    `prompt` check reports a doubt, and not a violation.
    """
    own, tokenizer = transcript.served.prompt_ids, session.tokenizer
    if not (tokenizer and isinstance(session.engine, Prober)):
        return transcript
    if (rendered := await render(session, request)) != own:
        text = _LAYOUT.sub("", await tokenizer.decode(own))
        given = (each["content"] for each in request.body["messages"] if each["role"] != "assistant")
        parts = (part for each in given for part in (each if isinstance(each, list) else [{"text": each}]))
        if all(_LAYOUT.sub("", part.get("text") or "") in text for part in parts):
            return transcript
    return replace(transcript, rendered=rendered)


async def with_counted(
    transcript: Transcript, request: GenerationRequest, candidate: Engine, session: Session
) -> Transcript:
    """Add the reference's count of prompt tokens, for when the candidate's usage gives an unexpected one.

    A reference of the same engine gets the request as it was sent, so that no translation is to blame.
    """
    engine, served = session.engine, transcript.served
    same_engine = candidate.same_engine_as(engine)
    if not (same_engine or request.portable) or served.prompt_count >= session.max_tokens:
        return transcript
    trial = request if same_engine and request.translated_from else request.single(served.index)
    api, sent = APIS[trial.api if same_engine else trial.endpoint], trial.sent if same_engine else trial.body
    body = without(without_routing(sent), _NOT_FOR_COUNTING)
    body |= {"model": session.model, api.length_field: _SHORTEST_REPLY, **api.unstored}
    async with session.caching(served) as warm:
        answer = await engine.connection.call(api.path, body | warm)
    with engine.connection.reading("a request to count a prompt"):
        counts = usage(api.as_chunks([answer]))
    if not (counts and counts[0]) or request.outgrows_context(counts[0]):
        return transcript
    return replace(transcript, counted=counts[0])


def require_same_length(candidate: int, reference: int) -> None:
    """Raises if the two servers' prompts have different lengths. A length of 0 means unknown."""
    if candidate and reference and candidate != reference:
        raise Unauditable(
            Reason.PROMPT_UNKNOWN,
            f"the candidate counts {candidate:,} tokens in the prompt, and the reference {reference:,}. "
            "Their chat templates may differ",
        )


def shortened(request: GenerationRequest) -> GenerationRequest:
    """The same options on a few characters of text, for when the prompt is over the reference's cap."""

    def cut(turn: Any) -> Any:
        text = turn.get("content") if isinstance(turn, dict) else None
        return turn | {"content": text[:_SHORT_CHARACTERS]} if isinstance(text, str) else turn

    body = request.body
    if request.endpoint == "completions":
        return GenerationRequest("completions", body | {"prompt": body["prompt"][:_SHORT_CHARACTERS]})
    turns = body["messages"]
    dropped = max(0, len(turns) - _SHORT_TURNS) // 2 * 2  # whole pairs, since roles may have to alternate
    return GenerationRequest("chat", body | {"messages": list(map(cut, turns[:1] + turns[1 + dropped :]))})


async def _routes_agree(session: Session, request: GenerationRequest) -> bool:
    cheap = await render(session, request)
    return len(cheap) < session.max_tokens and cheap == await _rendered(session, request, fresh_salt())


async def _rendered(session: Session, request: GenerationRequest, salt: str | None) -> list[int]:
    assert isinstance(session.engine, Prober)
    left = {*request.opaque, "ec_transfer_params"}
    known = without(without_routing(request.body), left)
    return await session.engine.render(session.model, GenerationRequest(request.endpoint, known), salt)
