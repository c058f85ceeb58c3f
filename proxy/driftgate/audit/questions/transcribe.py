"""Asking the reference what the delivery and sampling checks need: text, end tokens and defaults.

These are tokeniser calls, and cost the reference no forward pass unless something looks wrong. A call that
fails raises, since a stage that was not checked is not clean.
"""

from collections import Counter
from dataclasses import replace

from driftgate.audit.calls.session import Session
from driftgate.core.apis.asked import sampler
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks.markup import (
    MARKER,
    SPECIAL,
    ends_in_thought,
    grammar_start,
    is_parser_markup,
    marked_call,
    thought_end,
    without_end_token,
)
from driftgate.core.evidence import STAND_IN, Sampler, Served, Transcript
from driftgate.engines import Engine, ModelTokenizer, Parser

MAX_SPECIALS = 8
MAX_LOST_MARKERS = 32
_PROMPT_END_TOKENS = 8


async def with_text(transcript: Transcript, session: Session) -> Transcript:
    """Add the text that the tokens decode to. Tokens that came as bytes without ids are simply joined."""
    tokenizer, served, listed = session.tokenizer, transcript.served, transcript.listed
    if (
        listed
        and listed.true_ids is None
        and all(token in listed.names for token in listed.token_ids)
        and (not tokenizer or any(token >= STAND_IN for token in listed.token_ids))
    ):
        return _with_spelled_text(transcript, listed)
    if not tokenizer:
        return transcript
    ids, certain = served.token_ids, served.token_ids[: served.certain]
    decoded = await tokenizer.decode(certain) if certain else ""
    guessed = await tokenizer.decode(ids) if certain != ids else None
    stopped = transcript.delivered is not None and transcript.delivered.finish_reason != "length"
    by_token = certain and stopped and (served.complete or certain[-1] in transcript.asked.stop_tokens)
    ending = ""
    if by_token and not _ends_special(decoded):
        ending = await tokenizer.piece(certain[-1])
    lost = _lost_markers(transcript, guessed or decoded)
    plain = frozenset([each for each in lost if not await _is_one_token(each, tokenizer)])
    return replace(transcript, decoded=decoded, guessed=guessed, ending=ending, plain_markers=plain)


async def with_expected(
    transcript: Transcript, request: GenerationRequest, same_engine: bool, session: Session
) -> Transcript:
    """Add what the reference's parser makes of the tokens, if it offers one."""
    engine, served, asked = session.engine, transcript.served, transcript.asked
    if not (isinstance(engine, Parser) and session.tokenizer and asked.is_chat) or transcript.partly_known:
        return transcript
    decoded, ids = transcript.decoded or "", served.token_ids
    stops = [at for stop in asked.stops if (at := decoded.find(stop)) >= 0]
    if stops and not asked.stop_may_show:
        ids = await session.tokenizer.encode(decoded[: min(stops)])
    elif (
        transcript.ending or (served.complete and not transcript.cut) or without_end_token(decoded) != decoded
    ):
        ids = ids[:-1]
    text = decoded[: min(stops)] if stops else without_end_token(decoded).removesuffix(transcript.ending)
    # Engines differ in the format that they force on a required tool call, but parse an optional one alike.
    chat = request if same_engine or not request.must_call else request.without_grammar
    expected = await engine.parse(session.model, chat, served.prompt_ids, ids, text) if ids else None
    return replace(transcript, expected=expected)


def _lost_markers(transcript: Transcript, written: str) -> list[str]:
    """Markers that did not reach the client. Those from the first tool call on may be its own markup."""
    seen = transcript.delivered
    if seen is None:
        return []
    before = written[: marked_call(written) or thought_end(written)] if seen.calls else written
    lost = Counter(MARKER.findall(before)) - Counter(MARKER.findall(seen.reasoning + seen.content))
    return [each for each in lost if not is_parser_markup(each)][:MAX_LOST_MARKERS]


async def _is_one_token(marker: str, tokenizer: ModelTokenizer) -> bool:
    """Some tokenisers put a space before a text, so only its last token is looked at."""
    last = (await tokenizer.encode(marker))[-1:]
    return marker in "".join(await tokenizer.pieces(last))


async def opens_thought(prompt: list[int], tokenizer: ModelTokenizer) -> bool:
    """Whether the template opens the reasoning itself, so that the reply starts inside it."""
    return ends_in_thought(await tokenizer.decode(prompt[-_PROMPT_END_TOKENS:]))


