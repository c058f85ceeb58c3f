"""A fact about a server that costs calls to find out, and so is asked for once."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from driftgate.core.evidence import AuditError

T = TypeVar("T")

LONGEST_WAIT_SECONDS = 60


class Learned(Generic[T]):
    """Caches the answer. A failure is retried at once the first time, then after longer waits."""

    def __init__(self) -> None:
        self._answer: tuple[T] | None = None
        self._failure: AuditError | None = None
        self._wait = 0
        self._retry_at = 0.0
        self._asking = asyncio.Lock()

    async def get(self, ask: Callable[[], Awaitable[T]]) -> T:
        """Raises the last failure until it is time to try again."""
        async with self._asking:
            if self._answer is None:
                if self._failure and time.monotonic() < self._retry_at:
                    raise AuditError(self._failure.reason, self._failure.detail)
                try:
                    self._answer = (await ask(),)
                except AuditError as failure:
                    self._failure, self._retry_at = failure, time.monotonic() + self._wait
                    self._wait = min(2 * self._wait + 2, LONGEST_WAIT_SECONDS)
                    raise
            return self._answer[0]
