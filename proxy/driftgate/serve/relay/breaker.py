"""While the breaker is tripped, refuses generation requests or relays them to the reference."""

import gzip
from contextlib import suppress

from driftgate.audit.calls.session import model_there
from driftgate.core.apis import GENERATION_PATH
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Unauditable
from driftgate.core.wire.jsontext import dump, parse_object
from driftgate.engines.http.headers import Fields
from driftgate.engines.http.upstream import Answer
from driftgate.serve.http.exchange import Exchange, refusal
from driftgate.serve.http.request import Request
from driftgate.serve.http.websocket import open_tunnel
from driftgate.serve.ipc import AuditClient

_CHOOSE_AN_ADAPTER = ("lora_path", "lora")


def generates(request: Request) -> bool:
    return (request.method == b"POST" or request.is_websocket) and bool(GENERATION_PATH.search(request.path))


class Breaker:
    def __init__(self, audits: AuditClient) -> None:
        self._audits = audits
        self.reference = audits.state.settings.upstream(audits.state.settings.reference_at)

    def stops(self, body: bytes) -> bool:
        """Whether the tripped breaker keeps this request from the candidate.

        If only some models are stopped, a request passes only if it names another model that the candidate
        lists, and picks no adapter.
        """
        state, candidate = self._audits.state, self._audits.candidate
        if state.tripped or candidate is None or (fields := parse_object(body)) is None:
            return True
        if not (asked := GenerationRequest("chat", fields).model) or any(map(fields.get, _CHOOSE_AN_ADAPTER)):
            return True
        model = candidate.served_model(asked)
        return model in state.stopped_models or model not in candidate.identity.models

    async def serve(self, exchange: Exchange, body: bytes | None) -> Answer:
        """Refuse the request, or relay it to the reference. `body` is None for a WebSocket.

        The reference gets the client's credentials, never the key that audits use.
        """
        if self._audits.state.settings.on_fail != "reference":
            why = "The model server failed its audits, and is out of service until the breaker is reset."
            return refusal(503, "breaker_tripped", why)
        return await self.from_reference(exchange, body)

    async def from_reference(
        self, exchange: Exchange, body: bytes | None, replaced: Fields | None = None
    ) -> Answer:
        if body is None:
            answer = await open_tunnel(exchange, self.reference)
        else:
            answer = await exchange.send(self.reference, self._renamed(exchange.request, body), replaced)
        answer.set(b"X-Driftgate-Served-By", b"reference")
        return answer

    def _renamed(self, request: Request, body: bytes) -> bytes:
        """The body, asking for the model by the name that it has on the reference."""
        state, candidate = self._audits.state, self._audits.candidate
        fields = parse_object(plain := request.decoded(body))
        asked = GenerationRequest("chat", fields).model if fields else None
        if not (fields and asked):
            return body
        mapped = state.settings.model_map
        name = mapped.get(asked, asked)
        if candidate and state.reference and name == asked:
            served, listed = candidate.identity.models, state.reference.models
            with suppress(Unauditable):
                name = model_there(candidate.served_model(asked), served, listed, mapped) or asked
        if name == asked:
            return body
        renamed = dump(fields | {"model": name})
        return renamed if plain is body else gzip.compress(renamed, compresslevel=1)
