"""What `--keep-content` stores of an audit."""

from contextlib import suppress

from driftgate.audit.conclude import Choice
from driftgate.core.checks import delivery
from driftgate.core.evidence import AuditError, Delivered, Transcript, top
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
    return kept | {"reference_rows": choice.judgement.rows, "names": names} | _delivery(choice.transcript)


def _delivery(transcript: Transcript | None) -> Json:
    """What the model wrote, what the client should have got, and what it got."""
    if not (transcript and transcript.delivered and transcript.written):
        return {}
    expected = delivery.best_reading(transcript)
    return {
        "written": _storable(transcript.written),
        "expected": expected and _message(expected),
        "delivered": _message(transcript.delivered),
    }


def _message(seen: Delivered) -> Json:
    calls = [[_storable(name), _storable(arguments)] for name, arguments in seen.calls]
    texts = {"reasoning": _storable(seen.reasoning), "content": _storable(seen.content)}
    return texts | {"calls": calls, "finish_reason": seen.finish_reason and _storable(seen.finish_reason)}


async def name_tokens(kept: Json, suspects: set[int], tokenizer: ModelTokenizer) -> None:
    """Add the text of a choice's tokens, so that the record can be shown without a running tokeniser."""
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
