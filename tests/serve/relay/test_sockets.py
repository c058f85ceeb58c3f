"""What only a bare socket shows."""

import asyncio
import gc
import gzip
import json
import re
import time
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace

import pytest
from aiohttp import web
from yarl import URL

from driftgate.audit.collecting.collector import Collector
from driftgate.engines.http import upstream
from driftgate.serve.http import client
from driftgate.serve.http.exchange import Exchange
from driftgate.serve.http.request import Request
from driftgate.serve.relay.app import Relay
from driftgate.serve.relay.sampler import RequestSampler
from tests.support.servers import CHAT, Backend, chat, open_stream, until

OK = b"HTTP/1.1 200 OK\r\n"
HI = OK + b"Content-Length: 2\r\n\r\nhi"
BEGUN = OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n"
GET = b"GET /x HTTP/1.1\r\nHost: x\r\n\r\n"
POST = b"POST /echo HTTP/1.1\r\nHost: x\r\n"
SIZED = b"Content-Length: 3\r\n\r\none"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n3\r\ntwo\r\n0\r\n\r\n"
LAST_GET = b"GET /x HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"


@pytest.fixture
def start_keeping(stack):
    """Starts a server that answers each request with exactly `reply`, or its body, and never hangs up."""

    async def start(reply=None):
        async def answer(reader, writer):
            stack.callback(writer.close)
            with suppress(EOFError, ConnectionError):
                while head := await reader.readuntil(b"\r\n\r\n"):
                    size = re.search(rb"Content-Length: (\d+)", head)
                    body = await reader.readexactly(int(size[1]) if size else 0)
                    echo = OK + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
                    writer.write(reply if reply and b" /x " in head else echo)

        server = await asyncio.start_server(answer, "127.0.0.1", 0)
        stack.callback(server.close)
        return Backend(url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")

    return start


@pytest.fixture
def send(stack):
    async def start(proxy, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", URL(proxy.url).port)
        stack.callback(writer.close)
        writer.write(data)
        return reader, writer

    return start


def bodies(replies):
    return re.split(rb"(?s)HTTP/1\.[01] 200 OK\r\n.*?\r\n\r\n", replies)[1:]


async def test_an_http_1_0_client_can_tell_a_cut_reply_from_a_whole_one(start_raw, start_proxy, send):
    whole, cut = [await start_proxy(await start_raw(each)) for each in (BEGUN + b"0\r\n\r\n", BEGUN)]
    reader, _ = await send(whole, b"GET /x HTTP/1.0\r\n\r\n")
    assert bodies(await reader.read()) == [b"hi"]
    reader, _ = await send(cut, b"GET /x HTTP/1.0\r\n\r\n")
    with pytest.raises(ConnectionResetError):
        await reader.read()


async def test_an_http_1_0_reply_that_a_drain_cuts_never_looks_whole(start_keeping, start_proxy, send):
    async with AsyncExitStack() as running:
        proxy = await start_proxy(await start_keeping(BEGUN), within=running)
        reader, _ = await send(proxy, b"GET /x HTTP/1.0\r\n\r\n")
        await reader.readuntil(b"\r\n\r\nhi")
    with pytest.raises(ConnectionResetError):
        await reader.read()


def posted(body):
    data = json.dumps(body).encode()
    return b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (CHAT.encode(), len(data), data)


@pytest.mark.parametrize("size", [1, 20_000], ids=["in the read callback", "in the task"])
async def test_a_bug_midway_writes_no_second_reply_and_blames_nobody_else(
    start_mock, start_proxy, send, monkeypatch, size
):
    broken = asyncio.Event()

    async def candidate(request):
        response = await open_stream(request)
        await response.write(b"data: {}\n\n")
        await broken.wait()
        await response.write(b"data: %b\n\n" % (b"1" * size))
        await asyncio.Future()

    proxy = await start_proxy(await start_mock(candidate))
    reader, _ = await send(proxy, posted(chat(stream=True)))
    await reader.readuntil(b"data: {}\n\n\r\n")
    monkeypatch.setattr(Collector, "keep_event", lambda *_: {}["bug"])
    broken.set()
    assert await reader.read() == b""
    assert [record.reason for record in await proxy.records(1)] == ["internal"]


async def test_a_reader_that_stops_is_dropped_after_the_candidate_broke_off(
    start_mock, start_proxy, send, monkeypatch, rate
):
    clients = []

    async def candidate(request):
        response = await open_stream(request)
        while not clients[0].get_write_buffer_size():
            await response.write(b"data: %b\n\n" % (b"1" * 8000))
            for _ in range(8):
                await asyncio.sleep(0)
        request.transport.abort()
        return response

    monkeypatch.setattr(Exchange, "begin", lambda exchange: clients.append(exchange.client.transport))
    proxy = await start_proxy(await start_mock(candidate), sample_rate=rate, candidate_timeout=1)
    await send(proxy, posted(chat(stream=True)))
    await until(lambda: clients and clients[0].is_closing())
    assert clients[0].get_write_buffer_size() == 0


async def test_a_body_sent_in_answer_to_head_reaches_nobody(start_keeping, start_proxy, send):
    proxy = await start_proxy(await start_keeping(HI))
    reader, _ = await send(proxy, GET.replace(b"GET", b"HEAD") + LAST_GET)
    assert bodies(await reader.read()) == [b"", b"hi"]


async def test_pipelined_uploads_are_answered_in_order(start_keeping, start_proxy, send):
    proxy = await start_proxy(await start_keeping(HI))
    reader, _ = await send(proxy, POST + SIZED + POST + CHUNKED + LAST_GET)
    assert bodies(await reader.read()) == [b"one", b"two", b"hi"]


async def test_an_offer_of_http_2_is_passed_over(start_keeping, start_proxy, send):
    """Java's own client makes it with every plain request."""
    offer = POST + b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
    reader, writer = await send(await start_proxy(await start_keeping(HI)), offer + SIZED)
    assert bodies(await reader.readuntil(b"one")) == [b"one"]
    writer.write(offer + CHUNKED)
    assert bodies(await reader.readuntil(b"two")) == [b"two"]


async def test_a_refusal_ahead_of_the_body_closes_the_connection(start_keeping, start_proxy, send):
    """Or else the client's next request would be read as that body."""
    proxy = await start_proxy(await start_keeping(BEGUN), max_requests=1)
    await (await send(proxy, GET))[0].readuntil(b"hi")
    asking = b"POST /x HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 99\r\n\r\n"
    head = await (await send(proxy, asking))[0].readuntil(b"\r\n\r\n")
    assert (head[9:12], b"Connection: close" in head) == (b"503", True)


async def test_a_client_that_sends_all_before_it_reads_gets_its_refusal(start_keeping, start_proxy, send):
    proxy = await start_proxy(await start_keeping(), max_body_mib=1)
    reader, writer = await send(proxy, POST + b"Content-Length: %d\r\n\r\n" % (32 << 20) + bytes(32 << 20))
    await writer.drain()
    assert b"request_too_large" in await reader.read()


async def test_an_abandoned_upload_is_freed_without_a_collection(start_keeping, start_proxy, send, stack):
    def uploads():
        return [each for each in gc.get_objects() if type(each) is Request and each.target == b"/abandoned"]

    proxy = await start_proxy(await start_keeping())
    stack.callback(gc.enable)
    gc.disable()
    _, writer = await send(proxy, b"POST /abandoned HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf")
    await until(uploads)
    writer.close()
    await until(lambda: not uploads())


async def test_a_closed_connection_s_task_ends_though_its_cancellation_is_swallowed(
    start_keeping, start_proxy, send, monkeypatch
):
    serving = asyncio.Queue()

    async def swallowing(*_):
        serving.put_nowait(asyncio.current_task())
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        return True

    monkeypatch.setattr(Relay, "_handle", swallowing)
    _, writer = await send(await start_proxy(await start_keeping()), GET)
    task = await serving.get()
    writer.close()
    await asyncio.wait([task], timeout=5)
    assert not task.cancel()


async def test_what_is_not_http_is_refused_in_its_turn(start_keeping, start_proxy, send):
    reader, _ = await send(await start_proxy(await start_keeping()), POST + SIZED + b"\x16\x03\x01" + GET)
    first, second = (await reader.read()).split(b"HTTP/1.1 400 ")
    assert bodies(first) == [b"one"]
    assert json.loads(second.partition(b"\r\n\r\n")[2])["error"]["code"] == "bad_request"


async def test_a_bug_before_the_reply_gives_500(start_keeping, start_proxy, send, monkeypatch):
    monkeypatch.setattr(RequestSampler, "draw", lambda *_, **__: {}["bug"])
    reader, _ = await send(await start_proxy(await start_keeping()), posted(chat()))
    assert (await reader.read()).startswith(b"HTTP/1.1 500 ")


async def test_a_long_pipeline_waits_in_the_client_and_is_answered_whole(start_mock, start_proxy, send):
    go, count = asyncio.Event(), 32

    async def candidate(request):
        await go.wait()
        return web.Response(body=b"hi")

    upload = POST + b"Content-Length: 900000\r\n\r\n" + bytes(900_000)
    reader, writer = await send(await start_proxy(await start_mock(candidate)), upload * count + LAST_GET)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(writer.drain(), 0.3)
    go.set()
    assert bodies(await reader.read()) == [b"hi"] * (count + 1)


async def test_only_a_connection_with_no_request_under_way_is_closed_as_idle(
    start_keeping, start_proxy, send, monkeypatch
):
    monkeypatch.setattr(client, "IDLE_SECONDS", 0.3)
    proxy = await start_proxy(await start_keeping(BEGUN))
    streaming, _ = await send(proxy, GET)
    await streaming.readuntil(b"hi\r\n")
    answered, half_a_head = [(await send(proxy, each))[0] for each in (POST + SIZED, POST)]
    assert (bodies(await answered.read()), await half_a_head.read()) == ([b"one"], b"")
    assert not streaming.at_eof()


async def test_every_member_of_a_gzip_reply_arrives(start_mock, start_proxy):
    async def in_two(request):
        body = gzip.compress(b'{"a": ') + gzip.compress(b"1}")
        return web.Response(body=body, headers={"Content-Encoding": "gzip"})

    assert (await (await start_proxy(await start_mock(in_two))).post(chat())).data == b'{"a": 1}'


@pytest.fixture
async def answered(start_keeping, stack):
    """A pool, and a connection of its that has had a whole reply."""
    url = (await start_keeping(HI)).url
    pool = upstream.Upstream(url, None, keepalive=60)
    stack.callback(pool.close)
    connection = await pool.connect()
    await connection.exchange(GET, b"", bodiless=False)
    assert [chunk async for chunk in connection.chunks()] == [b"hi"]
    return pool, connection


@pytest.mark.parametrize(("held", "reused"), [(0, True), (61, False)])
async def test_a_connection_is_idle_from_the_end_of_its_reply(answered, monkeypatch, held, reused):
    pool, connection = answered
    monkeypatch.setattr(upstream, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + held))
    pool.release(connection, streamed=False)
    assert (pool.reuse() is connection) == reused


async def test_a_connection_that_is_closing_is_not_reused(answered):
    pool, connection = answered
    pool.release(connection, streamed=False)
    connection.transport.close()  # as the loop does on reading the server's FIN, a turn before it tells
    assert pool.reuse() is None
