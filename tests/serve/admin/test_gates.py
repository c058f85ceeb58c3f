"""Argo Rollouts and Flagger, played from the shipped manifests against a real proxy."""

import asyncio
import re
import threading
from contextlib import AsyncExitStack, closing
from itertools import count
from types import SimpleNamespace

import aiohttp
import pytest
from yarl import URL

from driftgate.runs import recorder
from tests.deploy.support import WIDE_POLICY, resource
from tests.support.servers import completion, until

pytestmark = pytest.mark.slow

TOKEN, HASH = "s3cret", "6d4f9c7b8"
(METRIC,) = resource("argo/analysis.yaml", "AnalysisTemplate", "driftgate")["spec"]["metrics"]
HOOKS = resource("flagger/canary.yaml", "Canary", "llm")["spec"]["analysis"]["webhooks"]

ARGO = {"pass": "Successful", "fail": "Failed", "undecided": "Inconclusive"}
FLAGGER = {
    "pass": {"rollback": 409, "rollout": 200, "confirm-promotion": 200},
    "fail": {"rollback": 200, "rollout": 409, "confirm-promotion": 409},
    "undecided": {"rollback": 409, "rollout": 200, "confirm-promotion": 409},
}
PROMPTS = (f"Story {number}" for number in count())


async def argo(proxy, run=HASH):
    """One measurement of the web provider."""
    web = METRIC["provider"]["web"]
    path = URL(web["url"].replace("{{args.run}}", run)).path_qs
    async with proxy.client.get(proxy.service.admin_url + path) as reply:
        if reply.status // 100 != 2:
            return "Error"
        result = (await reply.json())[re.fullmatch(r"\{\$\.(\w+)\}", web["jsonPath"])[1]]

    def holds(condition):
        return result == re.fullmatch(r'result == "(\w+)"', METRIC[condition])[1]

    if holds("failureCondition"):
        return "Failed"
    return "Successful" if holds("successCondition") else "Inconclusive"


async def call(proxy, hook, checksum="first", token=TOKEN):
    metadata = {
        key: value.replace("${DRIFTGATE_ADMIN_TOKEN}", token) for key, value in hook["metadata"].items()
    }
    body = {"name": "llm", "namespace": "llm", "phase": "Progressing", "metadata": metadata}
    url = proxy.service.admin_url + URL(hook["url"]).path
    async with proxy.client.post(url, json=body | {"checksum": checksum}) as reply:
        return reply.status, await reply.text()


async def flagger(proxy, **options):
    return {hook["type"]: (await call(proxy, hook, **options))[0] for hook in HOOKS}


def verdict(proxy):
    return proxy.auditor.verdict()


async def drive(proxy, to):
    for _ in range(40):
        await proxy.audit(completion(next(PROMPTS), max_tokens=16))
        if verdict(proxy)["verdict"] == to:
            return
    pytest.fail(f"not {to}: {verdict(proxy)['reasons']}")


async def assert_gates_say(proxy, expected, **options):
    assert await flagger(proxy, **options) == FLAGGER[expected]
    assert await argo(proxy) == ARGO[expected]


@pytest.fixture
async def labs(start_lab):
    return await start_lab(), await start_lab()


@pytest.fixture
def start_canary(start_proxy, write_policy):
    """A sidecar that Flagger has called once, as it does before it sends traffic."""

    async def start(*servers, policy="", **options):
        settings = {"policy": write_policy(WIDE_POLICY + policy), "run": HASH, "admin_token": TOKEN}
        proxy = await start_proxy(*servers, **settings | options)
        await flagger(proxy)
        return proxy

    return start


@pytest.mark.parametrize(("expected", "faults"), [("pass", {}), ("fail", {"weight_bits": 4})])
async def test_both_gates_wait_and_then_follow_the_verdict(start_canary, start_lab, expected, faults):
    proxy = await start_canary(await start_lab(**faults), await start_lab())
    await assert_gates_say(proxy, "undecided")
    await drive(proxy, expected)
    await assert_gates_say(proxy, expected)
    for hook in HOOKS:
        assert (await call(proxy, hook))[1].startswith(f"driftgate: {expected}. ")
    assert await argo(proxy, "another-hash") == "Inconclusive"
    assert await argo(proxy, "") == "Inconclusive"


@pytest.mark.parametrize(("before", "faults"), [("pass", {}), ("fail", {"weight_bits": 4})])
async def test_a_changed_checksum_starts_a_new_run(start_canary, start_lab, before, faults):
    proxy = await start_canary(await start_lab(**faults), await start_lab())
    await drive(proxy, before)
    old = verdict(proxy)["run"]["id"]
    await assert_gates_say(proxy, "undecided", checksum="second")
    assert verdict(proxy)["run"]["id"] != old
    assert not any(verdict(proxy)["audits"].values())
    await drive(proxy, before)
    await assert_gates_say(proxy, before, checksum="second")
    await assert_gates_say(proxy, "undecided", checksum="first")


async def test_evidence_from_before_the_first_checksum_does_not_promote(start_proxy, labs, write_policy):
    proxy = await start_proxy(*labs, policy=write_policy(WIDE_POLICY), admin_token=TOKEN)
    await drive(proxy, "pass")
    assert await flagger(proxy) == FLAGGER["undecided"]


