"""One HTTP/1.1 connection to the server, which carries one exchange at a time.

A reply's body is either pulled (`chunks`), or pushed to the client from the read callback (`push`), with no
task to wake for each event. Either way, reading stops while the client is behind.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import cast

import httptools

from driftgate.engines.http.headers import MAX_HEADER_BYTES, Fields

_MAX_HEAD_BYTES = 4 * MAX_HEADER_BYTES
_READ_AHEAD_BYTES = 32 << 10
_TURN_BYTES = 16 << 10
"""How much `chunks` yields before it lets other tasks run."""


class UpstreamError(Exception):
    """The server did not answer, or stopped midway."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    @property
    def never_connected(self) -> bool:
        return isinstance(self.__cause__, OSError)

    @property
    def cause(self) -> str:
        """Why the call failed, for an operator. A client is told only the exception's message."""
        return (
            type(self.__cause__).__name__ if self.never_connected else "it hung up, or its reply was damaged"
        )


def failed() -> UpstreamError:
    return UpstreamError(502, "upstream_failed", "The connection to the model server failed.")


def silent() -> UpstreamError:
    return UpstreamError(504, "upstream_timeout", "The model server stayed silent for too long.")


class ServerConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, on_lost: Callable[["ServerConnection"], None]) -> None:
        self.status = 0
        """0 until the reply's head is in."""
        self.reason = b""
        self.fields: Fields = []
        self.ended = True
        """Whether the whole reply is in."""
        self.reusable = False
        self.silent_ticks = 0
        """Ticks of the pool's timer since the last request was sent or data arrived."""
        self.idle_since = 0.0
        self.sender: asyncio.Transport | None = None
        """After a protocol upgrade, the client's transport. It is paused while the server is slow to read."""
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)
        self._feed: Callable[[bytes], None] = self._parser.feed_data
        self._outlet: Callable[[bytes], bool] | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._error: UpstreamError | None = None
        self._bodiless = self._paused = False
        self._buffered = 0
        """Bytes read since any of the body was last handed on."""

    async def exchange(self, head: bytes, body: bytes, bodiless: bool) -> None:
        """Send a request, and wait for the reply's head. A reply to HEAD is `bodiless`."""
        if self.transport.is_closing():
            raise failed()
        self.status = self.silent_ticks = self._buffered = 0
        self.ended = self.reusable = False
        self._bodiless = bodiless
        self.transport.writelines((head, body) if body else (head,))
        while not self.status:
            await self._wait_for_data()
            self._waiter = None

    def take(self) -> bytes:
        """Remove and return the part of the body that has arrived."""
        body = b"" if self._bodiless else b"".join(self._parts)
        self._parts.clear()
        self._buffered = 0
        return body

    async def chunks(self, shortcut: Callable[[bytes], bool] | None = None) -> AsyncIterator[bytes]:
        """Yield the body in parts.

        A part that arrives while the caller waits is first offered to `shortcut`, in the read callback. If
        that returns True, the part has been handled and is not yielded.
        """
        raised: list[Exception] = []

        def outlet(body: bytes) -> bool:
            try:
                if shortcut and shortcut(body):
                    return False
            except Exception as error:  # raised later: in the read callback it would close the connection
                raised.append(error)
            self._parts.append(body)
            self._buffered = len(body)
            return True

        while self._parts or not self.ended:
            if not self._parts:
                await self.push(outlet)
            if raised:
                raise raised.pop()
            body = self.take()
            for start in range(0, len(body), _TURN_BYTES):
                if start:
                    await asyncio.sleep(0)
                yield body[start : start + _TURN_BYTES]

    async def push(self, outlet: Callable[[bytes], bool]) -> None:
        """Pass each part of the body to `outlet` until it returns True. The last part is left for `take`."""
        if self.ended or (self._parts and outlet(self.take())):
            return
        self._outlet = outlet
        try:
            await self._wait_for_data()
            self._waiter = None
        finally:
            self._outlet = None

    def _wait_for_data(self) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        self.resume()
        self._waiter = self._loop.create_future()
        return self._waiter

    def resume(self) -> None:
        if self._paused and not self.transport.is_closing():
            self._paused = False
            self.transport.resume_reading()

    def _wake(self) -> None:
        waiter, self._outlet = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    @property
    def awaited(self) -> bool:
        """Whether a request is waiting for the server, or was when cancelled. False after an upgrade."""
        return self._waiter is not None and self.status != 101

    def fail(self, error: UpstreamError) -> None:
        """Close the connection. What has arrived is still handed on, and a complete reply does not fail."""
        self.reusable = False
        if not self.ended:
            self._error = self._error or error
        self.transport.abort()
        self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.silent_ticks = 0
        try:
            self._feed(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._feed = self._parts.append
            self._feed(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self.fail(failed())
            return
        parts, outlet = self._parts, self._outlet
        if outlet is not None and parts and not self.ended:
            body = parts.pop() if len(parts) == 1 else self.take()
            self._buffered = 0
            if not outlet(body):
                return
        else:
            self._buffered += len(data)
            if not parts and self._buffered > _MAX_HEAD_BYTES:
                self.fail(failed())
                return
        if self._buffered > _READ_AHEAD_BYTES and parts and not self._paused:
            self._paused = True
            self.transport.pause_reading()
        if self.status:
            self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        framed = any(name.lower() in (b"content-length", b"transfer-encoding") for name, _ in self.fields)
        if self.status and error is None and self._error is None and not framed:
            self.ended = True
        self.fail(failed())
        self._on_lost(self)
        del self._parser, self._feed  # they refer back to this object, in a cycle

    def pause_writing(self) -> None:
        if self.sender and not self.sender.is_closing():
            self.sender.pause_reading()

    def resume_writing(self) -> None:
        if self.sender and not self.sender.is_closing():
            self.sender.resume_reading()

    def on_message_begin(self) -> None:
        if self.ended:
            raise ValueError("a reply that nobody asked for")
        self.reason, self.fields = b"", []

    def on_status(self, reason: bytes) -> None:
        self.reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # not a trailer
            self.fields.append((name, value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200 or (status == 101 and self._parser.should_upgrade()):
            self.status = status
            self.ended = self._bodiless

    def on_message_complete(self) -> None:
        if self.status >= 200:
            self.ended, self.idle_since = True, time.monotonic()
            self.reusable = self._parser.should_keep_alive()
