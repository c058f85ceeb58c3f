"""One keep-alive connection, which times and checks each reply without parsing its events."""

import asyncio
import time
from typing import Any, Self, cast

import httptools
import msgspec

from bench.relay import BenchError
from bench.relay.processes import HOST
from bench.relay.traffic import Chat

_ROLE_AND_TOKEN_LINES = 4


class Client(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[None] | None = None
        self.first_token: float | None = None
        """Seconds from the latest request to its first token."""
        self.longest_wait = 0.0
        """The longest silence during any reply so far, in seconds."""

    @classmethod
    async def connect(cls, port: int) -> Self:
        return (await asyncio.get_running_loop().create_connection(cls, HOST, port))[1]

    def close(self) -> None:
        if self._done:
            self._done.cancel()
        self.transport.abort()

    def send(self, request: bytes, keep: bool = False) -> asyncio.Future[None]:
        if self.transport.is_closing():
            raise BenchError("the server closed a keep-alive connection")
        self._done = asyncio.get_running_loop().create_future()
        self._keep, self._pieces, self._lines, self.first_token = keep, [], 0, None
        self._sent = self._heard = time.perf_counter()
        self.transport.write(request)
        return self._done

    async def chat(self, chat: Chat) -> None:
        await self.send(chat.request(), keep=not chat.events)
        if chat.events:
            wanted, got = chat.events, self._lines / 2
        else:
            wanted, got = chat.tokens, self._json()["choices"][0]["message"]["content"].count(" ")
        if got != wanted:
            raise BenchError(f"a reply had {got:g} events or tokens, and should have had {wanted}")

    async def get(self, path: str) -> dict[str, Any]:
        await self.send(f"GET {path} HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode(), keep=True)
        return self._json()

    def _json(self) -> dict[str, Any]:
        return msgspec.json.decode(b"".join(self._pieces))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._end("the connection closed before the reply ended")

    def data_received(self, data: bytes) -> None:
        now = time.perf_counter()
        self.longest_wait, self._heard = max(self.longest_wait, now - self._heard), now
        self._parser.feed_data(data)

    def on_body(self, piece: bytes) -> None:
        if self._keep:
            self._pieces.append(piece)
            return
        self._lines += piece.count(b"\n")
        if self.first_token is None and self._lines >= _ROLE_AND_TOKEN_LINES:
            self.first_token = self._heard - self._sent

    def on_message_complete(self) -> None:
        status = self._parser.get_status_code()
        self._end(None if status == 200 else f"a reply had status {status}")

    def _end(self, problem: str | None) -> None:
        if self._done is None or self._done.done():
            return
        if problem:
            self._done.set_exception(BenchError(problem))
        else:
            self._done.set_result(None)


async def get(port: int, path: str) -> dict[str, Any]:
    client = await Client.connect(port)
    try:
        return await client.get(path)
    finally:
        client.close()
