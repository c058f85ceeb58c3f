"""The cheap trials, beside live traffic."""

import asyncio

import pytest
from aiohttp import web
from structlog.testing import capture_logs

from driftgate.audit.doctor import preflight
from tests.support.servers import chat


async def shown(proxy):
    async with proxy.client.get(proxy.service.admin_url + "/verdict") as reply:
        return (await reply.json())["doctor"]


async def statuses(proxy, wanted=lambda found: True):
    async with asyncio.timeout(30):
        while True:
            report = await shown(proxy)
            found = {(each["trial"], each["server"]): each["status"] for each in report["results"]}
            if report["state"] == "done" and wanted(found):
                return found
            await asyncio.sleep(0.01)


@pytest.fixture
async def pair(start_lab):
    return await start_lab(), await start_lab()


async def test_it_costs_a_few_tokens_and_sends_no_chosen_ids(start_proxy, pair):
    found = await statuses(await start_proxy(*pair, preflight="auto", candidate_logprobs="auto"))
    assert set(found.values()) == {"ok"}
    assert {trial for trial, _ in found} == {"identity", "tokenizer", "template", "logprobs"}
    for server in pair:
        assert 0 < sum(seen.json["max_tokens"] for seen in server.generations) <= 4
        assert not server.calls("logprob_token_ids")


async def test_off_makes_no_call(start_proxy, pair):
    proxy = await start_proxy(*pair, preflight="off")
    await asyncio.sleep(0.1)
    assert await shown(proxy) == {"state": "off", "results": []}
    assert not pair[0].seen + pair[1].seen


async def test_a_problem_is_one_warning_and_traffic_flows(start_proxy, start_lab):
    with capture_logs() as logs:
        proxy = await start_proxy(await start_lab(double_bos=True), await start_lab(), preflight="auto")
        await statuses(proxy)
    warnings = [(each["log_level"], each["trial"]) for each in logs if each["event"] == "preflight"]
    assert warnings == [("warning", "template")]
    assert (await proxy.post(chat())).status == 200


@pytest.mark.parametrize("which", [0, 1])
async def test_it_waits_for_a_server_and_runs_again_on_its_replacement(start_proxy, pair, which):
    pair[which].loading = True
    proxy = await start_proxy(*pair, preflight="auto")
    server = (proxy.auditor.candidate, proxy.auditor.reference)[which]
    assert (await shown(proxy))["state"] == "waiting"
    pair[which].loading = False
    assert (await statuses(proxy))["tokenizer", "pair"] == "ok"

    async def other_tokens(request, handler):
        return web.json_response({"tokens": [1]}) if request.path == "/tokenize" else await handler(request)

    pair[which].version, pair[which].tamper = "9.9", other_tokens
    await server.identify()
    assert (await statuses(proxy))["tokenizer", "pair"] == "unfit"
    assert "9.9" in str(proxy.auditor.verdict()["run"])  # the auditor still hears of the change


async def test_a_trial_that_hangs_holds_up_neither_readiness_nor_traffic(start_proxy, pair):
    async def hang(request, handler):
        await asyncio.Event().wait()

    pair[1].tamper = hang
    proxy = await start_proxy(*pair, preflight="auto")
    assert (await proxy.post(chat())).status == 200
    async with proxy.client.get(proxy.service.admin_url + "/readyz") as reply:
        assert reply.status == 200
    assert (await shown(proxy))["state"] == "running"


async def test_a_busy_server_is_unknown_and_is_tried_again(start_proxy, pair, monkeypatch):
    async def busy(request, handler):
        return web.Response(status=503)

    monkeypatch.setattr(preflight, "RETRY_SECONDS", 0.1)
    pair[1].tamper = busy
    proxy = await start_proxy(*pair, preflight="auto")
    assert (await statuses(proxy))["tokenizer", "pair"] == "unknown"
    pair[1].tamper = None
    assert await statuses(proxy, lambda found: found["tokenizer", "pair"] == "ok")
