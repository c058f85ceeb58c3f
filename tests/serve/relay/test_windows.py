"""Block mode that streams: windows of verified text, keep-alives, and replies replaced by the reference's."""

import asyncio
import json

import anthropic
import openai
import pytest

from driftgate.audit.windows import advice_on_window
from driftgate.core.evidence import Finding, Record
from driftgate.core.policy import load_policy
from tests.doubles import flare, vllm_apis
from tests.support.calls import hermes, reciting
from tests.support.pacing import Pacing
from tests.support.servers import CHAT, Backend, chat, until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

LENGTH = 140
LONG = chat("Tell me of the sea.", stream=True, max_tokens=LENGTH, min_tokens=LENGTH)


@pytest.fixture
def start(start_lab, start_proxy, listen):
    async def started(faults=None, pace=None, reference=None, **options):
        lab = await vllm_apis.in_front_of(await start_lab(**faults or {}), listen, repeatable=True)
        reference = reference or await vllm_apis.in_front_of(
            await start_lab(scale_out=True), listen, repeatable=True
        )
        pacing = Pacing(lab.url, **{"seconds": 0.01} | (pace or {}))
        options = {"mode": "block", "hold": "window", "on_fail": "continue"} | options
        proxy = await start_proxy(Backend(await listen(pacing.app())), reference, **options)
        proxy.pacing, proxy.lab, proxy.reference = pacing, lab, reference
        return proxy

    return started


def data_of(stream):
    lines = (line[6:] for line in stream.splitlines() if line.startswith(b"data: {"))
    return [json.loads(line) for line in lines]


def deltas(stream):
    return [each["choices"][0]["delta"] for each in data_of(stream) if each.get("choices")]


async def direct(proxy, server, body):
    async with proxy.client.post(server.url + CHAT, json=body) as reply:
        return await reply.read()


def gate(reference, after=0):
    """Makes the reference's scoring calls wait for the returned event, from call number `after` on."""
    opened, calls = asyncio.Event(), []

    async def waiting(request, handler):
        if b"prompt_logprobs" in await request.read():
            calls.append(None)
            if len(calls) > after:
                await opened.wait()
        return await handler(request)

    reference.tamper = waiting
    return opened


async def test_only_verified_text_is_released_and_the_candidate_goes_on_meanwhile(start):
    proxy = await start()
    opened = gate(proxy.reference, after=1)
    async with proxy.client.post(proxy.url + CHAT, json=LONG) as reply:
        await until(lambda: proxy.pacing.sent)
        first = await reply.content.readany()
        assert 8 <= len(deltas(first)) <= 20
        opened.set()
        whole = first + await reply.read()
    assert deltas(whole) == deltas(await direct(proxy, proxy.lab, LONG))
    (record,) = await proxy.records(1)
    assert (record.outcome, record.choices[0].checked, record.cost.scoring_calls > 1) == (
        "clean",
        LENGTH,
        True,
    )


async def test_no_token_after_a_gross_fault_is_released_and_the_candidate_is_cancelled(start):
    proxy, body = (
        await start(pace={"wrong_from": 40, "seconds": 0.02}),
        LONG | {"max_tokens": 400, "min_tokens": 400},
    )
    stream = (await proxy.post(body)).data
    assert data_of(stream)[-1]["error"]["code"] == "policy_violation"
    assert 0 < len(got := deltas(stream)) <= 40
    assert got == deltas(await direct(proxy, proxy.lab, body))[: len(got)]
    await until(lambda: proxy.pacing.sent)
    (record,) = await proxy.records(1)
    assert (record.outcome, record.withheld, proxy.pacing.sent[0] < 390) == ("violation", True, True)


@pytest.mark.parametrize(
    ("finding", "policy", "expected"),
    [
        (Finding("drift", "difference", 3, 9, 1.5), "default", "convict"),
        (Finding("kl", "mean KL", 3, 9, 0.005, pooled=True, gross=True), "default", "suspect"),
        (Finding("agreement", "gap", 3, 99, 40), "moe", "suspect"),
        (Finding("text", "mismatches", 3, 1, 0), "default", "suspect"),
    ],
)
def test_a_window_convicts_only_on_what_the_whole_reply_must_have_too(finding, policy, expected):
    assert advice_on_window(Record("violation", findings=[finding]), load_policy(policy)) == expected


