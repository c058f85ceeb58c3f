"""Faults between the tokens and the client that an honest engine can show too: flagged, and never clean."""

import re

import pytest

from tests.audit.stages.test_stages import answering, editing_requests, editing_text
from tests.doubles import vllm_apis
from tests.support.servers import CHAT, chat, rewriting

FLAGGED, CLEAN = ("skipped", "delivery_unknown", True), ("clean", None, False)


def ending(record):
    return record.outcome, record.reason, record.flagged


def capped(cap):
    return editing_requests(lambda body: body | {"max_tokens": min(cap, body.get("max_tokens") or cap)})


def defaulting(cap):
    return editing_requests(lambda body: body | {"max_tokens": body.get("max_tokens") or cap})


@pytest.fixture
async def pair(start_lab, start_proxy):
    candidate, reference = await start_lab(), await start_lab()
    return await start_proxy(candidate, reference), candidate, reference


@pytest.mark.parametrize("limit", [200, None])
@pytest.mark.parametrize(
    ("reference_cap", "expected"), [(None, FLAGGED), (capped(4), FLAGGED), (capped(3), CLEAN)]
)
async def test_a_length_below_the_limit_is_clean_only_if_the_reference_has_that_cap(
    pair, limit, reference_cap, expected
):
    proxy, candidate, reference = pair
    candidate.tamper, reference.tamper = capped(3), reference_cap
    for fields in ({}, {"stream": True}, {"n": 2, "temperature": 1, "seed": 1}):
        assert ending(await proxy.audit(chat(max_tokens=limit, **fields))) == expected
    assert [seen.headers["Connection"] for seen in reference.seen if "stream" in seen.json] == ["close"]


async def test_a_default_length_excuses_only_a_request_that_states_none(pair):
    proxy, candidate, reference = pair
    candidate.tamper, reference.tamper = capped(3), defaulting(3)
    assert ending(await proxy.audit(chat(max_tokens=None))) == CLEAN
    assert ending(await proxy.audit(chat(max_tokens=200))) == FLAGGED


async def test_a_reference_that_will_not_say_excuses_no_cap(pair):
    proxy, candidate, reference = pair
    candidate.tamper, reference.tamper = capped(3), answering(CHAT, 404)
    assert ending(await proxy.audit(chat())) == FLAGGED


async def test_the_lower_of_two_limits_the_context_and_the_default_of_completions_end_a_reply(pair):
    proxy, _, reference = pair
    short = await proxy.audit(chat("~", max_tokens=200, max_completion_tokens=3))
    assert ending(short) == CLEAN
    room = proxy.auditor.candidate.engine.identity.context - short.traits.prompt_tokens
    full = await proxy.audit(chat("~" * (room - 2), max_tokens=None, ignore_eos=True))
    assert (full.traits.reply_tokens, full.flagged, reference.calls("stream")) == (3, False, [])
    record = await proxy.audit({"model": "lab", "prompt": "The sea", "temperature": 0, "ignore_eos": True})
    assert (ending(record), record.traits.reply_tokens) == (CLEAN, 16)


@pytest.mark.parametrize(("reference_cap", "expected"), [(None, FLAGGED), (capped(3), CLEAN)])
async def test_a_cap_shows_on_a_message(start_lab, start_proxy, listen, reference_cap, expected):
    labs = await start_lab(), await start_lab()
    labs[0].tamper, labs[1].tamper = capped(3), reference_cap
    proxy = await start_proxy(*[await vllm_apis.in_front_of(each, listen) for each in labs])
    assert ending(await proxy.audit(chat(max_tokens=200), path=vllm_apis.MESSAGES)) == expected


def as_reasoning(reply):
    message = reply["choices"][0]["message"]
    message["reasoning"], message["content"] = message["content"], None


async def test_a_reply_may_be_all_reasoning_only_if_its_prompt_opens_a_thought(pair):
    proxy, candidate, _ = pair
    candidate.tamper = rewriting(as_reasoning)
    assert (await proxy.audit(chat(max_tokens=8))).outcome == "violation"
    opened = [*chat()["messages"], {"role": "assistant", "content": "<think>\n"}]
    body = chat(messages=opened, max_tokens=8, continue_final_message=True, add_generation_prompt=False)
    assert ending(await proxy.audit(body)) == CLEAN


async def test_text_that_only_looks_like_markup_may_not_vanish(pair):
    proxy, candidate, _ = pair
    body = chat(allowed_token_ids=list(b"[1]"), temperature=100, seed=1, max_tokens=100)
    assert ending(await proxy.audit(body)) == CLEAN
    candidate.tamper = editing_text(lambda text: re.sub(r"\[1+\]", "", text))
    assert ending(await proxy.audit(body)) == FLAGGED


async def test_from_text_alone_a_reply_may_end_with_the_stop_string_that_it_was_to_keep(
    start_lab, start_proxy
):
    candidate = await start_lab()
    proxy = await start_proxy(candidate, await start_lab(), evidence="text")
    bodies = [chat(f"Question {n}", stop=["n "], include_stop_str_in_output=True) for n in range(8)]
    records = [await proxy.audit(body) for body in bodies]
    assert not any(each.flagged or each.findings for each in records)
    assert any(each.outcome == "clean" and each.traits.reply_tokens < 16 for each in records)
    candidate.tamper = editing_text(lambda text: text.rpartition(" ")[0].rpartition(" ")[0] + " oxen ")
    assert "clean" not in {(await proxy.audit(body)).outcome for body in bodies}
