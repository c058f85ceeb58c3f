"""Messages over one end of a socket pair. Both ends are driftgate's own, so they are pickled."""

import asyncio
import pickle
import socket
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, Self

_LENGTH_BYTES = 4
_BLOBS_AT_ONCE = 256
_READ_BYTES = 1 << 20


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.unsent = 0
        """Bytes of messages and blobs that wait for the other side."""
        self._reader, self._writer = reader, writer
        self._waiting: deque[tuple[bytes, Sequence[bytes], int]] = deque()
        self._sender: asyncio.Task[None] | None = None

    @classmethod
    async def on(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end, limit=_READ_BYTES))

    def send(self, message: object, blobs: Sequence[bytes] = ()) -> None:
        """It never waits. Blobs are not copied, and other tasks get their turns while many go out."""
        sizes = list(map(len, blobs))
        data = pickle.dumps((message, sizes))
        self._waiting.append(
            (len(data).to_bytes(_LENGTH_BYTES) + data, blobs, size := len(data) + sum(sizes))
        )
        self.unsent += size
        self._sender = self._sender or asyncio.create_task(self._send_waiting())

    async def _send_waiting(self) -> None:
        with suppress(ConnectionError, RuntimeError):  # the other side has gone, which `messages` reports
            while self._waiting:
                data, blobs, size = self._waiting.popleft()
                for start in range(0, len(blobs) or 1, _BLOBS_AT_ONCE):
                    self._writer.writelines(
                        [data] * (not start) + list(blobs[start : start + _BLOBS_AT_ONCE])
                    )
                    await self._writer.drain()
                self.unsent -= size
        self._sender = None

    async def messages(self) -> AsyncIterator[tuple[Any, list[bytes]]]:
        """Each with its blobs, until the other side closes or dies."""
        read = self._reader.readexactly
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                message, sizes = pickle.loads(await read(int.from_bytes(await read(_LENGTH_BYTES))))
                joined = await read(sum(sizes))
                blobs = [joined[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]
                del joined
                yield message, blobs

    async def close(self, seconds: float = 0) -> None:
        """What is waiting gets `seconds` to go out."""
        with suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(seconds):
                while self._sender:
                    await self._sender
                self._writer.close()
                await self._writer.wait_closed()
        self._writer.transport.abort()
