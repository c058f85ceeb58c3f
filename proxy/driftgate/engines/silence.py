"""How long a server has left calls unanswered. One whose model is frozen may still say what it is."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_NOTABLE_SECONDS = 20


class Silence:
    def __init__(self, timeout: float) -> None:
        self._notable = min(timeout, _NOTABLE_SECONDS)
        self._starts: dict[object, float] = {}
        """Of the calls that are under way."""
        self._timed_out: float | None = None
        """The start of the first call that timed out since the model last answered."""
        self._answered = 0.0

    @contextmanager
    def awaiting(self, runs_model: bool) -> Iterator[None]:
        self._starts[call := object()] = start = time.monotonic()
        try:
            yield
        except TimeoutError:
            self._timed_out = self._timed_out or start
            raise
        else:
            if runs_model:
                self._answered, self._timed_out = time.monotonic(), None
        finally:
            del self._starts[call]

    @property
    def seconds(self) -> float:
        """0 unless that is long enough to tell an operator."""
        now = time.monotonic()
        silent = now - max(self._answered, min([self._timed_out or now, *self._starts.values()]))
        return silent if silent >= self._notable else 0
