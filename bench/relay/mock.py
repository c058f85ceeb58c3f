"""A cheap stand-in for vLLM, in either role. `python -m bench.relay.mock PORT`

A request's `user` is the milliseconds between its stream's events, since every relay passes that field on.
`/sampled` tells how many of the load's requests came with an audit's fields since it was last asked.
"""

import asyncio
import gc
import socket
import sys
from collections.abc import Callable, Iterator
from typing import ClassVar, cast

import httptools
import msgspec
import uvloop

from bench.relay import bulk, dialect, model
from bench.relay.dialect import Json
from bench.relay.processes import HOST


class Mock(asyncio.Protocol):
    sampled: ClassVar[int] = 0

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._path = self._body = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        del self._parser  # it holds a cycle

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, piece: bytes) -> None:
        self._path += piece

    def on_body(self, piece: bytes) -> None:
        self._body += piece

    def on_headers_complete(self) -> None:
        self._closes = not self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        path, request, self._path, self._body = self._path, self._body, b"", b""
        body = msgspec.json.decode(request or b"{}")
        if path == b"/v1/chat/completions":
            self._chat(body, request)
        elif route := ROUTES.get(path):
            self._write(dialect.whole(route(body)))
        else:
            self._write(dialect.whole({"detail": "Not Found"}, b"404 Not Found"))

    def _chat(self, body: Json, request: bytes) -> None:
        Mock.sampled += bool("user" in body and body.get("return_token_ids"))
        if body["max_tokens"] >= bulk.LEAST_TOKENS:
            bulk.hand_over(self._channel, request, self._transport.get_extra_info("socket").fileno())
            self._transport.abort()
        elif not body.get("stream"):
            self._write(dialect.whole(dialect.chat(body)))
        elif gap := float(body["user"]) / 1000:
            self._pace(dialect.stream(body), body["max_tokens"], self._loop.time(), gap)
        else:
            self._write(b"".join(dialect.stream(body)))

    def _pace(self, writes: Iterator[bytes], left: int, due: float, gap: float) -> None:
        if not self._transport.is_closing():
            self._write(next(writes), last=left == 1)
            if left > 1:
                self._loop.call_at(due + gap, self._pace, writes, left - 1, due + gap, gap)

    def _write(self, data: bytes, last: bool = True) -> None:
        self._transport.write(dialect.closing(data) if self._closes and data.startswith(b"HTTP/") else data)
        if last and self._closes:
            self._transport.close()


def _take_sampled(body: Json) -> Json:
    count, Mock.sampled = Mock.sampled, 0
    return {"count": count}


ROUTES: dict[bytes, Callable[[Json], Json]] = {
    b"/health": lambda body: {},
    b"/version": lambda body: {"version": "0.32.0"},
    b"/v1/models": lambda body: dialect.MODELS,
    b"/v1/completions": dialect.completion,
    b"/tokenize": lambda body: {"tokens": dialect.prompt_ids(body)},
    b"/detokenize": lambda body: {"prompt": model.detokenize(body["tokens"])},
    b"/sampled": _take_sampled,
}


async def serve(port: int, channel: socket.socket) -> None:
    server = await asyncio.get_running_loop().create_server(lambda: Mock(channel), HOST, port, backlog=4096)
    gc.disable()  # a collection would stall every stream, and nothing here leaves a cycle
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), bulk.start()))
