"""The admin routes."""

from collections.abc import Callable
from typing import Any

from aiohttp import web


def admin_app(verdict: Callable[[], dict[str, Any]], not_ready: Callable[[], str | None]) -> web.Application:
    """`not_ready` gives the reason, or None when the proxy should get traffic."""

    async def healthz(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def readyz(request: web.Request) -> web.Response:
        why = not_ready()
        return web.json_response({"status": why or "ready"}, status=503 if why else 200)

    async def get_verdict(request: web.Request) -> web.Response:
        return web.json_response(verdict(), headers={"Cache-Control": "no-store"})

    app = web.Application()
    app.add_routes(
        [web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/verdict", get_verdict)]
    )
    return app
