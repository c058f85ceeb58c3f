"""Changing a running proxy, who may do so, and what it announces."""

import asyncio
import ssl

import pytest
import trustme
from aiohttp import web

from driftgate.core.config import ConfigError
from driftgate.lab import LabConfig, create_app
from driftgate.serve.admin import retention, webhook
from tests.support.servers import CHAT, Backend, chat, open_stream, until

CHANGES = [("PATCH", "/settings"), ("POST", "/policy/reload"), ("POST", "/runs"), ("POST", "/breaker/reset")]


async def admin(proxy, method, path, **options):
    url = proxy.service.admin_url.replace("0.0.0.0", "127.0.0.1")
    async with proxy.client.request(method, url + path, **options) as reply:
        return reply.status, await reply.json()


async def test_the_rate_and_the_mode_change_for_the_next_request(start_lab, start_proxy):
    proxy = await start_proxy(await start_lab(weight_bits=3), await start_lab(), sample_rate=0, mode="block")
    assert (await proxy.post(chat())).status == 200
    assert (await admin(proxy, "PATCH", "/settings", json={"sample_rate": 1}))[1]["sample_rate"] == 1
    assert (await proxy.post(chat())).status == 502
    await admin(proxy, "PATCH", "/settings", json={"mode": "log"})
    assert (await proxy.post(chat())).status == 200


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"mode": "block", "sample_rate": 2}', "sample_rate should be less than or equal to 1"),
        (b'{"sample_rate": NaN}', "sample_rate should be"),
        (b'{"sample-rate": 0.5}', "Did you mean sample_rate?"),
        (b"sample_rate=1", "should be a JSON object"),
    ],
)
async def test_a_bad_change_changes_nothing(start_proxy, dead, body, words):
    proxy = await start_proxy(dead)
    before = proxy.service.proxy.adjustable
    status, answer = await admin(proxy, "PATCH", "/settings", data=body)
    assert (status, words in answer["error"], proxy.service.proxy.adjustable) == (400, True, before)


async def test_a_reloaded_policy_applies_and_a_bad_one_leaves_the_old_in_force(
    start_lab, start_proxy, write_policy
):
    policy = write_policy("version = 1")
    proxy = await start_proxy(await start_lab(weight_bits=4), await start_lab(), policy=policy)
    run = proxy.auditor.recorder.run.id
    write_policy("[kl]\nmax_mean_kll = 1")
    status, answer = await admin(proxy, "POST", "/policy/reload")
    assert (status, "Did you mean max_mean_kl?" in answer["error"]) == (400, True)
    assert "kl" in {finding.check for finding in (await proxy.audit(chat())).findings}
    write_policy("version = 1  # and a comment")
    assert await admin(proxy, "POST", "/policy/reload") == (200, {"changed": False, "run": run})
    write_policy("kl.action = 'off'")
    assert (await admin(proxy, "POST", "/policy/reload"))[1]["run"] != run
    assert "kl" not in (await proxy.audit(chat())).choices[0].measures


async def test_no_change_drops_an_open_stream(start_mock, start_proxy, write_policy):
    go_on = asyncio.Event()

    async def slow(request):
        response = await open_stream(request)
        await response.write(b"data: 1\n\n")
        await go_on.wait()
        await response.write(b"data: 2\n\n")
        return response

    proxy = await start_proxy(await start_mock(slow), policy=write_policy("version = 1"))
    async with proxy.client.post(proxy.url + CHAT, json=chat(stream=True)) as reply:
        write_policy("kl.action = 'off'")
        for method, path in CHANGES:
            assert (await admin(proxy, method, path, json={"mode": "block"}))[0] == 200
        go_on.set()
        assert await reply.read() == b"data: 1\n\ndata: 2\n\n"


