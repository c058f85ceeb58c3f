"""driftgate's own calls to a server, as that server sees them."""

import asyncio
import gzip
import socket
import ssl

import pytest
import trustme
from aiohttp import web

from driftgate.core.evidence import AuditError, Reason
from driftgate.engines.connection import SMALL_REPLY_BYTES, Connection


@pytest.fixture
def connect(stack, start_mock):
    async def start(handler=None, url=None, tls=None):
        connection = Connection("reference", url or (await start_mock(handler)).url, "key", 5, tls)
        stack.callback(connection.close)
        return connection

    return start


def answering(body, **headers):
    async def handler(request):
        return web.Response(body=body, headers=headers)

    return handler


@pytest.mark.parametrize("encoding", ["gzip", "GZip "])
async def test_a_compressed_answer_is_read(connect, encoding):
    connection = await connect(answering(gzip.compress(b'{"a": 1}'), **{"Content-Encoding": encoding}))
    assert await connection.call("/tokenize", {}) == {"a": 1}


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
async def test_an_answer_far_larger_than_was_asked_for_is_refused(connect, encoding):
    body = b"{}" + b" " * 2 * SMALL_REPLY_BYTES
    body = gzip.compress(body) if encoding == "gzip" else body
    connection = await connect(answering(body, **{"Content-Encoding": encoding}))
    with pytest.raises(AuditError, match="far larger") as raised:
        await connection.call("/tokenize", {})
    assert raised.value.reason == Reason.REFERENCE_BAD_REPLY


async def test_a_connection_is_reused_unless_it_carried_a_stream(connect):
    ports = []

    async def handler(request):
        ports.append(request.transport.get_extra_info("peername")[1])
        return web.json_response({})

    connection = await connect(handler)
    for stream in (False, True, False):
        await connection.call_unparsed("/v1/completions", {"stream": stream}, 0)
    assert ports[0] == ports[1] != ports[2]


@pytest.fixture
def start_dropping(stack):
    """Gives the port of a server that answers a connection's first request, and hangs up on the next."""

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
        await reader.read(1)
        writer.close()

    async def start(tls=None):
        server = await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls)
        stack.callback(server.close)
        return server.sockets[0].getsockname()[1]

    return start


@pytest.fixture
async def resolve_to(monkeypatch):
    def to(*ports):
        async def addresses(*_, **__):
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", each)) for each in ports]

        monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", addresses)

    return to


async def test_only_a_get_is_sent_again_if_the_server_had_dropped_its_connection(connect, start_dropping):
    connection = await connect(url=f"http://127.0.0.1:{await start_dropping()}")
    assert [await connection.call("/version") for _ in range(3)] == [{}] * 3
    with pytest.raises(AuditError, match="it hung up"):
        await connection.call("/tokenize", {})


async def test_a_name_s_silent_address_is_passed_over(connect, start_dropping, resolve_to, stack):
    full = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    stack.enter_context(socket.create_connection(full.getsockname()))
    resolve_to(full.getsockname()[1], await start_dropping())
    assert await (await connect(url="http://localhost")).call("/version") == {}


async def test_a_name_s_final_dot_is_not_looked_for_in_its_certificate(connect, start_dropping, resolve_to):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    authority.issue_cert("localhost").configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    resolve_to(await start_dropping(tls))
    assert await (await connect(url="https://localhost.", tls=trusting)).call("/version") == {}
