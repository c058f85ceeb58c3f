"""The traffic port. It has no routes of its own: every method and path belongs to the candidate."""

import asyncio
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from driftgate.audit import Auditor
from driftgate.evidence import Unauditable
from driftgate.relay.breaker import Breaker, tripped
from driftgate.relay.capture import Capture
from driftgate.relay.downstream import Relayed, deliver, refusal
from driftgate.relay.headers import MAX_HEADER_BYTES
from driftgate.relay.hold import Hold
from driftgate.relay.sampled import SampledExchange
from driftgate.relay.sampler import Sampler
from driftgate.relay.upstream import Upstream, UpstreamError
from driftgate.relay.websocket import is_websocket, relay_websocket
from driftgate.settings import MIB, ServeSettings
from driftgate.wire.request import APIS


class Relay:
    def __init__(self, settings: ServeSettings, auditor: Auditor) -> None:
        self.draining = False
        self.capture = settings.capture and Capture(
            settings.capture, int(settings.capture_mib * MIB), settings.capture_files
        )
        self.breaker = Breaker(settings, auditor)
        self._settings = settings
        self._auditor = auditor
        self._max_body = int(settings.max_body_mib * MIB)
        self._candidate = Upstream(
            settings.candidate, settings.candidate_timeout, settings.candidate_keepalive
        )
        reject = settings.on_unfinished == "reject"
        self._hold = Hold(auditor.policy, settings.hold_seconds, reject) if settings.mode == "block" else None
        self._sampler = Sampler(settings)
        self._drained = False
        self._in_flight = 0
        self._idle = asyncio.Event()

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
                while self._in_flight:
                    self._idle.clear()
                    await self._idle.wait()
        self._drained = True

    async def close(self) -> None:
        for upstream in filter(None, (self._candidate, self.breaker.fallback)):
            await upstream.session.close()
        if self.capture:
            await asyncio.to_thread(self.capture.close)

    async def _admit(self, request: web.Request) -> web.StreamResponse:
        if self._in_flight >= self._settings.max_requests:
            message = f"The proxy is at its limit of {self._settings.max_requests} requests in flight."
            return refusal(503, "too_many_requests", message, {"Retry-After": "1"})
        self._in_flight += 1
        try:
            return await self._route(request)
        except UpstreamError as error:
            return refusal(error.status, error.code, str(error))
        except web.HTTPRequestEntityTooLarge:
            message = f"The request body is over the proxy's limit of {self._settings.max_body_mib:g} MiB."
            return refusal(413, "request_too_large", message)
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()

    async def _route(self, request: web.Request) -> web.StreamResponse:
        if is_websocket(request) and request.method == "GET":
            upstream = self.breaker.fallback if self.breaker.diverts(request) else self._candidate
            return await relay_websocket(request, upstream, self._max_body) if upstream else tripped()
        if (request.content_length or 0) > self._max_body:
            raise web.HTTPRequestEntityTooLarge(self._max_body, request.content_length or 0)
        body = await request.read()
        api = APIS.get(request.path) if request.method == "POST" else None
        if api and self.capture:
            self.capture.add(api, body, request.headers.get("Content-Encoding", "identity"))
        if self.breaker.diverts(request):
            return await self.breaker.serve(request, body)
        if api and (drawn := self._sampler.draw(body)):
            sample = self._auditor.open(api, len(body), self._in_flight - 1, drawn)
            try:
                return await SampledExchange(request, body, self._candidate, sample).serve(self._hold)
            finally:
                sample.abandon(Unauditable("shutdown" if self._drained else "client_left"))
        async with self._candidate.send(request, body) as answer:
            return await deliver(request, answer)

    async def _before_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if isinstance(response, Relayed) and not response.typed:
            response.headers.popall("Content-Type", None)
        if self.draining and response.status != 101:
            response.headers["Connection"] = "close"
            response.force_close()
