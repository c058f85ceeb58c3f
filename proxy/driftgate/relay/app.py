"""The traffic port. It has no routes of its own: every method and path belongs to the candidate."""

import asyncio
import time
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from driftgate.audit import Auditor
from driftgate.evidence import Unauditable
from driftgate.meter import SECONDS, Meter
from driftgate.relay.breaker import Breaker, tripped
from driftgate.relay.capture import Capture
from driftgate.relay.downstream import Relayed, deliver, refusal
from driftgate.relay.headers import MAX_HEADER_BYTES
from driftgate.relay.hold import Hold
from driftgate.relay.sampled import SampledExchange
from driftgate.relay.sampler import Sampler
from driftgate.relay.upstream import BEGUN, Upstream, UpstreamError
from driftgate.relay.websocket import is_websocket, relay_websocket
from driftgate.settings import MIB, ServeSettings
from driftgate.wire.request import APIS

_SAMPLED = web.RequestKey("sampled", bool)
_CLASSES = {hundreds: f"{hundreds}xx" for hundreds in range(1, 6)}


class Relay:
    def __init__(self, settings: ServeSettings, auditor: Auditor) -> None:
        self.draining = False
        self.capture = settings.capture and Capture(
            settings.capture, int(settings.capture_mib * MIB), settings.capture_files
        )
        self.breaker = Breaker(settings, auditor)
        self.meter = Meter()
        self._auditor = auditor
        self._max_body = int(settings.max_body_mib * MIB)
        self._candidate = Upstream(settings.candidate, settings)
        self.use(settings)
        self._drained = False
        self.in_flight = 0
        self._idle = asyncio.Event()

    def use(self, settings: ServeSettings) -> None:
        """Take up other sampling rates or another mode. Requests in flight go on as they began."""
        self.settings = settings
        reject = settings.on_unfinished == "reject"
        self._hold = Hold(settings.hold_seconds, reject) if settings.mode == "block" else None
        self._sampler = Sampler(settings)
        self.breaker.use(settings)

    def runner(self) -> web.AppRunner:
        @web.middleware
        async def everything(request: web.Request, handler: Handler) -> web.StreamResponse:
            return await self._admit(request)

        app = web.Application(middlewares=[everything], client_max_size=self._max_body + 1)
        app.on_response_prepare.append(self._before_headers)
        return web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,  # so that a client's leaving closes the connection to the candidate
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            shutdown_timeout=0.1,  # `drain` has done the waiting
        )

    async def drain(self, seconds: float) -> None:
        """Wait for the requests in flight, for at most `seconds`."""
        self.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.in_flight:
                    self._idle.clear()
                    await self._idle.wait()
        self._drained = True

    async def close(self) -> None:
        await self._candidate.session.close()
        await self.breaker.close()
        if self.capture:
            await asyncio.to_thread(self.capture.close)

    async def _admit(self, request: web.Request) -> web.StreamResponse:
        if self.in_flight >= self.settings.max_requests:
            message = f"The proxy is at its limit of {self.settings.max_requests} requests in flight."
            return refusal(503, "too_many_requests", message, {"Retry-After": "1"})
        self.in_flight += 1
        try:
            return await self._route(request)
        except UpstreamError as error:
            return refusal(error.status, error.code, str(error))
        except web.HTTPRequestEntityTooLarge:
            message = f"The request body is over the proxy's limit of {self.settings.max_body_mib:g} MiB."
            return refusal(413, "request_too_large", message)
        finally:
            self.in_flight -= 1
            if not self.in_flight:
                self._idle.set()

    async def _route(self, request: web.Request) -> web.StreamResponse:
        if is_websocket(request) and request.method == "GET":
            upstream = self.breaker.fallback if self.breaker.diverts(request) else self._candidate
            return await relay_websocket(request, upstream, self._max_body) if upstream else tripped()
        if (request.content_length or 0) > self._max_body:
            raise web.HTTPRequestEntityTooLarge(self._max_body, request.content_length or 0)
        body = await request.read()
        request[BEGUN] = time.monotonic()
        api = APIS.get(request.path) if request.method == "POST" else None
        if api and self.capture:
            self.capture.add(api, body, request.headers.get("Content-Encoding", "identity"))
        if self.breaker.diverts(request):
            return await self.breaker.serve(request, body)
        if api and (drawn := self._sampler.draw(body)):
            sample = self._auditor.open(api, len(body), self.in_flight - 1, drawn)
            request[_SAMPLED] = True
            try:
                return await SampledExchange(request, body, self._candidate, sample).serve(self._hold)
            finally:
                sample.abandon(Unauditable("shutdown" if self._drained else "client_left"))
        async with self._candidate.send(request, body) as answer:
            return await deliver(request, answer)

    async def _before_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        self.meter[
            "requests", APIS.get(request.path, "other"), _CLASSES.get(response.status // 100, "5xx")
        ] += 1
        if isinstance(response, Relayed):
            sampled = "true" if _SAMPLED in request else "false"
            self.meter.observe(("added_latency_seconds", sampled), time.monotonic() - request[BEGUN], SECONDS)
        if isinstance(response, Relayed) and not response.typed:
            response.headers.popall("Content-Type", None)
        if self.draining and response.status != 101:
            response.headers["Connection"] = "close"
            response.force_close()
