"""Log mode never costs a client anything. Block mode withholds what it should, and only that."""

import asyncio
import json
import sqlite3

import openai
import pytest
from aiohttp import web

from driftgate.runs import recorder
from tests.support.servers import chat, completion, events, rewriting, until

RUBBISH = [
    b"<html>",
    b"[]",
    b'{"choices": [%s0]}' % (b"0," * 3_000_000),
    b"{}",
    b'{"choices": [{"prompt_logprobs": null}]}',
    b'{"choices": [{"prompt_logprobs": [], "logprobs": {"token_logprobs": ["a"]}}]}',
]


async def hang(request):
    await asyncio.Future()


@pytest.mark.parametrize("body", RUBBISH, ids=lambda body: repr(body[:20]))
async def test_a_reference_that_answers_rubbish_fails_no_request_and_convicts_nobody(
    start_lab, start_mock, start_proxy, body
):
    async def rubbish(request):
        return web.Response(body=body)

    proxy = await start_proxy(await start_lab(), await start_mock(rubbish))
    assert (await proxy.post(chat())).status == 200
    (record,) = await proxy.records(1)
    assert (record.outcome, record.reason) == ("error", "reference_bad_reply")


async def test_a_dead_reference_fails_no_request_and_not_readiness(start_lab, start_proxy):
    proxy = await start_proxy(await start_lab())
    assert (await proxy.audit(chat())).reason == "reference_unreachable"
    for path in ("/healthz", "/readyz", "/verdict"):
        async with proxy.client.get(proxy.service.admin_url + path) as reply:
            assert reply.status == 200


async def test_with_a_hung_reference_replies_come_while_the_queue_sheds(start_lab, start_mock, start_proxy):
    proxy = await start_proxy(await start_lab(), await start_mock(hang), queue_mib=0.1)
    replies = [await proxy.post(chat(stream=True, ignore_eos=True)) for _ in range(10)]
    assert [len(events(reply.data)) for reply in replies] == [33] * 10
    assert not any(b"token_id:" in reply.data for reply in replies), "shed samples are still cleaned"
    await proxy.records(5)
    verdict = proxy.auditor.verdict()
    assert verdict["unaudited"].keys() == {"queue_full"}
    assert 0 < (await proxy.service.proxy.meter())["queue_bytes",] <= 0.1 * 2**20


async def test_a_ledger_that_fails_costs_no_request_and_catches_up(start_lab, start_proxy, monkeypatch):
    monkeypatch.setattr(recorder, "RETRY_SECONDS", 0.01)
    lab = await start_lab()
    proxy = await start_proxy(lab, lab)
    await proxy.audit(chat("first"))
    with sqlite3.connect(proxy.settings.ledger) as db:
        db.execute(
            "CREATE TRIGGER full BEFORE INSERT ON audits BEGIN SELECT RAISE(ABORT, 'disk is full'); END"
        )
        assert (await proxy.post(chat("second"))).status == 200
        await until(lambda: proxy.auditor.verdict()["audits"]["clean"] == 2)
        assert "disk is full" in proxy.auditor.verdict()["ledger"]["problem"]
        db.execute("DROP TRIGGER full")
    await until(lambda: proxy.auditor.verdict()["ledger"] == {"problem": None, "unsaved": 0, "lost": 0})
    assert len(await proxy.records(2)) == 2


async def test_a_bug_on_the_audit_side_costs_no_request(start_lab, start_proxy, monkeypatch):
    lab = await start_lab()
    proxy = await start_proxy(lab, lab)
    monkeypatch.setattr(
        type(proxy.auditor.candidate.engine.dialect),
        "observe",
        lambda self, request, logprobs: {}["a secret prompt"],
    )
    assert (await proxy.post(chat())).status == 200
    (record,) = await proxy.records(1)
    assert (record.reason, record.detail.split()[0]) == ("internal", "KeyError")
    assert "secret" not in record.detail


async def test_log_mode_delivers_a_violation(start_lab, start_proxy):
    proxy = await start_proxy(await start_lab(weight_bits=4), await start_lab())
    assert (await proxy.post(chat())).status == 200
    (record,) = await proxy.records(1)
    assert (record.outcome, record.withheld) == ("violation", False)


@pytest.mark.parametrize("stream", [False, True])
async def test_block_mode_makes_the_sdk_raise_once_and_leaks_nothing(start_lab, start_proxy, stream):
    candidate = await start_lab(weight_bits=4)
    proxy = await start_proxy(candidate, await start_lab(), mode="block")
    async with openai.AsyncOpenAI(base_url=proxy.url + "/v1", api_key="k") as sdk:
        with pytest.raises(openai.APIStatusError) as error:
            await sdk.chat.completions.create(**chat(stream=stream))
    (record,) = await proxy.records(1)
    assert (error.value.status_code, error.value.code, len(candidate.seen)) == (502, "policy_violation", 1)
    assert record.withheld
    assert record.id in error.value.message


@pytest.mark.parametrize("stream", [False, True])
async def test_block_mode_releases_a_clean_reply_only_after_its_audit(start_lab, start_proxy, stream):
    reference = await start_lab()
    proxy = await start_proxy(await start_lab(dtype="bfloat16"), reference, mode="block")
    async with proxy.client.post(proxy.url + "/v1/chat/completions", json=chat(stream=stream)) as reply:
        assert (reply.status, len(reference.calls("prompt_logprobs"))) == (200, 1)
        assert b'"finish_reason":"length"' in await reply.read()


async def test_a_check_whose_action_is_log_withholds_nothing(start_lab, start_proxy, write_policy):
    policy = write_policy("drift.action = 'log'\nkl.action = 'log'")
    proxy = await start_proxy(await start_lab(weight_bits=4), await start_lab(), mode="block", policy=policy)
    assert (await proxy.post(chat(temperature=1, seed=1))).status == 200
    assert (await proxy.post(chat(temperature=0))).status == 502
    assert [(record.outcome, record.withheld) for record in await proxy.records(2)] == [
        ("violation", False), ("violation", True),
    ]  # fmt: skip


@pytest.mark.parametrize(("choice", "status"), [("release", 200), ("reject", 503)])
@pytest.mark.parametrize("why", ["hung", "dead", "shed at once", "shed midway"])
async def test_an_unfinished_audit_goes_the_way_the_operator_chose(
    start_lab, start_mock, start_proxy, dead, why, choice, status
):
    reference = dead if why == "dead" else await start_mock(hang)
    options = {"mode": "block", "on_unfinished": choice, "hold_seconds": 0.05}
    options["queue_mib"] = {"shed at once": 0.0001, "shed midway": 0.005}.get(why, 1)
    reply = await (await start_proxy(await start_lab(), reference, **options)).post(chat(stream=True))
    assert reply.status == status
    if choice == "release":
        assert len(events(reply.data)) == 33
    else:
        assert json.loads(reply.data)["error"]["code"] == "audit_unfinished"


async def test_a_gate_that_fails_closed_is_not_opened_by_a_gap_on_the_audits_side(start_lab, start_proxy):
    candidate = await start_lab()
    candidate.tamper = rewriting(lambda reply: reply.update(prompt_token_ids=None))
    proxy = await start_proxy(candidate, await start_lab(), mode="block", on_unfinished="reject")
    assert (await proxy.post(chat())).status == 503
    assert (await proxy.post(completion(echo=True))).status == 200, "no audit could ever judge this kind"
