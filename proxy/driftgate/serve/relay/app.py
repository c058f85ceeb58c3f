"""The traffic port. It has no routes of its own: every method and path belongs to the candidate."""

import asyncio
import math
from contextlib import suppress

import structlog

from driftgate.core.apis import API_AT
from driftgate.core.evidence import CONTROL, Reason, Traits, Unauditable
from driftgate.engines.http.connection import UpstreamError
from driftgate.engines.http.headers import MAX_HEADER_BYTES
from driftgate.engines.http.upstream import Answer
from driftgate.serve.http.client import ClientConnection, Clients
from driftgate.serve.http.exchange import Exchange, refusal
from driftgate.serve.http.request import MAX_HEADERS, Request
from driftgate.serve.http.websocket import open_tunnel
from driftgate.serve.ipc import AuditClient
from driftgate.serve.ipc.editor import Editor, joined
from driftgate.serve.meter import SECONDS
from driftgate.serve.relay.breaker import Breaker, generates
from driftgate.serve.relay.hold import Hold
from driftgate.serve.relay.sampled import SampledExchange
from driftgate.serve.relay.sampler import RequestSampler
from driftgate.serve.relay.spool import SpoolMemory
from driftgate.settings import MIB

UPLOAD_SILENCE_SECONDS = 60

_STATUS_CLASSES = {hundreds: f"{hundreds}xx" for hundreds in range(1, 6)}
_MALFORMED = (
    f"The request is not valid HTTP, or is over the proxy's limit of {MAX_HEADERS} headers "
    f"of {MAX_HEADER_BYTES >> 10} KiB each."
)

log = structlog.get_logger()


