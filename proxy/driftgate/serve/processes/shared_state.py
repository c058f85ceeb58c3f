"""Shared memory from which a restarted child gets the latest `RelayState`, and any pending policy reload."""

import mmap
import pickle
from collections.abc import Iterator
from contextlib import contextmanager

from driftgate.serve.ipc.messages import RelayState

_SLOT_BYTES = 16 << 20
"""Only the pages that are written take memory."""
_ASKED, _DONE = 0, 1


class SharedState:
    """Two slots are written in turn. The first byte names the complete one, even if the writer was killed."""

    def __init__(self) -> None:
        self._shared = memoryview(mmap.mmap(-1, 1 + 2 * _SLOT_BYTES))
        self._reloads = memoryview(mmap.mmap(-1, 16)).cast("Q")
        """Counts of policy reloads: those asked for, written by the supervisor, and done, by the auditor."""

    def request_reload(self) -> None:
        self._reloads[_ASKED] += 1

    @property
    def reload_pending(self) -> bool:
        return self._reloads[_ASKED] > self._reloads[_DONE]

    @contextmanager
    def reloading(self) -> Iterator[None]:
        """Mark the reloads as done on leaving, even after an error, which a retry would only repeat.

        They stay pending only if the auditor is killed.
        """
        asked = self._reloads[_ASKED]
        try:
            yield
        finally:
            self._reloads[_DONE] = asked

    def save(self, state: RelayState) -> None:
        data, spare = pickle.dumps(state), 2 if self._shared[0] == 1 else 1
        fits = len(data) <= _SLOT_BYTES
        if fits:
            self._slot(spare)[: len(data)] = data
        self._shared[0] = spare if fits else 0

    def load(self) -> RelayState | None:
        whole = self._shared[0]
        return pickle.loads(self._slot(whole)) if whole else None

    def _slot(self, number: int) -> memoryview:
        return self._shared[1 + (number - 1) * _SLOT_BYTES :][:_SLOT_BYTES]
