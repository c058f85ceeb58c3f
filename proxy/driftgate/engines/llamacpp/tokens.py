"""Recovering the token ids that llama.cpp leaves out of its logprobs.

A token gets no entry if it ends mid-character, or, in a chat stream, if it yields no delta. Scoring the
entries alone would then condition the reference on a prefix that was never served. But the next entry's
text holds the bytes of the tokens left out, so they can be looked up in the vocabulary.

A gap is filled with the shortest run of tokens that spells those bytes. That is certain if only one such
run exists and the engine's own token count leaves room for no more. Otherwise it is a guess, with which the
reply can be clean but not a violation. Where the bytes are gone too, the reply is cut, and the tokens after
the gap are kept in `Served.after_gap` for `audit.questions.hidden_tokens`.
"""

from collections import defaultdict
from dataclasses import dataclass

from driftgate.core.evidence import Row, Served

MAX_GAP_BYTES = 64


@dataclass(frozen=True, slots=True)
class Entry:
    token: int
    text: bytes
    """The text sent with this entry: that of any tokens left out or held back, then its own."""
    row: Row
    non_finite: bool = False
    position: int | None = None
    """The token's position by the engine's own count. Only streams report that count."""


class Vocabulary:
    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces
        self._tokens: dict[bytes, list[int]] = defaultdict(list)
        for token, piece in enumerate(pieces):
            self._tokens[piece].append(token)

    def spell(self, text: bytes) -> list[list[int]]:
        """Up to two of the shortest token runs that spell `text`. Lower ids (earlier merges) come first."""
        best: list[list[list[int]]] = [[[]]]
        for end in range(1, len(text) + 1):
            runs = [
                [*run, token]
                for start in range(end)
                for token in self._tokens.get(text[start:end], ())
                for run in best[start]
            ]
            runs.sort(key=lambda run: (len(run), sum(run)))
            best.append([run for run in runs[:2] if len(run) == len(runs[0])])
        return best[-1]


def may_have_gaps(entries: list[Entry], total: int | None) -> bool:
    return total != len(entries) and any(_gap_before(entry, at) for at, entry in enumerate(entries))


def recover(
    index: int, prompt: list[int], entries: list[Entry], total: int | None, vocabulary: Vocabulary | None
) -> Served:
    """The choice that the entries stand for. `total` is the engine's count of its tokens, if known."""
    ids: list[int] = []
    rows: list[Row] = []
    guesses: list[int] = []
    uncounted: list[int] = []
    held_back = b""
    dropped = 0
    after_gap: dict[int, tuple[int, Row]] = {}
    for done, entry in enumerate(entries):
        if vocabulary and _gap_before(entry, len(ids)):
            runs = _fillings(entry, held_back, vocabulary)
            if not runs or entry.position not in (None, len(ids) + len(runs[0])):
                dropped = len(entries) - done
                after_gap = {
                    each.position: (each.token, each.row) for each in entries[done:] if each.position
                }
                break
            if len(runs) > 1:
                guesses.append(len(ids))
            elif runs[0] and entry.position is None:
                uncounted.append(len(ids))
            ids += runs[0]
            rows += [{} for _ in runs[0]]
        if vocabulary:
            held_back = b"" if entry.text else held_back + vocabulary.pieces[entry.token]
        ids.append(entry.token)
        rows.append(entry.row)
    if total != len(ids):
        guesses += uncounted
    non_finite = tuple(entry.position or at for at, entry in enumerate(entries) if entry.non_finite)
    return Served(
        index, prompt, ids, rows, non_finite, min(guesses, default=None), dropped, after_gap=after_gap
    )


def _gap_before(entry: Entry, known: int) -> bool:
    if entry.position is not None:
        return entry.position != known
    return not (entry.text and entry.text.isascii())


def _fillings(entry: Entry, held_back: bytes, vocabulary: Vocabulary) -> list[list[int]]:
    piece = vocabulary.pieces[entry.token]
    if not entry.text:
        return [[]] if piece.isascii() else []
    missing = len(entry.text) - len(held_back) - len(piece)
    if not (
        0 <= missing <= MAX_GAP_BYTES and entry.text.startswith(held_back) and entry.text.endswith(piece)
    ):
        return []
    return vocabulary.spell(entry.text[len(held_back) :][:missing])
