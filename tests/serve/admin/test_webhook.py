"""The last thing that a webhook's receiver hears is the verdict that holds."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from driftgate.runs.ledger import LedgerError
from driftgate.serve.admin import webhook
from tests.deploy.support import WIDE_POLICY
from tests.serve.admin.test_gates import drive, verdict
from tests.support.servers import until


class Receiver:
    def __init__(self):
        self.up, self.refused, self.heard = True, [], []

    async def hear(self, request):
        (self.heard if self.up else self.refused).append((await request.json())["verdict"])
        return web.Response(status=200 if self.up else 503)


@pytest.fixture
def receiver():
    return Receiver()


@pytest.fixture
async def start(start_lab, start_mock, start_proxy, write_policy, receiver, monkeypatch):
    monkeypatch.setattr(webhook, "WATCH_SECONDS", 0.01)
    monkeypatch.setattr(webhook, "RETRY_SECONDS", (600,))
    honest, faulty, hook = await start_lab(), await start_lab(weight_bits=3), await start_mock(receiver.hear)

    def start(fails=False, policy="", **options):
        policy = write_policy(WIDE_POLICY + policy)
        return start_proxy(faulty if fails else honest, honest, policy=policy, webhook=hook.url, **options)

    return start


async def test_a_pass_is_announced_again_when_the_ledger_is_back(start, receiver, monkeypatch):
    def away():
        raise LedgerError("away", transient=True)

    proxy = await start()
    await drive(proxy, "pass")
    await until(lambda: receiver.heard == ["pass"])
    with monkeypatch.context() as outage:
        outage.setattr(proxy.auditor.recorder.ledger.database, "reading", away)
        await until(lambda: receiver.heard == ["pass", "undecided"])
    await until(lambda: receiver.heard == ["pass", "undecided", "pass"], 10)


async def test_a_pass_that_no_longer_holds_is_not_tried_again(start, receiver):
    proxy, receiver.up = await start(), False
    await drive(proxy, "pass")
    await until(lambda: receiver.refused == ["pass"])
    receiver.up = True
    await proxy.auditor.recorder.start_afresh()
    await until(lambda: receiver.heard == ["undecided"], 10)


async def test_a_fail_is_tried_again_even_after_a_reset(start, receiver, monkeypatch):
    monkeypatch.setattr(webhook, "RETRY_SECONDS", (0.05,) * 600)
    proxy, receiver.up = await start(fails=True), False
    await drive(proxy, "fail")
    await until(lambda: receiver.refused)
    await proxy.auditor.recorder.start_afresh()
    await asyncio.sleep(0.1)
    receiver.up = True
    await until(lambda: receiver.heard == ["fail", "undecided"], 10)


@pytest.mark.parametrize("delivered", [False, True])
async def test_a_restart_announces_only_what_was_not_delivered(start, receiver, delivered):
    receiver.up = delivered
    async with AsyncExitStack() as first_life:
        await drive(await start(fails=True, within=first_life), "fail")
        await until(lambda: receiver.refused or receiver.heard)
        await asyncio.sleep(0.3)
    receiver.up = True
    await start(fails=True)
    await until(lambda: receiver.heard, 10)
    await asyncio.sleep(0.3)
    assert receiver.heard == ["fail"]


async def test_a_pass_that_grew_old_while_no_proxy_ran_is_taken_back(start, receiver):
    policy = "max_age_seconds = 3"
    async with AsyncExitStack() as first_life:
        await drive(await start(policy=policy, within=first_life), "pass")
        await until(lambda: receiver.heard == ["pass"])
        await asyncio.sleep(0.3)
    await asyncio.sleep(3)
    proxy = await start(policy=policy)
    await until(lambda: receiver.heard == ["pass", "undecided"], 10)
    assert verdict(proxy)["reasons"][0]["code"] == "stale"
