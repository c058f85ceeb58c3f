"""When the reference cannot keep up, all requests are audited less, whatever their length."""

import asyncio

import pytest

from driftgate.audit.calls.call_meter import CallMeter
from driftgate.audit.calls.prefixes import SentPrefixes
from driftgate.audit.calls.throttle import Throttle
from driftgate.core.evidence import Cost
from driftgate.engines.call_size import CallSize
from tests.support.servers import chat, until


async def test_a_call_is_paced_by_an_estimate_and_counted_by_its_answer():
    meter = CallMeter(Throttle(1e9), SentPrefixes(), cost := Cost())

    async def call(salt, answer):
        body = {"prompt": [7] * 100, "max_tokens": 1, "cache_salt": salt}
        (await meter(body, CallSize.of(body, b"")))(answer)
        return cost.tokens, cost.cached_tokens

    assert await call("a", {}) == (100, 0)
    assert await call("a", {}) == (100, 100)
    assert await call("a", {"usage": {"prompt_tokens_details": {"cached_tokens": 96}}}) == (104, 196)
    assert await call("b", {"meta_info": {"cached_tokens": 10**9}}) == (104, 296)
    assert await call("c", None) == (104, 296)


@pytest.mark.parametrize(("waiting", "share"), [(0, 1), (10, 1), (20, 0.5), (50, 1 / 16)])
def test_the_admitted_share_falls_with_the_backlog(waiting, share):
    throttle = Throttle(1000)
    throttle.audited(1000)
    assert throttle.admitted_share(waiting, now=100) == share


async def test_a_throttle_that_bites_sheds_long_and_short_requests_alike(start_lab, start_proxy):
    proxy = await start_proxy(await start_lab(), await start_lab())
    proxy.auditor.shared_reference.throttle.admitted_share = lambda waiting, now: 0.5
    await proxy.service.proxy.audit_server.sync()
    bodies = [chat(f"{number} " + "the sea " * 100 * (number % 2), max_tokens=2) for number in range(60)]
    assert {each.status for each in await asyncio.gather(*map(proxy.post, bodies))} == {200}
    records = await proxy.records(60)
    kinds = {(each.traits.request_bytes > 500, each.reason, each.neutral) for each in records}
    assert kinds >= {(long, *fate) for long in (False, True) for fate in ((None, False), ("throttled", True))}
    stated = proxy.auditor.verdict()
    assert (stated["coverage"] > 0.9, stated["queue"]["admitted_share"]) == (True, 0.5)


async def test_a_reply_that_the_throttle_sheds_is_withheld_if_unfinished_audits_are(start_lab, start_proxy):
    options = {"mode": "block", "on_unfinished": "reject", "reference_tokens_per_second": 1}
    proxy = await start_proxy(await start_lab(), await start_lab(), hold_seconds=0.05, **options)
    await proxy.post(chat("the sea " * 200))
    await until(lambda: proxy.auditor.admitted_share < 1e-6)
    await proxy.service.proxy.audit_server.sync()
    assert (await proxy.post(chat())).status >= 500
    (record,) = await proxy.records(1)
    assert (record.reason, record.withheld) == ("throttled", True)
