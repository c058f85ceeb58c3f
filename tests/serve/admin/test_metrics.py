"""/metrics counts what happened, and the docs, the alerts and Grafana name only what it has."""

import asyncio
import re

from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.support import ROOT, WIDE_POLICY, alert_rules, dashboard, panel_queries
from tests.support.servers import chat, completion

PAGE = (ROOT / "docs/reference/metrics.md").read_text()


async def families(proxy):
    async with proxy.client.get(proxy.service.admin_url + "/metrics") as reply:
        assert (reply.status, reply.content_type) == (200, "text/plain")
        return list(text_string_to_metric_families(await reply.text()))


async def scrape(proxy):
    """Each value, by its name without the prefix and its labels' values."""
    return {
        (sample.name.removeprefix("driftgate_"), *sample.labels.values()): sample.value
        for family in await families(proxy)
        for sample in family.samples
    }


async def test_clean_audits_are_counted(start_proxy, start_lab, write_policy):
    proxy = await start_proxy(await start_lab(), await start_lab(), policy=write_policy(WIDE_POLICY))
    assert (await scrape(proxy))["verdict", "undecided"] == 1
    records = [await proxy.audit(chat(f"Story {number}", max_tokens=8)) for number in range(15)]
    values = await scrape(proxy)
    assert values["audits_total", "clean"] == values["requests_total", "chat", "2xx"] == 15
    assert values["mean_kl_count",] == values["mean_drift_count",] == values["audit_seconds_count",] == 15
    assert values["added_latency_seconds_count", "true"] == 15
    assert values["reference_tokens_total",] == sum(record.cost.tokens for record in records) > 0
    assert [values["verdict", each] for each in ("pass", "fail", "undecided")] == [1, 0, 0]
    assert values["coverage_ratio",] == values["ledger_up",] == values["server_up", "reference"] == 1
    assert values["requests_in_flight",] == values["queue_audits",] == values["queue_bytes",] == 0


async def test_a_blocked_candidate_shows(start_proxy, start_lab):
    proxy = await start_proxy(await start_lab(weight_bits=4), await start_lab(), mode="block")
    statuses = [(await proxy.post(completion(f"Story {number}"))).status for number in range(6)]
    values = await scrape(proxy)
    assert values["withheld_total",] == values["violations_total", "kl"] == statuses.count(502) > 0
    assert values["requests_total", "completions", "5xx"] == 6
    assert values["verdict", "fail"] == values["breaker_tripped",] == 1


async def test_a_dead_reference_shows(start_proxy, start_lab):
    proxy = await start_proxy(await start_lab())
    record = await proxy.audit(chat())
    values = await scrape(proxy)
    assert values["audits_total", "error"] == values["unaudited_total", record.reason] == 1
    assert (values["server_up", "candidate"], values["server_up", "reference"]) == (1, 0)
    assert values["coverage_ratio",] == 0


async def test_the_candidates_own_time_is_not_added_latency(start_proxy, start_mock):
    async def slow(request):
        await asyncio.sleep(1)
        return web.json_response({})

    proxy = await start_proxy(await start_mock(slow), sample_rate=0)
    await proxy.post(chat())
    values = await scrape(proxy)
    assert values["added_latency_seconds_count", "false"] == 1
    assert 0 < values["added_latency_seconds_sum", "false"] < 0.5


async def test_a_client_cannot_add_series(start_proxy, start_lab):
    proxy = await start_proxy(await start_lab(), sample_rate=0)
    before = await scrape(proxy)
    await proxy.post(chat(model="made-up"))
    await proxy.post(chat(), "/made-up")
    after = await scrape(proxy)
    assert after.keys() == before.keys()
    assert after["requests_total", "other", "4xx"] == after["requests_total", "chat", "4xx"] == 1


async def test_every_metric_that_is_named_exists_from_the_start(start_proxy, dead):
    exposed = {sample.name for family in await families(await start_proxy(dead)) for sample in family.samples}
    queries = [query for _, query in panel_queries()] + [rule["expr"] for rule in alert_rules()]
    queries += [variable["query"] for variable in dashboard()["templating"]["list"]]
    named = set(re.findall(r"driftgate_\w+", " ".join(queries)))
    assert len(named) > 20
    assert named <= exposed


async def test_the_docs_list_each_metric_with_its_type_and_labels(start_proxy, dead):
    rows = re.findall(r"^\| `(driftgate_\w+)` \| (\w+) \|(.*?)\|", PAGE, re.MULTILINE)
    listed = {name: (kind, set(re.findall(r"\w+", labels))) for name, kind, labels in rows}
    assert listed == {
        each.name + "_total" * (each.type == "counter"): (each.type, each.samples[0].labels.keys() - {"le"})
        for each in await families(await start_proxy(dead))
    }


def test_the_docs_list_each_alert():
    listed = re.findall(r"^\| `(Driftgate\w+)`", PAGE, re.MULTILINE)
    assert listed == [rule["alert"] for rule in alert_rules()]
