"""The verdict on live traffic: runs, the breaker, and heavier sampling."""

import asyncio
import gzip
import json
import sqlite3
from contextlib import AsyncExitStack, closing
from unittest.mock import ANY

import pytest
from aiohttp import web

from driftgate.core.verdict import Situation, Tally, statement
from driftgate.lab import Faults
from tests.support.servers import CHAT, chat, completion, until


async def fail(proxy):
    for number in range(3):
        await proxy.audit(chat(f"Question {number}"))
        if proxy.auditor.verdict()["verdict"] == "fail":
            return
    pytest.fail("three violations did not fail the run")


async def admin(proxy, method, path, **options):
    async with proxy.client.request(method, proxy.service.admin_url + path, **options) as reply:
        return reply.status, await reply.json()


ENCODINGS = {"gzip": (gzip.compress, gzip.decompress), "utf-8": (bytes, bytes)}
"""Some clients name a charset as their plain body's encoding."""


async def post_encoded(proxy, body, encoding):
    data, headers = ENCODINGS[encoding][0](json.dumps(body).encode()), {"Content-Encoding": encoding}
    async with proxy.client.post(proxy.url + CHAT, data=data, headers=headers) as reply:
        await reply.read()


async def test_a_fail_rejects_generation_and_nothing_else(start_lab, start_proxy):
    candidate = await start_lab(kv_bits=4)
    proxy = await start_proxy(candidate, await start_lab(), mode="block")
    await fail(proxy)
    served = len(candidate.seen)
    unaudited = ("/completion", "/generate_stream", "/v1/models/m:generateContent")
    for path in ("/v1/chat/completions", "/v1/completions/", "/v1/responses", "/v1/messages", *unaudited):
        reply = await proxy.post(chat(), path)
        assert (reply.status, json.loads(reply.data)["error"]["code"]) == (503, "breaker_tripped")
    assert len(candidate.seen) == served
    assert (await proxy.post({"prompt": "a"}, "/tokenize")).status == 200
    assert (await admin(proxy, "GET", "/readyz"))[0] == 200
    assert (await admin(proxy, "GET", "/verdict"))[1]["breaker"] == {
        "tripped": True,
        "on_fail": "reject",
        "scope": "run",
        "blamed": ANY,
        "models": [],
    }


@pytest.mark.parametrize("options", [{"mode": "log"}, {"mode": "block", "on_fail": "continue"}])
async def test_without_the_breaker_a_fail_is_only_reported(start_lab, start_proxy, options):
    candidate = await start_lab(kv_bits=4)
    proxy = await start_proxy(candidate, await start_lab(), **options)
    await fail(proxy)
    assert (await proxy.audit(chat("One more"))).outcome == "violation"


async def test_failover_uses_the_clients_key_and_the_references_model_name(start_lab, start_proxy):
    reference = await start_lab(served_name="trusted")
    options = {"mode": "block", "on_fail": "reference", "reference_key": "audits"}
    proxy = await start_proxy(await start_lab(kv_bits=4), reference, **options)
    await fail(proxy)
    assert not reference.calls("logprob_token_ids"), "it would wipe the logprobs of the clients served there"
    for headers in ({"Authorization": "Bearer clients"}, {}):
        reply = await proxy.post(chat(stream=True), headers=headers)
        assert (reply.status, reply.headers["X-Driftgate-Served-By"]) == (200, "reference")
        assert reference.seen[-1].headers.get("Authorization") == headers.get("Authorization")
        assert reference.seen[-1].json == chat(stream=True, model="trusted")


@pytest.mark.parametrize("encoding", ENCODINGS)
async def test_failover_renames_the_model_of_an_encoded_request(start_lab, start_mock, start_proxy, encoding):
    async def answer(request):
        return web.json_response({})

    reference, options = await start_mock(answer), {"on_fail": "reference", "model_map": "lab=trusted"}
    proxy = await start_proxy(await start_lab(), reference, mode="block", **options)
    proxy.auditor.recorder.run.tally.enforced.failed = True
    await proxy.service.proxy.audit_server.sync()
    await post_encoded(proxy, chat(), encoding)
    (seen,) = (each for each in reference.seen if each.headers.get("Content-Encoding") == encoding)
    assert json.loads(ENCODINGS[encoding][1](seen.body)) == chat(model="trusted")