class Relay:
    def __init__(self, audits: AuditClient, editor: Editor) -> None:
        settings = audits.state.settings
        self._audits = audits
        self._editor = editor
        self._spool_memory = SpoolMemory(audits.budget.size // 2)
        self._max_body = int(settings.max_body_mib * MIB)
        self._max_requests = math.ceil(settings.max_requests / settings.workers)
        self._candidate = settings.upstream(settings.candidate)
        self._breaker = Breaker(audits)
        self._sampler = RequestSampler(settings)
        self.clients = Clients(self._handle, self._max_body)
        self._draining = self._drained = False
        self._open: set[Exchange] = set()
        self._idle = asyncio.Event()
        audits.on_state = self._apply_state
        audits.gauges = lambda: {"requests_in_flight": len(self._open), "tasks": len(asyncio.all_tasks())}
        self._apply_state()

    def _apply_state(self) -> None:
        """Apply the auditor's latest state to new requests. Requests in flight keep the old one."""
        self._settings = settings = self._audits.state.settings
        reject, windows = settings.on_unfinished == "reject", settings.hold == "window"
        hold = Hold(
            settings.hold_seconds, reject, self._audits, windows, settings.on_violation == "reference"
        )
        self._hold = hold if settings.mode == "block" else None
        self._sampler.settings = settings
        state, enforces = self._audits.state, settings.mode == "block" and settings.on_fail != "continue"
        self._tripped = enforces and (state.tripped or bool(state.stopped_models))
        engine = self._audits.candidate
        self._candidate.reuses_after_stream = engine is not None and engine.quirks.keeps_alive_after_stream

    async def drain(self, seconds: float) -> None:
        """Wait for the requests in flight, for at most `seconds`."""
        self._draining = True
        for exchange in self._open:
            exchange.keep_alive = False
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._open:
                    self._idle.clear()
                    await self._idle.wait()
        self._drained = True

    async def close(self) -> None:
        await self.clients.close()
        self._candidate.close()
        self._breaker.reference.close()

    async def _handle(self, client: ClientConnection, request: Request) -> bool:
        if client.transport.is_closing():
            return False
        exchange = Exchange(client, request, self._settings.candidate_timeout)
        api = API_AT.get(request.path)
        if self._draining:
            exchange.keep_alive = False
        self._open.add(exchange)
        try:
            try:
                answer = await self._route(exchange, api if request.method == b"POST" else None)
            except UpstreamError as error:
                answer = refusal(error.status, error.code, str(error))
            if answer is not None:
                if not request.ended:  # the next request would be read as this one's body
                    exchange.keep_alive = False
                await exchange.deliver(answer)
        except Exception as error:
            log.error("request failed", error=type(error).__name__)  # its message could quote a prompt
            exchange.keep_alive = False
            if not exchange.status:
                await exchange.deliver(refusal(500, "internal_error", "The proxy failed on this request."))
        finally:
            exchange.close()
            self._open.remove(exchange)
            self._count(exchange, api)
            if self._draining:
                self._idle.set()
        return exchange.keep_alive

    def _count(self, exchange: Exchange, api: str | None) -> None:
        meter = self._audits.meter
        if exchange.status:
            meter["requests", api or "other", _STATUS_CLASSES.get(exchange.status // 100, "5xx")] += 1
        if exchange.added_seconds is not None:
            key = "added_latency_seconds", "true" if exchange.sampled else "false"
            meter.observe(key, exchange.added_seconds, SECONDS)

    async def _route(self, exchange: Exchange, api: str | None) -> Answer | None:
        """The answer to deliver, or None if it has already been delivered."""
        request = exchange.request
        if len(self._open) > self._max_requests:
            message = f"The proxy is at its limit of {self._settings.max_requests} requests in flight."
            return refusal(503, "too_many_requests", message, [(b"Retry-After", b"1")])
        diverted = self._tripped and generates(request)
        if request.is_websocket:
            if diverted:
                return await self._breaker.serve(exchange, None)
            if generates(request) and (drawn := self._sampler.draw(request, b"", readable=False)):
                await self._audit(exchange, None, b"", drawn)
                return None
            return await open_tunnel(exchange, self._candidate)
        small = request.ended and len(request.parts) <= 1 and request.size <= self._max_body
        body = b"".join(request.parts) if small else await self._upload(exchange)
        if isinstance(body, Answer):
            return body
        exchange.begin()
        if api and self._settings.capture:
            self._audits.capture(api, body, request.encoding)
        if diverted and self._breaker.stops(body):
            return await self._breaker.serve(exchange, body)
        if (api or generates(request)) and (drawn := self._sampler.draw(request, body, readable=bool(api))):
            await self._audit(exchange, api, body, drawn)
            return None
        return await exchange.send(self._candidate, body)

    async def _audit(self, exchange: Exchange, api: str | None, body: bytes, drawn: tuple[str, ...]) -> None:
        """Relay a sampled request, and deliver its answer."""
        exchange.sampled = CONTROL not in drawn
        collector = self._audits.open(api, Traits(api or "other", len(body), len(self._open) - 1, drawn))
        try:
            sampled = SampledExchange(
                exchange, body, self._candidate, collector, self._editor, self._spool_memory
            )
            await sampled.serve(self._hold if exchange.sampled else None, self._breaker)
        except Exception as error:
            collector.abandon(error)
            raise
        finally:
            if self._drained:
                collector.abandon(Unauditable(Reason.SHUTDOWN))
            collector.client_left(exchange.awaits_server)

    async def _upload(self, exchange: Exchange) -> bytes | Answer:
        """Read the whole request body, or return the error to answer with."""
        request, client = exchange.request, exchange.client
        too_large = int(request.header(b"content-length").lstrip("0") or 0) > self._max_body
        if request.http_1_1 and request.header(b"expect").lower() == "100-continue" and not too_large:
            client.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not (too_large or request.size > self._max_body):
            if request.ended:
                return await joined(request.parts)
            if request.malformed:
                return refusal(400, "bad_request", _MALFORMED)
            try:
                async with asyncio.timeout(UPLOAD_SILENCE_SECONDS):
                    await client.changed()
            except TimeoutError:
                return refusal(
                    408, "request_timeout", f"The request body stopped for {UPLOAD_SILENCE_SECONDS} s."
                )
        limit = f"{self._settings.max_body_mib:g} MiB"
        return refusal(413, "request_too_large", f"The request body is over the proxy's limit of {limit}.")
