"""Relaying a WebSocket, message by message. Its traffic is not audited."""

import asyncio
from contextlib import suppress

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from driftgate.relay.downstream import refusal
from driftgate.relay.headers import end_to_end
from driftgate.relay.upstream import Upstream, reaching

_HANDSHAKE = tuple(f"sec-websocket-{name}" for name in ("key", "version", "extensions", "protocol"))

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


def is_websocket(request: web.BaseRequest) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


async def relay_websocket(request: web.BaseRequest, upstream: Upstream, max_bytes: int) -> web.StreamResponse:
    offered = ",".join(request.headers.getall("Sec-WebSocket-Protocol", ()))
    with reaching():
        try:
            server = await upstream.session.ws_connect(
                upstream.url(request),
                headers=end_to_end(request.headers, "host", *_HANDSHAKE),
                protocols=[name.strip() for name in offered.split(",") if name.strip()],
                max_msg_size=max_bytes,
            )
        except aiohttp.WSServerHandshakeError as error:
            status = error.status if error.status >= 400 else 502
            return refusal(status, "websocket_refused", "The model server refused the WebSocket.")
    async with server:
        client = web.WebSocketResponse(
            protocols=[server.protocol] if server.protocol else [], max_msg_size=max_bytes
        )
        await client.prepare(request)
        await asyncio.gather(_pump(client, server), _pump(server, client))
        return client


async def _pump(source: _Socket, sink: _Socket) -> None:
    with suppress(ConnectionError):
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            await (sink.send_str if message.type is WSMsgType.TEXT else sink.send_bytes)(message.data)
        if message.type is WSMsgType.CLOSE:
            await sink.close(code=message.data or WSCloseCode.OK, message=(message.extra or "").encode())
    await sink.close(code=WSCloseCode.INTERNAL_ERROR)
