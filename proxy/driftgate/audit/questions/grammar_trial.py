"""Asks the reference whether its grammar forbids a reply that breaks its schema.

The reference answers greedily under the same grammar. Where its text first differs from the reply's, it did
not pick the reply's token. If that token is likelier than one that the grammar allowed, the grammar forbade
it.
"""

from dataclasses import replace
from itertools import accumulate

from driftgate.audit.calls import probes
from driftgate.audit.calls.session import Session
from driftgate.core.apis.penalties import split_penalties
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks.markup import is_unfinished, thought_end, without_end_token
from driftgate.core.checks.result import first_difference
from driftgate.core.checks.structure import Breach
from driftgate.core.evidence import Transcript
from driftgate.core.wire.jsontext import without
from driftgate.core.wire.resending import NOT_FOR_TRIALS, without_routing
from driftgate.engines import Engine, Prober
from driftgate.engines.spelling import with_real_ids

_MARGIN_NATS = 1.0
_SPARE_TOKENS = 8
_COPY = "Repeat this exactly:\n"
_TEMPLATE_TOKENS = 128


async def grammar_forbids(
    transcript: Transcript, breach: Breach, request: GenerationRequest, candidate: Engine, session: Session
) -> bool | None:
    """Try the request itself, and then a request to copy the reply. None if neither gives an answer."""
    engine, served, seen = session.engine, transcript.served, transcript.delivered
    assert seen is not None
    # Another engine's grammar may forbid the text for its layout, and not for the breach.
    comparable = engine.same_engine_as(candidate) or (breach.basic and not breach.of_call)
    if not (comparable and session.tokenizer and isinstance(engine, Prober)) or session.continuation:
        return None
    text = without_end_token(transcript.written or seen.content)
    text = text[thought_end(text) :].rstrip().lstrip("\n")
    single = split_penalties(request.single(served.index))[0]
    left = {*NOT_FOR_TRIALS, *request.opaque, "stop"}
    body = without(without_routing(single.body), left)
    body["model"], length = session.model, len(served.token_ids) + _SPARE_TOKENS
    trials = [(body, served.prompt_tokens)]
    if request.endpoint == "chat":
        copy = body | {"messages": [{"role": "user", "content": _COPY + text}]}
        trials.append((copy, min(served.prompt_tokens, _TEMPLATE_TOKENS) + length))
    for trial, prompt_tokens in trials:
        if prompt_tokens + length <= session.max_tokens:
            asked = GenerationRequest(request.endpoint, trial)
            ended = not is_unfinished(transcript)
            if (answer := await _try(asked, length, text, ended, breach, session)) is not None:
                return answer
    return None


async def _try(
    request: GenerationRequest,
    length: int,
    answer: str,
    ended: bool,
    breach: Breach,
    session: Session,
) -> bool | None:
    tokenizer, text = session.text_tokenizer, answer.lstrip()
    own = await with_real_ids(await session.regenerate(request, length), tokenizer)
    pieces = await tokenizer.pieces(own.token_ids[: own.certain])
    written = "".join(pieces)
    start = len(written) - len(written[thought_end(written) :].lstrip())
    shared = first_difference(written[start:], text)
    if shared == len(text):  # a grammar that allows this much may still forbid the reply to end here
        return None if ended and without_end_token(written)[start + shared :].strip() else False
    ends = list(accumulate(map(len, pieces)))
    at = next((at for at, end in enumerate(ends) if end > start + shared), None)
    in_layout = text[shared].isspace() or written[start + shared : start + shared + 1].isspace()
    if at is None or (in_layout and not breach.basic):
        return None
    begin = ends[at] - len(pieces[at])
    wanted = (await tokenizer.encode((text[begin - start :] if begin > start else answer)[:64]))[0]
    path = replace(own, token_ids=[*own.token_ids[:at], wanted])
    raw = (await probes.cold(session, path, [at], {at: {own.token_ids[at]: 0.0}}))[at]
    # Renormalised logprobs list the likeliest of the allowed tokens. Raw ones show only the pick.
    masked = session.engine.dialect.decoding(request).masked
    allowed = own.rows[at] if masked else {own.token_ids[at]: 0.0}
    piece = await tokenizer.piece(wanted)
    reaches_difference = len(piece.lstrip() if begin <= start else piece) > start + shared - max(begin, start)
    if wanted in allowed or wanted not in raw or not reaches_difference:
        return None
    least = min((raw.get(token, min(raw.values())) for token in allowed), default=0)
    return raw[wanted] > least + _MARGIN_NATS or None
