"""The admin routes."""

import hmac
import ipaddress
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from driftgate.settings import ServeSettings


def admin_app(
    settings: ServeSettings,
    verdict: Callable[[], dict[str, Any]],
    not_ready: Callable[[], str | None],
    reset_breaker: Callable[[], Awaitable[bool]],
) -> web.Application:
    """`not_ready` gives the reason, or None when the proxy should get traffic."""

    async def healthz(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def readyz(request: web.Request) -> web.Response:
        why = not_ready()
        return web.json_response({"status": why or "ready"}, status=503 if why else 200)

    async def get_verdict(request: web.Request) -> web.Response:
        return web.json_response(verdict(), headers={"Cache-Control": "no-store"})

    async def reset(request: web.Request) -> web.Response:
        if why := _forbidden(request, settings):
            return web.json_response({"error": why}, status=403)
        return web.json_response({"reset": await reset_breaker(), "run": verdict()["run"]["id"]})

    app = web.Application()
    app.add_routes(
        [web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/verdict", get_verdict)]
    )
    app.add_routes([web.post("/breaker/reset", reset)])
    return app


def _forbidden(request: web.Request, settings: ServeSettings) -> str | None:
    """Why the request may not change anything, if it may not."""
    if "Origin" in request.headers:  # browsers put it on every POST, and any page can send one to loopback
        return "A web page may not do this."
    if settings.admin_token:
        expected = f"Bearer {settings.admin_token.get_secret_value()}".encode()
        given = request.headers.get("Authorization", "").encode(errors="replace")
        return None if hmac.compare_digest(given, expected) else "Send the admin token as a bearer token."
    return None if _is_loopback(settings.admin.host) else "Off loopback, this needs --admin-token."


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
