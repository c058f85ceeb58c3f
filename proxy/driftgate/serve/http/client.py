"""The clients' connections. Each has one task, which answers its requests in order.

aiohttp's server is not used on this port, because it would be over a third of the cost of a request.
"""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from typing import cast

from driftgate.serve.http.request import Request, RequestParser

IDLE_SECONDS = 3600
"""Longer than load balancers keep an idle connection, so that they close it first."""
_LINGER_SECONDS = 10
_READ_AHEAD_BYTES = 64 << 10
"""Reading pauses once a client has sent this much beyond the request that is being answered."""

Handler = Callable[["ClientConnection", Request], Awaitable[bool]]
"""Answers a request, and returns whether to keep the connection. It is cancelled if the client leaves."""


class Clients:
    """All connections to one listening socket."""

    def __init__(self, handle: Handler, max_body: int) -> None:
        self.handle = handle
        self.max_body = max_body
        self.open: dict[asyncio.Task[None], ClientConnection] = {}
        self._loop = asyncio.get_running_loop()
        self._close_idle()

    async def accept(self, listening: socket.socket, backlog: int) -> asyncio.Server:
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # its connections inherit this
        return await self._loop.create_server(lambda: ClientConnection(self), sock=listening, backlog=backlog)

    async def close(self) -> None:
        """Cut every connection, and wait for its handler to end."""
        self._timer.cancel()
        while self.open:
            for connection in self.open.values():
                connection.transport.abort()
            await asyncio.wait(self.open)

    def _close_idle(self) -> None:
        stale = time.monotonic() - IDLE_SECONDS
        for connection in self.open.values():
            if connection.idle_since is not None and connection.idle_since < stale:
                connection.transport.abort()
        self._timer = self._loop.call_later(IDLE_SECONDS / 60, self._close_idle)


class ClientConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, clients: Clients) -> None:
        self.writing_paused = False
        """Whether the kernel has yet to take some of what was written."""
        self.idle_since: float | None = None
        """None while a request is being answered."""
        self._clients = clients
        self._loop = asyncio.get_running_loop()
        self._parser = RequestParser(clients.max_body)
        self._tunnel: asyncio.Transport | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._read_ahead = 0

    def changed(self) -> asyncio.Future[None]:
        """A future that is done once more bytes arrive from the client, or writing is no longer paused."""
        self._waiter = self._loop.create_future()
        return self._waiter

    def tunnel_to(self, server: asyncio.Transport) -> None:
        """From now on, whatever the client sends goes to `server` unread."""
        self._tunnel = server
        self._resume_reading()
        self.data_received(bytes(self._parser.unread))

    async def _serve(self) -> None:
        requests, handle = self._parser.requests, self._clients.handle
        try:
            while not self.transport.is_closing():
                self.idle_since = time.monotonic()
                while not requests:
                    await self.changed()
                self.idle_since = None
                if not await handle(self, requests[0]):
                    break
                requests.popleft()
                if self._read_ahead and len(requests) <= 1:
                    self._resume_reading()
                if requests:  # a long pipeline must not keep the other clients waiting
                    await asyncio.sleep(0)
            if not (self.transport.is_closing() or requests[0].ended):
                await self._linger()
        finally:
            self.transport.close()

    async def _linger(self) -> None:
        """Discard input for a while before closing.

        Closing while the client still sends would reset the connection, and the client could lose its answer.
        """
        self._parser.stop()
        self._parser.requests.clear()
        self._resume_reading()
        self.transport.write_eof()
        await asyncio.sleep(_LINGER_SECONDS)

    def _resume_reading(self) -> None:
        if self._read_ahead > _READ_AHEAD_BYTES and not self.transport.is_closing():
            self.transport.resume_reading()
        self._read_ahead = 0

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(0)  # so that writing is paused until the kernel has every byte
        self._task = self._loop.create_task(self._serve())
        self._clients.open[self._task] = self
        self._task.add_done_callback(self._clients.open.pop)

    def data_received(self, data: bytes) -> None:
        if self._tunnel is not None:
            if not self._tunnel.is_closing():
                self._tunnel.write(data)
            return
        parser = self._parser
        parser.feed(data)
        if len(parser.requests) > 1 or parser.unread:
            self._read_ahead += len(data)
            if self._read_ahead > _READ_AHEAD_BYTES:
                self.transport.pause_reading()
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        self._parser.stop()
        self._task.cancel()
        # Break the reference cycle, which would keep an unfinished upload in memory until the next GC.
        del self._task

    def pause_writing(self) -> None:
        self.writing_paused = True

    def resume_writing(self) -> None:
        self.writing_paused = False
        self._wake()
