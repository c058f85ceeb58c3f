"""What becomes of a sampled request that gets no whole reply, and of those that are relayed untouched."""

import asyncio
import gzip
import json

import pytest
from aiohttp import web

from driftgate.serve.http.request import Request
from driftgate.serve.relay.sampler import RequestSampler
from driftgate.settings import ServeSettings
from tests.doubles import vllm_apis
from tests.support.servers import CHAT, chat, open_stream, until


def refusing(status):
    async def tamper(request, handler):
        return web.json_response({"error": {"code": status}}, status=status)

    return tamper


def ended(record):
    return record.reason or record.outcome, record.neutral


@pytest.mark.parametrize(
    "bad",
    [
        {"model": "nonesuch"},
        {"max_tokens": 10**9},
        {"messages": 1},
        {"stream_options": {}},
        {"n": 2, "stream": True},
    ],
    ids=str,
)
async def test_a_request_that_both_servers_refuse_is_neutral(start_lab, start_proxy, bad):
    proxy = await start_proxy(await start_lab(), await start_lab(served_name="trusted"))
    assert ended(await proxy.audit(chat() | bad)) == ("client_error", True)


@pytest.mark.parametrize("status", [401, 403])
async def test_a_client_without_the_key_is_neutral_and_the_reference_is_not_asked(
    start_lab, start_proxy, status
):
    candidate, reference = await start_lab(), await start_lab()
    candidate.tamper = refusing(status)
    record = await (await start_proxy(candidate, reference)).audit(chat())
    assert (ended(record), reference.seen) == (("client_error", True), [])


async def test_a_body_that_is_not_json_is_neutral_whatever_the_candidate_makes_of_it(start_lab, start_proxy):
    candidate = await start_lab()
    candidate.tamper = refusing(500)
    proxy = await start_proxy(candidate)
    await proxy.client.post(proxy.url + CHAT, data=b"{oops")
    assert [ended(each) for each in await proxy.records(1)] == [("client_error", True)]


async def test_the_reference_gets_the_headers_that_a_refusal_may_rest_on(start_lab, start_proxy):
    async def strict(request, handler):
        return (
            await handler(request) if request.content_type == "application/json" else web.Response(status=415)
        )

    candidate, reference = await start_lab(), await start_lab()
    candidate.tamper = reference.tamper = strict
    proxy = await start_proxy(candidate, reference)
    await proxy.client.post(proxy.url + CHAT, data=json.dumps(chat()))
    await proxy.client.post(
        proxy.url + CHAT,
        data=gzip.compress(json.dumps(chat()).encode()),
        headers={"Content-Encoding": "gzip", "Content-Type": "application/json"},
    )
    assert [ended(each) for each in await proxy.records(2)] == [("client_error", True)] * 2


@pytest.mark.parametrize("theirs", [401, 404, 429, 500])
async def test_a_refusal_that_the_reference_does_not_settle_is_unjudged(start_lab, start_proxy, theirs):
    candidate, reference = await start_lab(), await start_lab()
    candidate.tamper, reference.tamper = refusing(400), refusing(theirs)
    proxy = await start_proxy(candidate, reference, mode="block", on_unfinished="reject")
    assert (await proxy.post(chat())).status == 400
    assert [ended(each) for each in await proxy.records(1)] == [("refusal_unchecked", False)]


