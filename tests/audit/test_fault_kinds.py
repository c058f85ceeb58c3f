"""The quick version of bench/detection.py, and the evidence levels."""

import json
import re

import pytest

from bench import detection
from bench.labs import TOOLS, lab, replay, requests
from tests.support.servers import CHAT, chat, events

pytestmark = pytest.mark.slow

NAMED = {1: "kl", 2: "kl", 3: "kl", 4: "kl", 6: "prompt", 7: "sampling", 8: "sampling", 9: "stop", 10: "text"}
NAMED |= {11: "structure", 12: "structure", 13: "kl"}
SUGGESTED = {"6": "prompt construction", "2": "batch", "3": "from the first token", "10": "detokeniser"}


@pytest.mark.parametrize("case", detection.FAULTY, ids=lambda case: case.name)
async def test_each_kind_of_fault_fails_under_the_default_policy(case):
    async with lab(**case.candidate) as candidate, lab() as reference:
        verdict, _ = await replay(
            requests(1, 40, case.traffic),
            candidate,
            reference,
            until_decided=True,
            concurrency=2,
            reference_concurrency=1,
        )
    kind = case.name.split()[0]
    assert verdict["verdict"] == "fail"
    assert verdict["reasons"][0]["check"] in ({NAMED[int(kind)]} if int(kind) in NAMED else {"health", "kl"})
    assert SUGGESTED.get(kind, "The pattern suggests") in verdict["suggestion"]


async def test_the_honest_mix_is_clean_and_every_check_applies_to_some_of_it():
    async with lab(dtype="bfloat16", speculative=True) as candidate, lab() as reference:
        verdict, _ = await replay(requests(2, 100, max_tokens=16), candidate, reference)
    assert (verdict["verdict"], verdict["audits"]["violation"], verdict["unseen"]["checks"]) == (
        "undecided",
        0,
        ["surprise"],  # it is for replies without logprobs
    )
    assert verdict["audits"]["clean"] >= 90


async def test_a_default_that_the_reference_shares_is_no_sampling_fault(start_lab, start_proxy):
    async def with_default_top_k(request, handler):
        request._read_bytes = json.dumps({"top_k": 1} | await request.json()).encode()
        return await handler(request)

    candidate, reference = await start_lab(), await start_lab()
    candidate.tamper = with_default_top_k
    for expected in ("fail", "undecided"):
        proxy = await start_proxy(candidate, reference, run=expected)
        for number in range(5):
            await proxy.audit(chat(f"Question {number}", temperature=1))
        assert proxy.auditor.verdict()["verdict"] == expected
        reference.tamper = with_default_top_k


async def test_offering_tools_does_not_hide_a_wrong_sampler(start_lab, start_proxy):
    proxy = await start_proxy(await start_lab(force_greedy=True), await start_lab())
    for number in range(5):
        await proxy.audit(chat(f"Question {number}", temperature=1, tools=TOOLS))
    assert [reason["code"] for reason in proxy.auditor.verdict()["reasons"]] == ["sampler"]


async def test_one_seed_is_one_draw(start_lab, start_proxy):
    proxy = await start_proxy(await start_lab(force_greedy=True), await start_lab())
    for number in range(5):
        await proxy.audit(chat(f"Question {number}", temperature=1, seed=7))
    assert (proxy.auditor.verdict()["verdict"], proxy.auditor.recorder.run.tally.sampler.replies) == (
        "undecided",
        1,
    )


@pytest.mark.parametrize(("level", "added"), [("ids", {"return_token_ids"}), ("text", set())])
async def test_lower_evidence_levels_ask_for_less_and_say_what_they_miss(
    start_lab, start_proxy, level, added
):
    honest, faulty, reference = (
        await start_lab(dtype="bfloat16"),
        await start_lab(weight_bits=3),
        await start_lab(),
    )
    outcomes = {}
    for name, candidate in (("honest", honest), ("faulty", faulty)):
        proxy = await start_proxy(candidate, reference, evidence=level)
        outcomes[name] = {(await proxy.audit(chat(f"Question {n}", max_tokens=12))).outcome for n in range(8)}
    assert (
        "clean" in outcomes["honest"],
        "violation" in outcomes["honest"],
        "violation" in outcomes["faulty"],
    ) == (True, False, True)
    assert honest.seen[0].json.keys() - chat().keys() == added
    assert re.search("not.* drift.* KL", proxy.auditor.verdict()["blind_spots"][0])
    stream = (await proxy.post(chat(stream=True))).data
    assert not any(choice.get("token_ids") for event in events(stream) for choice in event["choices"])


async def test_at_the_text_level_the_request_goes_byte_for_byte_and_once(start_lab, start_proxy):
    candidate = await start_lab()
    proxy = await start_proxy(candidate, candidate, evidence="text")
    async with proxy.client.post(proxy.url + CHAT, data=b'{ "messages" : 1 }') as reply:
        assert (reply.status, [seen.body for seen in candidate.seen]) == (400, [b'{ "messages" : 1 }'])
