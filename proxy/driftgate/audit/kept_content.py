"""What `--keep-content` stores of an audit."""

from contextlib import suppress

from driftgate.audit.conclude import Choice
from driftgate.core.evidence import AuditError, Delivered, top
from driftgate.core.wire.credentials import without_credentials
from driftgate.core.wire.jsontext import Json
from driftgate.engines import ModelTokenizer

MAX_NAMED = 512
"""Tokens of a reply whose text is looked up. Each new one costs a tokeniser call."""
_ALTERNATIVES = 5


def content(request: bytes, model: str | None, choices: list[Choice], seen: dict[int, Delivered]) -> Json:
    return {
        "request": without_credentials(request),
        "model": _storable(model or ""),
        "text": {index: _storable(each.text) for index, each in seen.items()},
        "choices": [_kept(each) for each in choices],
    }


def _kept(choice: Choice) -> Json:
    kept = {name: getattr(choice.served, name) for name in ("index", "prompt_ids", "token_ids", "rows")}
    names = {token: piece.decode(errors="replace") for token, piece in choice.served.names.items()}
    return kept | {"reference_rows": choice.judgement.rows, "names": names}


async def name_tokens(kept: Json, suspects: set[int], tokenizer: ModelTokenizer) -> None:
    """Add the text of a choice's tokens, so that it can be shown when no server is there to ask."""
    served, theirs = kept["token_ids"][:MAX_NAMED], kept["reference_rows"]
    others = [token for at, row in theirs.items() if at < MAX_NAMED for token in top(row, 1)]
    for at in suspects & theirs.keys():
        others += [*top(theirs[at], _ALTERNATIVES), *top(kept["rows"][at], _ALTERNATIVES)]
    with suppress(AuditError):
        kept["pieces"] = [_storable(piece) for piece in await tokenizer.pieces(served)]
        for token in {*served, *others} - kept["names"].keys():
            kept["names"][token] = _storable(await tokenizer.piece(token))


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()
