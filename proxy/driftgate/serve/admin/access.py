"""Who may change the proxy's state, and who may see prompts and replies."""

import hmac
import ipaddress
from base64 import b64decode
from contextlib import suppress

from aiohttp import web

from driftgate.settings import ServeSettings


def require_admin(request: web.Request, settings: ServeSettings, token: str = "") -> None:
    """Raises a 403 unless the caller is an admin. `token` is for a caller that cannot send it in a header."""
    if "Origin" in request.headers:  # browsers put it on every POST, and any page can send one to loopback
        raise _forbidden("A web page may not do this.")
    if settings.admin_token is None:
        if not _is_loopback(settings.admin.host):
            raise _forbidden("Off loopback, this needs --admin-token.")
    elif not (_is_token(token, settings) or _is_token(_token_in_header(request), settings)):
        raise _forbidden("Send the admin token as a bearer token.")


def may_see_content(request: web.Request, settings: ServeSettings) -> bool:
    """A browser gives the token as the password of HTTP Basic authentication."""
    if settings.admin_token:
        return _is_token(_token_in_header(request), settings)
    # Check the Host header against DNS rebinding: another site can point its own name at loopback.
    return _is_loopback(settings.admin.host) and _is_loopback(host_of(request))


def host_of(request: web.Request) -> str:
    host, _, port = request.host.rpartition(":")
    return (host if port.isdecimal() else request.host).strip("[]")


def _token_in_header(request: web.Request) -> str:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return b64decode(value).decode().partition(":")[2]
    return value if scheme.lower() == "bearer" else ""


def _is_token(given: str, settings: ServeSettings) -> bool:
    expected = settings.admin_token.get_secret_value() if settings.admin_token else ""
    return bool(expected) and hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _forbidden(why: str) -> web.HTTPForbidden:
    return web.HTTPForbidden(text=f'{{"error": "{why}"}}', content_type="application/json")
