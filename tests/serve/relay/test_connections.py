"""Connections and time."""

import asyncio
import json
from contextlib import AsyncExitStack, suppress

import aiohttp
import pytest
from aiohttp import web

from driftgate.runs.ledger import Ledger
from driftgate.serve.relay import app
from tests.support.servers import CHAT, Backend, chat, open_stream, until


@pytest.mark.parametrize("answered", [True, False], ids=["mid-stream", "before any byte"])
async def test_a_client_that_leaves_closes_the_candidates_connection(start_mock, start_proxy, rate, answered):
    started, closed = asyncio.Event(), asyncio.Event()

    async def candidate(request):
        if answered:
            await open_stream(request)
        started.set()
        try:
            await asyncio.Future()
        finally:
            closed.set()

    proxy = await start_proxy(await start_mock(candidate), sample_rate=rate)
    asking = asyncio.create_task(proxy.post(chat(stream=answered)))
    await started.wait()
    asking.cancel()
    await until(closed.is_set)
    assert [record.reason for record in await proxy.records(rate)] == ["client_left"] * rate
    assert (await proxy.service.proxy.meter())["queue_bytes",] == 0


async def test_five_hundred_streams_are_open_at_once_and_the_limit_is_explicit(start_mock, start_proxy):
    release = asyncio.Event()

    async def held(request):
        response = await open_stream(request)
        await release.wait()
        return response

    candidate, reference = await start_mock(held), await start_mock(lambda request: asyncio.Future())
    proxy = await start_proxy(candidate, reference, sample_rate=0.5, max_requests=500)
    asking = [asyncio.create_task(proxy.post(chat(stream=True))) for _ in range(500)]
    await until(lambda: len(candidate.seen) == 500)
    extra = await proxy.post(chat())
    assert (extra.status, json.loads(extra.data)["error"]["code"]) == (503, "too_many_requests")
    release.set()
    assert {reply.status for reply in await asyncio.gather(*asking)} == {200}


async def test_an_active_stream_has_no_time_limit(start_mock, start_proxy, rate, monkeypatch):
    loop = asyncio.get_running_loop()
    real_time, skipped = loop.time, [0]
    ticks = asyncio.Queue()

    async def candidate(request):
        response = await open_stream(request)
        for _ in range(20):
            await response.write(b": tick\n\n")
            await ticks.get()
        return response

    proxy = await start_proxy(await start_mock(candidate), sample_rate=rate)
    monkeypatch.setattr(loop, "time", lambda: real_time() + skipped[0])
    async with proxy.client.post(
        proxy.url + CHAT, json=chat(stream=True), timeout=aiohttp.ClientTimeout()
    ) as reply:
        for _ in range(20):
            assert await reply.content.readuntil(b"\n\n") == b": tick\n\n"
            skipped[0] += 200
            ticks.put_nowait(None)
        assert await reply.content.read() == b""


async def test_a_silent_candidate_gives_504_and_a_dead_one_502(start_mock, start_proxy, dead, rate):
    silent = await start_proxy(
        await start_mock(lambda request: asyncio.Future()), candidate_timeout=0.05, sample_rate=rate
    )
    gone = await start_proxy(dead, sample_rate=rate)
    replies = [await silent.post(chat()), await gone.post(chat())]
    codes = [(reply.status, json.loads(reply.data)["error"]["code"]) for reply in replies]
    assert codes == [(504, "upstream_timeout"), (502, "upstream_failed")]


