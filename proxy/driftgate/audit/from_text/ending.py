"""Checks that a reply which is audited from its text alone has not lost its end.

The start of a good reply agrees with the reference as well as the whole does. So the text must also account
for the tokens that were generated, and the reference must be ready to stop where it stops.
"""

from functools import partial
from typing import Literal

from driftgate.audit.calls.session import Session
from driftgate.audit.questions.transcribe import opens_thought
from driftgate.audit.references.judge import Judgement
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks.markup import SPECIAL, is_parser_markup
from driftgate.core.evidence import Asked, Delivered, Finding, Reason, Served, Transcript, Unauditable
from driftgate.core.evidence.transcript import TEXTLESS_TOKENS, most_tokens_in
from driftgate.core.wire.jsontext import Json
from driftgate.engines import ModelTokenizer
from driftgate.engines.spelling import with_real_ids

_LAST_TOKENS = 8
"""The reference starts at most this many tokens before the reply's end, and runs this many past it."""


_TEMPLATE_TOKENS = 16

RESPELLED = 0.03
"""A sampled reply may have this share more tokens than the tokeniser makes of its text."""

_Ending = Literal["ends", "goes on", "diverges"]


async def require_whole_text(
    transcript: Transcript, judgement: Judgement, agreed: bool, tie: float, session: Session
) -> None:
    """Add a finding if both the usage and the reference show that text is missing. Raise if it may be.

    `agreed` says that the model stage checked the whole reply. If it did not, the reference continues from
    the first served token that is not its own best. A token within `tie` nats of the best counts as a
    possible pick.
    """
    served, asked, seen = transcript.served, transcript.asked, transcript.delivered
    assert seen is not None
    tokenizer = session.text_tokenizer
    ids = await tokenizer.encode(seen.content)
    by_length = seen.finish_reason == "length"
    generated = transcript.usage[1] if transcript.usage else asked.max_tokens if by_length else None
    if by_length and generated is None:
        raise Unauditable(
            Reason.TOKENS_UNCERTAIN, "neither usage nor max_tokens tells how long the reply should be"
        )
    if by_length and len(ids) >= (generated or 0):
        return
    if not transcript.decoding.greedy:  # nothing shows where a sampled reply should have ended
        lacking = (generated or 0) - len(ids) - _unspelled(transcript)
        if lacking > RESPELLED * len(ids):
            judgement.flagged |= lacking > len(ids) // 4
            raise Unauditable(Reason.TEXT_INCOMPLETE, "more tokens were generated than the text has")
        return
    flips = [at for at, row in judgement.rows.items() if row.get(ids[at]) != max(row.values(), default=0)]
    start = len(served.token_ids) if agreed else min(flips, default=len(served.token_ids))
    if len(ids) - start > _LAST_TOKENS:
        return  # the model stage has already reported that it could not check this reply
    prefix = served.prompt_ids + ids[:start]
    if len(prefix) + 2 * _LAST_TOKENS > session.max_tokens:
        raise Unauditable(Reason.TOO_LONG, "the reference has no room to show how the reply would go on")
    room = generated - start if by_length and generated else None
    follow = partial(_continuation, transcript, prefix, ids[start:], room, tie, session)
    async with session.caching(served) as warm:
        way, steps = await follow(warm)
    if warm and way == "goes on":  # this result could convict, so repeat it on a cold cache
        way, steps = await follow({})
    unspelled = _unspelled(transcript)
    if way == "ends" and (generated or 0) <= start + steps + unspelled:
        return
    if way != "goes on":
        raise Unauditable(
            Reason.TOKENS_UNCERTAIN, "the text does not account for all the tokens that were generated"
        )
    missing, limit = (generated or 0) - len(ids), unspelled + len(ids) // 2
    # A template that opens the reasoning itself lets a server hide it and leave no trace.
    if transcript.usage and missing > limit and not await opens_thought(served.prompt_ids, tokenizer):
        measure = "count of generated tokens that the text lacks"
        why = f"usage counts {generated} generated tokens, but the text that the client got has {len(ids)}"
        judgement.confirmed = [Finding("text", measure, len(seen.content), missing, limit, explanation=why)]
        return
    # Near a tie, a model may spell a text with a token or two more than the tokeniser does.
    judgement.flagged |= not (by_length and missing <= 2)
    raise Unauditable(Reason.TEXT_INCOMPLETE, "the reference would go on where the text ends")


def _unspelled(transcript: Transcript) -> int:
    """How many of an honest reply's tokens may have left no text."""
    assert transcript.delivered is not None
    return TEXTLESS_TOKENS + unspelled_by_stops(transcript.asked, transcript.delivered)


def unspelled_by_stops(asked: Asked, seen: Delivered) -> int:
    """The most tokens that a stop string can have taken with it."""
    stops = () if seen.finish_reason == "length" else asked.stops
    return most_tokens_in(stops)


async def ending_token(served: Served, tokenizer: ModelTokenizer) -> list[int]:
    """Any one special token from the end of the prompt, to stand for the one that ended the reply."""
    pieces = (await tokenizer.each_piece(served.prompt_ids[-_TEMPLATE_TOKENS:])).items()
    return [token for token, piece in pieces if SPECIAL.fullmatch(piece) and not is_parser_markup(piece)][:1]


async def _continuation(
    transcript: Transcript,
    prefix: list[int],
    last: list[int],
    room: int | None,
    tie: float,
    session: Session,
    cache: Json,
) -> tuple[_Ending, int]:
    """What the reference does once it has spelled the text of `last`, and after how many tokens.

    `room` is how many tokens the reply had left before its limit.
    """
    tokenizer, model, length = session.text_tokenizer, session.model, len(last) + _LAST_TOKENS
    request = GenerationRequest("completions", {"model": model, "prompt": prefix})
    own = await with_real_ids(await session.regenerate(request, length, cache), tokenizer)
    at_start = len(prefix) == len(transcript.served.prompt_ids)

    asked, seen = transcript.asked, transcript.delivered
    ends_with_stop = asked.stop_may_show and seen is not None and seen.content.endswith(asked.stops)

    def trimmed(text: str) -> str:
        return text.lstrip() if at_start else text

    left, written = trimmed("".join(await tokenizer.pieces(last))), ""
    for step, (token, row) in enumerate(zip(own.token_ids[: own.certain], own.rows, strict=False), 1):
        near = [each for each, value in row.items() if value >= max(row.values()) - tie]
        for each in {token, *near}:
            text = trimmed(written + await tokenizer.piece(each))
            if text.startswith(left) and (
                ends_with_stop
                or (each in asked.stop_tokens and written.startswith(left))
                or _would_not_show(transcript, text[len(left) :], last=room == step)
            ):
                return "ends", step
        written = trimmed(written + await tokenizer.piece(token))
        if not (left.startswith(written) or written.startswith(left)):
            return "diverges", step
        if written[len(left) :].strip():
            return "goes on", step
    return "diverges", len(own.token_ids)


def _would_not_show(transcript: Transcript, beyond: str, last: bool) -> bool:
    """Whether an honest server may end a text before `beyond`. `last` says that no token could follow it."""
    visible = beyond.lstrip()
    if not visible and last:
        return True
    if (
        SPECIAL.fullmatch(visible)
        or "\ufffd" in visible
        or (transcript.cut and visible[:1] in ("<", "[", "{"))
    ):
        return True
    tails = [beyond[at:] for at in range(len(beyond) - len(visible) + 1) if beyond[at:]]
    stops = () if transcript.cut else transcript.asked.stops
    return any(stop.startswith(tail) or tail.startswith(stop) for stop in stops for tail in tails)
