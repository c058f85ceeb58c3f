"""Builds the admin port's application: health, verdict and metrics, and the other modules' routes."""

from aiohttp import web
from aiohttp.typedefs import Handler

from driftgate.serve.admin import browse, control, dashboard, flagger
from driftgate.serve.admin.metrics import exposition
from driftgate.serve.admin.proxy import Proxy

MAX_BODY_BYTES = 64 << 10


def admin_app(proxy: Proxy) -> web.Application:
    async def healthz(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def readyz(request: web.Request) -> web.Response:
        why = proxy.not_ready()
        return web.json_response({"status": why or "ready"}, status=503 if why else 200)

    async def verdict(request: web.Request) -> web.Response:
        name = request.query.get("run")
        return web.json_response(proxy.verdict() if name is None else await proxy.verdict_for_gate(name))

    async def metrics(request: web.Request) -> web.Response:
        body = exposition(await proxy.meter(), proxy.verdict())
        return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def security_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})

    async def close_connection(request: web.Request, response: web.StreamResponse) -> None:
        """A Kubernetes Service picks a pod per connection, so one kept open would tie a gate to that pod."""
        response.force_close()
        response.headers["Connection"] = "close"

    @web.middleware
    async def sync_relays_after_changes(request: web.Request, handler: Handler) -> web.StreamResponse:
        response = await handler(request)
        if request.method != "GET":
            await proxy.audit_server.sync()
        return response

    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[sync_relays_after_changes])
    app.on_response_prepare.extend([security_headers, close_connection])
    app.add_routes(web.get(f"/{each.__name__}", each) for each in (healthz, readyz, verdict, metrics))
    for part in (browse, control, dashboard, flagger):
        app.add_routes(part.routes(proxy))
    return app
