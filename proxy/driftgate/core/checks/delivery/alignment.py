"""Lining up what a model wrote with the reasoning and the content that its client got.

The written text is cut into pieces at each marker that did not reach the client, and at invalid UTF-8. Each
piece must come next in the reasoning or in the content, with its spaces. Only white space at a piece's ends,
and whole pieces that are a header or hidden reasoning, may be missing.
"""

import re
from collections import Counter
from collections.abc import Iterator, Set
from typing import NamedTuple

from driftgate.core.checks.markup import (
    HEADER_OPENS,
    MARKER,
    THOUGHT_CLOSES,
    THOUGHT_OPENS,
    UNFINISHED,
    thought_end,
)
from driftgate.core.checks.result import first_difference
from driftgate.core.evidence import Delivered

SEAM = "<|seam|>"
"""A made-up marker for joining two texts. No client gets it, so `align` lets white space differ there."""

_CLEANED = re.compile(r"(?<! ) +(?=[.,!?']|n't)|(?<=') +")
"""Spaces that some tokenisers drop when they decode a whole text, and keep when they stream it."""

_BROKEN = re.compile(r"(?:[^0-9A-Za-z]{0,8}\ufffd[^0-9A-Za-z]{0,8})+")
"""Invalid UTF-8 and its neighbours. Decoders differ on how they replace those bytes."""

_MARKER_OR_FENCE = re.compile(rf"{MARKER.pattern}|```(?:json)?")
_HALF_MARKER = re.compile(r"(?:<[^<>\s]{0,60}|\[[\w/]{0,60})\Z")
_LETTER = re.compile(r"[0-9A-Za-z]")
_SPACE = re.compile(r"\s*")
_LONGEST_HEADER = 64
_MAX_READINGS = 64

Reading = tuple[int, int]
"""How much of the reasoning, and of the content, the pieces so far account for."""


class Piece(NamedTuple):
    start: int
    text: str
    optional: bool
    slack: int
    """How many characters the client may have got before this piece, in place of invalid UTF-8."""


class Alignment(NamedTuple):
    lost_at: int | None
    """The first character of the written text that the client did not get as it should have."""
    extra: str = ""
    """What the client got beyond the written text."""


def cleaned(text: str) -> str:
    return _CLEANED.sub("", text)


def align(written: str, delivered: Delivered, required: int, fenced: bool, plain: Set[str]) -> Alignment:
    """Lines `delivered` up with `written`, of which the client is owed the first `required` characters.

    `fenced` lets a parser drop code fences. The markers in `plain` are treated as ordinary text.
    """
    pattern = _MARKER_OR_FENCE if fenced else MARKER
    whole = _align(written, (delivered.reasoning, delivered.content), required, pattern, plain)
    if whole == Alignment(None) or required >= len(written):
        return whole
    # A stop string, or the client's leaving, can end the text within a marker.
    trimmed = _HALF_MARKER.sub("", delivered.reasoning), _HALF_MARKER.sub("", delivered.content)
    return Alignment(None) if _align(written, trimmed, required, pattern, plain) == Alignment(None) else whole


def _align(
    written: str, streams: tuple[str, str], required: int, pattern: re.Pattern[str], plain: Set[str]
) -> Alignment:
    missing = (
        Counter(pattern.findall(written)) - Counter(pattern.findall("\n".join(streams)))
    ).keys() - plain

    def comparable(text: str) -> str:
        text = pattern.sub(lambda marker: " " if marker[0] in missing else marker[0], text)
        return (
            cleaned(text.replace("\ufffd", "") if "\ufffd" in written else text).rstrip("\ufffd \n").strip()
        )

    got = comparable(streams[0]), comparable(streams[1])
    cuts = [each for each in pattern.finditer(written) if each[0] in missing]
    readings, slack = [(0, 0)], 0
    for piece in _pieces(written, cuts, shows_thought=bool(got[0])):
        slack = piece.slack
        if not piece.text:
            continue
        text = cleaned(piece.text)
        if piece.start + len(piece.text) > required:
            least = len(cleaned(piece.text[: max(0, required - piece.start)]).rstrip())
            if any(_ends_within(text, least, slack, got, each) for each in readings):
                return Alignment(None)
        further = {new for each in readings for new in _advanced(text, slack, got, each)}
        if not further and not piece.optional:
            rests = (stream[at:].lstrip() for stream, at in zip(got, readings[0], strict=True))
            return Alignment(piece.start + max(first_difference(text, rest) for rest in rests))
        readings = sorted(further.union(readings * piece.optional), key=sum, reverse=True)[:_MAX_READINGS]
    extra = "".join(stream[at:] for stream, at in zip(got, readings[0], strict=True)).strip()
    stands_in = len(extra) <= slack and not _LETTER.search(extra)
    return Alignment(None, "" if stands_in else extra)


def _pieces(written: str, cuts: list[re.Match[str]], shows_thought: bool) -> Iterator[Piece]:
    """Cut the text into pieces. The last piece is empty, and only carries the final `slack`."""
    held = UNFINISHED.search(written, max(cuts[-1].end() if cuts else 0, len(written) - 64))
    end = held.start() if held else len(written)
    thought = thought_end(written)
    thought *= any(each.end() == thought for each in cuts)
    in_thought, in_aside, slack = False, False, 0
    for before, after in zip([None, *cuts], [*cuts, None], strict=True):
        start, stop = before.end() if before else 0, after.start() if after else end
        header = bool(before and HEADER_OPENS.fullmatch(before[0])) and stop - start <= _LONGEST_HEADER
        if before and any(
            kind.fullmatch(before[0]) for kind in (HEADER_OPENS, THOUGHT_OPENS, THOUGHT_CLOSES)
        ):
            in_thought = THOUGHT_OPENS.match(written, before.start()) is not None
            in_aside = written.startswith("<|channel|>commentary", before.start())
        optional = header or in_aside or ((in_thought or stop < thought) and not shows_thought)
        for broken in [*_BROKEN.finditer(written, start, stop), None]:
            text = written[start : broken.start() if broken else stop]
            if text.strip():
                yield Piece(start + len(text) - len(text.lstrip()), text.strip(), optional, slack)
                slack = slack * optional
            if broken:
                start, slack = broken.end(), slack + 2 * len(broken[0]) + 16
    if held:
        yield Piece(end, held[0].strip(), True, slack)
    yield Piece(len(written), "", True, slack)


def _starts(stream: str, at: int, slack: int) -> range:
    """Where in `stream` the next piece may start."""
    space = _SPACE.match(stream, at)
    at = space.end() if space else at
    letter = _LETTER.search(stream, at, at + slack)
    return range(at, (letter.start() if letter else min(len(stream), at + slack)) + 1)


def _advanced(text: str, slack: int, got: tuple[str, str], reading: Reading) -> Iterator[Reading]:
    reasoning, content = reading
    for at in _starts(got[0], reasoning, slack):
        if got[0].startswith(text, at):
            yield at + len(text), content
    for at in _starts(got[1], content, slack):
        if got[1].startswith(text, at):
            yield reasoning, at + len(text)


def _ends_within(text: str, least: int, slack: int, got: tuple[str, str], reading: Reading) -> bool:
    """Whether the rest of the client's text is a prefix of `text`, at least `least` characters long."""
    return any(
        least <= len(got[side]) - at <= len(text) and text.startswith(got[side][at:])
        for side in (0, 1)
        if reading[1 - side] == len(got[1 - side])
        for at in _starts(got[side], reading[side], slack)
    )
