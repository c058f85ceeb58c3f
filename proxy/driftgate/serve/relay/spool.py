"""Buffers the bytes that must wait in the relay, such as a reply that cannot be edited until it is whole.

The client needs them, so none is dropped. Nor can reading pause until memory is free: one stalled client or
server would keep its memory, and so hold up every other reply. What does not fit in memory goes to a file.
"""

import asyncio
import tempfile
import threading
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import IO

import structlog

from driftgate.audit.collecting.collector import PART_OVERHEAD_BYTES
from driftgate.core.wire.jsontext import LARGE_BYTES
from driftgate.serve.ipc.editor import joined

log = structlog.get_logger()


@dataclass(slots=True)
class SpoolMemory:
    """The memory that a relay's spools share. Each may keep `LARGE_BYTES` even when this is used up."""

    size: int
    used: int = 0


class Spool:
    """Fill it with `add`, empty it with `take` or `pieces`, and always `clear` it in the end."""

    __slots__ = ("_file", "_memory", "_parts", "_used", "size")

    def __init__(self, memory: SpoolMemory) -> None:
        self.size = 0
        self._memory = memory
        self._file: _File | None = None
        self._parts: deque[bytes] = deque()
        """The bytes that follow those in the file."""
        self._used = 0

    async def add(self, data: bytes) -> None:
        self._parts.append(data)
        self.size += len(data)
        self._use(len(data) + PART_OVERHEAD_BYTES)
        if self._used > LARGE_BYTES and self._memory.used > self._memory.size:
            await self._move_to_file()

    async def take(self) -> bytes:
        """Remove and return all of the bytes at once."""
        stored = []
        if file := self._file:
            await self._move_to_file()  # so that nothing is left to join, which would make a copy
            stored.append(await asyncio.to_thread(file.read, 0, file.size))
        stored += self._parts
        self.clear()
        return await joined(stored)

    async def pieces(self, then: AsyncIterator[bytes] | None = None) -> AsyncIterator[bytes]:
        """Remove and yield the bytes a little at a time, followed by the chunks of `then`."""
        if file := self._file:
            for start in range(0, file.size, LARGE_BYTES):
                yield await asyncio.to_thread(file.read, start, LARGE_BYTES)
        while self._parts:
            part = self._parts.popleft()
            for start in range(0, len(part), LARGE_BYTES):
                yield part[start : start + LARGE_BYTES]
            self._use(-len(part) - PART_OVERHEAD_BYTES)
        self.clear()
        if then is not None:
            async for chunk in then:
                yield chunk

    def clear(self) -> None:
        if self._file:
            asyncio.get_running_loop().run_in_executor(None, self._file.close)
        self._file, self.size = None, 0
        self._parts.clear()
        self._use(-self._used)

    async def _move_to_file(self) -> None:
        file = self._file = self._file or _File()
        if not file.failed and await asyncio.to_thread(file.append, list(self._parts)):
            self._parts.clear()
            self._use(-self._used)

    def _use(self, size: int) -> None:
        self._used += size
        self._memory.used += size


class _File:
    """A temporary file with no name. Its methods block, and `close` may come while another is running."""

    def __init__(self) -> None:
        self.size = 0
        self.failed = False
        self._opened: IO[bytes] | None = None
        self._lock = threading.Lock()

    def append(self, parts: list[bytes]) -> bool:
        """False if the write failed. The parts that were appended earlier can still be read."""
        with self._lock:
            try:
                self._opened = self._opened or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                for part in parts:
                    unwritten = memoryview(part)
                    while unwritten:
                        unwritten = unwritten[self._opened.write(unwritten) :]
            except OSError as error:
                self.failed = True
                log.warning(
                    "reply kept in memory", detail=f"No temporary file can be written: {error.strerror}"
                )
                return False
            self.size += sum(map(len, parts))
            return True

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            if self._opened is None:
                return b""
            self._opened.seek(start)
            return self._opened.read(min(size, self.size - start))

    def close(self) -> None:
        with self._lock:
            if self._opened:
                self._opened.close()