async def test_a_reference_that_is_probed_checks_every_position_and_each_once(start, start_lab, listen):
    lab = await start_lab()
    reference = Backend(await listen(flare.create_app(lab.url, old_package=True, prompt_logprobs=False)))
    proxy = await start(reference=reference, pace={"seconds": 0.03}, reference_tokens_per_second=1e9)
    record = await proxy.audit(LONG | {"max_tokens": 50, "min_tokens": 50})
    assert (record.outcome, record.choices[0].checked) == ("clean", 50)
    assert record.cost.probes < 100


async def test_a_call_is_released_only_once_the_whole_reply_is_verified(start):
    proxy = await start()
    text = "I will pay the old man by the river now, as you asked me to do it. " + hermes(
        [("pay", {"to": "Ann"})]
    )
    body, opened = chat(**reciting(text, 0)) | {"stream": True}, gate(proxy.reference, after=1)
    async with proxy.client.post(proxy.url + CHAT, json=body) as reply:
        await until(lambda: proxy.pacing.sent)
        early = await reply.content.readany()
        opened.set()
        rest = await reply.read()
    assert [any(each.get("tool_calls") for each in deltas(part)) for part in (early, rest)] == [False, True]


@pytest.mark.parametrize("reference", ["slow", "dead"])
@pytest.mark.parametrize("on_unfinished", ["release", "reject"])
async def test_a_slow_or_dead_reference_follows_on_unfinished(start, dead, reference, on_unfinished):
    proxy = await start(
        reference=dead if reference == "dead" else None, hold_seconds=0.2, on_unfinished=on_unfinished
    )
    opened = gate(proxy.reference)
    stream = (await proxy.post(LONG)).data
    opened.set()
    if on_unfinished == "release":
        assert deltas(stream) == deltas(await direct(proxy, proxy.lab, LONG))
    else:
        assert [each["error"]["code"] for each in data_of(stream)] == ["audit_unfinished"]
    assert (await proxy.records(1))[0].withheld == (on_unfinished == "reject")


async def through_sdk(url, api):
    turns, options = (
        [{"role": "user", "content": "Tell me of the sea."}],
        {"api_key": "unused", "max_retries": 0},
    )
    if api == "messages":
        async with anthropic.AsyncAnthropic(base_url=url, **options) as client:
            asked = {"model": "lab", "messages": turns, "max_tokens": 90, "extra_body": {"temperature": 0}}
            async with client.messages.stream(**asked) as stream:
                return await stream.get_final_text()
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", **options) as client:
        asked = {"model": "lab", "temperature": 0, "stream": True}
        if api == "responses":
            events = await client.responses.create(input=turns, max_output_tokens=90, **asked)
            return "".join([each.delta async for each in events if each.type == "response.output_text.delta"])
        if api == "completions":
            return "".join(
                [
                    each.choices[0].text
                    async for each in await client.completions.create(
                        prompt="The sea", max_tokens=90, **asked
                    )
                ]
            )
        chunks = await client.chat.completions.create(messages=turns, max_tokens=90, **asked)
        return "".join([each.choices[0].delta.content or "" async for each in chunks])


@pytest.mark.parametrize("api", ["chat", "completions", "responses", "messages"])
async def test_the_sdks_assemble_the_same_reply_and_raise_on_a_violation(start, api):
    proxy = await start(pace={"seconds": 0.005})
    assert await through_sdk(proxy.url, api) == await through_sdk(proxy.lab.url, api)
    broken = await start({"weight_bits": 2}, pace={"seconds": 0.005})
    with pytest.raises((openai.APIError, anthropic.APIError)) as raised:
        await through_sdk(broken.url, api)
    assert "policy_violation" in json.dumps(raised.value.body)


