"""How long a server has left calls unanswered.

Only an answer from the model resets the time, since a server whose model hangs may still answer other routes.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_NOTABLE_SECONDS = 20


class Silence:
    def __init__(self, timeout: float) -> None:
        self._notable = min(timeout, _NOTABLE_SECONDS)
        self._starts: dict[object, float] = {}
        """The start time of each call in progress."""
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
        """How long the server has been silent, or 0 if that is too short to report to an operator."""
        now = time.monotonic()
        silent = now - max(self._answered, min([self._timed_out or now, *self._starts.values()]))
        return silent if silent >= self._notable else 0
