"""Whole runs through the proxy: a build that is broken for part of its clients is never promoted.

The budget is 20%, so that a pass takes about 25 audits, and the broken part is a third of the traffic.
"""

import asyncio
import json
import time
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web

from driftgate.offline import commands
from driftgate.settings import ReplaySettings
from tests.doubles import vllm_apis
from tests.support.offline import quietly
from tests.support.servers import CHAT, chat, open_stream, rewriting, until

pytestmark = pytest.mark.slow

QUICK = "[verdict]\nbudget = 0.2\nstall_seconds = 0.8\n"
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]


def plain(number, **fields):
    return chat(f"Question {number}", max_tokens=4) | fields


def answering(status, when):
    async def tamper(request, handler):
        hit = when in request.path or when.encode() in await request.read()
        return (
            web.json_response({"error": {"code": status}}, status=status) if hit else await handler(request)
        )

    return tamper


async def hanging_streams(request, handler):
    """Its pings stop shortly before the client leaves: too late for the silence after them to be a stall."""
    if not (await request.json()).get("stream"):
        return await handler(request)
    response = await open_stream(request)
    last_ping = time.monotonic() + 0.9
    while time.monotonic() < last_ping:
        await response.write(b': keep-alive\n\ndata: {"choices": [{"delta": {"content": ""}}]}\n\n')
        await asyncio.sleep(0.05)
    return await asyncio.Future()


@pytest.fixture
def start(start_lab, start_proxy, write_policy, listen):
    async def start(tamper=None, rules="", lab=None, **options):
        candidate = await vllm_apis.in_front_of(await start_lab(**lab or {}), listen)
        reference = await vllm_apis.in_front_of(await start_lab(), listen)
        candidate.tamper = tamper
        return await start_proxy(candidate, reference, policy=write_policy(QUICK + rules), **options)

    return start


async def verdicts(proxy, odd, path=None, count=48):
    """Every verdict on the way, and the last one's words, with `odd` making every third request."""
    read = set()
    for number in range(count):
        body, route = (odd(number), path) if number % 3 == 0 else (plain(number), None)
        with suppress(TimeoutError):
            await proxy.post(body, route, timeout=aiohttp.ClientTimeout(1.5 if body.get("stream") else 30))
        await until(lambda: proxy.auditor.recorder.run.fold.size > number)  # noqa: B023
        read.add((stated := proxy.auditor.verdict())["verdict"])
    return read, " ".join(reason["message"] for reason in stated["reasons"])


async def test_the_same_traffic_promotes_a_sound_build(start):
    read, _ = await verdicts(await start(), lambda n: plain(n, tools=TOOLS))
    assert read == {"undecided", "pass"}


@pytest.mark.parametrize(
    ("tamper", "odd", "path", "words"),
    [
        (answering(500, "image_url"), lambda n: chat(IMAGE), None, "16 of the 16 requests with images"),
        (answering(400, "tools"), lambda n: plain(n, tools=TOOLS), None, "though the reference accepts them"),
        (answering(429, "tools"), lambda n: plain(n, tools=TOOLS), None, "16 of the 16 requests with tools"),
        (
            answering(404, "/responses"),
            lambda n: {"model": "lab", "input": f"Hello {n}", "max_output_tokens": 4},
            "/v1/responses",
            "16 of the 16 Responses requests",
        ),
        (answering(500, "/generate"), lambda n: {"text": "Hello"}, "/generate", "16 got a 5xx"),
        (hanging_streams, lambda n: plain(n, stream=True), None, "16 stalled"),
    ],
    ids=[
        "500 to images",
        "400 to tools",
        "429 to tools",
        "404 to Responses",
        "500 on a native route",
        "hangs",
    ],
)
async def test_a_build_that_fails_some_clients_is_held_back_even_if_their_traffic_is_waived(
    start, tamper, odd, path, words
):
    proxy = await start(tamper, 'waived_traffic = ["images", "tools", "api=responses", "api=other"]')
    read, said = await verdicts(proxy, odd, path)
    assert (read, words in said) == ({"undecided"}, True), said


@pytest.mark.parametrize(
    "fields", [{}, {"tools": TOOLS}, {"mm_payload": "AAAA"}], ids=["plain", "tools", "media"]
)
async def test_a_build_that_returns_empty_content_for_real_tokens_does_not_pass(start, fields):
    swallow = rewriting(
        lambda reply: reply["choices"][0]["message"].update(content=""), lambda body: "user" in body
    )
    proxy = await start(swallow, 'waived_traffic = ["images"]')
    read, _ = await verdicts(proxy, lambda n: plain(n, user="u", max_tokens=16, **fields))
    assert "pass" not in read