@pytest.mark.parametrize(
    ("pings", "faults", "status", "last"),
    [
        (7, {}, 200, b"[DONE]"),
        (7, {"weight_bits": 2}, 200, b"policy_violation"),
        (1, {"weight_bits": 2}, 502, b"policy_violation"),
    ],
)
async def test_a_whole_replys_hold_relays_keepalives_only_after_a_second(start, pings, faults, status, last):
    proxy = await start(faults, pace={"pings": pings, "seconds": 0}, hold="reply")
    async with proxy.client.post(proxy.url + CHAT, json=chat(stream=True)) as reply:
        assert (reply.status, bool(proxy.pacing.sent)) == (status, status == 502)
        stream = await reply.read()
    assert last in stream
    assert (stream.count(b": ping"), bool(deltas(stream))) == (pings * (status == 200), not faults)


@pytest.mark.parametrize("hold", ["reply", "window"])
async def test_a_reply_of_which_nothing_was_released_is_replaced_by_the_references(start, hold):
    proxy = await start({"weight_bits": 2}, hold=hold, on_violation="reference")
    reply = await proxy.post(LONG)
    assert deltas(reply.data) == deltas(await direct(proxy, proxy.reference, LONG))
    marked = (
        reply.headers.get("X-Driftgate-Served-By") if hold == "reply" else reply.data.splitlines()[0].decode()
    )
    assert marked.endswith("reference")
    assert (await proxy.records(1))[0].withheld


async def test_a_reply_that_has_begun_is_not_replaced(start):
    proxy = await start(pace={"wrong_from": 60, "seconds": 0.02}, on_violation="reference")
    assert data_of((await proxy.post(LONG)).data)[-1]["error"]["code"] == "policy_violation"


async def test_a_shared_fault_is_not_replaced(start_lab, start_proxy):
    pair = [await start_lab(alter_numbers=True) for _ in range(2)]
    proxy = await start_proxy(*pair, mode="block", on_violation="reference")
    assert (await proxy.post(chat(**reciting(hermes([("pay", {"amount": 7})]), 0)))).status == 502


async def test_a_pause_closes_a_window(start, monkeypatch):
    monkeypatch.setattr("driftgate.serve.relay.held_stream._LONGEST_WAIT_SECONDS", 0.3)
    proxy = await start(pace={"pause_at": 14})
    async with proxy.client.post(proxy.url + CHAT, json=LONG) as reply:
        assert 0 < len(deltas(await asyncio.wait_for(reply.content.readany(), 20))) <= 14
        proxy.pacing.go_on.set()
        assert b"[DONE]" in await reply.read()


async def test_a_violation_that_is_found_too_late_for_its_client_is_still_recorded(start):
    proxy = await start({"weight_bits": 2}, hold_seconds=0.2, on_unfinished="reject")
    opened = gate(proxy.reference)
    assert data_of((await proxy.post(LONG)).data)[-1]["error"]["code"] == "audit_unfinished"
    opened.set()
    assert (await proxy.records(1))[0].outcome == "violation"


async def test_text_that_looked_wrong_is_dropped_if_the_candidate_breaks_off(start):
    proxy = await start({"drop_spaces": True}, pace={"pause_at": 60, "ends_at": 60})
    posting = asyncio.create_task(proxy.post(LONG))
    await until(lambda: len(proxy.reference.calls("prompt_logprobs")) > 1)
    proxy.pacing.go_on.set()
    assert [each["error"]["code"] for each in data_of((await posting).data)] == ["upstream_failed"]


async def test_a_prompt_that_both_servers_render_otherwise_than_driftgate_convicts_nobody(start):
    async def with_system(request, handler):
        if request.path == vllm_apis.MESSAGES:
            request._read_bytes = json.dumps(
                await request.json() | {"system": "Speak of owls alone."}
            ).encode()
        return await handler(request)

    proxy = await start()
    proxy.lab.tamper = proxy.reference.tamper = with_system
    assert await through_sdk(proxy.url, "messages") == await through_sdk(proxy.lab.url, "messages")
    assert (await proxy.records(1))[0].reason == "prompt_unknown"
