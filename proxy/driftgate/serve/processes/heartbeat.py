"""Lets the supervisor notice that a child's event loop is hung."""

import asyncio
import mmap
import time
from collections.abc import Awaitable

HUNG_SECONDS = 60
"""Well above the longest step of a huge audit, on a busy machine and at the auditor's priority."""


class Heartbeat:
    """A shared count, which the supervisor raises each second and the child clears.

    It counts the supervisor's checks rather than time, so pausing the machine makes no child seem hung.
    """

    def __init__(self) -> None:
        self._missed = mmap.mmap(-1, 1)
        self._checked_at = time.monotonic()

    def clear(self) -> None:
        self._missed[0] = 0

    async def beat_during(self, work: Awaitable[None]) -> None:
        """Beat only until `work` ends, so that a child whose exit waits for a stuck thread is killed too."""
        self._beat()
        try:
            await work
        finally:
            self._next.cancel()

    def _beat(self) -> None:
        self.clear()
        self._next = asyncio.get_running_loop().call_later(1, self._beat)

    def has_stopped(self) -> bool:
        if (now := time.monotonic()) >= self._checked_at + 1:
            self._checked_at = now
            self._missed[0] = min(self._missed[0] + 1, HUNG_SECONDS)
        return self._missed[0] == HUNG_SECONDS
