"""Streams: nothing is held, damaged, invented or added."""

import asyncio
import json

import aiohttp
import openai
import pytest
from aiohttp import web

from driftgate.core.wire.jsontext import dump
from driftgate.core.wire.sse import DONE, data_event
from tests.support.servers import CHAT, chat, completion, events, open_stream

STREAM = chat(stream=True)


def delta(text, finish=None):
    choice = {"index": 0, "delta": {"content": text}, "logprobs": None, "finish_reason": finish}
    return b"data: " + dump({"choices": [choice]}) + b"\n\n"


@pytest.fixture
async def replaying(start_lab, start_mock, start_proxy):
    """A proxy whose candidate sends a real observed stream, as `reshape` cuts it into writes."""

    async def start(reshape, body=STREAM, **options):
        lab = await start_lab()

        async def candidate(request):
            async with aiohttp.request("POST", lab.url + CHAT, data=await request.read()) as reply:
                real = await reply.read()
            response = await open_stream(request)
            for piece in reshape(real):
                await response.write(piece)
                await asyncio.sleep(0)
            return response

        proxy = await start_proxy(await start_mock(candidate), lab, **options)
        reply = await proxy.post(body)
        return reply.data, (await proxy.records(1))[0]

    return start


async def test_each_event_arrives_before_the_next_is_sent(start_mock, start_proxy, rate):
    got_headers, got_first = asyncio.Event(), asyncio.Event()

    async def candidate(request):
        response = await open_stream(request)
        await got_headers.wait()
        await response.write(delta("one"))
        await got_first.wait()
        await response.write(delta("two", "stop"))
        return response

    proxy = await start_proxy(await start_mock(candidate), sample_rate=rate)
    async with asyncio.timeout(30), proxy.client.post(proxy.url + CHAT, json=STREAM) as reply:
        got_headers.set()
        assert await reply.content.readuntil(b"\n\n") == delta("one")
        got_first.set()
        assert await reply.content.read() == delta("two", "stop")
    assert reply.headers["X-Accel-Buffering"] == "no"


def paced(real, piece_bytes):
    """Each event in writes of its own, with pauses in which the proxy goes back to waiting."""
    for event in real.split(b"\n\n")[:-1]:
        event += b"\n\n"
        for start in range(0, len(event), piece_bytes):
            yield from (event[start : start + piece_bytes], b"", b"", b"")


@pytest.mark.parametrize("piece_bytes", [700, 1 << 20])
async def test_small_and_large_events_keep_their_order_and_lose_the_audits_fields(replaying, piece_bytes):
    sent = []

    def uneven(real):
        for number, event in enumerate(events(real)):
            sent.append(event | {"note": f"{number} " * (20_000 if number % 5 == 2 else 1)})
        return paced(b"".join(map(data_event, [*map(dump, sent), DONE])), piece_bytes)

    data, record = await replaying(uneven)
    assert [event["note"] for event in events(data)] == [event["note"] for event in sent]
    assert b"token_id:" not in data
    assert data.endswith(data_event(DONE))
    assert (record.outcome, record.traits.reply_tokens) == ("clean", 32)


async def test_block_mode_holds_events_that_come_one_by_one(replaying):
    def spoiled(real):
        return paced(real.replace(b'"content":""', b'"content":"not the tokens"', 1), 1 << 20)

    data, record = await replaying(spoiled, mode="block")
    assert (json.loads(data)["error"]["code"], record.withheld) == ("policy_violation", True)


async def test_a_line_of_five_mebibytes_arrives_whole_and_is_audited(replaying):
    long = "x" * (5 << 20)
    data, record = await replaying(
        lambda real: [real.replace(b'"content":""', b'"content":"","note":"%s"' % long.encode(), 1)]
    )
    assert events(data)[0]["choices"][0]["delta"]["note"] == long
    assert record.outcome == "clean"


async def test_characters_cut_at_every_byte_arrive_whole(replaying):
    text = "你好🦊\u2028\u2029\u0085"

    def bytewise(real):
        stream = real.replace(b'"content":""', b'"content":"","note":"%s"' % text.encode(), 1)
        return [stream[at : at + 1] for at in range(len(stream))]

    data, record = await replaying(bytewise, chat(stream=True, max_tokens=3))
    assert text.encode() in data
    assert (record.outcome, record.traits.reply_tokens) == ("clean", 3)


