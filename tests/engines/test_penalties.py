"""A request's penalties, bias and least length leave the checks on the pick on."""

import json
import math

import pytest

from driftgate.core.apis.penalties import split_penalties
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import SAMPLING_BETS, Served, stand_in
from driftgate.core.evidence.penalties import Penalties
from driftgate.core.evidence.penalty_bounds import allowed_for
from tests.support.servers import CHAT, COMPLETIONS, chat, completion

ENDS_EARLY = chat("Question 9", max_tokens=80)

MILD = [
    {"presence_penalty": 0.01},
    {"frequency_penalty": -0.01},
    {"repetition_penalty": 1.01},
    {"logit_bias": {"300": 1}},
    {"min_tokens": 1},
    {"ignore_eos": True},
]
STRONG = [
    {"presence_penalty": 2, "frequency_penalty": 2},
    {"presence_penalty": -2, "frequency_penalty": -2},
    {"repetition_penalty": 1000},
    {"repetition_penalty": 0.7},
    {"logit_bias": {"300": 6, "301": 7, "32": -100}},
    {"min_tokens": 100, "max_tokens": 100},
    {"min_tokens": 100, "max_tokens": 100, "stop_token_ids": list(range(256, 400))},
]


def overriding(**settings):
    """A `tamper` for a server that samples with other settings than it was sent."""

    async def tamper(request, handler):
        if request.path == CHAT:
            request._read_bytes = json.dumps(await request.json() | settings).encode()
        return await handler(request)

    return tamper


async def audits(proxy, count, **fields):
    return [await proxy.audit(chat(f"Question {n}", max_tokens=24, seed=n) | fields) for n in range(count)]


@pytest.mark.parametrize("fields", MILD, ids=str)
async def test_a_greedy_request_that_is_sampled_hot_is_a_violation(start_lab, start_proxy, fields):
    candidate = await start_lab()
    candidate.tamper = overriding(temperature=2)
    records = await audits(await start_proxy(candidate, await start_lab()), 2, **fields)
    assert [{finding.check for finding in record.findings} for record in records] == [{"agreement"}] * 2


@pytest.mark.parametrize("fields", STRONG, ids=lambda fields: str(fields)[:60])
@pytest.mark.slow
async def test_an_honest_build_is_clean_under_strong_settings(start_lab, start_proxy, fields):
    proxy = await start_proxy(await start_lab(), await start_lab())
    greedy = await audits(proxy, 3, **fields)
    sampled = await audits(proxy, 3, temperature=0.7, top_k=3, top_p=0.8, **fields)
    assert {(record.outcome, record.flagged) for record in greedy + sampled} == {("clean", False)}
    assert any("agreement" in record.choices[0].measures for record in greedy)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("sglang", "sglang"), ("sglang", "vllm"), ("tensorrt", "vllm"), ("vllm", "ollama")]
)
@pytest.mark.slow
async def test_other_engines_are_not_blamed_for_these_settings(start_engine, start_proxy, ours, theirs):
    proxy = await start_proxy(await start_engine(ours), await start_engine(theirs))
    honest = [await proxy.audit(ENDS_EARLY | fields) for fields in [*STRONG, {"min_tokens": 80}]]
    assert not any(record.findings or record.flagged for record in honest)


@pytest.mark.parametrize(("ours", "theirs"), [("sglang", "sglang"), ("sglang", "vllm"), ("vllm", "ollama")])
async def test_a_penalty_hides_no_wrong_pick_on_other_engines(start_engine, start_proxy, ours, theirs):
    candidate = await start_engine(ours)
    proxy = await start_proxy(candidate, await start_engine(theirs))
    candidate.tamper = overriding(temperature=2)
    broken = await audits(proxy, 3, presence_penalty=0.01)
    assert "agreement" in {finding.check for record in broken for finding in record.findings}


async def test_the_end_token_may_be_passed_over_only_while_min_tokens_holds_it_back(start_lab, start_proxy):
    candidate = await start_lab()
    proxy = await start_proxy(candidate, await start_lab())
    assert (await proxy.audit(ENDS_EARLY)).traits.reply_tokens < 80
    held = await proxy.audit(ENDS_EARLY | {"min_tokens": 80})
    assert (held.outcome, held.traits.reply_tokens) == ("clean", 80)
    candidate.tamper = overriding(min_tokens=80)
    overheld = await proxy.audit(ENDS_EARLY | {"min_tokens": 1})
    assert {finding.check for finding in overheld.findings} == {"agreement"}


@pytest.mark.parametrize(
    ("faults", "temperature", "wrong"),
    [({"force_greedy": True}, 1, True), ({"ignore_temperature": True}, 0.1, True), ({}, 1, False)],
)
@pytest.mark.slow
async def test_only_a_wrong_sampler_loses_its_bets_under_a_penalty(
    start_lab, start_proxy, faults, temperature, wrong
):
    proxy = await start_proxy(await start_lab(**faults), await start_lab())
    records = await audits(proxy, 12, temperature=temperature, frequency_penalty=0.1, max_tokens=40)
    bets = [record.choices[0].measures.get("sampling", {}) for record in records]
    assert (max(sum(each.get(name, 0) for each in bets) for name in SAMPLING_BETS) > 10) == wrong


@pytest.mark.parametrize(
    ("prompt", "rival", "left"), [([1], 3, -1), ([], 3, -4), ([1], stand_in(b"a"), -4)], ids=str
)
def test_a_token_that_may_have_come_before_counts_as_if_it_had(prompt, rival, left):
    served = Served(0, prompt, [4], [])
    assert allowed_for(Penalties(repetition=1), served, {0: {rival: -1, 4: -4}}) == {0: {rival: left, 4: -4}}


@pytest.mark.parametrize(
    "fields",
    [
        {"presence_penalty": "0.5"},
        {"frequency_penalty": 10**400},
        {"repeat_penalty": 0},
        {"repeat_penalty": 0.5, "repetition_penalty": 2},
        {"logit_bias": {"Hello": 1}},
        {"logit_bias": [["5", 1]]},
        {"logit_bias": [[5, 1], [5, 1]]},
        {"logit_bias": 5},
        {"min_tokens": [1]},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_setting_whose_reach_cannot_be_read_still_steers(fields):
    rest, penalties = split_penalties(GenerationRequest("chat", fields))
    assert rest.decoding.steered
    assert not penalties


def test_llamacpp_takes_a_bias_as_pairs_and_bans_the_end_for_ignore_eos():
    request = GenerationRequest("chat", {"logit_bias": [[5, 1.5], [6, False]], "ignore_eos": True})
    rest, penalties = split_penalties(request)
    assert (rest.body, penalties.bias, penalties.min_tokens) == ({}, {5: 1.5, 6: -math.inf}, math.inf)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat() | {"prompt": "stray"}),
        (CHAT, chat() | {"prompt": [{}]}),
        (COMPLETIONS, completion() | {"messages": [{"role": "user", "content": "stray"}]}),
    ],
)
async def test_the_other_endpoints_text_field_is_ignored(start_lab, start_proxy, path, body):
    proxy = await start_proxy(await start_lab(), await start_lab())
    record = await proxy.audit(body, path=path)
    assert (record.outcome, record.unverified) == ("clean", ())