async def test_the_breaker_stays_tripped_across_restarts_until_it_is_reset(start_lab, start_proxy):
    pair = await start_lab(kv_bits=4), await start_lab()
    async with AsyncExitStack() as first:
        await fail(await start_proxy(*pair, within=first, mode="block"))
    async with AsyncExitStack() as second:
        proxy = await start_proxy(*pair, within=second, mode="block", sample_rate=0)
        assert (await proxy.post(chat())).status == 503
        assert (await admin(proxy, "POST", "/breaker/reset"))[1]["reset"]
        assert (await proxy.post(chat())).status == 200
        assert not (await admin(proxy, "POST", "/breaker/reset"))[1]["reset"]
    proxy = await start_proxy(*pair, mode="block", sample_rate=0)
    assert (await proxy.post(chat())).status == 200


async def test_a_reset_needs_the_token_and_never_comes_from_a_web_page(start_lab, start_proxy):
    proxy = await start_proxy(await start_lab(), admin_token="secret")
    token = {"Authorization": "Bearer secret"}
    tries = [{}, {"Authorization": "Bearer wrong"}, token | {"Origin": "http://127.0.0.1:1"}, token]
    statuses = [(await admin(proxy, "POST", "/breaker/reset", headers=headers))[0] for headers in tries]
    assert statuses == [403, 403, 403, 200]


BAD_CLIENTS = [
    lambda n: chat(f"{n}", logit_bias={str(n): 100}),
    lambda n: chat(f"{n}", logit_bias=dict.fromkeys(map(str, range(256, 525)), -100)),
    lambda n: chat(f"{n}", repetition_penalty=50, frequency_penalty=2, presence_penalty=-2),
    lambda n: chat(f"{n}", temperature=100, seed=n, ignore_eos=True),
    lambda n: chat(f"{n}", min_tokens=32, n=4, temperature=2, seed=n),
    lambda n: completion([n] * 200),
    lambda n: completion([n, 99999]),
    lambda n: chat("word " * 5000),
    lambda n: chat(f"{n}", top_logprobs=3),
    lambda n: chat(f"{n}", model=f"<script>{n}"),
    lambda n: chat("Out of range float values are not JSON compliant", max_tokens="x"),
    lambda n: {"messages": n},
]


async def test_bad_client_requests_alone_convict_nobody(start_lab, start_proxy):
    proxy = await start_proxy(await start_lab(dtype="bfloat16"), await start_lab(), mode="block")
    for number in range(5):
        for request in BAD_CLIENTS:
            assert (await proxy.post(request(number))).status in (200, 400, 404)
    records = await proxy.records(5 * len(BAD_CLIENTS))
    assert {record.outcome for record in records} == {"clean", "skipped"}


async def test_the_live_verdict_is_the_fold_of_the_ledger(start_lab, start_proxy):
    proxy = await start_proxy(await start_lab(rope_base=10_000, rope_from=1024), await start_lab())
    for number in range(3):
        await proxy.audit(chat(f"Question {number}"))
        await proxy.audit(chat(f"Question {number}"))
        await proxy.audit(completion([300 + (number + at * at) % 200 for at in range(1100)], ignore_eos=True))
    tally = Tally(proxy.auditor.policy)
    for record in await proxy.records(9):
        tally.add(record)
    folded = statement(tally, Situation(0))
    assert folded.items() <= proxy.auditor.verdict().items()
    assert (folded["reasons"][0]["slice"], folded["evidence"]["repeats"]) == ("prompt_tokens>=1024", 3)


async def test_rare_requests_can_be_sampled_more_heavily(start_lab, start_proxy):
    lab = await start_lab()
    proxy = await start_proxy(lab, lab, sample_rate=0, large_sample_rate=1, tools_sample_rate=1)
    for body in (chat(), chat(user="u" * 4096), chat("With tools", tools=[{"type": "function"}])):
        await proxy.post(body)
    assert sorted(record.traits.drawn for record in await proxy.records(2)) == [("large",), ("tools",)]
    assert proxy.auditor.verdict()["slices"].keys() == {"request_bytes>=4096", "tools"}


@pytest.mark.parametrize("encoding", ENCODINGS)
async def test_an_encoded_request_does_not_dodge_the_heavier_rates(start_mock, start_proxy, encoding):
    async def answer(request):
        return web.json_response({})

    candidate = await start_mock(answer)
    proxy = await start_proxy(candidate, sample_rate=0, tools_sample_rate=1, large_sample_rate=1)
    for body in (chat(), chat("With tools " * 20, tools=[{"type": "function"}]), chat("Long " * 1000)):
        await post_encoded(proxy, body, encoding)
    traits = [record.traits for record in await proxy.records(2, seconds=5)]
    assert {each.drawn: each.request_bytes > 4096 for each in traits} == {("tools",): False, ("large",): True}


