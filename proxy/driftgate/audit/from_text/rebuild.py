"""Rebuilds the tokens of a reply from its usage and the reasoning, tool calls or JSON that the client got.

The model may have written these in several layouts, and the one closest to the usage's token count is taken.
Markup and layout are never judged. Reasoning and text are certain if the count is exact. Calls, and the text
beside them, stay a guess, which can hold a pass back, but never convict.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, islice

from driftgate.audit.calls.session import Session
from driftgate.audit.from_text.ending import ending_token, unspelled_by_stops
from driftgate.audit.questions.rendering import render
from driftgate.audit.questions.transcribe import opens_thought
from driftgate.core.apis.asked import asked
from driftgate.core.apis.chat import turns_with_calls
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks.markup import SPECIAL, bare_call, is_parser_markup, marked_call
from driftgate.core.checks.result import first_difference
from driftgate.core.checks.wordings import Span, Wording, string_spans, value_spans, wordings
from driftgate.core.evidence import Delivered, Reason, Served, Unauditable
from driftgate.core.wire.jsontext import dump
from driftgate.engines.connection import CallRefused

_MAX_WORDINGS = 64
_UNACCOUNTED = Reason.TOKENS_UNCERTAIN, "what the client got does not account for the tokens generated"
_SPARE_OF_FORCED, _SPARE_OF_CALLS, _SPARE_OF_PROSE = (16, 0.25), (6, 0.1), (3, 0.03)
"""How far the token count may be off, as (tokens, share of the reply), if no guessed layout is exact.

A grammar allows any layout, so it gets the most room, and reasoning markup varies least. A larger difference
may mean lost text.
"""


async def rebuilt(
    served: Served,
    seen: Delivered,
    request: GenerationRequest,
    greedy: bool,
    generated: int | None,
    session: Session,
) -> Served:
    """Add the reply's rebuilt tokens to `served`, which so far has only its prompt."""
    tokenizer, wanted = session.text_tokenizer, asked(request)
    seen = replace(seen, content="") if seen.calls and not seen.content.strip() else seen
    templated = await _templated(request, seen.calls, session) if seen.calls else None
    in_thought = await opens_thought(served.prompt_ids, tokenizer)
    written = None if generated is None else generated - (seen.finish_reason != "length")
    tried: list[tuple[int, Wording, list[int]]] = []
    for each in islice(
        wordings(seen, in_thought, templated, wanted.must_call), _MAX_WORDINGS if written else 1
    ):
        ids = await tokenizer.encode(each.text)
        tried.append((abs(len(ids) - written) if written else 1, each, ids))
        if not tried[-1][0]:
            break
    off_by, wording, ids = min(tried, key=lambda each: each[0])
    if not ids:
        raise Unauditable(Reason.EMPTY_REPLY)
    spare, share = (
        _SPARE_OF_FORCED if request.forces_grammar else _SPARE_OF_CALLS if seen.calls else _SPARE_OF_PROSE
    )
    if off_by > spare + share * len(ids) + unspelled_by_stops(wanted, seen):
        raise Unauditable(*_UNACCOUNTED)

    prose, documents, start = wording.prose, [arguments for _, arguments in seen.calls], wording.calls_from
    if wanted.schema is not None and not seen.calls and seen.content:
        prose, documents, start = prose[:-1], [seen.content], prose[-1][0]
    binding = (
        wanted.tools if request.forces_grammar else [wanted.tools.get(each) for each in wanted.strict_tools]
    )
    schemas = dump([wanted.schema, binding]).decode()
    values = value_spans(wording.text, start, documents, schemas, numbers=not request.forces_grammar)
    if not (prose or values) and not request.forces_grammar:  # only the tools' names are left to judge
        if off_by > 1:  # its arguments may have been lost
            raise Unauditable(*_UNACCOUNTED)
        values = value_spans(wording.text, start, [dump(name).decode() for name, _ in seen.calls], "", False)

    starts = [0, *accumulate(map(len, await tokenizer.pieces(ids)))][:-1]
    # For a sampled reply, also judge the token that ends a span. In a greedy reply that token is left out,
    # since the model may have written other markup there.
    in_prose, in_values = (_within(starts, spans, and_next=not greedy) for spans in (prose, values))
    # Text that came with calls may have stood after them, or between them.
    guess_start = wording.prose[-1][0] if seen.calls and seen.content else start
    guess = next((at for at, character in enumerate(starts) if character >= guess_start), None)
    unsure = wanted.must_call or (off_by and (seen.reasoning or in_thought or not seen.calls))
    if (
        not (off_by or seen.calls or request.forces_grammar or greedy or wanted.stops)
        and seen.finish_reason == "stop"
    ):
        ending = await ending_token(served, tokenizer)  # the end token was sampled too, so it is judged
        in_prose |= set(range(len(ids), len(ids + ending)))
        ids = ids + ending
    return replace(
        served,
        token_ids=ids,
        rows=[{} for _ in ids],
        guessed_from=0 if unsure else guess,
        unjudged=frozenset(range(len(ids))) - in_prose - in_values,
        in_strings=frozenset(in_values),
    )


async def with_free_strings(
    served: Served, request: GenerationRequest, greedy: bool, session: Session
) -> Served:
    """For a reply under a grammar that has ids, but no logprobs to show what the grammar allowed.

    Only the insides of its strings are judged. They stay a guess, as a pattern or a length may bind them.
    """
    pieces, wanted = await session.text_tokenizer.pieces(served.token_ids), asked(request)
    spans = string_spans("".join(pieces), dump([wanted.schema, wanted.tools]).decode())
    if not (inside := _within([0, *accumulate(map(len, pieces))][:-1], spans, and_next=not greedy)):
        return served
    unjudged = frozenset(range(len(pieces))) - inside
    return replace(served, steered_from=None, guessed_from=0, unjudged=unjudged, in_strings=frozenset(inside))


def _within(starts: list[int], spans: list[Span], and_next: bool) -> set[int]:
    """The positions of the tokens that start in one of the spans. Both are in order."""
    positions: set[int] = set()
    for begin, end in spans:
        positions.update(range(bisect_left(starts, begin), bisect_left(starts, end + and_next)))
    return positions


async def _templated(
    request: GenerationRequest, calls: Sequence[tuple[str, str]], session: Session
) -> str | None:
    """How the reference's chat template writes these calls, if it writes calls at all."""
    opening, turns = [{"role": "user", "content": "Hi"}], turns_with_calls(calls)
    bodies = (request.bare(session.model).body | {"messages": opening + more} for more in ([], turns))
    try:
        prompts = [await render(session, GenerationRequest("chat", body)) for body in bodies]
    except CallRefused as refusal:  # the arguments may not be JSON
        if refusal.status not in (400, 422, 500):
            raise
        return None
    before, after = [await session.text_tokenizer.decode(each) for each in prompts]
    text = after[first_difference(before, after) :]
    if (start := marked_call(text)) is None and (
        start := bare_call(text, (name for name, _ in calls))
    ) is None:
        return None
    last_value = max(text.rfind("}"), text.rfind(calls[-1][0]), start)
    ends = (
        each.start()
        for each in SPECIAL.finditer(text, last_value)
        if each[0][1] in "|\uff5c" and not is_parser_markup(each[0])
    )
    return text[start : next(ends, None)] if calls[-1][0] in text else None
