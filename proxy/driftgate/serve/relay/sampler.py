"""Chooses the requests to audit."""

import os

from driftgate.core.evidence import CONTROL, LARGE_REQUEST_BYTES, SAMPLED_PER_CONTROL
from driftgate.serve.http.request import Request
from driftgate.settings import ServeSettings

_MAX_CONTROLS_OWED = 100
"""At a sample rate of 1 no request is left to be a control. This limits the burst when the rate drops."""


class RequestSampler:
    """Draws from the system's randomness, so no client can predict a draw or lower its chance."""

    def __init__(self, settings: ServeSettings) -> None:
        self.settings = settings
        self._draws: list[int] = []
        self._sampled = 0
        """Sampled requests that no control request has been drawn for yet."""

    def draw(self, request: Request, body: bytes, readable: bool) -> tuple[str, ...]:
        """The names of the sample rates that chose the request, or `CONTROL`, or none if it is not sampled.

        The `base` rate gives a fair sample of all traffic. Only a `readable` request, which is on an API that
        driftgate knows, can be a control.
        """
        drawn = self._by_rate(request, body)
        if not readable or self.settings.evidence == "text":  # then no request is edited anyway
            return drawn
        if drawn:
            self._sampled = min(self._sampled + 1, _MAX_CONTROLS_OWED * SAMPLED_PER_CONTROL)
        elif self._sampled >= SAMPLED_PER_CONTROL:
            self._sampled -= SAMPLED_PER_CONTROL
            return (CONTROL,)
        return drawn

    def _by_rate(self, request: Request, body: bytes) -> tuple[str, ...]:
        if not self._draws:
            self._draws = memoryview(os.urandom(4096)).cast("I").tolist()
        settings, draw = self.settings, self._draws.pop() / 2**32
        if draw < settings.sample_rate:
            return ("base",)
        if draw >= max(settings.large_sample_rate, settings.tools_sample_rate):
            return ()
        plain = request.decoded(body)
        large = draw < settings.large_sample_rate and len(plain) >= LARGE_REQUEST_BYTES
        tools = draw < settings.tools_sample_rate and b'"tools"' in plain
        return ("large",) * large + ("tools",) * tools