async def test_gzip_in_too_many_members_is_relayed_and_counts_as_unjudged(start_mock, start_proxy):
    async def answer(request):
        return web.json_response({"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}]})

    candidate = await start_mock(answer)
    proxy = await start_proxy(candidate)
    data = gzip.compress(json.dumps(chat()).encode()) + gzip.compress(b"") * 16
    async with proxy.client.post(proxy.url + CHAT, data=data, headers={"Content-Encoding": "gzip"}) as reply:
        assert reply.status == 200
    assert data in [each.body for each in candidate.seen]
    (record,) = await proxy.records(1, seconds=5)
    assert (record.outcome, record.reason, record.neutral) == ("skipped", "encoded_request", False)


async def test_a_new_build_or_policy_starts_a_new_run_and_the_old_build_resumes_its_own(
    start_lab, start_proxy
):
    candidate, reference = await start_lab(kv_bits=4), await start_lab()
    proxy = await start_proxy(candidate, reference, mode="block")
    await fail(proxy)
    other = await start_proxy(candidate, reference, policy="near-tie")
    assert sum(other.auditor.verdict()["audits"].values()) == 0

    async def replaced_by(version):
        candidate.version = version
        await proxy.auditor.candidate.identify()
        await until(lambda: proxy.auditor.recorder.run.loaded)
        return proxy.auditor.verdict()["verdict"], proxy.auditor.recorder.run.tripped

    assert await replaced_by("0.33.0") == ("undecided", False)
    assert await replaced_by(None) == ("fail", True)


async def test_a_resumed_run_decides_nothing_until_the_candidate_has_said_what_it_is(start_lab, start_proxy):
    candidate, reference = await start_lab(kv_bits=4), await start_lab()
    async with AsyncExitStack() as first:
        await fail(await start_proxy(candidate, reference, within=first))
    candidate.loading = True
    proxy = await start_proxy(candidate, reference)
    stated = proxy.auditor.verdict()
    assert (stated["verdict"], stated["audits"]["violation"] > 0) == ("undecided", True)
    candidate.loading = False
    await until(lambda: proxy.auditor.verdict()["verdict"] == "fail")


async def test_a_waiver_lifts_one_check_for_one_build(start_lab, start_proxy, write_policy):
    policy = write_policy("[[waivers]]\ncheck='kl'\nbuild='b1'\nreason='new kernel'\nexpires=2999-01-01")
    pair = await start_lab(weight_bits=4), await start_lab()
    for build, has_kl in (("b1", False), ("b2", True)):
        record = await (await start_proxy(*pair, policy=policy, run=build)).audit(chat())
        checks = {finding.check for finding in record.findings}
        assert ("kl" in checks, "drift" in checks) == (has_kl, True)


async def test_a_bad_deploy_is_not_held_against_the_build_before_it(start_lab, start_proxy):
    candidate = await start_lab()
    proxy = await start_proxy(candidate, await start_lab(), mode="block")
    good = proxy.auditor.recorder.run
    candidate.engine.faults, candidate.version = Faults(weight_bits=3), "0.33.0"
    replies = await asyncio.gather(*(proxy.post(chat(f"Question {number}")) for number in range(4)))
    assert {reply.status for reply in replies} == {502}
    await until(lambda: good.tally.outcomes["violation"] == 4)
    assert not good.tripped


async def test_neither_a_locked_or_damaged_ledger_nor_a_new_reference_resets_the_breaker(
    start_lab, start_proxy
):
    candidate, reference = await start_lab(kv_bits=4), await start_lab()
    async with AsyncExitStack() as first:
        proxy = await start_proxy(candidate, reference, within=first, mode="block")
        await fail(proxy)
        reference.version = "0.33.0"
        await proxy.auditor.reference.identify()
        assert (await proxy.post(chat())).status == 503
    with closing(sqlite3.connect(proxy.settings.ledger)) as db:
        db.execute("UPDATE audits SET record = '{'")
        db.commit()
        db.execute("BEGIN IMMEDIATE")
        proxy = await start_proxy(candidate, reference, mode="block")
        assert (await proxy.post(chat())).status == 503
    stated = proxy.auditor.verdict()
    assert (stated["verdict"], stated["reasons"][0]["code"]) == ("fail", "tripped")


@pytest.mark.parametrize("stream", [False, True])
async def test_an_error_that_quotes_the_client_is_no_evidence_of_nan(start_mock, start_proxy, stream):
    error = {"error": {"message": "Out of range float values are not JSON compliant", "code": 400}}

    async def echo(request):
        if not stream:
            return web.json_response(error, status=400)
        return web.Response(
            body=b"data: %s\n\n" % json.dumps(error).encode(), content_type="text/event-stream"
        )

    proxy = await start_proxy(
        await start_mock(echo), await start_mock(echo), mode="block", on_unfinished="reject"
    )
    assert b"Out of range" in (await proxy.post(chat(stream=stream))).data
    assert (await proxy.records(1))[0].reason == "client_error"