@pytest.mark.parametrize(
    ("lab", "odd", "words"),
    [
        (
            {"rope_base": 100, "rope_from": 80},
            lambda n: chat(f"{n} " + "word " * 90),
            "--reference-max-tokens",
        ),
        (
            {"rope_base": 100, "rope_from": 80},
            lambda n: {"model": "lab", "prompt": [300 + n] * 40, "max_tokens": 60, "ignore_eos": True},
            "--reference-max-tokens",
        ),
        ({"adapter": "lora", "wrong_adapter": True}, lambda n: plain(n, model="lora"), "the model 'lora'"),
    ],
    ids=["garbage on long prompts", "garbage past the cap", "an adapter that the reference lacks"],
)
async def test_a_fault_in_traffic_that_cannot_be_judged_is_not_promoted(start, lab, odd, words):
    read, said = await verdicts(await start(lab=lab, reference_max_tokens=80), odd)
    assert (read, words in said) == ({"undecided"}, True), said


async def test_a_build_that_is_always_wrong_on_one_popular_prompt_is_not_promoted(start):
    wrong = rewriting(
        lambda reply: reply["choices"][0]["message"].update(content="No."), lambda body: "user" in body
    )
    read, said = await verdicts(await start(wrong), lambda n: chat(user="u"))
    assert (read, "16 of 48 requests count against a pass" in said) == ({"undecided"}, True), said


@pytest.mark.parametrize(("content", "expected"), [(None, "pass"), ("Garbage.", "undecided")])
async def test_quick_replies_do_not_outrun_slow_ones(start, content, expected):
    release = asyncio.Event()
    edit = rewriting(lambda reply: content and reply["choices"][0]["message"].update(content=content))

    async def slow(request, handler):
        if "user" not in await request.json():
            return await handler(request)
        await release.wait()
        return await edit(request, handler)

    proxy = await start(slow)
    late = [asyncio.create_task(proxy.post(chat(user="u"))) for _ in range(12)]
    await until(lambda: len(proxy.auditor.recorder.run.open_audits) == len(late))
    for number in range(30):
        await proxy.audit(plain(number))
    assert [reason["code"] for reason in proxy.auditor.verdict()["reasons"]] == ["in_flight"]
    release.set()
    await asyncio.gather(*late)
    await proxy.records(42)
    assert proxy.auditor.verdict()["verdict"] == expected


async def test_a_build_that_is_right_only_when_asked_for_logprobs_fails_by_its_controls(
    start_lab, start_proxy, monkeypatch
):
    monkeypatch.setattr("driftgate.serve.relay.sampler.SAMPLED_PER_CONTROL", 2)
    candidate, fast_path = await start_lab(), await start_lab(weight_bits=2)
    async with aiohttp.ClientSession() as client:

        async def two_paths(request, handler):
            if "logprobs" in (body := await request.json()):
                return await handler(request)
            return web.json_response(await (await client.post(fast_path.url + CHAT, json=body)).json())

        candidate.tamper = two_paths
        proxy = await start_proxy(
            candidate, await start_lab(), sample_rate=0.5, mode="block", on_fail="continue"
        )
        for number in range(400):
            assert (await proxy.post(plain(number, max_tokens=12))).status == 200, (
                "a control is never withheld"
            )
            if (stated := proxy.auditor.verdict())["verdict"] != "undecided":
                break
    assert (stated["verdict"], stated["reasons"][0]["slice"]) == ("fail", "control")
    assert stated["slices"]["all"]["violations"] == 0


@pytest.mark.parametrize(
    ("junk", "rules", "expected", "coverage"),
    [
        ("{not json\n" * 270, "", "undecided", 0.1),
        ("{not json\n" * 2, "", "undecided", 0.9375),
        ("{not json\n" * 270, 'waived_traffic = ["unreadable"]', "pass", 1),
        ('{"messages": "[REDACTED]"}\n' * 270, "", "undecided", 0.1),
        ('{"input": "embed me"}\n' * 270, "", "pass", 1),
    ],
    ids=["90%", "6%", "waived", "redacted", "other routes"],
)
async def test_a_log_that_is_partly_unreadable_does_not_pass(
    start_lab, tmp_path, write_policy, junk, rules, expected, coverage
):
    lab, log = await start_lab(), tmp_path / "log.jsonl"
    first, *rest = (json.dumps(plain(number)) + "\n" for number in range(30))
    log.write_text(first + junk + "".join(rest))
    settings = ReplaySettings(
        candidate=lab.url,
        reference=lab.url,
        ledger=str(tmp_path / "l.db"),
        policy=write_policy(QUICK + rules),
    )
    stated = await commands.replay(settings, [log], quietly)
    assert (stated["verdict"], stated["coverage"]) == (expected, coverage)
