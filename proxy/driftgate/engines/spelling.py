"""Giving real ids to the tokens that a server named only by their bytes, with some server's tokeniser."""

from dataclasses import replace

from driftgate.core.evidence import STAND_IN, Reason, Row, Served, Unauditable
from driftgate.engines.entries import is_whole
from driftgate.engines.tokenizer import MAX_TOKENS_PER_CHARACTER, ModelTokenizer

MAX_ALTERNATIVES_LOOKED_UP = 1024
"""The most distinct alternatives to look up for one reply. Each new one costs two tokeniser calls."""


def has_stand_ins(served: Served) -> bool:
    return any(token >= STAND_IN for token in served.names)


async def with_real_ids(served: Served, tokenizer: ModelTokenizer) -> Served:
    if served.true_ids is None and not has_stand_ins(served):
        return served
    # Some tokenisers drop the space from a token that is decoded alone, which turns it into another token.
    exact = any(name[:1] == b" " and name[1:2].isalpha() for name in served.names.values())
    exact = exact or await tokenizer.keeps_spaces()
    if served.true_ids is None:
        named, spelled = await _looked_up(served, tokenizer)
        spelled = spelled if exact else replace(spelled, guessed_from=0)
    else:
        named, spelled = await _placed(served, served.true_ids, tokenizer)
    alternatives = dict.fromkeys(token for at in named.values() for token in served.rows[at])
    real = {
        token: await tokenizer.token_for(served.names[token]) if token >= STAND_IN else token
        for token in list(alternatives)[: MAX_ALTERNATIVES_LOOKED_UP * exact]
    }
    rows: list[Row] = [{} for _ in spelled.token_ids]
    for position, at in named.items():
        row, own = served.rows[at], served.token_ids[at]
        rows[position] = {
            token: value for each, value in row.items() if (token := real.get(each)) is not None
        }
        rows[position] |= {spelled.token_ids[position]: row[own]} if own in row else {}
    return replace(spelled, rows=rows, names={}, true_ids=None)


async def _looked_up(served: Served, tokenizer: ModelTokenizer) -> tuple[dict[int, int], Served]:
    """Look up each entry's id. Returns a map from position to entry index, and the choice with real ids."""
    ids: list[int] = []
    named: dict[int, int] = {}
    guessed_from, unfinished, used = served.guessed_from, b"", 0
    for at, entry in enumerate(served.token_ids):
        piece = served.names[entry]
        if not unfinished and (token := await tokenizer.token_for(piece)) is not None:
            named[len(ids)] = at
            ids.append(token)
        elif is_whole(unfinished := unfinished + piece):
            guessed_from = len(ids) if guessed_from is None else guessed_from
            ids += await tokenizer.encode(unfinished.decode())
            unfinished = b""
        elif piece and at - used < MAX_TOKENS_PER_CHARACTER:
            continue
        else:
            break
        used = at + 1
    if not ids and not served.non_finite:
        raise Unauditable(Reason.NO_TOKEN_IDS, "the reply's first token is not one of the tokeniser's")
    dropped = len(served.token_ids) - used
    return named, replace(served, token_ids=ids, guessed_from=guessed_from, dropped=served.dropped + dropped)


async def _placed(served: Served, ids: list[int], tokenizer: ModelTokenizer) -> tuple[dict[int, int], Served]:
    """Match entries to known ids. If some tokens have no entry, use only entries that fit one position."""
    placed = replace(served, token_ids=ids)
    if len(ids) == len(served.token_ids):
        return {at: at for at in range(len(ids))}, placed
    pieces = list(enumerate(piece.encode(errors="replace") for piece in await tokenizer.pieces(ids)))
    entries = [(at, name) for at, each in enumerate(served.token_ids) if is_whole(name := served.names[each])]
    earliest, latest = _matched(pieces, entries), _matched(pieces[::-1], entries[::-1])
    return dict(sorted(earliest.items() & latest.items())), placed


def _matched(pieces: list[tuple[int, bytes]], entries: list[tuple[int, bytes]]) -> dict[int, int]:
    """Give each entry the next position that has its bytes. Returns {} if an entry finds none."""
    left, matched = iter(pieces), {}
    for at, name in entries:
        position = next((position for position, piece in left if piece == name), None)
        if position is None:
            return {}
        matched[position] = at
    return matched
