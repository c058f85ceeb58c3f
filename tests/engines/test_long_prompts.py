"""Warm screens and cold convictions. Here a prompt is long from 128 tokens on, to keep the lab quick."""

import asyncio
import math
import random
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
from aiohttp import web

from driftgate.audit.calls import call_meter, probes, shared_cache
from driftgate.audit.calls.prefixes import SentPrefixes, blocks_of
from driftgate.audit.calls.throttle import Throttle
from driftgate.core.evidence import Cost
from driftgate.engines.call_size import CallSize
from driftgate.lab import Faults
from tests.doubles.vllm_v2 import PATH, v2_runner
from tests.support.servers import chat, rewriting

pytestmark = pytest.mark.slow

SHORT = 128
WORDS = ("air", "bird", "boat", "city", "door", "fire", "hill", "moon", "rain", "road", "ship", "tree")


@pytest.fixture(autouse=True)
def lower_threshold(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("driftgate.") and hasattr(module, "SHORT_TOKENS"):
            monkeypatch.setattr(module, "SHORT_TOKENS", SHORT)
    monkeypatch.setattr("driftgate.audit.references.probing._ALL_PROBES_FROM_TOKENS", 2 * SHORT)


@pytest.fixture
def start(start_proxy, write_policy):
    """A proxy with few probes, and with no spot checks unless `rules` asks for them."""

    async def started(candidate, reference, rules="spot_check_rate = 0", **options):
        policy = write_policy(f"[reference]\nscreening_probes = 12\nrecovery_audits = 2\n{rules}")
        return await start_proxy(candidate, reference, policy=policy, **options)

    return started


def step(number, seed=0, **fields):
    """A conversation's request, 30 tokens longer than the one before."""
    words = random.Random(seed).choices(WORDS, k=1000)[: 400 + 30 * number]
    return chat(" ".join(words), **{"max_tokens": 24, "ignore_eos": True} | fields)


def long_calls(reference):
    bodies = [seen.json for seen in reference.seen if seen.target.endswith(("completions", "generate"))]
    prompts = (body.get("input_ids") or body.get("token_ids") or body.get("prompt") or () for body in bodies)
    return [body for body, prompt in zip(bodies, prompts, strict=True) if len(prompt) > SHORT]


def salts(reference):
    found = [body["cache_salt"] for body in long_calls(reference)]
    reference.seen.clear()
    return found


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def is_probe(body):
    return "logprob_token_ids" in body


@pytest.mark.parametrize("fields", [{}, {"temperature": 1}, {"stream": True}], ids=str)
async def test_a_later_step_costs_about_its_new_tokens(start_lab, start, fields):
    reference = await start_lab()
    proxy = await start(await start_lab(dtype="bfloat16"), reference)
    first, *later = [await proxy.audit(step(number, **fields)) for number in range(3)]
    assert {each.outcome for each in (first, *later)} == {"clean"}
    assert first.cost.tokens > first.traits.prompt_tokens
    assert all(each.cost.tokens < 30 + 24 + 16 * 16 < each.cost.cached_tokens for each in later)
    assert not [body for body in long_calls(reference) if "prompt_logprobs" in body]
    assert len(set(salts(reference))) == 1


async def test_a_reference_that_does_not_report_its_cache_hits_has_them_estimated(start_lab, start):
    reference = await start_lab()
    reference.tamper = rewriting(lambda reply: reply["usage"].pop("prompt_tokens_details"), is_probe)
    proxy = await start(await start_lab(), reference)
    first, second = [await proxy.audit(step(number)) for number in range(2)]
    assert (second.outcome, second.cost.tokens < first.cost.tokens / 3) == ("clean", True)


async def test_steps_that_are_audited_at_once_compute_their_shared_start_once(start_lab, start):
    proxy = await start(await start_lab(), await start_lab())
    await asyncio.gather(*(proxy.post(step(number)) for number in range(4)))
    cold = [each for each in await proxy.records(4) if each.cost.tokens > each.traits.prompt_tokens]
    assert len(cold) == 1


async def test_the_salt_is_not_shared_across_clients_own_salts_and_rotates(start_lab, start, monkeypatch):
    reference = await start_lab()
    proxy, used = await start(await start_lab(), reference), []
    for own in ("ann", "bob", None, "ann"):
        await proxy.audit(step(0, cache_salt=own))
        used += set(salts(reference))
    assert (len(used), len(set(used)), used[3], "ann" in used) == (4, 3, used[0], False)
    monkeypatch.setattr(shared_cache, "ROTATE_SECONDS", 0)
    cache, engine = shared_cache.SharedCache(enabled=True), proxy.auditor.reference.engine
    assert len({cache.salt(engine, None), cache.salt(engine, None), *used}) == 5


async def test_a_replaced_reference_gets_a_new_salt():
    cache, engine = shared_cache.SharedCache(enabled=True), object()
    assert cache.salt(engine, None) == cache.salt(engine, None) != cache.salt(object(), None)


@pytest.mark.parametrize(("cap", "method"), [(None, "probes"), (4000, "scoring")])
async def test_the_cold_setting_shares_no_salt_and_scores_prompts_only_up_to_a_stated_cap(
    start_lab, start, cap, method
):
    reference = await start_lab()
    proxy = await start(await start_lab(), reference, reference_cache="cold", reference_max_tokens=cap)
    used = []
    for number in range(2):
        record = await proxy.audit(step(number))
        assert (record.outcome, record.choices[0].method) == ("clean", method)
        assert record.cost.tokens > record.traits.prompt_tokens
        used.append(set(salts(reference)))
    assert used[0].isdisjoint(used[1])


async def test_a_cap_alone_does_not_allow_a_long_prompt_to_be_scored(start_lab, start):
    proxy = await start(await start_lab(), await start_lab(), reference_max_tokens=480)
    within, beyond = await proxy.audit(step(0)), await proxy.audit(step(3))
    assert (within.choices[0].method, beyond.reason) == ("probes", "too_long")


@pytest.mark.parametrize("fault", [{"rope_base": 100, "rope_from": 300}, {"stale_blocks": True}], ids=str)
async def test_a_fault_at_depth_or_on_a_cache_hit_is_confirmed_by_probes_that_read_no_cache(
    start_lab, start, fault
):
    reference, cold = await start_lab(), []
    proxy = await start(await start_lab(**fault), reference)
    reference.tamper = rewriting(lambda reply: cold.append(not cached(reply)), is_probe)
    await proxy.audit(step(0, seed=1))
    await proxy.audit(step(0))
    reference.seen.clear()
    cold.clear()
    record = await proxy.audit(step(0, max_tokens=23))
    calls = reference.calls("logprob_token_ids")
    probed = {len(call["prompt"]) - record.traits.prompt_tokens for call in calls[-sum(cold) :]}
    assert (record.outcome, cold[0], cold[-1]) == ("violation", False, True)
    assert {finding.position for finding in record.findings} <= probed


async def test_a_fault_in_the_last_tokens_of_a_long_reply_shows(start_lab, start):
    def spoil(reply):
        for entry in reply["choices"][0]["logprobs"]["content"][-10:]:
            entry["logprob"] -= 3

    candidate = await start_lab()
    candidate.tamper = rewriting(spoil)
    proxy = await start(candidate, await start_lab())
    assert (await proxy.audit(step(0, max_tokens=120))).findings[0].position >= 110


async def test_one_wrong_pick_in_a_long_reply_is_probed_if_the_candidates_own_row_shows_it(start_lab, start):
    def spoil(reply):
        choice = reply["choices"][0]
        entry = choice["logprobs"]["content"][-1]
        entry |= entry["top_logprobs"][-1]
        choice["token_ids"][-1] = int(entry["token"].removeprefix("token_id:"))

    candidate = await start_lab()
    candidate.tamper = rewriting(spoil)
    record = await (await start(candidate, await start_lab())).audit(step(0, max_tokens=200))
    assert ("agreement", 199) in {(each.check, each.position) for each in record.findings}


@pytest.mark.parametrize(("total", "count"), [(5, 32), (33, 32), (1000, 7)])
def test_probes_are_spread_over_the_whole_reply(total, count):
    chosen = probes.spread(range(total), count, random.Random(0))
    assert len(set(chosen)) == min(total, count)
    assert max(after - before for before, after in pairwise([-1, *chosen, total])) <= 2 * total / count + 1


@pytest.mark.parametrize("long", [True, False], ids=["long", "short, with wrong scoring"])
async def test_a_reference_with_a_corrupt_cache_convicts_nobody_and_is_blamed(start_lab, start, long):
    reference = await start_lab(stale_blocks=True, scoring_shift=not long)
    proxy = await start(await start_lab(dtype="bfloat16"), reference)
    records = [await proxy.audit(step(number) if long else chat(f"Question {number}")) for number in range(5)]
    stated = proxy.auditor.verdict()
    assert not any(each.findings for each in records)
    assert (stated["audits"]["reference_fault"] >= 3, stated["cache"]["trusted"]) == (True, False)
    assert "its cached" in stated["cache"]["message"]


def skewing_cached(nats):
    """Cached probes are a little off: too little to contradict a cold one, and enough to pass a limit."""

    def edit(reply):
        logprobs = reply["choices"][0]["logprobs"]
        if cached(reply):
            logprobs["top_logprobs"] = [
                {name: value - nats for name, value in logprobs["top_logprobs"][0].items()}
            ]
            logprobs["token_logprobs"][0] -= nats

    return rewriting(edit, is_probe)


@pytest.mark.parametrize("nats", [0.2, 0.45])
async def test_a_cache_error_too_small_to_contradict_still_cannot_convict(start_lab, start, nats):
    reference = await start_lab()
    reference.tamper = skewing_cached(nats)
    proxy = await start(await start_lab(dtype="bfloat16"), reference)
    assert {(await proxy.audit(step(number))).outcome for number in range(3)} == {"reference_fault"}


def with_one_outlier(reply):
    """At one position the alternatives lose half a nat to the served token, which is within the limits."""
    entry = reply["choices"][0]["logprobs"]["content"][5]
    own, *others = entry["top_logprobs"]
    gained = sum(math.exp(each["logprob"]) for each in others) * (1 - math.exp(-0.5))
    entry["logprob"] = own["logprob"] = math.log(math.exp(own["logprob"]) + gained)
    for each in others:
        each["logprob"] -= 0.5


async def test_one_real_outlier_does_not_vouch_for_a_noisy_cache(start_lab, start_proxy):
    rng = random.Random(1)

    def add_noise(reply):
        logprobs = reply["choices"][0]["logprobs"]
        if cached(reply):
            row = {name: value - rng.uniform(0, 0.4) for name, value in logprobs["top_logprobs"][0].items()}
            logprobs["top_logprobs"], logprobs["token_logprobs"] = [row], [row[logprobs["tokens"][0]]]

    candidate, reference = await start_lab(dtype="bfloat16"), await start_lab()
    candidate.tamper, reference.tamper = rewriting(with_one_outlier), rewriting(add_noise, is_probe)
    proxy = await start_proxy(candidate, reference)
    assert not any([(await proxy.audit(step(0, seed, max_tokens=32))).findings for seed in range(4)])


async def test_a_doubted_cache_is_not_read_again_until_it_has_matched_for_a_while(start_lab, start):
    reference = await start_lab()
    proxy, used = await start(await start_lab(), reference), []
    for number in range(6):
        reference.tamper = skewing_cached(2) if number == 1 else None
        used.append(((await proxy.audit(step(number))).outcome, set(salts(reference))))
    assert [outcome for outcome, _ in used] == ["clean", "reference_fault", *["clean"] * 4]
    shared = [bool(now & before) for (_, before), (_, now) in pairwise(used)]
    assert (shared, proxy.auditor.verdict()["cache"]["trusted"]) == ([True, False, False, False, True], True)


async def test_a_warm_screen_is_dropped_if_the_cache_is_doubted_meanwhile(start_lab, start):
    reference = await start_lab()
    proxy = await start(await start_lab(), reference)
    await proxy.audit(step(0))
    (shared,) = set(salts(reference))

    def doubt_once(reply):
        reference.tamper = None
        proxy.auditor.shared_reference.cache.doubt("of another audit")

    reference.tamper = rewriting(doubt_once, is_probe)
    record = await proxy.audit(step(1))
    assert (record.outcome, salts(reference)[-1] != shared) == ("reference_fault", True)


async def test_a_broken_build_is_convicted_while_the_cache_is_doubted(start_lab, start):
    proxy = await start(await start_lab(weight_bits=4), await start_lab())
    proxy.auditor.shared_reference.cache.doubt("of an earlier audit")
    assert (await proxy.audit(step(0))).outcome == "violation"


async def test_a_spot_check_finds_a_cache_that_vouches_for_a_broken_build(start_lab, start):
    candidate, reference = await start_lab(weight_bits=2), await start_lab(weight_bits=2)
    proxy = await start(candidate, reference, "spot_check_rate = 1")
    await proxy.audit(step(0))
    (shared, *_), sound = salts(reference), await start_lab()

    async def cold_calls_are_right(request, handler):
        body = await request.json()
        if not is_probe(body) or body["cache_salt"] == shared:
            return await handler(request)
        async with proxy.client.post(sound.url + request.path, json=body) as reply:
            return web.json_response(await reply.json())

    reference.tamper = cold_calls_are_right
    assert (await proxy.audit(step(1))).outcome == "violation"
    assert not proxy.auditor.verdict()["cache"]["trusted"]


async def test_a_reference_with_no_cache_is_not_asked_for_a_prefill_at_each_position(start_lab, start):
    reference = await start_lab()
    reference.tamper = rewriting(
        lambda reply: reply["usage"]["prompt_tokens_details"].update(cached_tokens=0), is_probe
    )
    proxy = await start(await start_lab(), reference)
    records = [await proxy.audit(step(number)) for number in range(2)]
    assert ({each.reason for each in records}, len(reference.calls("logprob_token_ids"))) == ({"too_long"}, 3)
    assert "prefix caching" in records[0].detail


async def test_a_missing_cache_that_is_not_reported_shows_in_the_time_that_probes_take(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(call_meter, "time", clock)
    for durations, computed in (((30, 29, 1, 29), 2000), ((30, 1, 29), 1000), ((0.1, 0.1), 1000)):
        meter = call_meter.CallMeter(Throttle(1e12), SentPrefixes(), cost := Cost())
        for seconds in durations:
            body = {"prompt": [7] * 1000, "cache_salt": "a"}
            answered = await meter(body, CallSize.of(body, b""))
            clock.now += seconds
            answered({})
        assert cost.tokens == computed


def test_only_prompts_that_would_compute_the_same_block_take_turns():
    prefixes, system = SentPrefixes(), [1] * 300
    ann, bob = system + [2] * 300, system + [3] * 300
    assert prefixes.prefilling("s", ann) is prefixes.prefilling("s", bob)
    prefixes.note(blocks_of("s", system))
    assert (
        prefixes.prefilling("s", bob)
        is not prefixes.prefilling("s", ann)
        is prefixes.prefilling("s", ann * 2)
    )


async def test_a_reply_that_a_corrupt_cache_left_unjudged_counts_as_unfinished(start_lab, start):
    options = {"mode": "block", "on_unfinished": "reject"}
    proxy = await start(await start_lab(weight_bits=2), await start_lab(stale_blocks=True), **options)
    assert 200 not in [(await proxy.post(step(number))).status for number in range(6)]


async def test_a_broken_build_is_convicted_from_text_alone_though_few_positions_were_screened(
    start_lab, start
):
    proxy = await start(await start_lab(weight_bits=3), await start_lab(), evidence="text")
    records = [await proxy.audit(step(0, seed, max_tokens=32, ignore_eos=None)) for seed in range(6)]
    assert "violation" in {each.outcome for each in records}, [each.detail for each in records]


async def test_short_audits_can_restore_trust_in_the_cache(start_lab, start):
    proxy = await start(await start_lab(), await start_lab(scoring_shift=True))
    proxy.auditor.shared_reference.cache.doubt("of an earlier audit")
    for number in range(3):
        await proxy.audit(chat(f"Question {number}"))
    assert proxy.auditor.verdict()["cache"]["trusted"]


async def test_a_long_prefill_gets_a_longer_timeout(start_lab, start):
    reference = await start_lab()

    async def hang(request, handler):
        return await (asyncio.Future() if is_probe(await request.json()) else handler(request))

    reference.tamper = hang
    record = await (await start(await start_lab(), reference, reference_timeout=0.5)).audit(step(0))
    length = len(reference.calls("logprob_token_ids")[0]["prompt"])
    assert (record.reason, f"within {0.5 * length / SHORT:g} s" in record.detail) == (
        "reference_timeout",
        True,
    )


@pytest.fixture(params=["sglang", "vllm-v2"])
async def reply_scorer(request, start_engine):
    if request.param == "sglang":
        return await start_engine("sglang")
    lab = await start_engine("vllm")
    lab.tamper = v2_runner(lab)
    return lab


async def test_a_reference_that_can_score_a_reply_alone_checks_all_of_it(start_lab, start, reply_scorer):
    candidate = await start_lab()
    proxy = await start(candidate, reply_scorer)
    for number in range(2):
        record = await proxy.audit(step(number, temperature=1))
        choice = record.choices[0]
        assert (record.outcome, choice.method, choice.checked) == ("clean", "scoring", 24)
    assert len(set(shared := salts(reply_scorer))) == 1
    candidate.engine.faults = Faults(weight_bits=4)
    assert (await proxy.audit(step(2))).outcome == "violation"
    assert salts(reply_scorer)[-1] not in shared


async def test_scores_with_no_top_list_do_not_hide_a_better_token(start_lab, start):
    reference = await start_lab()
    reference.tamper = v2_runner(reference)
    for fault, outcome in (({}, "clean"), ({"rope_base": 100}, "violation")):
        proxy = await start(await start_lab(**fault), reference, "spot_check_rate = 1", evidence="ids")
        record = await proxy.audit(step(0))
        assert (record.outcome, record.choices[0].method) == (outcome, "scoring")


async def test_a_refused_way_of_scoring_is_not_tried_again_and_a_missing_answer_is_probed(start_lab, start):
    reference = await start_lab()
    proxy = await start(await start_lab(), reference)
    assert [(await proxy.audit(step(number))).choices[0].method for number in range(2)] == ["probes"] * 2
    assert [seen.target for seen in reference.seen].count(PATH) == 1
    reference.tamper = v2_runner(reference)
    proxy = await start(await start_lab(), reference)
    methods = [(await proxy.audit(step(number))).choices[0].method for number in (0, 0, 1)]
    assert methods == ["scoring", "probes", "scoring"]


async def test_wrong_scoring_of_long_prompts_is_blamed_and_then_done_without(start_lab, start):
    reference = await start_lab()
    reference.tamper = v2_runner(reference, shift=1)
    proxy = await start(await start_lab(), reference)
    records = [await proxy.audit(step(number, temperature=1)) for number in range(4)]
    assert [each.outcome for each in records] == ["reference_fault"] * 2 + ["clean"] * 2
    stated = proxy.auditor.verdict()
    assert (stated["scoring"]["trusted"], stated["cache"]["trusted"]) == (False, True)


async def test_an_audit_from_text_alone_is_warm_too(start_lab, start):
    proxy = await start(await start_lab(), await start_lab(), evidence="text")
    records = [
        await proxy.audit(step(number, stop=".", ignore_eos=None, max_tokens=99)) for number in range(5)
    ]
    ended_by_stop = [
        each for each in records[1:] if each.outcome == "clean" and each.traits.reply_tokens < 99
    ]
    assert ended_by_stop
    assert all(each.cost.tokens < each.traits.prompt_tokens for each in ended_by_stop)
