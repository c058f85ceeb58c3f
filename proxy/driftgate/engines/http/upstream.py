"""A pool of connections to a model server. No request is ever sent twice."""

import asyncio
import math
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from aiohappyeyeballs import start_connection
from yarl import URL

from driftgate.core.wire.encoding import INFLATABLE, Inflater
from driftgate.core.wire.sse import STREAM_TYPES
from driftgate.engines.http.connection import ServerConnection, failed, silent
from driftgate.engines.http.headers import HOP_BY_HOP, Fields, end_to_end, head

_CONNECT_SECONDS = 10
_NEXT_ADDRESS_SECONDS = 0.25
"""If a name has several addresses, the next is tried too once the last has been silent for this long."""
_LONGEST_TICK_SECONDS = 0.5
_METHODS_WITH_A_BODY = (b"POST", b"PUT", b"PATCH", b"DELETE", b"TRACE")
_STREAM_TYPES = tuple(each.encode() for each in STREAM_TYPES)


@dataclass(slots=True)
class Answer:
    """A reply whose body has not been read yet."""

    status: int
    reason: bytes
    fields: Fields
    named: dict[bytes, bytes]
    """The same headers, by name in lower case."""
    body: AsyncIterator[bytes] | ServerConnection
    """The connection itself, until `chunks` is called. That lets an unread body take the fast path."""

    @property
    def streamed(self) -> bool:
        return self.named.get(b"content-type", b"").lower().startswith(_STREAM_TYPES)

    @property
    def content_type(self) -> str:
        return self.named.get(b"content-type", b"").partition(b";")[0].strip().lower().decode("latin-1")

    @property
    def in_plain_events(self) -> bool:
        """Whether the reply is a successful, uncompressed stream, which can be split into events."""
        return self.status == 200 and self.streamed and self.encoding == b"identity"

    @property
    def encoding(self) -> bytes:
        return self.named.get(b"content-encoding", b"identity").rstrip().lower()

    def chunks(self, shortcut: Callable[[bytes], bool] | None = None) -> AsyncIterator[bytes]:
        if isinstance(self.body, ServerConnection):
            self.body = self.body.chunks(shortcut)
        return self.body

    async def read(self, enough: int) -> bytes:
        """The whole body, or its start once that is longer than `enough`."""
        parts, size, body = [], 0, self.body

        def keep(part: bytes) -> bool:
            nonlocal size
            parts.append(part)
            size += len(part)
            return size > enough

        if isinstance(body, ServerConnection):
            while not body.ended and size <= enough:
                await body.push(keep)
            keep(body.take())
        else:
            async for part in body:
                if keep(part):
                    break
        return b"".join(parts)

    def decompress(self) -> None:
        """Have the body unpacked as it is read, if it is gzip or deflate."""
        if self.encoding in INFLATABLE:
            self.set(b"Content-Encoding", None)
            self.set(b"Content-Length", None)
            self.body = _inflated(self.chunks())

    def set(self, name: bytes, value: bytes | None) -> None:
        key = name.lower()
        if self.named.pop(key, None) is not None:
            self.fields = [field for field in self.fields if field[0].lower() != key]
        if value is not None:
            self.fields.append((name, value))
            self.named[key] = value


async def _inflated(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = Inflater()
    try:
        async for chunk in chunks:
            for part in inflater.feed(chunk):
                yield part
    except ValueError as error:
        raise failed() from error
    if not inflater.ended:
        raise failed()


class Upstream:
    def __init__(
        self, root: str, tls: ssl.SSLContext | None, keepalive: float, silence: float = math.inf
    ) -> None:
        """Both are in seconds: `keepalive` limits a connection's idle time, `silence` a wait for data."""
        url = URL(root)
        self.reuses_after_stream = False
        """Whether to reuse a connection after a stream. llama.cpp closes it without saying that it will."""
        self._root = root.encode() + b"/"
        self._address = url.raw_host, url.port
        self._certified_name = (url.raw_host or "").rstrip(".")
        self._host = b"Host", (url.host_port_subcomponent or "").encode()
        self._prefix = url.raw_path.rstrip("/").encode()
        self._tls = tls if url.scheme == "https" else None
        self._silence, self._keepalive = silence, keepalive
        self._tick = min(self._silence / 4, _LONGEST_TICK_SECONDS)
        self._loop = asyncio.get_running_loop()
        self._all: set[ServerConnection] = set()
        self._idle: dict[ServerConnection, None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def reuse(self) -> ServerConnection | None:
        """The connection that was used last, unless the server may be about to drop it."""
        while self._idle:
            connection, _ = self._idle.popitem()
            fresh = time.monotonic() - connection.idle_since < self._keepalive
            if fresh and connection.reusable and not connection.transport.is_closing():
                return connection
            connection.transport.close()
        return None

    async def connect(self) -> ServerConnection:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                addresses = await self._loop.getaddrinfo(*self._address, type=socket.SOCK_STREAM)
                _, connection = await self._loop.create_connection(
                    lambda: ServerConnection(self._forget),
                    sock=await start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS),
                    ssl=self._tls,
                    server_hostname=self._certified_name if self._tls else None,
                )
        except TimeoutError as error:
            raise silent() from error
        except OSError as error:
            raise failed() from error
        if not connection.transport.is_closing():
            self._all.add(connection)
        self._timer = self._timer or self._loop.call_later(self._tick, self._check_timeouts)
        return connection

    def release(self, connection: ServerConnection, streamed: bool) -> None:
        """A connection whose reply is unfinished is closed, which stops the generation."""
        connection.take()
        wanted = self._keepalive and (self.reuses_after_stream or not streamed)
        if wanted and connection.reusable and not connection.transport.get_write_buffer_size():
            connection.resume()
            self._idle[connection] = None
        elif not connection.transport.is_closing():
            connection.transport.abort()

    def request_head(self, method: bytes, target: bytes, fields: Fields, size: int) -> bytes:
        fields = [self._host, *fields]
        if size or method in _METHODS_WITH_A_BODY:
            fields.append((b"Content-Length", b"%d" % size))
        return head(b"%b %b%b HTTP/1.1" % (method, self._prefix, target), fields)

    def answer(self, connection: ServerConnection) -> Answer:
        fields = end_to_end(connection.fields, HOP_BY_HOP)
        named = {name.lower(): value for name, value in fields}
        answer = Answer(connection.status, connection.reason, fields, named, connection)
        if b"location" in named and named[b"location"].startswith(self._root):
            # The server built it from our Host header. The client may not be able to reach that address.
            answer.set(b"Location", b"/" + named[b"location"].removeprefix(self._root).lstrip(b"/"))
        return answer

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        for connection in list(self._all):
            connection.transport.abort()

    def _forget(self, connection: ServerConnection) -> None:
        self._all.discard(connection)
        self._idle.pop(connection, None)

    def _check_timeouts(self) -> None:
        """One timer serves all connections, since a timer for each event would cost more than relaying it."""
        stale = time.monotonic() - self._keepalive
        for connection in [each for each in self._idle if each.idle_since < stale]:
            del self._idle[connection]
            connection.transport.close()
        for connection in [each for each in self._all if each.awaited]:
            connection.silent_ticks += 1
            if (connection.silent_ticks - 1) * self._tick >= self._silence:
                connection.fail(silent())
        self._timer = self._loop.call_later(self._tick, self._check_timeouts) if self._all else None
