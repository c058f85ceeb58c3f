"""What one side sends is what the other gets."""

import asyncio
import gzip
import json
from contextlib import AsyncExitStack

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from tests.support.servers import CHAT, Backend, chat, until


async def ok(request):
    return web.Response(body=b"ok")


async def raw_exchange(proxy, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(proxy.url).port)
    writer.write(request)
    reply = await reader.read()
    writer.close()
    return reply


async def test_a_large_request_passes_and_one_over_the_limit_gets_a_json_413(start_mock, start_proxy, rate):
    candidate = await start_mock(ok)
    proxy = await start_proxy(candidate, sample_rate=rate, max_body_mib=31)

    async def in_chunks(size):
        yield b"x" * size

    async with proxy.client.post(proxy.url + CHAT, data=in_chunks(30 << 20)) as reply:
        assert (reply.status, len(candidate.seen[0].body)) == (200, 30 << 20)
    async with proxy.client.post(proxy.url + CHAT, data=in_chunks(32 << 20)) as reply:
        assert (reply.status, (await reply.json())["error"]["code"]) == (413, "request_too_large")
    async with proxy.client.post(
        proxy.url + CHAT, headers={"Content-Length": "99999999999"}, data=b"x"
    ) as reply:
        assert (reply.status, reply.headers["Connection"]) == (413, "close")


