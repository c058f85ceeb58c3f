"""driftgate's own calls to a server, as that server sees them."""

import gzip
import ssl

import pytest
from aiohttp import web

from driftgate.core.evidence import AuditError, Reason
from driftgate.engines.connection import SMALL_REPLY_BYTES, Connection


@pytest.fixture
def connect(stack, start_mock):
    async def start(handler):
        server = await start_mock(handler)
        connection = Connection("reference", server.url, "key", 5, ssl.create_default_context())
        stack.callback(connection.close)
        return connection

    return start


def answering(body, **headers):
    async def handler(request):
        return web.Response(body=body, headers=headers)

    return handler


async def test_a_compressed_answer_is_read(connect):
    connection = await connect(answering(gzip.compress(b'{"a": 1}'), **{"Content-Encoding": "gzip"}))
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
