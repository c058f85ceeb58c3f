"""A WebSocket is a tunnel: once the server has agreed, bytes pass both ways unread, and are not audited."""

from typing import Any, cast

from aiohttp import web

from driftgate.serve.http.connection import ServerConnection
from driftgate.serve.http.exchange import Exchange
from driftgate.serve.http.upstream import Answer, Upstream

_UPGRADE = [(b"Upgrade", b"websocket"), (b"Connection", b"Upgrade")]


def is_websocket(request: web.BaseRequest) -> bool:
    return request.method == "GET" and request.headers.get("Upgrade", "").lower() == "websocket"


async def open_tunnel(exchange: Exchange, upstream: Upstream) -> Answer:
    """Delivering the answer carries the server's side. A refusal is an answer like any other."""
    answer, request = await exchange.send(upstream, b"", _UPGRADE), exchange.request
    if answer.status == 101 and isinstance(answer.body, ServerConnection):
        answer.fields += _UPGRADE
        exchange.keep_alive = False
        answer.body.sender = request.transport
        request.protocol.set_parser(cast(Any, _Forwarder(answer.body)))
    return answer


class _Forwarder:
    """Takes the place of aiohttp's parser of frames."""

    def __init__(self, server: ServerConnection) -> None:
        self._server = server.transport

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        if not self._server.is_closing():
            self._server.write(data)
        return False, b""

    def feed_eof(self) -> None:
        self._server.close()