async def test_a_refused_body_that_arrived_whole_leaves_its_connection_usable(start_mock, start_proxy):
    candidate = await start_mock(ok)
    proxy = await start_proxy(candidate, max_body_mib=0.001)
    post = b"POST /x HTTP/1.1\r\nHost: a\r\nConnection: %b\r\nContent-Length: %d\r\n\r\n%b"
    reply = await raw_exchange(proxy, post % (b"keep-alive", 2000, b"x" * 2000) + post % (b"close", 1, b"y"))
    assert (reply.startswith(b"HTTP/1.1 413"), reply.endswith(b"ok")) == (True, True)
    assert [each.body for each in candidate.seen] == [b"y"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_gzip_reply_decodes_at_the_client(start_lab, start_mock, start_proxy, rate, stream):
    lab = await start_lab()

    async def zipping(request):
        async with aiohttp.request("POST", lab.url + CHAT, data=await request.read()) as reply:
            headers = {"Content-Encoding": "gzip", "Content-Type": reply.content_type}
            return web.Response(body=gzip.compress(await reply.read()), headers=headers)

    proxy = await start_proxy(await start_mock(zipping), lab, sample_rate=rate)
    reply = await proxy.post(chat(stream=stream))
    assert b'"choices"' in reply.data
    assert b"token_id:" not in reply.data
    assert [record.outcome for record in await proxy.records(rate)] == ["clean"] * rate


async def test_a_gzip_request_arrives_in_agreement_with_its_headers(start_mock, start_proxy, rate):
    candidate = await start_mock(ok)
    proxy = await start_proxy(candidate, sample_rate=rate)
    zipped = gzip.compress(json.dumps(chat()).encode())
    async with proxy.client.post(proxy.url + CHAT, data=zipped, headers={"Content-Encoding": "gzip"}):
        (seen,) = candidate.seen
    assert (seen.headers["Content-Encoding"], int(seen.headers["Content-Length"])) == ("gzip", len(seen.body))
    body = json.loads(gzip.decompress(seen.body))
    assert chat().items() <= body.items()
    assert ("logprobs" in body) == bool(rate), "compressing must not dodge the audit"


ODD = (
    b'{ "z": 1, "model":"lab", "cache_salt": "mine", "big": 123456789012345678901234567890, "nan": NaN,\n'
    b'"lone": "\\ud83e", "schema": {"b": {}, "a": {}}, "messages": [] }'
)


async def test_an_unsampled_body_arrives_byte_for_byte(start_mock, start_proxy):
    candidate = await start_mock(ok)
    proxy = await start_proxy(candidate, sample_rate=0)
    async with proxy.client.post(proxy.url + CHAT, data=ODD):
        assert candidate.seen[0].body == ODD


async def test_a_sampled_body_keeps_every_field_in_its_order(start_mock, start_proxy):
    candidate = await start_mock(ok)
    proxy = await start_proxy(candidate)
    async with proxy.client.post(proxy.url + CHAT, data=ODD):
        sent, original = (
            json.loads(body, object_pairs_hook=list, parse_constant=str)
            for body in (candidate.seen[0].body, ODD)
        )
    assert sent[: len(original)] == original
    assert dict(sent[len(original) :]) == {
        "return_token_ids": True, "return_tokens_as_token_ids": True, "logprobs": True, "top_logprobs": 5,
    }  # fmt: skip


async def test_reply_headers_are_neither_doubled_merged_nor_made_up(start_raw, start_proxy):
    head = b"HTTP/1.1 299 Odd\r\nserver: uvicorn\r\ndate: then\r\nset-cookie: a=1\r\nset-cookie: b=2\r\n"
    candidate = await start_raw(head + b"connection: x-hop\r\nx-hop: 1\r\ncontent-length: 2\r\n\r\nhi")
    reply = await raw_exchange(
        await start_proxy(candidate), b"GET /x HTTP/1.1\r\nHost: p\r\nConnection: close\r\n\r\n"
    )
    assert reply.lower() == head.lower() + b"content-length: 2\r\nconnection: close\r\n\r\nhi"


async def test_no_request_header_is_added_and_a_long_one_passes(start_mock, start_proxy, rate):
    candidate = await start_mock(ok)
    proxy = await start_proxy(candidate, sample_rate=rate)
    own = b"Authorization: Bearer %s\r\nX-A: 1\r\nX-A: 2\r\nContent-Length: 2\r\n" % (b"k" * 20_000)
    await raw_exchange(
        proxy, b"POST %s HTTP/1.1\r\nHost: p\r\nConnection: close\r\n%s\r\n{}" % (CHAT.encode(), own)
    )
    headers = candidate.seen[0].headers
    assert sorted(name for name, _ in headers.items()) == [
        "Authorization",
        "Content-Length",
        "Host",
        "X-A",
        "X-A",
    ]
    assert len(headers["Authorization"]) == 20_007


async def test_a_header_keeps_its_bytes(start_mock, start_proxy):
    candidate = await start_mock(ok)
    await raw_exchange(
        await start_proxy(candidate), b"GET /x HTTP/1.0\r\nA: Jos\xe9\r\nB: Jos\xc3\xa9\r\n\r\n"
    )
    assert (candidate.seen[0].headers["A"], candidate.seen[0].headers["B"]) == ("Jos\udce9", "José")


async def test_the_length_matches_the_body_once_the_audits_fields_are_out(start_lab, start_proxy):
    reply = await (await start_proxy(await start_lab())).post(chat())
    assert int(reply.headers["Content-Length"]) == len(reply.data)
    assert json.loads(reply.data)["choices"][0]["logprobs"] is None


@pytest.mark.parametrize(
    "target", ["/a%2Fb%3A%27%7e/../c?x=1&x=2&y=%3a+%20", "//a//b", "/line%0Abreak", "/verdict"]
)
async def test_the_target_arrives_as_it_was_written(start_mock, start_proxy, target):
    candidate = await start_mock(ok)
    await raw_exchange(await start_proxy(candidate), b"GET %s HTTP/1.0\r\n\r\n" % target.encode())
    assert candidate.seen[0].target == target


async def test_a_target_that_names_another_server_still_goes_to_the_candidate(start_mock, start_proxy):
    candidate, other = await start_mock(ok), await start_mock(ok)
    await raw_exchange(await start_proxy(candidate), b"GET %s/x?y HTTP/1.0\r\n\r\n" % other.url.encode())
    assert (len(candidate.seen), other.seen) == (1, [])


async def test_one_clients_cookie_is_not_sent_for_the_next(start_mock, start_proxy):
    async def set_cookie(request):
        return web.Response(headers={"Set-Cookie": "tenant=a"})

    candidate = await start_mock(set_cookie)
    proxy = await start_proxy(Backend(url=candidate.url.replace("127.0.0.1", "localhost")), sample_rate=0)
    assert [(await proxy.post(chat())).headers["Set-Cookie"] for _ in range(2)] == ["tenant=a"] * 2
    assert "Cookie" not in candidate.seen[1].headers


@pytest.mark.parametrize(
    ("status", "sends", "outcome"), [(400, 2, "skipped"), (429, 1, "skipped"), (503, 1, "error")]
)
@pytest.mark.parametrize("mode", ["log", "block"])
async def test_errors_keep_their_status_body_and_retry_after(
    start_mock, start_proxy, status, sends, outcome, mode
):
    async def refuse(request):
        return web.Response(status=status, body=b'{ "error": "no" }', headers={"Retry-After": "7"})

    candidate = await start_mock(refuse)
    proxy = await start_proxy(candidate, mode=mode, on_unfinished="reject")
    reply = await proxy.post(chat(stream=True))
    assert (reply.status, reply.data, reply.headers["Retry-After"]) == (status, b'{ "error": "no" }', "7")
    assert (len(candidate.seen), (await proxy.records(1))[0].outcome) == (sends, outcome)


@pytest.mark.parametrize("method", ["GET", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS"])
async def test_any_method_passes(start_mock, start_proxy, method):
    candidate = await start_mock(ok)
    proxy = await start_proxy(candidate)
    async with proxy.client.request(method, proxy.url + CHAT) as reply:
        assert (await reply.read(), reply.content_length) == (b"" if method == "HEAD" else b"ok", 2)
    assert candidate.seen[0].method == method


async def test_an_upload_passes_unchanged_even_when_it_asks_first(start_mock, start_proxy):
    candidate = await start_mock(ok)
    proxy = await start_proxy(candidate)
    body = b'--b\r\nContent-Disposition: form-data; name="f"\r\n\r\n' + bytes(range(256)) + b"\r\n--b--\r\n"
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    async with proxy.client.post(
        proxy.url + "/v1/audio/transcriptions", data=body, headers=headers, expect100=True
    ):
        (seen,) = candidate.seen
    assert (seen.body, seen.headers["Content-Type"]) == (body, headers["Content-Type"])


async def test_a_redirect_is_not_followed_and_stays_on_the_proxy(start_mock, start_proxy, rate):
    async def redirect(request):
        return web.Response(status=307, headers={"Location": f"http://{request.host}/v1/elsewhere"})

    candidate = await start_mock(redirect)
    reply = await (await start_proxy(candidate, sample_rate=rate)).post(chat(), allow_redirects=False)
    assert (reply.status, reply.headers["Location"], len(candidate.seen)) == (307, "/v1/elsewhere", 1)


async def test_a_websocket_keeps_its_subprotocol_messages_and_close_code(start_mock, start_proxy):
    async def echo(request):
        if request.path == "/guarded":
            return web.Response(status=401)
        socket = web.WebSocketResponse(protocols=["realtime"])
        await socket.prepare(request)
        await socket.send_str(await socket.receive_str())
        await socket.send_bytes(await socket.receive_bytes())
        await socket.close(code=4321, message=b"done")
        return socket

    proxy = await start_proxy(await start_mock(echo))
    async with proxy.client.ws_connect(proxy.url + "/v1/realtime", protocols=["other", "realtime"]) as socket:
        await socket.send_str("你好")
        await socket.send_bytes(b"\xff")
        messages = [await socket.receive() for _ in range(3)]
    assert socket.protocol == "realtime"
    assert [message.data for message in messages] == ["你好", b"\xff", 4321]
    assert messages[-1].extra == "done"
    with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
        await proxy.client.ws_connect(proxy.url + "/guarded")


async def test_a_websocket_works_through_a_drain_and_is_cut_at_its_end(start_mock, start_proxy, stack):
    async def echo(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            await socket.send_str(message.data)
        return socket

    running = await stack.enter_async_context(AsyncExitStack())
    proxy = await start_proxy(await start_mock(echo), within=running, drain_seconds=2)
    async with proxy.client.ws_connect(proxy.url + "/v1/realtime") as socket:
        draining = asyncio.create_task(running.aclose())
        await until(lambda: proxy.service.proxy.draining)
        await socket.send_str("still here")
        assert await socket.receive_str() == "still here"
        await draining
        assert (await socket.receive()).type == aiohttp.WSMsgType.CLOSED


@pytest.mark.parametrize("status", [400, 422])
async def test_if_the_added_fields_are_refused_the_original_is_served_and_counted(
    start_mock, start_proxy, status
):
    served = b'{"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]}'

    async def strict(request):
        refused = b"return_token_ids" in await request.read()
        return web.Response(status=status) if refused else web.Response(body=served)

    candidate = await start_mock(strict)
    proxy = await start_proxy(candidate)
    async with proxy.client.post(proxy.url + CHAT, data=ODD) as reply:
        assert (await reply.read(), candidate.seen[1].body) == (served, ODD)
    await proxy.records(1)
    assert proxy.auditor.verdict()["unaudited"] == {"fields_refused": 1}


async def test_the_same_request_is_sampled_at_the_rate_whatever_it_says(start_mock, start_proxy):
    candidate = await start_mock(ok)
    proxy = await start_proxy(candidate, sample_rate=0.5)
    for _ in range(200):
        await proxy.post(chat(seed=1, user="u"), CHAT + "?a=b", headers={"X-Request-Id": "1"})
    assert 55 < len(candidate.calls("return_token_ids")) < 145  # six standard deviations
