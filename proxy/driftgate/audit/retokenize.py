"""Auditing from the delivered text alone: the reference renders the prompt and tokenises the reply.

A model can spell a text with other tokens than the tokeniser would, so the ids are a guess. A disagreement
convicts only if no token that the reference prefers, there or before, could have been spelling the same text.
"""

import re
from dataclasses import replace

from driftgate.audit import probes
from driftgate.audit.comparable import require_same_length
from driftgate.audit.judge import Judgement
from driftgate.audit.rendering import render
from driftgate.audit.session import Session
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks.markup import SPECIAL
from driftgate.core.checks.result import first_difference
from driftgate.core.evidence import Decoding, Delivered, Reason, Reply, Served, Unauditable
from driftgate.engines import ModelTokenizer
from driftgate.engines.base import fresh_salt

_STOP_TOKENS = 16
"""Tokens that a stop string may take with it."""

_PART_TOKENS = 8
"""Tokens that it may take to spell part of one."""

_MAX_FURTHER_PROBES = 256

_LAST_WORD = re.compile(r"\s?\S{0,64}\Z")


async def from_text(
    request: GenerationRequest,
    decoding: Decoding,
    delivered: dict[int, Delivered],
    usage: tuple[int, int] | None,
    whole: bool,
    session: Session,
) -> Reply:
    if not decoding.greedy or decoding.steered:
        raise Unauditable(
            Reason.NO_CHECK_APPLIED, "from text alone, only plainly greedy replies can be judged"
        )
    tokenizer = session.text_tokenizer
    if request.body.get("include_reasoning") is False:
        raise Unauditable(Reason.HIDDEN_TOKENS, "the text leaves out the reasoning")
    choices = []
    for index, choice in delivered.items():
        if choice.parsed or "\ufffd" in choice.content:
            raise Unauditable(Reason.NO_TOKEN_IDS, "the text is not all that the model wrote")
        prompt = await render(session, request.single(index))
        ids = await tokenizer.encode(choice.content)
        if not ids:
            raise Unauditable(Reason.EMPTY_REPLY)
        served = Served(index, prompt, ids, [{} for _ in ids], complete=False)
        if request.sets("stop") and (choice.finish_reason != "length" or not whole):
            served = await _without_last_word(served, choice.content, tokenizer)
        choices.append(served)
    if usage and len(choices) == 1:
        (served,) = choices
        require_same_length(usage[0], served.prompt_tokens)
        if usage[1] > len(served.token_ids) + 1 + _STOP_TOKENS * request.sets("stop"):
            choices = [replace(served, guessed_from=0)]  # other tokens spelled it, or some left no text
    return Reply(choices, decoding, None, usage)


async def _without_last_word(served: Served, text: str, tokenizer: ModelTokenizer) -> Served:
    """A text may end in part of a token that a stop string cut, or that was held back for one."""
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
    if 0 < len(unscored := [at for at in range(last) if at not in rows]) <= _MAX_FURTHER_PROBES:
        rows |= await probes.in_series(session, served, unscored, session.shared_salt(served) or fresh_salt())
    flips = [
        at
        for at in range(last + 1)
        if at not in rows or rows[at].get(served.token_ids[at]) != max(rows[at].values())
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
        # An earlier gap may be one that a default penalty explains.
        if any(at in (finding.position, *finding.suspects) for finding in confirmed if not finding.pooled):
            break
    judgement.confirmed, judgement.flagged = confirmed, False
