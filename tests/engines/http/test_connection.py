"""One connection to a server, fed by hand, since a socket cannot put two things into one turn of the loop."""

import asyncio
from unittest.mock import Mock

import pytest

from driftgate.engines.http.connection import ServerConnection

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
PING = b"8\r\n: ping\n\n\r\n"


@pytest.fixture
async def answered():
    connection = ServerConnection(lambda lost: None)
    connection.connection_made(Mock(is_closing=lambda: False))
    sent = asyncio.create_task(connection.exchange(b"GET / HTTP/1.1\r\n\r\n", b"", bodiless=False))
    await asyncio.sleep(0)
    connection.data_received(HEAD)
    await sent
    return connection


@pytest.mark.parametrize("client_leaves", [True, False])
async def test_a_wait_for_the_server_lasts_until_its_task_has_run(answered, client_leaves):
    """Otherwise a stall would count as the client's leaving, if a ping came just as it left."""
    assert not answered.awaited
    reading = asyncio.ensure_future(anext(answered.chunks()))
    await asyncio.sleep(0)
    answered.data_received(PING)
    if client_leaves:
        reading.cancel()
    await asyncio.wait([reading])
    assert answered.awaited == client_leaves
