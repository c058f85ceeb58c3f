"""Reading logprob entries of the standard shape, which name each token by its bytes and maybe by its id."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks.markup import SPECIAL
from driftgate.core.evidence import Reason, Served, Unauditable, stand_in
from driftgate.core.evidence.transcript import most_tokens_in
from driftgate.core.wire.jsontext import Json
from driftgate.core.wire.reply import Part, delivered, parts_by_choice, usage
from driftgate.engines.rows import is_nan, make_row, token_id

ID_PREFIX = "token_id:"

_BROKEN = "\ufffd".encode()
_LONGEST_TOKEN = 8
"""The most bytes in a token that holds part of a character."""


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
    """Whether the bytes are whole characters, and so name one token. Servers differ on partial characters."""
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
    may_go_unreported = frozenset(token for token, piece in names.items() if _may_lack_an_entry(piece))
    return Served(
        index, [], ids, rows, non_finite, complete=False, may_go_unreported=may_go_unreported, names=names
    )


def _may_lack_an_entry(piece: bytes) -> bool:
    return not (is_whole(piece) and piece.strip()) or SPECIAL.fullmatch(piece.decode()) is not None


def _is_id(name: str) -> bool:
    return name.startswith(ID_PREFIX) and name.removeprefix(ID_PREFIX).isdecimal()


def asking_for_usage(request: GenerationRequest) -> Json:
    """The field that makes a stream end with its token counts, or {} if it would anyway."""
    options = request.body.get("stream_options") or {}
    needed = request.streamed and isinstance(options, dict) and not options.get("include_usage")
    return {"stream_options": options | {"include_usage": True}} if needed else {}


def counted_choices(chunks: list[Json], stops: tuple[str, ...] = ()) -> list[Served]:
    """The choices of a server whose entries are the only record of its tokens.

    If a token has no entry, every later token would be scored after the wrong prefix. So unless the entries
    spell the text and agree with the server's token count, the ids are marked as guessed: the reply can then
    be clean, but not a violation. The tokens of one of the `stops` may be missing, as nothing follows them.
    """
    by_choice = parts_by_choice(chunks)
    seen, (prompt_count, total) = delivered(by_choice), usage(chunks) or (0, 0)
    choices, unlisted_ends, missing = [], 0, total
    longest_end = most_tokens_in(stops) or 1
    for index, parts in by_choice.items():
        entries = entries_of(parts)
        served = served_from(index, _with_lost_bytes(entries, seen[index].content))
        served, missing = replace(served, prompt_count=prompt_count), missing - len(entries)
        if not served.token_ids:
            raise Unauditable(Reason.NO_TOKEN_IDS, "the reply has no logprobs")
        last = served.names.get(served.token_ids[-1])
        listed_end = last is not None and (not last or SPECIAL.fullmatch(last.decode(errors="replace")))
        unlisted_ends += longest_end * (seen[index].finish_reason != "length" and not listed_end)
        choices.append(served)
    if missing > unlisted_ends and any(each.parsed for each in seen.values()):
        raise Unauditable(Reason.HIDDEN_TOKENS, "the logprobs leave out reasoning or tool calls")
    accounted = 0 <= missing <= unlisted_ends
    return [
        each if accounted and _spells(each, seen[each.index].content) else replace(each, guessed_from=0)
        for each in choices
    ]


def _with_lost_bytes(entries: list[Json], text: str) -> list[Json]:
    """Restore from `text` the partial characters that Ollama reports as U+FFFD, even in `bytes`.

    Which entry had which bytes stays unknown. So each run of such entries becomes two: the first holds all
    the bytes but one, and the second holds the last byte.
    """
    if not any(_BROKEN in _bytes_of(each) for each in entries):
        return entries
    runs = [list(run) for _, run in groupby(entries, lambda each: _BROKEN in _bytes_of(each))]
    spelled = [b"".join(map(_bytes_of, run)) for run in runs]
    rest, mended = text.encode(errors="replace"), []
    for run, own, following in zip(runs, spelled, [*spelled[1:], b""], strict=True):
        if _BROKEN not in own:
            rest = rest.removeprefix(own)
            mended += run
            continue
        end = rest.find(following, 2) if following else len(rest)
        lost, rest = rest[: max(end, 0)], rest[end:]
        if not (1 < len(run) <= len(lost) <= _LONGEST_TOKEN * len(run) and is_whole(lost)) or is_whole(
            lost[:-1]
        ):
            return entries
        halves = (run[0], lost[:-1]), (run[-1], lost[-1:])
        mended += [entry | {"bytes": list(half), "top_logprobs": []} for entry, half in halves]
    return mended


def _bytes_of(entry: Json) -> bytes:
    return bytes(entry.get("bytes") or (entry.get("token") or "").encode(errors="replace"))


def _spells(served: Served, text: str) -> bool:
    if not all(token in served.names for token in served.token_ids):
        return True
    spelled = b"".join(served.names[token] for token in served.token_ids).decode(errors="replace")
    return all(part.strip() in spelled for part in text.split("\ufffd")[:1])
