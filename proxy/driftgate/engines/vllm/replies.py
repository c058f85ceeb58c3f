"""Reading tokens and logprobs from vLLM's replies. Flare uses some of the same formats."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import msgspec

from driftgate.core.evidence import Reason, Row, Served, Unauditable
from driftgate.core.wire.jsontext import LARGE_BYTES, Json
from driftgate.core.wire.reply import Part, cached_tokens
from driftgate.engines.capabilities import NOT_ALIGNED, READ_CACHE, Scoring
from driftgate.engines.entries import ID_PREFIX, entries_in, served_from
from driftgate.engines.rows import ID_LIMIT, SENTINEL, is_nan, make_row, sound_row, token_ids

_NO_ENTRY: Json = {"logprob": SENTINEL}


def served(index: int, parts: list[Part], truncated: bool, hides_reasoning: bool) -> Served:
    """Read one choice. `truncated` says that a grammar or top-k may rightly have ruled tokens out."""
    prompts = (holder.get("prompt_token_ids") for part in parts for holder in part)
    prompt = next(filter(None, prompts), None)
    ids: list[int] = []
    entries: list[Json] = []
    for part in parts:
        new_ids, listed = part.choice.get("token_ids") or (), entries_in(part.choice)
        ids += new_ids
        entries += listed if len(listed) == len(new_ids) else [_NO_ENTRY] * len(new_ids)
    pairs = list(zip(entries, token_ids(ids), strict=True))
    rows = [row_of(entry, token) if truncated or not _overwritten(entry) else {} for entry, token in pairs]
    non_finite = tuple(at for at, entry in enumerate(entries) if is_nan(entry["logprob"]))
    misaligned = tuple(at for at, (entry, token) in enumerate(pairs) if names_another(entry, token))
    if not ids and hides_reasoning:
        raise Unauditable(
            Reason.HIDDEN_TOKENS, "with include_reasoning false, vLLM reports no ids or logprobs"
        )
    if not prompt or not ids:
        raise Unauditable(Reason.NO_TOKEN_IDS, "the candidate did not report its token ids")
    return Served(index, token_ids(prompt), ids, rows, non_finite, misaligned=misaligned)


def served_response(chunk: Json, truncated: bool) -> Served:
    """The ids of a Responses reply are among its raw messages, and its logprobs name tokens by their text."""
    prompts, outputs = (chunk["response"].get(name) or [] for name in ("input_messages", "output_messages"))
    if len(prompts) != 1 or len(outputs) != 1 or "tokens" not in outputs[0]:
        raise Unauditable(Reason.NO_TOKEN_IDS, "the candidate did not report the token ids of one turn")
    entries = entries_in(chunk["choices"][0])
    spelled = served_from(0, entries)
    return replace(
        spelled,
        prompt_ids=token_ids(prompts[0]["tokens"]),
        true_ids=token_ids(outputs[0]["tokens"]),
        rows=[
            row if truncated or not _overwritten(entry) else {}
            for row, entry in zip(spelled.rows, entries, strict=True)
        ],
        complete=True,
    )


def row_of(entry: Json, token: int | None) -> Row:
    """The entry's row. Alternatives named by text, as when the client asked for logprobs, are left out."""
    listed = [
        (int(each["token"].removeprefix(ID_PREFIX)), each["logprob"])
        for each in entry.get("top_logprobs") or ()
        if each["token"].startswith(ID_PREFIX)
    ]
    return make_row(listed if token is None else [*listed, (token, entry["logprob"])], token or 0)


def names_another(entry: Json, token: int) -> bool:
    name = entry.get("token") or ""
    return name.startswith(ID_PREFIX) and name != f"{ID_PREFIX}{token}"


class _Score(msgspec.Struct, gc=False):
    logprob: float | None


class _ScoredChoice(msgspec.Struct):
    prompt_logprobs: list[msgspec.Raw]


class _Scored(msgspec.Struct):
    choices: list[_ScoredChoice]
    usage: Json | None = None
    system_fingerprint: object = None


_SCORED = msgspec.json.Decoder(_Scored)
_SCORES = msgspec.json.Decoder(dict[Annotated[int, msgspec.Meta(ge=0, lt=ID_LIMIT)], _Score] | None)
_FIRST_ENTRY = re.compile(rb'"prompt_logprobs": ?\[')
_BETWEEN_ENTRIES = re.compile(rb'\}, ?(?=\{"\d)')
"""The boundary between two `prompt_logprobs` entries.

It cannot match inside a token's text: a quote there is either escaped, or closes the text and so is not
followed by a digit.
"""
_ROOM = 1.25
"""A margin on the estimated size of the reply's entries, which may be longer than the prompt's."""


def scoring_of(reply_body: bytes, prompt: list[int], reply: list[int]) -> Scoring:
    """Read a scoring call's answer. The entries for the prompt, which are most of it, are not parsed."""
    total = len(prompt) + len(reply)
    if not (answer := _with_last_entries(reply_body, len(reply), total)):
        answer = _SCORED.decode(reply_body)
        if len(answer.choices[0].prompt_logprobs) != total:
            return Scoring([], NOT_ALIGNED)
    entries = answer.choices[0].prompt_logprobs
    rows = [
        sound_row(_scores(entry), served)
        for entry, served in zip(entries[len(entries) - len(reply) :], reply, strict=True)
    ]
    if not all(map(dict.__contains__, rows, reply)):
        return Scoring(rows, NOT_ALIGNED)
    warm = cached_tokens([{"usage": answer.usage}])
    fault = READ_CACHE if warm else None
    return Scoring(rows, fault, fingerprint=answer.system_fingerprint)


def _with_last_entries(body: bytes, wanted: int, total: int) -> _Scored | None:
    """Parse the answer with most of the prompt's entries cut out, keeping at least the last `wanted`.

    Even skipping over them as JSON would take milliseconds. The entries cannot be counted after the cut, so
    the server's own token count must equal `total`. None means that the caller must parse the whole answer.
    """
    if len(body) < LARGE_BYTES or not (first := _FIRST_ENTRY.search(body)):
        return None
    tail_bytes = int(_ROOM * (wanted + 2) * len(body) / total)
    if not (cut := _BETWEEN_ENTRIES.search(body, max(first.end(), len(body) - tail_bytes))):
        return None
    with suppress(msgspec.DecodeError):
        answer = _SCORED.decode(body[: first.end()] + body[cut.end() :])
        counted = (answer.usage or {}).get("prompt_tokens") == total
        if counted and wanted <= len(answer.choices[0].prompt_logprobs) < total:
            return answer
    return None


def _scores(entry: msgspec.Raw) -> Row:
    listed = (_SCORES.decode(entry) or {}).items()
    return {
        token: value for token, each in listed if (value := each.logprob) is not None and value > SENTINEL
    }


def _overwritten(entry: Json) -> bool:
    """Whether another request's `logprob_token_ids` in the same batch overwrote this row."""
    for each in entry.get("top_logprobs") or ():
        if (value := each["logprob"]) is not None and value <= SENTINEL:
            return True
    return False