@pytest.mark.parametrize(("method", "path"), CHANGES)
async def test_a_change_needs_the_token_and_never_comes_from_a_page(start_proxy, dead, method, path):
    async def status(proxy, **headers):
        return (await admin(proxy, method, path, json={}, headers=headers))[0]

    bearer = {"Authorization": "Bearer t0ken"}
    plain, guarded = await start_proxy(dead), await start_proxy(dead, admin_token="t0ken")
    assert [await status(plain), await status(plain, Origin="https://a.example")] == [200, 403]
    assert [await status(guarded), await status(guarded, Authorization="Bearer no")] == [403, 403]
    assert [await status(guarded, **bearer), await status(guarded, **bearer, Origin="null")] == [200, 403]
    exposed = plain.settings.model_copy(update={"admin": plain.settings.admin._replace(host="192.0.2.1")})
    plain.service.proxy.audit_server.use(exposed)
    assert await status(plain) == 403


async def test_a_fleet_announces_each_change_of_verdict_once(start_lab, start_mock, start_proxy, monkeypatch):
    monkeypatch.setattr(webhook, "WATCH_SECONDS", 0.01)
    monkeypatch.setattr(webhook, "RETRY_SECONDS", (0.01,))
    heard = []

    async def hear(request):
        heard.append(await request.json())
        return web.Response(status=503 if len(heard) == 1 else 200)

    pair, hook = (await start_lab(weight_bits=3), await start_lab()), await start_mock(hear)
    one, other = [await start_proxy(*pair, webhook=hook.url + "/secret") for _ in range(2)]
    for number in range(4):
        await one.audit(chat(f"Question {number}"))
    await until(lambda: len(heard) == 2 and other.auditor.verdict()["verdict"] == "fail")
    await admin(one, "POST", "/runs")
    await until(lambda: len(heard) >= 3 and other.auditor.verdict()["verdict"] == "undecided")
    assert [(each["previous"], each["verdict"]) for each in heard] == [
        *[("undecided", "fail")] * 2,  # the first was refused
        ("fail", "undecided"),
    ]


async def test_trace_and_request_ids_pass_through_and_are_stored_unless_they_are_text(start_lab, start_proxy):
    lab, trace = await start_lab(), f"00-{'ab' * 16}-{'cd' * 8}-01"
    proxy = await start_proxy(lab, await start_lab())
    record = await proxy.audit(chat(), headers={"traceparent": trace, "X-Request-Id": "req-1"})
    assert (record.traceparent, record.request_id) == (trace, "req-1")
    assert (lab.seen[0].headers["traceparent"], lab.seen[0].headers["X-Request-Id"]) == (trace, "req-1")
    assert (await proxy.audit(chat(), headers={"X-Request-Id": "my secret prompt"})).request_id is None


async def test_keep_days_prunes_a_running_proxys_ledger(start_lab, start_proxy, monkeypatch):
    monkeypatch.setattr(retention, "PRUNE_SECONDS", 0.01)
    lab = await start_lab()
    proxy = await start_proxy(lab, lab, keep_days=1e-9)
    await proxy.post(chat())
    await until(lambda: proxy.auditor.verdict()["audits"]["clean"] == 1)
    recorder = proxy.auditor.recorder
    await until(lambda: not list(recorder.ledger.records(recorder.run.id)))
    assert (await start_proxy(lab, lab)).auditor.verdict()["audits"]["clean"] == 1


async def test_a_private_ca_is_trusted_toward_both_servers_only_when_given(stack, start_proxy, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    runner = web.AppRunner(create_app(LabConfig()), shutdown_timeout=0.01)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
    lab = Backend(f"https://127.0.0.1:{runner.addresses[0][1]}")
    trusting = await start_proxy(lab, lab, ca_file=tmp_path / "ca.pem")
    assert (await trusting.audit(chat(stream=True))).outcome == "clean"
    wary = await start_proxy(lab, lab)
    assert (await wary.post(chat())).status == 502
    assert "--ca-file" in wary.auditor.verdict()["servers"]["reference"]
    (tmp_path / "not.pem").write_text("hello")
    with pytest.raises(ConfigError, match="holds no certificate"):
        await start_proxy(lab, lab, ca_file=tmp_path / "not.pem")
