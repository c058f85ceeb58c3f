"""A WebSocket is a tunnel: once the server has agreed, bytes pass both ways unread, and are not audited."""

from driftgate.engines.http.connection import ServerConnection
from driftgate.engines.http.upstream import Answer, Upstream
from driftgate.serve.http.exchange import Exchange

_UPGRADE = [(b"Upgrade", b"websocket"), (b"Connection", b"Upgrade")]


async def open_tunnel(exchange: Exchange, upstream: Upstream) -> Answer:
    """Ask the server to upgrade, and if it agrees, start passing the client's bytes to it.

    The server's bytes are the body of the returned answer. A refusal is returned like any other answer.
    """
    answer = await exchange.send(upstream, b"", _UPGRADE)
    if answer.status == 101 and isinstance(answer.body, ServerConnection):
        answer.fields += _UPGRADE
        exchange.keep_alive = False
        answer.body.sender = exchange.client.transport
        exchange.client.tunnel_to(answer.body.transport)
    return answer
