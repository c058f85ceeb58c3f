"""Asking the reference what the other checks need: its own prompt, the tokens' text, the end tokens.

These are tokeniser calls, and cost the reference no forward pass unless something looks wrong. A route that
fails or is missing only leaves its check out.
"""

from contextlib import suppress
from dataclasses import replace

from driftgate.audit.reference import Session
from driftgate.checks.text import SPECIAL
from driftgate.engines import Engine
from driftgate.evidence import AuditError, Transcript
from driftgate.policy import Policy
from driftgate.wire.asked import sampler
from driftgate.wire.request import GenerationRequest

MAX_SPECIALS = 8


async def transcribe(
    bare: Transcript,
    request: GenerationRequest,
    candidate: Engine,
    session: Session,
    policy: Policy,
    first: bool,
) -> Transcript:
    """`first` says that this is the reply's first choice, the only one whose draws are its seed's own."""
    transcript = bare
    with suppress(AuditError):
        if policy.action("prompt") != "off" and session.engine.takes_ids:
            transcript = await _with_prompt(transcript, request, candidate, session)
    with suppress(AuditError):
        if any(policy.action(check) != "off" for check in ("text", "stop", "structure")):
            tokens = bare.served.token_ids[: bare.served.certain]
            transcript = replace(transcript, decoded=await session.engine.detokenize(session.model, tokens))
            if policy.action("stop") != "off":
                transcript = replace(transcript, end_tokens=await _end_tokens(transcript, session))
    plain = not (bare.decoding.greedy or bare.decoding.steered) and any(
        len(row) > 2 for row in bare.served.rows
    )
    if (
        first
        and plain
        and candidate.values is not None
        and candidate.samples_as_asked
        and (request.sets("seed") or not candidate.identity.fixed_seed)
        and policy.action("sampling") != "off"
        and (bare.served.complete or not bare.asked.stops)
    ):
        with suppress(AuditError):
            defaults = await candidate.sampler_defaults(session.engine, session.model)
            drawn = sampler(request, defaults)
            if drawn and candidate.values.mode == "processed":  # the rows have had the temperature already
                untruncated = (drawn.top_k, drawn.top_p, drawn.min_p) == (0, 1, 0)
                drawn = replace(drawn, temperature=1) if untruncated else None
            transcript = replace(transcript, sampler=drawn)
    return transcript


async def _with_prompt(
    transcript: Transcript, request: GenerationRequest, candidate: Engine, session: Session
) -> Transcript:
    engine, own = session.engine, transcript.served.prompt_ids
    prompts = request.prompts
    if request.endpoint == "completions" and not all(isinstance(each, str) for each in prompts):
        return transcript
    if not request.portable and (candidate.name != engine.name or request.translated_from):
        return transcript
    single = request.single(transcript.served.index)
    rendered = await engine.render(session.model, single, by_generation=False)
    if rendered == own:
        return replace(transcript, rendered=rendered)
    # The confirming call runs on the reference, so it must not carry a client's grammar or unknown options.
    asked = transcript.asked
    if (
        transcript.decoding.exotic
        or asked.must_call
        or asked.schema is not None
        or len(rendered) >= session.max_tokens
    ):
        return transcript
    await session.spend(len(rendered))
    rendered = await engine.render(session.model, single, by_generation=True)
    texts = await engine.detokenize(session.model, own), await engine.detokenize(session.model, rendered)
    return replace(transcript, rendered=rendered, prompt_texts=texts)


async def _end_tokens(transcript: Transcript, session: Session) -> dict[int, bool]:
    """In question are special tokens before the end, and a last token that stopped the reply and is
    not special."""
    engine, asked, text = session.engine, transcript.asked, transcript.decoded or ""
    ids = transcript.served.token_ids[: transcript.served.certain]
    specials = list(SPECIAL.finditer(text))
    ends_special = bool(specials) and specials[-1].end() == len(text)
    questioned = set()
    for name in list(dict.fromkeys(each[0] for each in specials[: len(specials) - ends_special]))[
        :MAX_SPECIALS
    ]:
        tokens = await engine.tokenize(session.model, name)
        questioned |= {tokens[0]} & set(ids[:-1]) if len(tokens) == 1 else set()
    stopped = transcript.delivered is not None and transcript.delivered.finish_reason == "stop"
    # A stop string can span special tokens that the text lacks, or bytes that are no character.
    explained = (
        ends_special
        or asked.stop_tokens
        or (asked.stops and (specials or "\ufffd" in text or any(_holds(text, stop) for stop in asked.stops)))
    )
    if ids and stopped and transcript.served.complete and not explained:
        questioned.add(ids[-1])
    return {token: await engine.is_end_token(session.model, token) for token in questioned}


def _holds(text: str, stop: str) -> bool:
    return "".join(stop.split()) in "".join(text.split())
