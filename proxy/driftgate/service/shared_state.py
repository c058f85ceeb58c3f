"""How things last stood, and what is still to do, kept where a child that replaces another finds it."""

import mmap
import pickle
from collections.abc import Iterator
from contextlib import contextmanager

from driftgate.link.messages import RelayState

_SLOT_BYTES = 16 << 20
"""Only the pages that are written take memory."""
_ASKED, _DONE = 0, 1


class SharedState:
    """Shared by every child. Its first byte names the slot that is whole, even if the writer was killed."""

    def __init__(self) -> None:
        self._shared = memoryview(mmap.mmap(-1, 1 + 2 * _SLOT_BYTES))
        self._reloads = memoryview(mmap.mmap(-1, 16)).cast("Q")
        """The supervisor alone writes one count, and the auditor the other."""

    def owe_reload(self) -> None:
        self._reloads[_ASKED] += 1

    @property
    def reload_owed(self) -> bool:
        return self._reloads[_ASKED] > self._reloads[_DONE]

    @contextmanager
    def reloading(self) -> Iterator[None]:
        """Only being killed leaves it owed, since one that raises would do so in every later auditor."""
        asked = self._reloads[_ASKED]
        try:
            yield
        finally:
            self._reloads[_DONE] = asked

    def keep(self, state: RelayState) -> None:
        data, spare = pickle.dumps(state), 2 if self._shared[0] == 1 else 1
        fits = len(data) <= _SLOT_BYTES
        if fits:
            self._slot(spare)[: len(data)] = data
        self._shared[0] = spare if fits else 0

    def recall(self) -> RelayState | None:
        whole = self._shared[0]
        return pickle.loads(self._slot(whole)) if whole else None

    def _slot(self, number: int) -> memoryview:
        return self._shared[1 + (number - 1) * _SLOT_BYTES :][:_SLOT_BYTES]
