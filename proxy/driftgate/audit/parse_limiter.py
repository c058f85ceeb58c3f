"""Limits how many long replies are parsed at once, since each then takes several times its JSON's size."""

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from driftgate.core.wire.jsontext import LARGE_BYTES

PARSED_PER_BYTE = 8
"""The memory that a reply with logprobs takes during its audit, for each byte of its JSON."""


class ParseLimiter:
    def __init__(self, size: int) -> None:
        self._size = size
        self._used = 0
        self._uncollected = 0
        """Bytes released since the last `gc.collect`. After a failed audit, a reference cycle keeps the
        parsed reply in memory until then."""
        self._first_in_line = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def reserve(self, size: int) -> AsyncIterator[None]:
        """Wait in line for room to parse a reply. A reply larger than the whole limit is parsed alone."""
        if size <= LARGE_BYTES:
            yield
            return
        cost = size * PARSED_PER_BYTE
        async with self._first_in_line:
            while self._used and self._used + cost > self._size:
                self._freed.clear()
                await self._freed.wait()
            if self._uncollected > self._size:
                self._uncollected = 0
                gc.collect()
            self._used += cost
        try:
            yield
        finally:
            self._used -= cost
            self._uncollected += cost
            self._freed.set()