async def test_the_reference_gets_no_credential_link_or_harmful_option_of_a_refused_request(
    start_lab, start_proxy
):
    candidate, reference = await start_lab(), await start_lab()
    candidate.tamper = refusing(400)
    proxy = await start_proxy(candidate, reference)
    linked = chat([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/cat.png"}}])
    for body in (linked, chat(prompt_logprobs=20)):
        assert ended(await proxy.audit(body)) == ("refusal_unchecked", False)
    record = await proxy.audit(chat(api_key="sk-1", store=True))
    assert (record.reason, record.cost.probes) == ("candidate_rejected", 1)
    assert [seen.json for seen in reference.seen] == [chat(store=False)]


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize(
    ("faults", "expected"), [({}, ("client_left", True)), ({"weight_bits": 2}, ("violation", False))]
)
async def test_what_a_client_got_before_it_left_is_audited(
    start_lab, start_proxy, listen, api, faults, expected
):
    path, body = {
        "chat": (CHAT, chat(max_tokens=400)),
        "responses": (
            "/v1/responses",
            {"input": "Tell me of the sea.", "max_output_tokens": 400, "temperature": 0},
        ),
        "messages": ("/v1/messages", chat(max_tokens=400)),
    }[api]
    lab = await start_lab(**faults)
    candidate = await vllm_apis.in_front_of(lab, listen)

    async def first_events(request, handler):
        request.writer.write, write, sent = None, request.writer.write, 0

        async def some(chunk, **options):
            nonlocal sent
            await (write(chunk, **options) if (sent := sent + 1) <= 16 else asyncio.Future())

        request.writer.write = some
        return await handler(request)

    candidate.tamper = first_events
    proxy = await start_proxy(candidate, await start_lab())
    async with proxy.client.post(proxy.url + path, json=body | {"model": "lab", "stream": True}) as reply:
        for _ in range(16):
            await reply.content.readuntil(b"\n\n")
        reply.close()
    (record,) = await proxy.records(1)
    assert (ended(record), record.choices[0].checked > 5) == (expected, True)


@pytest.mark.parametrize("ignored", [{"stream": True}, {"n": 3, "temperature": 1}], ids=["stream", "n"])
async def test_a_reply_in_another_shape_than_was_asked_for_is_the_candidates_failure(
    start_lab, start_proxy, ignored
):
    async def ignoring(request, handler):
        body = await request.json()
        request._read_bytes = json.dumps({name: body[name] for name in body.keys() - ignored.keys()}).encode()
        return await handler(request)

    candidate = await start_lab()
    candidate.tamper = ignoring
    record = await (await start_proxy(candidate, await start_lab())).audit(chat(**ignored))
    assert record.reason == "candidate_bad_reply"


@pytest.mark.parametrize("odd", [{"logprobs": {}}, {"top_logprobs": []}, {"return_token_ids": [1]}], ids=str)
async def test_sampling_does_not_make_a_bad_request_valid(start_lab, start_proxy, odd):
    proxy = await start_proxy(await start_lab(), await start_lab())
    assert (await proxy.post(chat(**odd))).status == 400
    assert [ended(each) for each in await proxy.records(1)] == [("client_error", True)]


async def test_the_reference_does_not_generate_at_length_to_settle_a_refusal(
    start_lab, start_mock, start_proxy, monkeypatch
):
    monkeypatch.setattr("driftgate.audit.refusal.MAX_WAIT_SECONDS", 0.05)
    candidate = await start_lab()
    candidate.tamper = refusing(429)
    proxy = await start_proxy(candidate, await start_mock(lambda request: asyncio.Future()))
    record = await proxy.audit(chat(max_tokens=2000))
    assert (record.reason, record.cost.tokens > 2000) == ("refusal_unchecked", True)


async def test_a_client_that_leaves_before_the_stall_limit_is_neutral(start_mock, start_proxy):
    candidate = await start_mock(lambda request: asyncio.Future())
    proxy = await start_proxy(candidate)
    asking = asyncio.create_task(proxy.post(chat()))
    await until(lambda: candidate.seen)
    asking.cancel()
    assert [ended(each) for each in await proxy.records(1)] == [("client_left", True)]


async def test_only_shedding_that_does_not_depend_on_the_request_is_neutral(
    start_lab, start_mock, start_proxy
):
    proxy = await start_proxy(
        await start_lab(), await start_mock(lambda request: asyncio.Future()), queue_mib=0.02
    )
    assert ended(await proxy.audit(chat(max_tokens=200, ignore_eos=True))) == ("queue_full", False)
    for _ in range(8):
        await proxy.post(chat(max_tokens=4))
    assert ended((await proxy.records(2))[1]) == ("queue_full", True)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_control_passes_byte_for_byte_and_is_judged_from_its_text(
    start_lab, start_proxy, monkeypatch, stream
):
    monkeypatch.setattr(RequestSampler, "draw", lambda *_, **__: ("control",))
    lab, candidate = await start_lab(), await start_lab()
    sent = json.dumps(chat(stream=stream, max_tokens=8), indent=1).encode()
    proxy = await start_proxy(candidate, lab)
    async with proxy.client.post(lab.url + CHAT, data=sent) as direct:
        packed = gzip.compress(await direct.read())

    async def compressed(request, handler):
        return web.Response(
            body=packed, content_type=direct.content_type, headers={"Content-Encoding": "gzip"}
        )

    candidate.tamper = compressed
    async with proxy.client.post(proxy.url + CHAT, data=sent, auto_decompress=False) as reply:
        assert (await reply.read(), candidate.seen[0].body) == (packed, sent)
    assert "gzip" in candidate.seen[0].headers["Accept-Encoding"]
    assert [(each.outcome, each.evidence) for each in await proxy.records(1)] == [("clean", "text")]


@pytest.mark.parametrize(
    ("options", "per_sampled"), [({}, 0.1), ({"evidence": "text"}, 0), ({"sample_rate": 1}, 0)]
)
def test_there_is_one_control_for_ten_sampled_requests_as_far_as_any_are_left(options, per_sampled):
    sampler = RequestSampler(ServeSettings(candidate="http://c", reference="http://r", **options))
    request = Request(b"POST", b"/", [], http_1_1=True, keep_alive=True)
    draws = [sampler.draw(request, b"{}", readable=True) for _ in range(20_000)]
    assert draws.count(("control",)) == pytest.approx(draws.count(("base",)) * per_sampled, abs=1.9)


async def test_a_sampled_websocket_is_unread_and_not_refused(start_mock, start_proxy):
    async def accept(request):
        await (peer := web.WebSocketResponse()).prepare(request)
        return peer

    proxy = await start_proxy(await start_mock(accept))
    async with proxy.client.ws_connect(proxy.url + "/v1/realtime"):
        (record,) = await proxy.records(1)
    assert (record.reason, record.neutral) == ("unsupported_route", False)


async def test_a_held_stream_that_turns_out_refused_does_not_wait_for_the_reference(
    start_lab, start_mock, start_proxy
):
    async def refuses_late(request, handler):
        if "return_token_ids" not in await request.json():
            return web.json_response({"error": {"message": "too long", "code": 400}}, status=400)
        stream = await open_stream(request)
        await stream.write(b'data: {"error": {"message": "too long", "code": 400}}\n\n')
        return stream

    candidate, reference = await start_lab(), await start_mock(lambda request: asyncio.Future())
    candidate.tamper = refuses_late
    proxy = await start_proxy(candidate, reference, mode="block", on_unfinished="reject", hold_seconds=0.05)
    reply = await proxy.post(chat(stream=True))
    assert (reply.status, b"too long" in reply.data) == (200, True)
