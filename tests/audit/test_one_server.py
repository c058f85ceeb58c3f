"""The candidate as its own reference, and against a baseline."""

import json
from contextlib import closing
from dataclasses import replace

import pytest
from aiohttp import web

from bench.labs import record_baseline
from driftgate.audit.baseline import rounds
from driftgate.audit.calls.throttle import OWN_SHARE, Throttle
from driftgate.core.config import ConfigError
from driftgate.core.evidence import BASELINE, Traits
from driftgate.core.verdict import Fold, Situation, Tally, statement
from driftgate.runs.ledger import Ledger
from driftgate.runs.report.stored import stored_view
from tests.support.calls import hermes, reciting
from tests.support.servers import Backend, chat, until
from tests.support.verdicts import DEFAULT, record

SELF = Backend("self")
QUICK_PASS = "verdict.budget = 0.5\nverdict.min_audits = 5"


async def audits(proxy, count, **fields):
    return [await proxy.audit(chat(f"Question {n}", **fields)) for n in range(count)]


async def test_an_honest_build_passes_and_the_pass_says_what_was_not_compared(
    start_lab, start_proxy, write_policy
):
    lab = await start_lab(dtype="bfloat16", api_key="secret")
    policy = write_policy(f"{QUICK_PASS}\nreference.spot_check_rate = 1")
    proxy = await start_proxy(lab, SELF, policy=policy, candidate_key="secret")
    for n in range(12):
        await proxy.audit(chat(f"Question {n}", max_tokens=8), headers={"Authorization": "Bearer secret"})
    stated = proxy.auditor.verdict()
    assert (stated["verdict"], stated["run"]["reference_url"]) == ("pass", "self")
    assert (
        "weights, their quantisation and its chat template were not compared"
        in stated["reasons"][0]["message"]
    )
    own = [each.json for each in lab.seen if each.json and "cache_salt" in each.json]
    assert own
    assert all("logprob_token_ids" not in each for each in own)
    fold = proxy.auditor.recorder.run.fold
    assert Fold.resumed(proxy.auditor.policy, fold.checkpoint()).tally.audited_itself


@pytest.mark.parametrize("fault", ["stale_blocks", "stuck_token", "scoring_shift"])
async def test_a_build_that_contradicts_itself_fails(start_lab, start_proxy, fault):
    proxy = await start_proxy(await start_lab(**{fault: True}), SELF)
    await audits(proxy, 8)
    assert proxy.auditor.verdict()["verdict"] == "fail"


async def test_one_contradiction_holds_a_pass_back_and_does_not_convict(start_lab, start_proxy):
    proxy = await start_proxy(await start_lab(), SELF)
    proxy.auditor.shared_reference.cache.doubt("its cached and its cold answers differ")
    assert (await proxy.audit(chat())).outcome == "clean"
    assert "self_contradiction" in {each["code"] for each in proxy.auditor.verdict()["reasons"]}


async def test_a_parser_fault_is_not_shared_with_itself(start_lab, start_proxy):
    proxy = await start_proxy(await start_lab(alter_numbers=True), SELF)
    record = await proxy.audit(chat(**reciting(hermes([("pay", {"to": "Ann", "amount": 7})]), 0)))
    assert [(each.check, each.shared) for each in record.findings] == [("structure", False)]


async def test_settings_that_need_a_second_server_are_refused(start_lab, start_proxy):
    for options, message in (
        ({"on_fail": "reference"}, "second server"),
        ({"model_map": "a=b"}, "--model-map"),
    ):
        with pytest.raises(ConfigError, match=message):
            await start_proxy(await start_lab(), SELF, **options)


def test_calls_keep_to_their_share_of_the_time_and_the_sample_is_thinned():
    throttle, now, busy = Throttle(1e9, shares_time=True), 1000.0, 0
    while now < 7000:
        now += throttle.delay(1, now) + 2
        throttle.took(2)
        throttle.audited(1)
        busy += 2
    assert busy / 6000 == pytest.approx(OWN_SHARE, rel=0.03)
    assert throttle.admitted_share(3, now) < 0.1


@pytest.fixture(scope="module")
def recordings():
    return {}


