"""Having the reference make its own prompt of a request, with every field that shapes one."""

from dataclasses import replace
from typing import Any

from driftgate.audit.reference import Session
from driftgate.engines import Engine
from driftgate.engines.sglang import Sglang
from driftgate.engines.vllm import Vllm
from driftgate.evidence import Transcript
from driftgate.logs.body import without_routing
from driftgate.wire.jsontext import Json
from driftgate.wire.request import GenerationRequest

_SHORT_CHARACTERS = 8
_SHORT_TURNS = 4


async def render(session: Session, request: GenerationRequest) -> list[int]:
    """By the cheapest route, which on most engines costs no forward pass. `request` has one prompt."""
    prompt = request.prompts[0]
    if isinstance(prompt, list) and all(type(each) is int for each in prompt):
        return prompt
    body = _known(request)
    if isinstance(session.engine, Vllm | Sglang):
        body |= _template_arguments(body)
    return await session.engine.render(session.model, GenerationRequest(request.endpoint, body), False)


async def with_rendered(
    transcript: Transcript, request: GenerationRequest, candidate: Engine, session: Session
) -> Transcript:
    """Unchanged if the two servers cannot be expected to make the same prompt."""
    engine, own = session.engine, transcript.served.prompt_ids
    single = request.single(transcript.served.index)
    same_code = candidate.name == engine.name and not request.translated_from
    affordable = engine.tokenises or len(own) < session.max_tokens
    if not (engine.takes_ids and affordable and (request.portable or same_code)):
        return transcript
    rendered = await render(session, single)
    if rendered == own:
        return replace(transcript, rendered=rendered)
    if len(rendered) < session.max_tokens:
        rendered = await _as_served(session, single)
    elif not await _routes_agree(session, shortened(single)):
        return replace(transcript, rendered=rendered)
    if rendered == own or not engine.tokenises:
        return replace(transcript, rendered=rendered)
    texts = await engine.detokenize(session.model, own), await engine.detokenize(session.model, rendered)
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
    return len(cheap) < session.max_tokens and cheap == await _as_served(session, request)


async def _as_served(session: Session, request: GenerationRequest) -> list[int]:
    """By the route that really serves the request."""
    engine, known = session.engine, GenerationRequest(request.endpoint, _known(request))
    if not (isinstance(engine, Sglang) and request.shaping):
        return await engine.render(session.model, known, by_generation=True)
    # SGLang's tokeniser route is given only some of the fields.
    one = GenerationRequest(
        request.endpoint, known.bare(session.model).body | known.shaping | {"max_tokens": 1}
    )
    return (await engine.ask(one, engine.for_recording(one, 1))).choices[0].prompt_ids


def _known(request: GenerationRequest) -> Json:
    left = {*request.opaque, "ec_transfer_params"}
    return {name: value for name, value in without_routing(request.body).items() if name not in left}


def _template_arguments(body: Json) -> Json:
    """What vLLM's chat route hands to the template, and its tokeniser route takes only in this form."""
    added = {name: body[name] for name in ("documents", "reasoning_effort") if body.get(name) is not None}
    own = body.get("chat_template_kwargs") or {}
    if not added or not isinstance(own, dict):
        return {}
    thinking = {"enable_thinking": added["reasoning_effort"] != "none"} if "reasoning_effort" in added else {}
    return {"chat_template_kwargs": thinking | own | added}
