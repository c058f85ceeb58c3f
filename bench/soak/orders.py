"""A request, and the reply that is due to it. Both derive from its nonce."""

import json
import random
import zlib
from dataclasses import dataclass
from typing import Any

AUDIT_FIELDS = ("return_token_ids", "return_tokens_as_token_ids", "logprobs", "top_logprobs")

SOUND = ("none", "refuses_fields", "status_503", "bad_json", "bad_sse")
"""The HTTP is right, so the client must get the body whole."""
SURPLUS = ("reply_after_end", "junk_after_end", "length_too_short")
"""More bytes follow the reply. Its client may get it or an error, and no other client may notice."""
HANGING = ("silent", "hangs_midway")
PROMPTLY_BROKEN = (
    "hangs_up",
    "dies_midway",
    "bad_status_line",
    "bad_chunk",
    "length_too_long",
    "two_lengths",
)
BROKEN = (*HANGING, *PROMPTLY_BROKEN)
"""The client must be able to tell that it has no reply."""
MALFORMED = ("status_503", "bad_json", "bad_sse", "length_too_short")
"""The body is no finished reply, so its audit must not be clean."""

_VOCABULARY = 50_021


def dump(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def row_after(token: int) -> dict[int, float]:
    """The model that both servers run: the next token's logprobs, best first."""
    return {(token * 31 + 7 + rank) % _VOCABULARY: -0.01 if rank == 0 else -5.0 - rank for rank in range(5)}


@dataclass(slots=True)
class Order:
    nonce: str
    fault: str = "none"
    path: str = "/v1/chat/completions"
    streamed: bool = False
    tokens: int = 8
    padding: int = 0
    """Characters added to each token's text."""
    held: bool = False
    """The candidate stops after the first event, until it is released."""

    accepted: int = 0
    """How often the candidate took it on."""
    sampled: bool = False
    """It reached the candidate with the audit's fields."""
    excused: bool = False
    """Its client left or stopped reading, or the candidate was down. It may fail, or never arrive."""

    @classmethod
    def draw(cls, rng: random.Random, name: str, faults: tuple[str, ...] = ("none",)) -> "Order":
        order = cls(f"{name}-{rng.getrandbits(48):012x}", rng.choice(faults), tokens=rng.randint(2, 24))
        order.tokens *= rng.choice([1] * 9 + [5])  # some streams have several windows
        order.path = order.path if rng.random() < 0.85 else "/other"
        if order.fault not in ("status_503", "length_too_short"):
            order.streamed = order.fault == "bad_sse" or rng.random() < 0.6
        return order

    @property
    def body(self) -> dict[str, Any]:
        messages = [{"role": "user", "content": f"{self.nonce} é語"}]
        asked = {"temperature": 0, "max_tokens": self.tokens, "stream": self.streamed}
        return {"model": "soak", "messages": messages, **asked}

    @property
    def request(self) -> bytes:
        body = dump(self.body)
        head = f"POST {self.path} HTTP/1.1\r\nHost: soak\r\nX-Request-Id: {self.nonce}\r\n"
        return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body

    @property
    def status(self) -> int:
        return 503 if self.fault == "status_503" else 200

    def pieces(self, ids: bool = False, logprobs: bool = False) -> list[bytes]:
        """The reply's body, as its events. A client is due the one with neither `ids` nor `logprobs`."""
        if self.fault == "status_503":
            return [dump({"error": {"message": self.nonce, "code": 503}})]
        payloads = [dump(each) for each in self._chunks(ids, logprobs)]
        if self.fault in ("bad_json", "length_too_short"):
            payloads[-1] = payloads[-1].partition(b'"logprobs"')[0]
        if not self.streamed:
            return payloads
        events = [b"data: " + each + b"\n\n" for each in payloads]
        if self.fault == "bad_sse":
            return [*events[:-1], b"\xff\x00 no field\r\r: \n\ndata\n\ndata: [1\n\n\ndata: unended"]
        return [*events, b"data: [DONE]\n\n"]

    def _chunks(self, with_ids: bool, logprobs: bool) -> list[dict[str, Any]]:
        prompt = [1, *divmod(zlib.crc32(self.nonce.encode()) % _VOCABULARY**2, _VOCABULARY)]
        ids, entries = prompt[-1:], []
        for _ in range(self.tokens):
            row = row_after(ids[-1])
            top = [{"token": f"token_id:{token}", "logprob": value} for token, value in row.items()]
            entries.append(top[0] | {"top_logprobs": top})
            ids.append(next(iter(row)))
        texts = [f"{self.nonce}:{token}🙂\u2028{'x' * self.padding} " for token in ids[1:]]

        def chunk(start: int, stop: int) -> dict[str, Any]:
            choice = {
                "index": 0,
                "delta" if self.streamed else "message": {"content": "".join(texts[start:stop])},
                "logprobs": {"content": entries[start:stop]} if logprobs else None,
                "token_ids": ids[1:][start:stop] if with_ids else None,
                "finish_reason": "length" if stop == self.tokens else None,
            }
            told = prompt if with_ids and start == 0 else None
            return {"id": self.nonce, "choices": [choice], "prompt_token_ids": told}

        return [chunk(at, at + 1) for at in range(self.tokens)] if self.streamed else [chunk(0, self.tokens)]
