"""Auditing from the delivered text alone: the reference renders the prompt and tokenises the reply.

A model can spell a text with other tokens than the tokeniser would, so the ids are a guess. A disagreement
of a greedy reply convicts only if no token that the reference prefers, there or before, could have been
spelling the same text. The `surprise` check allows for that by itself.
"""

import re
from dataclasses import replace

from driftgate.audit.calls import probes
from driftgate.audit.calls.session import Session
from driftgate.audit.from_text.ending import RESPELLED, ending_token
from driftgate.audit.from_text.rebuild import rebuilt
from driftgate.audit.questions.rendering import render
from driftgate.audit.references.judge import Judgement
from driftgate.core.apis.asked import asked
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks.markup import SPECIAL
from driftgate.core.checks.result import first_difference
from driftgate.core.evidence import Delivered, Reason, Reply, Served, Unauditable
from driftgate.engines import Engine, ModelTokenizer
from driftgate.engines.base import fresh_salt

_STOP_TOKENS = 16
"""How many generated tokens a stop string may remove from the text."""

_PART_TOKENS = 8
"""The most tokens that a fragment of one token may become when it is tokenised on its own."""

_MAX_FURTHER_PROBES = 256

_LAST_WORD = re.compile(r"\s?\S{0,64}\Z")


async def from_text(
    request: GenerationRequest,
    candidate: Engine,
    delivered: dict[int, Delivered],
    usage: tuple[int, int] | None,
    whole: bool,
    session: Session,
    prompt_count: int = 0,
) -> Reply:
    """Rebuild a reply's tokens. `prompt_count` is for an unfinished stream that has reported only that."""
    wanted = asked(request)
    steered = candidate.dialect.decoding(request.without_grammar).steered
    if steered or (request.forces_grammar and not (wanted.must_call or wanted.schema is not None)):
        raise Unauditable(
            Reason.NO_CHECK_APPLIED, "from text alone, a penalty or a grammar cannot be allowed for"
        )
    if wanted.hides_reasoning:
        raise Unauditable(Reason.HIDDEN_TOKENS, "the text leaves out the reasoning")
    decoding = replace(candidate.dialect.decoding(request), steered=False)
    prompt_count, generated = usage if usage and len(delivered) == 1 else (prompt_count, None)
    choices = []
    for index, seen in delivered.items():
        if seen.finish_reason == "length":  # it may end in part of a character
            seen = replace(seen, content=seen.content.removesuffix("\ufffd"))
        if "\ufffd" in seen.text:
            raise Unauditable(Reason.NO_TOKEN_IDS, "the text is not all that the model wrote")
        tokenizer, single = session.text_tokenizer, request.single(index)
        served = Served(
            index, await render(session, single), [], [], complete=False, prompt_count=prompt_count
        )
        if seen.parsed or request.forces_grammar:
            served = await rebuilt(served, seen, single, decoding.greedy, generated, session)
        else:
            served = await _as_plain_text(served, seen, request, whole, generated, decoding.greedy, tokenizer)
        choices.append(served)
    return Reply(choices, decoding, None, usage)


async def _as_plain_text(
    served: Served,
    seen: Delivered,
    request: GenerationRequest,
    whole: bool,
    generated: int | None,
    greedy: bool,
    tokenizer: ModelTokenizer,
) -> Served:
    ids, stops = await tokenizer.encode(seen.content), request.sets("stop")
    if not ids:
        raise Unauditable(Reason.EMPTY_REPLY)
    served = replace(served, token_ids=ids, rows=[{} for _ in ids])
    if stops and (seen.finish_reason != "length" or not whole):
        served = await _without_last_word(served, seen.content, tokenizer)
    spare = 1 + _STOP_TOKENS * stops + (0 if greedy else 1 + RESPELLED * len(ids))
    if generated and generated > len(served.token_ids) + spare:
        return replace(served, guessed_from=0)  # other tokens spelled it, or some left no text
    # The end token was sampled too. Its position is known only if no white space was trimmed before it.
    if not (greedy or stops) and seen.finish_reason == "stop" and generated and generated <= len(ids) + 1:
        ids = ids + await ending_token(served, tokenizer)
        served = replace(served, token_ids=ids, rows=[{} for _ in ids])
    return served


async def _without_last_word(served: Served, text: str, tokenizer: ModelTokenizer) -> Served:
    """Drop the last word, which may be part of a token that was cut or held back for a stop string."""
    ids, head = served.token_ids, _LAST_WORD.sub("", text)
    shared = first_difference(ids, await tokenizer.encode(head)) if head else 0
    kept = max(min(shared, len(ids) - 1), len(ids) - _PART_TOKENS)
    return replace(served.first(kept), dropped=0) if kept else served


async def acquit_other_spellings(served: Served, judgement: Judgement, session: Session) -> None:
    if not judgement.confirmed:
        return
    last = max(finding.position for finding in judgement.confirmed)
    confirmed, judgement.confirmed, judgement.flagged = judgement.confirmed, [], True
    tokenizer, rows = session.text_tokenizer, dict(judgement.rows)
    judged = [at for at in range(last + 1) if at not in served.unjudged]
    if 0 < len(unscored := [at for at in judged if at not in rows]) <= _MAX_FURTHER_PROBES:
        rows |= await probes.in_series(session, served, unscored, session.shared_salt(served) or fresh_salt())
    flips = [
        at for at in judged if at not in rows or rows[at].get(served.token_ids[at]) != max(rows[at].values())
    ]
    for at in flips:
        row, token = rows.get(at), served.token_ids[at]
        if not row or token not in row:
            raise Unauditable(
                Reason.TOKENS_UNCERTAIN, "a disagreement follows positions that were not scored"
            )
        rest = "".join(await tokenizer.pieces(served.token_ids[at : at + 8]))
        for better in sorted((each for each in row if row[each] > row[token]), key=lambda each: -row[each])[
            :5
        ]:
            piece = await tokenizer.piece(better)
            hidden = SPECIAL.fullmatch(piece) or "\ufffd" in piece or (at == 0 and piece.strip() in rest)
            if hidden or rest.startswith(piece) or piece.startswith(rest):
                judgement.flagged = False
                raise Unauditable(
                    Reason.TOKENS_UNCERTAIN, "the reference would spell the same text with other tokens"
                )
        # Keep going until a finding's own position, since a default penalty may explain an earlier mismatch.
        if any(at in (finding.position, *finding.suspects) for finding in confirmed if not finding.pooled):
            break
    judgement.confirmed, judgement.flagged = confirmed, False
