"""Messages over one end of a socket pair. Both ends are driftgate's own, so they are pickled."""

import asyncio
import pickle
import socket
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate, pairwise
from typing import Generic, Self, TypeVar

Sent = TypeVar("Sent")
Received = TypeVar("Received")

_LENGTH_BYTES = 4
_READ_BYTES = 1 << 20
_TOGETHER_BYTES = 16 << 10
"""Small messages share a write, since each write wakes the other process."""


class _Reader(asyncio.StreamReader):
    def set_exception(self, error: object) -> None:
        """Treat an error as the end of the stream, so that the messages already received are still read.

        A peer that exits with messages unread causes a connection reset.
        """
        self.feed_eof()


class Channel(Generic[Sent, Received]):
    """Writes go to a duplicate of the socket, because a transport stops reading as soon as a write fails."""

    def __init__(self, reader: _Reader, incoming: asyncio.Transport, outgoing: socket.socket) -> None:
        self.unsent = 0
        """Bytes of messages and blobs that wait for the other side."""
        self._reader, self._incoming, self._outgoing = reader, incoming, outgoing
        self._waiting: deque[tuple[list[bytes], int]] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._writable = True

    @classmethod
    async def on(cls, end: socket.socket) -> Self:
        reader = _Reader(_READ_BYTES)
        with ExitStack() as undo:
            outgoing = undo.enter_context(undo.enter_context(end).dup())
            outgoing.setblocking(False)
            incoming, _ = await asyncio.get_running_loop().create_unix_connection(
                lambda: asyncio.StreamReaderProtocol(reader), sock=end
            )
            undo.pop_all()
        return cls(reader, incoming, outgoing)

    def send(self, message: Sent, blobs: Sequence[bytes] = ()) -> None:
        """Queue a message without waiting. Large blobs are not copied, and other tasks run between writes."""
        if not self._writable:
            return
        sizes = list(map(len, blobs))
        data = pickle.dumps((message, sizes))
        size = len(data) + sum(sizes)
        self._waiting.append(([len(data).to_bytes(_LENGTH_BYTES) + data, *blobs], size))
        self.unsent += size
        self._sender = self._sender or asyncio.create_task(self._send_waiting())

    async def _send_waiting(self) -> None:
        write = asyncio.get_running_loop().sock_sendall
        try:
            while self._waiting:
                parts, size = self._waiting.popleft()
                while self._waiting and size + self._waiting[0][1] <= _TOGETHER_BYTES:
                    more, more_size = self._waiting.popleft()
                    parts, size = parts + more, size + more_size
                for part in parts if size > _READ_BYTES else [b"".join(parts)]:
                    await write(self._outgoing, part)
                self.unsent -= size
                if self._waiting:
                    await asyncio.sleep(0)
        except OSError:  # the other side has gone, which `messages` reports
            self._writable = False
            self._waiting.clear()
            with suppress(OSError):
                self._outgoing.shutdown(socket.SHUT_WR)
        self._sender = None

    async def messages(self) -> AsyncIterator[tuple[Received, list[bytes]]]:
        """Yield each message with its blobs, until the other side closes or dies."""
        read = self._reader.readexactly
        with suppress(asyncio.IncompleteReadError):
            while True:
                message, sizes = pickle.loads(await read(int.from_bytes(await read(_LENGTH_BYTES))))
                yield message, await self._blobs(sizes)

    async def _blobs(self, sizes: list[int]) -> list[bytes]:
        """Read small blobs together, and large ones one by one, since splitting them would copy them."""
        read = self._reader.readexactly
        if sum(sizes) > _READ_BYTES:
            return [await read(size) for size in sizes]
        joined = await read(sum(sizes))
        return [joined[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]

    async def close(self, seconds: float = 0) -> None:
        """Give the unsent messages `seconds` to go out, then close."""
        self._writable = False
        try:
            if self._sender:
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._sender
        finally:
            self._sender = None
            self._incoming.abort()
            self._outgoing.close()
