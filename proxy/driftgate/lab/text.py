"""Tokens to text, one token at a time."""

from collections.abc import Sequence

from driftgate.lab.config import Faults


class Utf8Stream:
    """Holds text back while it ends inside a character. As in vLLM, what is held at the end is lost."""

    def __init__(self) -> None:
        self._held = b""

    def peek(self, piece: bytes) -> str:
        """What `push` would return."""
        text = (self._held + piece).decode(errors="replace")
        return "" if text.endswith("\ufffd") else text

    def push(self, piece: bytes) -> str:
        text = self.peek(piece)
        self._held = b"" if text else self._held + piece
        return text


class ReplyText:
    """A reply's text, released late enough that no part of a stop string gets out."""

    def __init__(self, stops: Sequence[str], keep_stop: bool, faults: Faults | None = None) -> None:
        self._faults = faults or Faults()
        self._stops = stops
        self._keep_stop = keep_stop
        self._lag = 0 if keep_stop else max(map(len, stops), default=1) - 1
        self._utf8 = Utf8Stream()
        self._text = ""
        self._released = 0

    def push(self, piece: bytes, may_stop: bool) -> str | None:
        """Add a token's bytes. If that completes a stop string, cut the text there and return it."""
        known = len(self._text)
        self._text += piece.decode(errors="replace") if self._faults.split_utf8 else self._utf8.push(piece)
        for stop in self._stops if may_stop else ():
            overlap = 0 if self._faults.missed_stop else len(stop) - 1
            start = self._text.find(stop, max(0, known - overlap))
            if start >= 0:
                self._text = self._text[: start + len(stop) if self._keep_stop else start]
                return stop
        return None

    def release(self, finished: bool) -> str:
        start = self._released
        self._released = max(start, len(self._text) - (0 if finished else self._lag))
        return self._text[start : self._released]
