"""Reading logprob entries of the standard shape, which name each token by its bytes and maybe by its id."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks.markup import SPECIAL
from driftgate.core.evidence import Reason, Served, Unauditable, stand_in
from driftgate.core.wire.jsontext import Json
from driftgate.core.wire.reply import Part, delivered, parts_by_choice, usage
from driftgate.engines.rows import is_nan, make_row, token_id

ID_PREFIX = "token_id:"

_BROKEN = "\ufffd".encode()


def entries_of(parts: Iterable[Part]) -> list[Json]:
    return [entry for part in parts for entry in entries_in(part.choice)]


def entries_in(choice: Json) -> list[Json]:
    """A choice's logprob entries in the shape that a chat has, even if they came from a completion."""
    logprobs = choice.get("logprobs") or {}
    if "token_logprobs" not in logprobs:
        return list(logprobs.get("content") or ())
    values = logprobs["token_logprobs"]
    names, tops = (logprobs.get(key) or [None] * len(values) for key in ("tokens", "top_logprobs"))
    return [
        {
            "token": name,
            "logprob": value,
            "top_logprobs": [{"token": other, "logprob": listed} for other, listed in (top or {}).items()],
        }
        for name, value, top in zip(names, values, tops, strict=True)
    ]


def is_whole(piece: bytes) -> bool:
    """Whether the bytes can be trusted to name one token. Servers differ on parts of characters."""
    return bool(piece) and _BROKEN not in piece and piece.decode(errors="ignore").encode() == piece


def served_from(index: int, entries: list[Json]) -> Served:
    """Build a choice from its entries. A token whose id is not given gets a made-up id (`stand_in`)."""
    names: dict[int, bytes] = {}

    def identify(entry: Json) -> int:
        name = entry.get("token") or ""
        numbered = entry.get("token_id", int(name.removeprefix(ID_PREFIX)) if _is_id(name) else None)
        given = entry.get("bytes")
        piece = bytes(given) if given else b"" if _is_id(name) else name.encode(errors="replace")
        token = stand_in(piece) if numbered is None else token_id(numbered)
        if numbered is None or piece:
            names[token] = piece
        return token

    ids, rows = [], []
    for entry in entries:
        ids.append(token := identify(entry))
        listed = [(identify(each), each["logprob"]) for each in entry.get("top_logprobs") or ()]
        counts = Counter(each for each, _ in listed)
        distinct = [(each, value) for each, value in listed if counts[each] == 1]
        rows.append(make_row([*distinct, (token, entry["logprob"])], token))
    non_finite = tuple(at for at, entry in enumerate(entries) if is_nan(entry["logprob"]))
    elusive = frozenset(token for token, piece in names.items() if _may_lack_an_entry(piece))
    return Served(index, [], ids, rows, non_finite, complete=False, elusive=elusive, names=names)


def _may_lack_an_entry(piece: bytes) -> bool:
    return not (is_whole(piece) and piece.strip()) or SPECIAL.fullmatch(piece.decode()) is not None


def _is_id(name: str) -> bool:
    return name.startswith(ID_PREFIX) and name.removeprefix(ID_PREFIX).isdecimal()


def asking_for_usage(request: GenerationRequest) -> Json:
    """The field that makes a stream end with its token counts, or {} if it would anyway."""
    options = request.body.get("stream_options") or {}
    needed = request.streamed and isinstance(options, dict) and not options.get("include_usage")
    return {"stream_options": options | {"include_usage": True}} if needed else {}


def counted_choices(chunks: list[Json]) -> list[Served]:
    """The choices of a server whose entries are the only record of its tokens.

    A token with no entry would leave every later one on the wrong prefix. So unless the entries spell the
    text and the server's own count agrees with them, they can clear a reply but not convict it.
    """
    by_choice = parts_by_choice(chunks)
    seen, (prompt_count, total) = delivered(by_choice), usage(chunks) or (0, 0)
    choices, unlisted_ends = [], 0
    for index, parts in by_choice.items():
        served = replace(served_from(index, entries_of(parts)), prompt_count=prompt_count)
        if not served.token_ids:
            raise Unauditable(Reason.NO_TOKEN_IDS, "the reply has no logprobs")
        last = served.names.get(served.token_ids[-1])
        listed_end = last is not None and (not last or SPECIAL.fullmatch(last.decode(errors="replace")))
        unlisted_ends += seen[index].finish_reason != "length" and not listed_end
        choices.append(served)
    missing = total - sum(len(each.token_ids) for each in choices)
    if missing > unlisted_ends and any(each.parsed for each in seen.values()):
        raise Unauditable(Reason.HIDDEN_TOKENS, "the logprobs leave out reasoning or tool calls")
    accounted = 0 <= missing <= unlisted_ends
    return [
        each if accounted and _spells(each, seen[each.index].content) else replace(each, guessed_from=0)
        for each in choices
    ]


def _spells(served: Served, text: str) -> bool:
    if not all(token in served.names for token in served.token_ids):
        return True
    spelled = b"".join(served.names[token] for token in served.token_ids).decode(errors="replace")
    return all(part.strip() in spelled for part in text.split("\ufffd")[:1])
