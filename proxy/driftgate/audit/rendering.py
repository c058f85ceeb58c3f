"""Having the reference make its own prompt of a request, with every field that shapes one."""

from dataclasses import replace
from typing import Any

from driftgate.audit.session import Session
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Transcript
from driftgate.core.wire.resending import without_routing
from driftgate.engines import Engine, Prober
from driftgate.engines.base import fresh_salt

_SHORT_CHARACTERS = 8
_SHORT_TURNS = 4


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
    known = {name: value for name, value in without_routing(request.body).items() if name not in left}
    return await session.engine.render(session.model, GenerationRequest(request.endpoint, known), salt)
