"""How things last stood, kept where a child that replaces another finds it."""

import mmap
import pickle

from driftgate.link.messages import Standing

_SLOT_BYTES = 16 << 20
"""Only the pages that are written take memory."""


class Memory:
    """Shared by every child. Its first byte names the slot that is whole, even if the writer was killed."""

    def __init__(self) -> None:
        self._shared = memoryview(mmap.mmap(-1, 1 + 2 * _SLOT_BYTES))

    def keep(self, standing: Standing) -> None:
        data, spare = pickle.dumps(standing), 2 if self._shared[0] == 1 else 1
        fits = len(data) <= _SLOT_BYTES
        if fits:
            self._slot(spare)[: len(data)] = data
        self._shared[0] = spare if fits else 0

    def recall(self) -> Standing | None:
        whole = self._shared[0]
        return pickle.loads(self._slot(whole)) if whole else None

    def _slot(self, number: int) -> memoryview:
        return self._shared[1 + (number - 1) * _SLOT_BYTES :][:_SLOT_BYTES]