async def test_stale_evidence_does_not_promote(start_canary, labs):
    proxy = await start_canary(*labs, policy="max_age_seconds = 3")
    await drive(proxy, "pass")
    await until(lambda: verdict(proxy)["verdict"] != "pass")
    assert [reason["code"] for reason in verdict(proxy)["reasons"]] == ["stale"]
    await assert_gates_say(proxy, "undecided")


async def test_a_dead_reference_does_not_promote(start_canary, start_lab):
    proxy = await start_canary(await start_lab())
    await asyncio.gather(*(proxy.post(completion(next(PROMPTS), max_tokens=4)) for _ in range(20)))
    await proxy.records(20)
    await assert_gates_say(proxy, "undecided")


async def test_any_of_the_canarys_pods_may_be_asked(start_canary, labs):
    busy, idle = await start_canary(*labs), await start_canary(*labs)
    await drive(busy, "pass")
    await until(lambda: verdict(idle)["verdict"] == "pass")
    await assert_gates_say(idle, "pass")
    await assert_gates_say(idle, "undecided", checksum="second")
    await assert_gates_say(busy, "undecided", checksum="second")
    assert verdict(busy)["run"]["id"] == verdict(idle)["run"]["id"]


@pytest.fixture
async def gate_service(stack):
    """A Kubernetes Service, as a controller sees it: each connection stays with the pod selected then."""

    async def copy(reader, writer):
        with closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def connect(reader, writer):
        pod = URL(gate.selected.service.admin_url)
        from_pod, to_pod = await asyncio.open_connection(pod.host, pod.port)
        await asyncio.gather(copy(reader, to_pod), copy(from_pod, writer))

    server = await asyncio.start_server(connect, "127.0.0.1", 0)
    stack.callback(server.close)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    client = await stack.enter_async_context(aiohttp.ClientSession())
    gate = SimpleNamespace(client=client, service=SimpleNamespace(admin_url=url), selected=None)
    return gate


@pytest.mark.parametrize("gate", ["argo", "flagger", "flagger, refused"])
async def test_a_gate_that_keeps_connections_alive_follows_the_service_to_the_canary(
    start_canary, start_lab, labs, gate_service, gate
):
    stable = await start_canary(*labs, run="stable", admin_token="old" if "refused" in gate else TOKEN)
    canary = await start_canary(await start_lab(weight_bits=4), labs[1])
    await drive(canary, "fail")
    ask, failed = (argo, ARGO["fail"]) if gate == "argo" else (flagger, FLAGGER["fail"])
    gate_service.selected = stable
    assert await ask(gate_service) != failed
    gate_service.selected = canary
    assert await ask(gate_service) == failed


@pytest.mark.parametrize("gate", ["argo", "flagger"])
async def test_a_pod_that_has_not_heard_of_a_new_run_does_not_promote(start_canary, labs, monkeypatch, gate):
    one, other = await start_canary(*labs), await start_canary(*labs)
    await drive(one, "pass")
    monkeypatch.setattr(recorder, "POLL_SECONDS", 600)
    await other.auditor.recorder.settle()
    assert verdict(other)["verdict"] == "pass"
    await one.auditor.recorder.start_afresh()
    if gate == "argo":
        assert await argo(other) == "Inconclusive"
    else:
        promotion = next(hook for hook in HOOKS if hook["type"] == "confirm-promotion")
        assert (await call(other, promotion))[0] == 409


async def test_a_ledger_that_has_just_hung_does_not_promote(start_canary, labs, monkeypatch):
    proxy, back = await start_canary(*labs), threading.Event()
    await drive(proxy, "pass")
    ledger = proxy.auditor.recorder.ledger
    read = ledger.run
    monkeypatch.setattr(ledger, "run", lambda run_id: back.wait(30) and read(run_id))
    try:
        await asyncio.sleep(0.1)
        await assert_gates_say(proxy, "undecided")
    finally:
        back.set()
    await assert_gates_say(proxy, "pass")


async def test_a_restarted_pod_keeps_its_revisions_evidence(start_canary, labs):
    async with AsyncExitStack() as first_life:
        await drive(await start_canary(*labs, within=first_life), "pass")
    await assert_gates_say(await start_canary(*labs), "pass")


@pytest.mark.parametrize(
    ("mistake", "status"),
    [
        ({"token": "${DRIFTGATE_ADMIN_TOKEN}", "checksum": "second"}, 403),
        ({"token": "", "checksum": "second"}, 403),
        ({"checksum": None}, 400),
        ({"checksum": ""}, 400),
    ],
)
async def test_a_bad_call_gets_no_yes_and_changes_nothing(start_canary, labs, mistake, status):
    proxy = await start_canary(*labs)
    await drive(proxy, "pass")
    assert set((await flagger(proxy, **mistake)).values()) == {status}
    await assert_gates_say(proxy, "pass")


def test_argos_limits_leave_no_way_to_succeed_without_a_pass():
    """Argo needs a count in a step, and may call an analysis that reaches it within its limits a success."""
    assert METRIC["inconclusiveLimit"] + METRIC["failureLimit"] < METRIC["count"]
    assert (METRIC["failureLimit"], METRIC["consecutiveSuccessLimit"]) == (0, 1)
    canary = resource("argo/rollout.yaml", "Rollout", "llm")["spec"]["strategy"]["canary"]
    assert canary["steps"][-1]["analysis"] == {
        "templates": [{"templateName": "driftgate"}],
        "args": [{"name": "run", "valueFrom": {"podTemplateHashValue": "Latest"}}],
    }