@pytest.fixture
async def baseline(start_lab, recordings, tmp_path_factory):
    if not recordings:
        path = tmp_path_factory.mktemp("baseline") / "good.jsonl"
        recordings["good"] = await record_baseline((await start_lab(adapter="other")).url, path, limit=150)
    return recordings["good"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ({"weight_bits": 4}, "kl"),
        ({"double_bos": True}, "prompt"),
        ({"flatten_schemas": True}, "prompt"),
        ({"rope_base": 10_000, "rope_from": 1024}, "kl"),
        ({"wrong_adapter": True}, "kl"),
        ({"ignore_eos_token": True}, "stop"),
        ({"ignore_schema": True}, "structure"),
    ],
    ids=str,
)
async def test_a_baseline_fails_what_self_cannot_see_with_no_traffic(
    start_lab, start_proxy, baseline, fault, check
):
    proxy = await start_proxy(await start_lab(adapter="other", **fault), SELF, baseline=baseline)
    await proxy.auditor.baseline_checked()
    (first, *_) = proxy.auditor.verdict()["reasons"]
    assert (first["code"], first["slice"], first["check"]) == ("over_budget", BASELINE, check)


@pytest.mark.slow
async def test_a_baseline_is_no_evidence_for_a_pass_and_is_tried_again(
    start_lab, start_proxy, baseline, write_policy, monkeypatch
):
    monkeypatch.setattr(
        "driftgate.audit.calls.throttle.OWN_SHARE", 1
    )  # or each prompt would be followed by a pause
    lab = await start_lab(dtype="bfloat16")
    proxy = await start_proxy(lab, SELF, baseline=baseline, policy=write_policy(QUICK_PASS))
    assert "baseline" in {each["code"] for each in proxy.auditor.verdict()["reasons"]}
    await proxy.auditor.baseline_checked()
    stated = proxy.auditor.verdict()
    assert (stated["evidence"]["replies"], stated["baseline"].keys()) == (
        0,
        {"clean", "same_prompt", "left_out"},
    )
    await audits(proxy, 12, max_tokens=8)
    assert "compared only on" in proxy.auditor.verdict()["reasons"][0]["message"]

    async def other_template(request, handler):
        if "messages" in (body := await request.json()):
            body["messages"].insert(0, {"role": "system", "content": "Be terse."})
            request._read_bytes = json.dumps(body).encode()
        return await handler(request)

    lab.tamper = other_template
    monkeypatch.setattr(rounds, "INTERVAL_SECONDS", 0)
    await until(lambda: proxy.auditor.verdict()["verdict"] == "fail", 60)


@pytest.mark.slow
async def test_a_candidate_that_refuses_the_baselines_prompts_does_not_pass(
    start_lab, start_proxy, baseline, write_policy
):
    async def refuse(request, handler):
        return (
            web.Response(status=400)
            if "Notes:" in await request.text() or "notes above" in await request.text()
            else await handler(request)
        )

    lab = await start_lab()
    lab.tamper = refuse
    proxy = await start_proxy(lab, SELF, baseline=baseline, policy=write_policy("verdict.min_audits = 5"))
    await proxy.auditor.baseline_checked()
    assert any("could not be compared" in each["message"] for each in proxy.auditor.verdict()["reasons"])


@pytest.mark.slow
async def test_a_stored_run_does_not_pass_on_a_baseline_that_was_left_out(
    start_lab, start_proxy, baseline, write_policy
):
    lab = await start_lab(served_name="renamed", adapter="too", weight_bits=4)
    proxy = await start_proxy(lab, SELF, baseline=baseline, policy=write_policy(QUICK_PASS))
    await proxy.auditor.baseline_checked()
    await audits(proxy, 12, model="renamed", max_tokens=8)
    with closing(Ledger(proxy.settings.ledger)) as ledger:
        for stated in (proxy.auditor.verdict(), stored_view(ledger, "").verdict):
            assert [(each["code"], "--model-map" in each["message"]) for each in stated["reasons"]] == [
                ("baseline", True)
            ]


def stated_after(*records, **situation):
    tally = Tally(DEFAULT)
    for each in (*records, *(record() for _ in range(300))):
        tally.add(each)
    return statement(tally, Situation(0, **situation))


def of_baseline(kind, count, outcome="clean", **fields):
    return [
        replace(record(outcome), item=f"{kind}/{outcome}{n}", traits=Traits(drawn=(BASELINE,)), **fields)
        for n in range(count)
    ]


def test_a_pass_waits_for_a_whole_round_and_for_every_kind_of_prompt():
    short, last = of_baseline("short", 200), of_baseline("other", 1, ends_round=True)
    odd = of_baseline("short", 1, "violation")
    rounds = [*short, *odd, *last], short, [*short, *of_baseline("long", 2, "violation"), *last]
    verdicts = [stated_after(*each, has_baseline=True)["verdict"] for each in rounds]
    assert verdicts == ["pass", "undecided", "undecided"]


def test_a_contradiction_outlives_the_process_that_saw_it():
    tally = Tally(DEFAULT)
    for each in (*(record() for _ in range(300)), record(by_itself=True, cache_fault="it differs"), record()):
        tally.add(each)
    assert [each["code"] for each in statement(tally, Situation(0))["reasons"]] == ["self_contradiction"]