@pytest.fixture
def start_forgetful(stack):
    """A server that answers one request on each connection, and drops the connection on the next."""

    async def start():
        async def answer(reader, writer):
            with suppress(asyncio.IncompleteReadError):
                await reader.readuntil(b"\r\n\r\n")
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
                await reader.readuntil(b"\r\n\r\n")
            writer.close()

        server = await asyncio.start_server(answer, "127.0.0.1", 0)
        stack.callback(server.close)
        return Backend(url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")

    return start


async def test_a_connection_is_not_reused_once_the_candidate_may_have_dropped_it(
    start_forgetful, start_proxy
):
    proxy = await start_proxy(await start_forgetful(), sample_rate=0, candidate_keepalive=0.01)
    for _ in range(3):
        assert (await proxy.post(chat())).status == 200
        await asyncio.sleep(0.03)


@pytest.mark.parametrize(("engine", "connections"), [("vllm", 1), ("llamacpp", 2)])
async def test_a_connection_is_reused_after_a_stream_only_where_the_engine_keeps_it(
    start_mock, start_proxy, engine, connections
):
    peers = set()

    async def stream(request):
        if request.path == CHAT:
            peers.add(request.transport)
            return await open_stream(request)
        return web.Response(status=404)

    proxy = await start_proxy(
        await start_mock(stream), sample_rate=0, candidate_engine=engine, candidate_keepalive=60
    )
    for _ in range(2):
        await proxy.post(chat(stream=True))
    assert len(peers) == connections


@pytest.mark.parametrize("method", ["POST", "GET", "DELETE"])
async def test_a_request_that_was_accepted_is_never_sent_again(start_mock, start_proxy, rate, method):
    async def crash(request):
        request.transport.close()
        return web.Response()

    candidate = await start_mock(crash)
    proxy = await start_proxy(candidate, sample_rate=rate)
    async with proxy.client.request(method, proxy.url + CHAT, json=chat()) as reply:
        assert (reply.status, len(candidate.seen)) == (502, 1)


async def test_a_drain_fails_readiness_finishes_streams_and_flushes_the_ledger(start_lab, start_proxy):
    lab, started, release = await start_lab(), asyncio.Event(), asyncio.Event()

    async def slowly(request, handler):
        started.set()
        await release.wait()
        return await handler(request)

    lab.tamper = slowly
    running = AsyncExitStack()
    proxy = await start_proxy(lab, lab, within=running, drain_seconds=30, drain_audit_seconds=30)
    asking = asyncio.create_task(proxy.post(chat(stream=True)))
    await started.wait()
    stopping = asyncio.create_task(running.aclose())
    async with proxy.client.get(proxy.service.admin_url + "/readyz") as ready:
        assert (ready.status, await ready.json()) == (503, {"status": "draining"})
    release.set()
    assert (await asking).data.endswith(b"data: [DONE]\n\n")
    await stopping
    (record,) = Ledger(proxy.settings.ledger).records(proxy.auditor.verdict()["run"]["id"])
    assert record.outcome == "clean"


async def test_a_drain_that_runs_out_of_time_still_accounts_for_every_sample(
    start_lab, start_mock, start_proxy
):
    candidate, running = await start_lab(), AsyncExitStack()
    proxy = await start_proxy(candidate, await start_mock(lambda request: asyncio.Future()), within=running)
    for _ in range(6):
        await proxy.post(chat(max_tokens=2))
    candidate.tamper = lambda request, handler: asyncio.Future()
    asking = asyncio.create_task(proxy.post(chat()))
    await until(lambda: len(candidate.seen) == 7)
    await running.aclose()
    with pytest.raises(aiohttp.ClientError):
        await asking
    assert sorted(record.reason for record in await proxy.records(7)) == ["shutdown"] * 7


OK = b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize(
    ("reply", "status", "body"),
    [
        (OK + b"\r\nuntil the end", 200, b"until the end"),
        (b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + OK + b"Content-Length: 2\r\n\r\nhi", 200, b"hi"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nTrailer: x\r\n\r\n", 200, b"hi"),
        (OK + b"Content-Length: 2\r\n\r\nhi" + OK + b"Content-Length: 5\r\n\r\nextra", 200, b"hi"),
        (b"HTTP/1.1 204 No Content\r\n\r\n", 204, b""),
        (b"not HTTP at all", 502, None),
        (OK + b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\nhi", 502, None),
        (OK + b"X: " + b"y" * (1 << 20) + b"\r\n\r\n", 502, None),
        (b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: x\r\nConnection: upgrade\r\n\r\n", 502, None),
    ],
    ids=[
        "no length",
        "1xx",
        "trailer",
        "two replies",
        "204",
        "garbage",
        "two lengths",
        "huge head",
        "unasked 101",
    ],
)
async def test_each_way_of_framing_a_reply(start_raw, start_proxy, reply, status, body):
    proxy = await start_proxy(await start_raw(reply), sample_rate=0)
    for _ in range(2):
        async with proxy.client.get(proxy.url + "/x") as got:
            assert got.status == status
            assert body is None or await got.read() == body


@pytest.mark.parametrize(
    "framing", [b"Content-Length: 9\r\n\r\nhi", b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\nzz"]
)
async def test_a_body_that_breaks_off_never_looks_whole(start_raw, start_proxy, framing):
    proxy = await start_proxy(await start_raw(OK + framing), sample_rate=0)
    with pytest.raises(aiohttp.ClientPayloadError):
        async with proxy.client.get(proxy.url + "/x") as got:
            await got.read()


@pytest.mark.parametrize("size", [4_000, 60_000])
async def test_a_reader_that_stops_stops_the_candidate_and_is_dropped_in_the_end(
    start_mock, start_proxy, rate, size
):
    written, dropped = [0], asyncio.Event()

    async def endless(request):
        response = await open_stream(request)
        await response.write(b"data: {}\n\n")
        try:
            while written[0] < 64 << 20:
                await response.write(b": " + b"x" * size + b"\n\n")
                written[0] += size
                await asyncio.sleep(0)
        finally:
            dropped.set()
        return response

    proxy = await start_proxy(await start_mock(endless), sample_rate=rate, candidate_timeout=1)
    async with proxy.client.post(proxy.url + CHAT, json=chat(stream=True)):
        await until(dropped.is_set)
    assert 0 < written[0] < 64 << 20  # what the kernel's buffers hold


async def test_an_upload_that_stops_gets_a_408(start_mock, start_proxy, monkeypatch):
    monkeypatch.setattr(app, "UPLOAD_SILENCE_SECONDS", 0.05)
    candidate = await start_mock(open_stream)
    proxy = await start_proxy(candidate)
    async with proxy.client.post(proxy.url + CHAT, headers={"Content-Length": "9"}, data=b"x") as reply:
        assert (reply.status, candidate.seen) == (408, [])
