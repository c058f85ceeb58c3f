"""Rebuilds the tokens that a stream did not report.

llama.cpp reports a token only if it produces a stream delta. So the markup around reasoning or a tool call
leaves a gap, and often a whole call does. The stream's running token count gives each gap's length. A gap is
filled with the reference's likeliest tokens or, for calls, with what the candidate's chat template writes for
them. The result is used if it accounts for what the client got. A greedy reply otherwise keeps the first
guess.

Filled tokens are a guess, which can clear a reply but never convict it. The exception is a gap outside any
call that the reference is all but sure of.
"""

import math
from dataclasses import replace

from driftgate.audit.calls.session import Session
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks.delivery import prose
from driftgate.core.checks.markup import SPECIAL, UNFINISHED, grammar_start, may_be_held_back
from driftgate.core.evidence import Row, Served, Transcript, mass
from driftgate.engines import Engine, Prober
from driftgate.engines.base import fresh_salt

MAX_HIDDEN_TOKENS = 1024
SURE = 0.995

_GREEDY_TEMPERATURE = 0.25
"""A greedy pick is sure if its chance at this temperature reaches `SURE`. That takes a lead of 1.3 nats."""


async def with_hidden_tokens(
    transcript: Transcript,
    request: GenerationRequest,
    candidate: Engine,
    session: Session,
    salt: str | None = None,
) -> Transcript:
    """Unchanged if nothing is hidden, or if the gaps cannot be filled. With a `salt`, the calls are warm."""
    served, seen, tokenizer = transcript.served, transcript.delivered, session.tokenizer
    assert seen is not None
    length = served.generated - (seen.finish_reason != "length")  # the end token is never reported
    hidden = length - len(served.token_ids) - len(served.after_gap)
    parsed = served.after_gap or seen.parsed or transcript.asked.tools
    fits = served.prompt_tokens + length <= session.max_tokens and 0 < hidden <= MAX_HIDDEN_TOKENS
    if not (parsed and fits and tokenizer and isinstance(session.engine, Prober)) or session.continuation:
        return transcript
    # A greedy reply should be the reference's own. A sampled one is better guessed from its calls.
    greedy, closest = transcript.decoding.greedy, None
    for from_calls in (False, True) if greedy else (True, False):
        calls = await _template_tokens(transcript, request, candidate, session, length) if from_calls else {}
        if from_calls and not calls:
            continue
        filled = replace(transcript, served=await _filled(transcript, calls, length, session, salt))
        if prose.matches(filled, await tokenizer.decode(filled.served.token_ids)):
            return replace(filled, rebuilt_from_calls=from_calls)
        closest = closest or filled
    return closest if closest and greedy else transcript


async def _template_tokens(
    transcript: Transcript, request: GenerationRequest, candidate: Engine, session: Session, length: int
) -> dict[int, int]:
    """By position, the calls' tokens as the template writes them, if they fit the tokens that are known."""
    served, seen, tokenizer = transcript.served, transcript.delivered, session.text_tokenizer
    text = seen and seen.calls and await candidate.markup_of(request, seen.calls)
    if not text:
        return {}
    ids = await tokenizer.encode(text)
    known = dict(enumerate(served.token_ids)) | {at: token for at, (token, _) in served.after_gap.items()}
    # The template goes on past the calls, to the end of the turn, which is some special token.
    for end in [at for at, piece in enumerate(await tokenizer.pieces(ids)) if SPECIAL.fullmatch(piece)]:
        placed = dict(enumerate(ids[:end], length - end))
        checked = placed.keys() & known.keys()
        if end <= length and checked and all(placed[at] == known[at] for at in checked):
            return placed
    return {}


async def _filled(
    transcript: Transcript, calls: dict[int, int], length: int, session: Session, salt: str | None
) -> Served:
    served, tokenizer, asked = transcript.served, session.text_tokenizer, transcript.asked
    ids, rows, guessed = list(served.token_ids), list(served.rows), [served.guessed_from]
    async with session.probing(salt or fresh_salt()) as probe:
        while len(ids) < length:
            if known := served.after_gap.get(len(ids)):
                guessed.append(None if known[1] else len(ids))
                ids.append(known[0])
                rows.append(known[1])
                continue
            start, chance = len(ids), 1.0
            before = await tokenizer.decode(ids)
            # Once markup has begun, a parser may hold any token back. Otherwise a gap starts with markup.
            in_markup = _in_call(transcript, before) or UNFINISHED.search(before[-64:])
            while len(ids) < length and len(ids) not in served.after_gap:
                if (token := calls.get(len(ids))) is None:
                    row = await probe(served.prompt_ids + ids, None, [])
                    possible = list(row)
                    if len(ids) == start and not in_markup:
                        possible = [each for each in row if may_be_held_back(await tokenizer.piece(each))]
                    token = max(possible or row, key=row.__getitem__)
                    chance *= _chance(token, possible or [token], row, transcript)
                ids.append(token)
                rows.append({})
            sure = chance >= SURE and not (transcript.decoding.steered or served.penalties or asked.schema)
            from_calls = not calls.keys().isdisjoint(range(start, len(ids)))
            if not sure or from_calls or _in_call(transcript, await tokenizer.decode(ids)):
                guessed.append(start)
    first_guess = min((at for at in guessed if at is not None), default=None)
    return replace(served, token_ids=ids, rows=rows, guessed_from=first_guess, dropped=0, after_gap={})


def _in_call(transcript: Transcript, text: str) -> bool:
    asked = transcript.asked
    if not asked.tools or asked.must_call:
        return asked.must_call
    return grammar_start(text + " ", asked.tools) is not None


def _chance(token: int, possible: list[int], row: Row, transcript: Transcript) -> float:
    """How likely the candidate was to pick `token`, given that it picked a possible or an unlisted one."""
    decoding = transcript.decoding
    temperature = _GREEDY_TEMPERATURE if decoding.greedy else max(decoding.temperature or 1, 1)
    unlisted = min(math.log(max(1 - mass(row), 1e-12)), 0)
    gaps = [row[each] - row[token] for each in possible] + [unlisted - row[token]]
    return 1 / sum(math.exp(min(gap / temperature, 50)) for gap in gaps)
