"""The breaker: in block mode, a failed candidate gets no more generation requests."""

import re
from contextlib import suppress

import structlog
from aiohttp import web

from driftgate.audit import Auditor
from driftgate.evidence import Unauditable
from driftgate.relay.downstream import deliver, refusal
from driftgate.relay.upstream import Upstream
from driftgate.relay.websocket import is_websocket
from driftgate.settings import ServeSettings
from driftgate.wire.jsontext import dump, parse_object
from driftgate.wire.request import GenerationRequest

_GENERATION = re.compile(
    r"/(completions?(/batch)?|responses|messages|generate|infill|invocations|realtime|chat)/*$"
)
"""Every route of either engine that makes the model write, audited or not."""

log = structlog.get_logger()


class Breaker:
    def __init__(self, settings: ServeSettings, auditor: Auditor) -> None:
        self._auditor = auditor
        self._reference = Upstream(settings.reference, settings)
        self.use(settings)

    def use(self, settings: ServeSettings) -> None:
        self._action = settings.on_fail if settings.mode == "block" else "continue"
        self.fallback = self._reference if self._action == "reference" else None
        if self.fallback:  # it may come to serve clients
            self._auditor.scorer.exclusive = False

    async def close(self) -> None:
        await self._reference.session.close()

    @property
    def state(self) -> dict[str, object]:
        return {"tripped": self._tripped, "on_fail": self._action}

    @property
    def _tripped(self) -> bool:
        return self._action != "continue" and self._auditor.recorder.run.tripped

    def diverts(self, request: web.BaseRequest) -> bool:
        if not self._tripped:
            return False
        return (request.method == "POST" or is_websocket(request)) and bool(_GENERATION.search(request.path))

    async def serve(self, request: web.BaseRequest, body: bytes) -> web.StreamResponse:
        """The request goes with the client's own credentials, and never with the audit's key."""
        if self.fallback is None:
            return tripped()
        async with self.fallback.send(request, self._renamed(body)) as answer:
            answer.headers["X-Driftgate-Served-By"] = "reference"
            return await deliver(request, answer)

    async def reset(self) -> bool:
        """A failed run stays failed, so a reset begins a new one. Says whether there was one to leave."""
        recorder = self._auditor.recorder
        if not (recorder.run.tripped or recorder.run.tally.fail.failed):
            return False
        log.warning("breaker reset")
        await recorder.start_afresh()
        return True

    def _renamed(self, body: bytes) -> bytes:
        """The body, asking for the model by the name that it has on the reference."""
        auditor, fields = self._auditor, parse_object(body)
        candidate, reference = auditor.candidate.engine, auditor.reference.engine
        asked = GenerationRequest("chat", fields).model if fields else None
        if not (fields and asked):
            return body
        name = auditor.settings.model_map.get(asked, asked)
        if candidate and reference and name == asked:
            with suppress(Unauditable):
                name = (
                    auditor.scorer.model_for(
                        candidate.identity.models, reference, candidate.served_model(asked)
                    )
                    or asked
                )
        return body if name == asked else dump(fields | {"model": name})


def tripped() -> web.Response:
    message = (
        "The model server failed its audits, and is out of service until an operator resets the breaker."
    )
    return refusal(503, "breaker_tripped", message)