async def test_bare_fields_crlf_and_comments_are_passed_on_and_understood(replaying):
    data, record = await replaying(
        lambda real: [b": ping\r\n\r\n", real.replace(b"data: ", b"data:").replace(b"\n", b"\r\n")]
    )
    assert data.startswith(b": ping\r\n\r\ndata:{")
    assert data.endswith(b"}\r\n\r\ndata:[DONE]\r\n\r\n")
    assert b"token_id:" not in data
    assert record.outcome == "clean"


async def test_a_candidate_that_dies_midway_is_an_error_and_never_a_stop(start_mock, start_proxy, rate):
    async def candidate(request):
        response = await open_stream(request)
        await response.write(delta("one"))
        request.transport.close()
        return response

    proxy = await start_proxy(await start_mock(candidate), sample_rate=rate)
    with pytest.raises(aiohttp.ClientPayloadError):
        await proxy.post(STREAM)
    async with openai.AsyncOpenAI(base_url=proxy.url + "/v1", api_key="k", max_retries=0) as sdk:
        stream = await sdk.chat.completions.create(**STREAM)
        assert (await anext(stream)).choices[0].finish_reason is None
        with pytest.raises(openai.APIError, match="connection to the model server failed"):
            await anext(stream)
    assert [record.reason for record in await proxy.records(2 * rate)] == ["candidate_broke_off"] * 2 * rate


@pytest.mark.parametrize(
    ("ending", "reason"),
    [(b'data: {"error":{"code":500}}\n\ndata: [DONE]\n\n', "candidate_error"), (b"", "candidate_broke_off")],
)
async def test_a_stream_that_ends_badly_is_passed_on_and_is_no_pass(replaying, ending, reason):
    data, record = await replaying(lambda real: [b"\n\n".join(real.split(b"\n\n")[:4]) + b"\n\n" + ending])
    assert data.endswith(b"\n\n" + ending)
    assert (record.outcome, record.reason) == ("error", reason)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        chat(),
        chat(logprobs=False),
        chat(logprobs=True, top_logprobs=3),
        chat(return_token_ids=True),
        chat(temperature=1, seed=1, stop=["the"]),
        completion(),
        completion(logprobs=0),
        completion(echo=True),
    ],
)
async def test_a_sampled_reply_is_what_the_candidate_would_have_sent(start_lab, start_proxy, body, stream):
    lab = await start_lab()
    sampled, plain = await start_proxy(lab, lab), await start_proxy(lab, lab, sample_rate=0, run="plain")

    async def reply(proxy, salt):
        data = (await proxy.post(body | {"stream": stream, "cache_salt": salt})).data
        return [chunk | {"id": 0, "created": 0} for chunk in (events(data) if stream else [json.loads(data)])]

    assert await reply(sampled, "a") == await reply(plain, "b")
    assert not {"logprob_token_ids", "stream_options"} & lab.seen[0].json.keys()


async def test_vllms_refusal_inside_a_200_stream_gets_the_original_request_served(start_mock, start_proxy):
    async def candidate(request):
        response = await open_stream(request)
        refused = b'data: {"error": {"message": "too many logprobs", "code": 400}}\n\ndata: [DONE]\n\n'
        await response.write(refused if "logprobs" in await request.json() else delta("fine", "stop"))
        return response

    proxy = await start_proxy(await start_mock(candidate))
    assert (await proxy.post(STREAM)).data == delta("fine", "stop")
    assert (await proxy.records(1))[0].reason == "fields_refused"


async def test_a_reply_of_unexpected_shape_reaches_the_client_as_it_came(start_mock, start_proxy):
    async def candidate(request):
        return web.Response(body=b'{"choices": [1, 2]}', content_type="application/json")

    proxy = await start_proxy(await start_mock(candidate))
    assert (await proxy.post(chat())).data == b'{"choices": [1, 2]}'
    assert (await proxy.records(1))[0].reason == "candidate_bad_reply"
