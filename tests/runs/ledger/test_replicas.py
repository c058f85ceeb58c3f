"""Replicas at different URLs in one run, and a breaker that stops only those to blame."""

import asyncio
import gzip
import json
from contextlib import AsyncExitStack

import pytest

from driftgate.offline.explain import explain
from driftgate.settings import ExplainSettings
from tests.support.servers import CHAT, chat, until

pytestmark = pytest.mark.slow


async def test_one_wrong_replica_in_twenty_is_named_and_only_it_is_stopped(start_lab, start_proxy, location):
    reference, asked = await start_lab(), iter(range(10_000))
    labs = [await start_lab(**({"weight_bits": 3} if number == 7 else {})) for number in range(20)]

    async def start(number, **options):
        shared = {"ledger": location, "fleet": "canary", "mode": "block", "breaker_scope": "replica"}
        return await start_proxy(labs[number], reference, replica=f"gpu{number}", **shared, **options)

    async def one_round():
        replies = (each.post(chat(f"Question {next(asked)}", max_tokens=6)) for each in proxies)
        return [reply.status for reply in await asyncio.gather(*replies)]

    def verdicts():
        return [each.service.proxy.verdict() for each in proxies]

    first = AsyncExitStack()
    proxies = [await start(0, within=first), *[await start(number) for number in range(1, 20)]]
    await until(lambda: len({each["run"]["id"] for each in verdicts()}) == 1)
    rounds = [await one_round() for _ in range(12)]
    assert {status for statuses in rounds for status in statuses[:7] + statuses[8:]} == {200}
    assert rounds[-1][7] == 503
    await until(
        lambda: all("replica=gpu7" in [each["slice"] for each in one["reasons"]] for one in verdicts())
    )
    audits = verdicts()[0]["slices"]["replica=gpu7"]["audits"]
    print(f"named after {audits} of its audits")
    assert audits <= 10
    assert {each["verdict"] for each in verdicts()} == {"fail"}
    assert [each["breaker"]["tripped"] for each in verdicts()] == [number == 7 for number in range(20)]

    await first.aclose()
    proxies[0], proxies[7] = await start(0), await start(7)
    assert await one_round() == [503 if number == 7 else 200 for number in range(20)]
    wrong = next(each for each in await proxies[0].records(1) if each.findings)
    assert (await explain(ExplainSettings(ledger=location), wrong.id, False)).binding.candidate_url == labs[
        7
    ].url


async def test_without_a_fleet_or_with_another_build_a_replica_has_its_own_run(start_lab, start_proxy):
    reference = await start_lab()
    options = [{"fleet": "a"}, {"fleet": "a"}, {"fleet": "b"}, {}, {}, {"fleet": "a", "run": "next"}]
    proxies = [await start_proxy(await start_lab(), reference, **each) for each in options]
    runs = [each.auditor.verdict()["run"]["id"] for each in proxies]
    assert [runs.index(each) for each in runs] == [0, 0, 2, 3, 4, 5]


async def test_a_breaker_for_one_model_stops_whatever_may_be_for_it(start_lab, start_proxy):
    candidate, reference = (
        await start_lab(adapter="tuned", wrong_adapter=True),
        await start_lab(adapter="tuned"),
    )
    proxy = await start_proxy(candidate, reference, mode="block", breaker_scope="model")

    async def status(model, number=0):
        return (await proxy.post(chat(f"Question {number}", model=model, max_tokens=8))).status

    statuses = [(await status("lab", number), await status("tuned", number)) for number in range(10)]
    assert ({base for base, _ in statuses}, statuses[-1][1], await status("unlisted")) == ({200}, 503, 503)
    for fields in ({"lora_path": "tuned"}, {"model": None}):
        assert (await proxy.post(chat(**fields))).status == 503
    packed = gzip.compress(json.dumps(chat(model="tuned")).encode())
    async with proxy.client.post(
        proxy.url + CHAT, data=packed, headers={"Content-Encoding": "gzip"}
    ) as reply:
        assert reply.status == 503
    stated = proxy.service.proxy.verdict()
    assert (stated["verdict"], stated["breaker"]["models"]) == ("fail", ["tuned"])
    async with proxy.client.get(proxy.service.admin_url + "/metrics") as reply:
        metrics = await reply.text()
    assert 'driftgate_slice_failed{slice="model=tuned"} 1' in metrics
    assert 'driftgate_model_audits_total{api="chat",model="lab",outcome="clean"} 10' in metrics


async def test_an_honest_replica_serves_on_while_it_reads_why_the_breaker_tripped(start_lab, start_proxy):
    reference, shared = await start_lab(), {"fleet": "canary", "mode": "block", "breaker_scope": "replica"}
    honest = await start_proxy(await start_lab(), reference, replica="honest", **shared)
    wrong = await start_proxy(await start_lab(weight_bits=3), reference, replica="wrong", **shared)
    ledger, tripped = honest.auditor.recorder.ledger, []
    page = ledger.page

    def watched(*where):
        tripped.append((honest.auditor.recorder.run.tripped, honest.service.proxy.audit_server.tripped))
        return page(*where)

    ledger.page = watched
    run, ledger.run = ledger.run, lambda _: honest.auditor.recorder.run.stored  # it hears of nothing yet
    for number in range(6):
        await wrong.post(chat(f"Question {number}", max_tokens=6))
    await until(lambda: wrong.auditor.recorder.run.stored.tripped)
    ledger.run = run
    await until(lambda: honest.auditor.verdict()["slices"])
    assert set(tripped) == {(True, False)}
