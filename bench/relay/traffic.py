"""Chat requests as bytes. No two have the same prompt, and every second one is greedy."""

import itertools
import random
from dataclasses import dataclass
from functools import cached_property

import msgspec

from bench.relay import model

_WORDS = [word.encode() for word in model.WORDS.values()]
_HEAD = (
    b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    b"Content-Length: %d\r\n\r\n"
)
_SERIALS = itertools.count(random.getrandbits(30))


@dataclass(frozen=True)
class Chat:
    tokens: int
    gap_ms: float | None = None
    """Between the events of a stream. None asks for no stream."""
    words: int = 800
    """Of the prompt. This many make a body of just over 4,096 bytes."""
    greedy: bool | None = None

    @property
    def events(self) -> int:
        """A stream also has the role and `[DONE]`."""
        return 0 if self.gap_ms is None else self.tokens + 2

    def request(self) -> bytes:
        serial = next(_SERIALS)
        greedy = serial % 2 if self.greedy is None else self.greedy
        ending = b"".join(_WORDS[byte] for byte in serial.to_bytes(4))
        body = self._template % (ending, not greedy)
        return _HEAD % len(body) + body

    @cached_property
    def _template(self) -> bytes:
        filler = "".join(random.Random(0).choices(list(model.WORDS.values()), k=self.words - 4))
        body = {
            "model": model.NAME,
            "messages": [{"role": "user", "content": filler + "%b"}],
            "temperature": msgspec.Raw(b"%d"),
            "max_tokens": self.tokens,
            "stream": self.gap_ms is not None,
            "user": str(self.gap_ms or 0),
        }
        return msgspec.json.encode(body)


SHORT = Chat(16)
AGENT = Chat(16, words=100_000)
STREAM = Chat(100, gap_ms=10)
