"""One client's request: its calls to a server, and the writing of its reply.

The reply is written straight to the transport, with no web framework. It must not gain or lose a header,
and every layer between the two sockets would cost time on each token.
"""

import asyncio
import functools
import socket
import struct
import time
from collections.abc import AsyncIterator, Iterable
from email.utils import formatdate
from http import HTTPStatus

from driftgate.core.wire.reply import error_body
from driftgate.core.wire.sse import data_event
from driftgate.engines.http.connection import ServerConnection, UpstreamError, failed
from driftgate.engines.http.headers import HOP_BY_HOP, Fields, end_to_end, head
from driftgate.engines.http.upstream import Answer, Upstream
from driftgate.serve.http.client import ClientConnection
from driftgate.serve.http.request import Request

_EVENT_ENDS = (b"\n\n", b"\r\n\r\n", b"\r\r")
_BODILESS = (101, 204, 304)
_REWRITTEN = HOP_BY_HOP | {b"host", b"content-length", b"expect"}


class Exchange:
    __slots__ = (
        "_answer",
        "_begun",
        "_chunked",
        "_client_timeout",
        "_connection",
        "_head",
        "_open_ended",
        "_tail",
        "_transport",
        "_upstream",
        "added_seconds",
        "client",
        "keep_alive",
        "request",
        "sampled",
        "status",
    )

    def __init__(self, client: ClientConnection, request: Request, client_timeout: float) -> None:
        """A client that reads nothing for `client_timeout` seconds is dropped."""
        self.client = client
        self.request = request
        self.keep_alive = request.keep_alive
        self.sampled = False
        self.status = 0
        """The reply's status, or 0 until the reply has begun."""
        self.added_seconds: float | None = None
        """From the request's last byte to the reply's first, less the wait for the server."""
        self._begun: float | None = None
        self._client_timeout = client_timeout
        self._transport = client.transport
        self._upstream: Upstream | None = None
        self._connection: ServerConnection | None = None
        self._answer: Answer | None = None
        self._chunked = self._open_ended = False
        self._head = b""
        self._tail = b"\n\n"

    def begin(self) -> None:
        self._begun = time.monotonic()

    async def send(self, upstream: Upstream, body: bytes, replaced: Fields | None = None) -> Answer:
        """`replaced` holds headers to send in place of the client's."""
        self.close()
        request = self.request
        self._upstream = upstream
        self._connection = connection = upstream.reuse() or await upstream.connect()
        dropped = _REWRITTEN.union(name.lower() for name, _ in replaced) if replaced else _REWRITTEN
        fields = end_to_end(request.fields, dropped) + (replaced or [])
        request_head = upstream.request_head(request.method, request.target, fields, len(body))
        sent = time.monotonic()
        await connection.exchange(request_head, body, request.method == b"HEAD")
        if connection.status == 101 and (b"Upgrade", b"websocket") not in (replaced or ()):
            raise failed()
        self._begun = (self._begun or sent) + time.monotonic() - sent
        self._answer = upstream.answer(connection)
        return self._answer

    def close(self) -> None:
        connection, answer, self._connection, self._answer = self._connection, self._answer, None, None
        if connection is not None and self._upstream is not None:
            self._upstream.release(connection, answer is not None and answer.streamed)

    async def deliver(self, answer: Answer) -> None:
        """Pass each part on as it comes. A slow client slows the reading, so nothing piles up here."""
        if self._transport.is_closing():
            return
        self._head = self._head_for(answer)
        try:
            try:
                last, whole = await self._pass_on(answer), True
            except UpstreamError as error:
                last, whole = self._error_event(answer, error), False
                self.keep_alive = False  # hanging up before the end is how HTTP says that a body is cut
            if self.write(last, b"0\r\n\r\n" if whole and self._chunked else b""):
                self.close()
                await self._drained()
            if whole and self._open_ended:
                self._reset_on_close(False)
        except (ConnectionError, TimeoutError):
            self.keep_alive = False
            self._transport.abort()
        except Exception:
            self._transport.abort()  # the reply must not look complete
            raise

    async def _pass_on(self, answer: Answer) -> bytes:
        """Write the body as it comes. Returns its last part unsent, to share a write with the final chunk."""
        body = answer.body
        if isinstance(body, ServerConnection):
            behind = not body.ended and self.write(body.take())
            while not body.ended:
                if behind:
                    await self._drained()
                await body.push(self.write)
                behind = self.behind
            return body.take()
        if answer.streamed:
            self.write(b"")
        async for chunk in body if self.request.method != b"HEAD" else chain(()):
            if self.write(chunk):
                await self._drained()
        return b""

    def _error_event(self, answer: Answer, error: UpstreamError) -> bytes:
        editable = not (b"content-encoding" in answer.named or b"content-length" in answer.named)
        between_events = answer.streamed and editable and self._tail.endswith(_EVENT_ENDS)
        return data_event(error_body(error.code, str(error))) if between_events else b""

    def _reset_on_close(self, on: bool) -> None:
        """HTTP/1.0 ends a body by closing, so only a reset can say that it is incomplete."""
        self._open_ended = on
        if not self._transport.is_closing():
            client = self._transport.get_extra_info("socket")
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", on, 0))

    def _head_for(self, answer: Answer) -> bytes:
        request, named, status = self.request, answer.named, answer.status
        added, modern = [], request.http_1_1
        if b"date" not in named:
            added.append((b"Date", _date(int(time.time()))))
        if b"content-length" not in named and status not in _BODILESS and request.method != b"HEAD":
            self._chunked = modern
            self.keep_alive = self.keep_alive and modern
            if modern:
                added.append((b"Transfer-Encoding", b"chunked"))
            else:
                self._reset_on_close(True)
        if answer.streamed and b"x-accel-buffering" not in named:
            added.append((b"X-Accel-Buffering", b"no"))
        if self.keep_alive != modern and status != 101:
            added.append((b"Connection", b"close" if modern else b"keep-alive"))
        self.status = status
        if self._begun is not None and self._answer is not None:
            self.added_seconds = time.monotonic() - self._begun
        return head(b"HTTP/1.%d %d %b" % (modern, status, answer.reason), answer.fields + added)

    @property
    def connected(self) -> bool:
        """Whether the request reached a server."""
        return self._connection is not None

    @property
    def awaits_server(self) -> bool:
        return self._connection is not None and self._connection.awaited

    @property
    def behind(self) -> bool:
        """Whether the client has yet to read what it was sent, or is gone."""
        return self.client.writing_paused or self._transport.is_closing()

    def write(self, body: bytes, ending: bytes = b"") -> bool:
        """Send the next part of the reply. Returns whether the client is now `behind`."""
        transport = self._transport
        if transport.is_closing():
            return True
        if body:
            self._tail = body if len(body) > 3 else self._tail[-4:] + body
            if self._chunked:
                body = b"%x\r\n%b\r\n" % (len(body), body)
        if self._head or ending:
            body, self._head = b"".join((self._head, body, ending)), b""
        transport.write(body)
        return self.client.writing_paused

    async def _drained(self) -> None:
        if self._transport.is_closing():
            raise ConnectionResetError
        async with asyncio.timeout(self._client_timeout):
            while self.client.writing_paused:
                await self.client.changed()


def refusal(status: int, code: str, message: str, fields: Fields | None = None) -> Answer:
    """driftgate's own answer, in the shape that OpenAI clients raise as an error."""
    body = error_body(code, message)
    fields = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(body)), *(fields or ())]
    named = {name.lower(): value for name, value in fields}
    return Answer(status, HTTPStatus(status).phrase.encode(), fields, named, chain([body]))


async def chain(first: Iterable[bytes], then: AsyncIterator[bytes] | None = None) -> AsyncIterator[bytes]:
    for chunk in first:
        yield chunk
    if then is not None:
        async for chunk in then:
            yield chunk


@functools.lru_cache(1)
def _date(second: int) -> bytes:
    return formatdate(second, usegmt=True).encode()
