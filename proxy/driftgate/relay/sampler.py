"""Choosing the requests to audit."""

import os

from driftgate.evidence import LARGE_REQUEST_BYTES
from driftgate.settings import ServeSettings


class Sampler:
    """One draw from the system's randomness for each request.

    No client can predict it, or lower its chance.
    """

    def __init__(self, settings: ServeSettings) -> None:
        self._settings = settings
        self._draws: list[int] = []

    def draw(self, body: bytes) -> tuple[str, ...]:
        """The rates that chose the request, if any.

        Those that `base` chose are a fair sample of all traffic.
        """
        if not self._draws:
            self._draws = memoryview(os.urandom(4096)).cast("I").tolist()
        settings, draw = self._settings, self._draws.pop() / 2**32
        if draw < settings.sample_rate:
            return ("base",)
        large = draw < settings.large_sample_rate and len(body) >= LARGE_REQUEST_BYTES
        tools = draw < settings.tools_sample_rate and b'"tools"' in body
        return ("large",) * large + ("tools",) * tools
