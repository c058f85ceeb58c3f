"""Emulates cache salts, which llama.cpp lacks, with its slots, each of which caches one prompt.

driftgate remembers the salt and the prompt that it last sent to each slot, and lets a call read a slot's
cache only under that salt. A series of calls keeps its slot, or two audits would evict each other's prefix.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from driftgate.engines.call_size import SHORT_TOKENS

_REMEMBERED_SALTS = 1024
_KEPT_SECONDS = 600
"""For this long after a long conversation's last audit, other calls would rather wait than take its slot."""


@dataclass(slots=True)
class _Slot:
    number: int
    salt: str | None = None
    prompt: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    busy: bool = False
    used_at: float = 0

    def saving(self, salt: str | None, prompt: NDArray[np.int32]) -> int:
        """The tokens that `prompt` would reuse here, less those that it would evict."""
        if salt is None or salt != self.salt:
            return 0
        length = min(len(prompt), len(self.prompt))
        differing = np.flatnonzero(prompt[:length] != self.prompt[:length])
        shared = int(differing[0]) if len(differing) else length
        return shared - (len(self.prompt) - shared)

    @property
    def worth_keeping(self) -> bool:
        recent = self.busy or time.monotonic() - self.used_at < _KEPT_SECONDS
        return self.salt is not None and len(self.prompt) > SHORT_TOKENS and recent


class Slots:
    def __init__(self, count: int) -> None:
        self._slots = [_Slot(number) for number in range(count)]
        self._freed = asyncio.Event()
        self._salts: deque[str] = deque(maxlen=_REMEMBERED_SALTS)

    def was_used(self, salt: str) -> bool:
        """Note `salt`, and say if it was seen before. No more can be known if the server picks the slots."""
        if not (known := salt in self._salts):
            self._salts.append(salt)
        return known

    @asynccontextmanager
    async def taken(self, salt: str | None, prompt: list[int]) -> AsyncIterator[tuple[int, bool]]:
        """Hold the best slot for `prompt`. Yields its number, and whether its cache may be read."""
        tokens = np.array(prompt, np.int32)
        while (slot := self._best(salt, tokens)).busy:
            self._freed.clear()
            await self._freed.wait()
        readable = salt is not None and salt == slot.salt
        slot.salt, slot.prompt, slot.busy = salt, tokens, True
        try:
            yield slot.number, readable
        except BaseException:
            slot.salt = salt if readable else None  # the slot may still hold the previous salt's prompt
            raise
        finally:
            slot.busy, slot.used_at = False, time.monotonic()
            self._freed.set()

    def _best(self, salt: str | None, prompt: NDArray[np.int32]) -> _Slot:
        """The slot that holds this conversation, even if it is busy. Otherwise the least valuable one."""
        nearest = max(self._slots, key=lambda slot: slot.saving(salt, prompt))
        if nearest.saving(salt, prompt) > len(prompt) // 8:
            return nearest
        return min(self._slots, key=lambda slot: (slot.worth_keeping, slot.busy, slot.used_at))