def _with_spelled_text(transcript: Transcript, listed: Served) -> Transcript:
    names = [listed.names[token] for token in listed.token_ids]
    text = b"".join(names).decode(errors="replace")
    ending = names[-1].decode(errors="replace") if transcript.asked.stop_tokens else ""
    plain = (
        each for each in _lost_markers(transcript, text) if not any(each.encode() in name for name in names)
    )
    transcript = replace(transcript, plain_markers=frozenset(plain))
    if listed.guessed_from is None:
        return replace(transcript, decoded=text, ending=ending)
    return replace(transcript, decoded="", guessed=text, ending=ending)


async def steered_from(transcript: Transcript, text: str | None, session: Session) -> int | None:
    """For a request that allows tool calls: the first position that a call's grammar may have picked."""
    assert transcript.delivered is not None
    calls, ids = transcript.delivered.calls, transcript.served.token_ids
    if text is None:
        return 0
    start = grammar_start(text, [name for name, _ in calls])
    if start is None:
        return 0 if calls else None
    tokenizer, low, high = session.tokenizer, 0, len(ids) if start else 0
    while tokenizer and low < high:
        middle = (low + high + 1) // 2
        before = len(await tokenizer.decode(ids[:middle])) <= start
        low, high = (middle, high) if before else (low, middle - 1)
    return low


async def with_end_tokens(transcript: Transcript, session: Session) -> Transcript:
    """Ask the reference which tokens end a reply.

    It is asked about special tokens before the end, and about an ordinary last token of a reply that stopped.
    """
    tokenizer, asked, text = session.tokenizer, transcript.asked, transcript.decoded
    if text is None or not tokenizer:
        return transcript
    ids = transcript.served.token_ids[: transcript.served.certain]
    specials = [each[0] for each in SPECIAL.finditer(text) if each.end() < len(text)]
    questioned = set()
    for name in [] if asked.passes_end else list(dict.fromkeys(specials))[:MAX_SPECIALS]:
        tokens = await tokenizer.encode(name)
        questioned |= {tokens[0]} & set(ids[:-1]) if len(tokens) == 1 else set()
    stopped = transcript.delivered is not None and transcript.delivered.finish_reason == "stop"
    # A stop string can span special tokens that the client's text lacks, or bytes that are no character.
    explained = (
        _ends_special(text)
        or transcript.may_have_stopped
        or replace(transcript, decoded=MARKER.sub("", text)).may_have_stopped
        or ("\ufffd" in text and not all(stop.isascii() for stop in asked.stops))
    )
    if ids and stopped and transcript.served.complete and not explained:
        questioned.add(ids[-1])
    ends = {token: await tokenizer.is_end_token(token) for token in questioned}
    return replace(transcript, end_tokens=ends)


async def with_sampler(
    transcript: Transcript, request: GenerationRequest, candidate: Engine, session: Session, counts: bool
) -> Transcript:
    """Add the sampler's settings. Only the first choice is tested, as only it uses the request's seed.

    `counts` says whether these draws go into the verdict, and so must be remembered.
    """
    served, decoding = transcript.served, transcript.decoding
    if not (
        served.index == 0
        and not (decoding.greedy or decoding.steered)
        and any(len(row) > 2 for row in served.rows)
        and not candidate.logprob_kind.assumed
        and (served.complete or not transcript.asked.stops)
    ):
        return transcript
    drawn = await known_sampler(request, candidate, session)
    if drawn and candidate.logprob_kind.mode == "processed":  # the rows have had the temperature already
        untruncated = (drawn.top_k, drawn.top_p, drawn.min_p) == (0, 1, 0)
        drawn = replace(drawn, temperature=1) if untruncated else None
    if drawn is None or not counts:
        return replace(transcript, sampler=drawn)
    repeated = await candidate.repeated_draws(session.engine, session.model, served.token_ids)
    return replace(transcript, sampler=drawn, repeated_draws=repeated)


async def known_sampler(request: GenerationRequest, candidate: Engine, session: Session) -> Sampler | None:
    """The candidate's sampler settings. None if any is unknown, or a server-wide seed fixes the draws."""
    quirks = candidate.dialect.quirks
    if not quirks.samples_as_asked or (candidate.identity.fixed_seed and not request.sets("seed")):
        return None
    drawn = sampler(request, await candidate.sampler_defaults(session.engine, session.model))
    order_matters = drawn and drawn.temperature != 1 and (drawn.top_p, drawn.min_p) != (1, 0)
    if not drawn or (order_matters and quirks.temperature_last is None):
        return None
    return replace(drawn, temperature_last=bool(quirks.temperature_last))


def _ends_special(text: str) -> bool:
    return any(each.end() == len(text) for each in SPECIAL.finditer(text, max(0, len(text) - 64)))
