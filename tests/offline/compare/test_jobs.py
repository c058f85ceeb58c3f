"""Each job of `compare`, between labs."""

import asyncio
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from aiohttp import web

from driftgate.core.checks import divergence
from driftgate.core.config import ConfigError
from driftgate.core.policy import load_policy
from driftgate.lab import Faults
from tests.support.evidence import evidence
from tests.support.offline import as_golden, compared, recorded, write_log
from tests.support.servers import chat, rewriting

pytestmark = pytest.mark.slow


@pytest.fixture
def log(tmp_path):
    return write_log(
        tmp_path / "log.jsonl", [chat(f"Question {number}", max_tokens=24) for number in range(6)]
    )


def checks(verdict):
    return verdict["verdict"], [reason["check"] or reason["code"] for reason in verdict["reasons"]]


@pytest.mark.parametrize("imported", [False, True])
async def test_golden_rows_judge_a_live_candidate_at_every_position(start_lab, log, imported):
    golden = await recorded(await start_lab(), log, "golden")
    if imported:
        golden.write_text(json.dumps(as_golden(golden)))
    honest = await start_lab(dtype="bfloat16", served_name="other")
    passed = await compared(golden, candidate=honest)
    assert checks(passed) == ("pass", ["all_clean"] + ["provenance"] * imported)
    assert "covers that set only" in passed["reasons"][0]["message"]
    assert len(honest.calls("prompt_logprobs")) == 6
    assert checks(await compared(golden, candidate=await start_lab(kv_bits=4)))[0] == "fail"
    late = await start_lab(rope_base=100, rope_from=len(honest.calls("prompt_logprobs")[0]["prompt"]) - 4)
    assert checks(await compared(golden, candidate=late, policy="near-tie"))[1][0] == "agreement"


async def test_a_candidate_whose_scoring_lies_is_judged_by_what_it_generates(start_lab, log):
    golden = await recorded(await start_lab(), log, "golden")
    assert (await compared(golden, candidate=await start_lab(scoring_shift=True)))["verdict"] == "pass"


async def test_a_stand_in_for_the_reference_is_named_in_the_verdict(start_lab, log):
    lab = await start_lab()
    golden = await recorded(lab, log, "golden", stands_in_for="the vendor's FP8 deployment")
    assert (await compared(golden, candidate=lab))["reasons"][1]["message"].endswith(
        "the vendor's FP8 deployment"
    )


async def test_a_dead_server_is_undecided(start_lab, log, dead):
    recording = await recorded(await start_lab(), log, "a")
    assert checks(await compared(recording, candidate=dead)) == ("undecided", ["candidate_unreachable"])


async def test_a_recorded_candidate_is_audited_on_a_live_reference(start_lab, log):
    reference = await start_lab()
    for faults, expected in (({"dtype": "bfloat16"}, "pass"), ({"kv_bits": 4}, "fail")):
        candidate = await recorded(await start_lab(**faults), log, "candidate")
        assert (await compared(candidate, reference=reference))["verdict"] == expected


async def test_one_gpu_reprobes_each_divergence_and_measures_the_noise_floor(start_lab, log, write_policy):
    gpu = await start_lab()
    control, same = await recorded(gpu, log, "control"), await recorded(gpu, log, "same")
    gpu.engine.faults = Faults(kv_bits=4)
    candidate = await recorded(gpu, log, "candidate")
    gpu.engine.faults = Faults()
    gpu.seen.clear()
    policy = write_policy("extends = 'first-divergence'\n[divergence]\nmax_kl = 0.01\nmin_common_mass = 0.8")
    failed = await compared(control, candidate, reference=gpu, policy=policy)
    assert (failed["verdict"], failed["reasons"][0]["check"]) == ("fail", "divergence")
    assert "cut_short" not in failed["unaudited"]
    assert (
        failed["largest"]["control_against_itself_kl"]["value"]
        < 1e-6
        < 0.01
        < failed["largest"]["divergence_kl"]["value"]
    )
    assert (
        len({seen.json["cache_salt"] for seen in gpu.seen}) == len(gpu.seen) == 6 + 2
    )  # two to learn its logprobs
    assert (await compared(control, same, reference=gpu, max_kl=0.01))["verdict"] == "pass"
    assert (await compared(control, candidate, reference=gpu))["verdict"] == "fail"


async def test_one_gpu_convicts_nobody_if_the_control_came_back_changed(start_lab, log):
    gpu = await start_lab()
    control, same = await recorded(gpu, log, "control"), await recorded(gpu, log, "same")
    gpu.engine.faults = Faults(rope_base=100)
    for options in ({"max_kl": 0.01}, {}):
        verdict = await compared(control, same, reference=gpu, **options)
        assert checks(verdict) == ("undecided", ["reference_fault"])
        assert "the machine or the control changed" in verdict["reasons"][0]["message"]
    gpu.version = "0.33.0"
    with pytest.raises(ConfigError, match="foreign identity"):
        await compared(control, same, reference=gpu)


def test_first_divergence_has_no_default_bound_and_low_common_mass_is_no_violation():
    with pytest.raises(ConfigError, match="max_kl has no default"):
        load_policy("first-divergence")
    limits = load_policy("first-divergence", {"divergence": {"max_kl": 0.01}}).divergence

    def check(head, tail, count=18):
        reference = {0: head[1], 1: head[0]} | dict.fromkeys(range(2, 2 + count), tail)
        return divergence.check(
            evidence([0], [reference | {0: head[0], 1: head[1]}], [reference], greedy=True), limits
        )

    assert check((-0.2232, -1.6095), -20).findings[0].value == pytest.approx(0.6 * 1.3863, abs=1e-3)
    assert "share only" in check((-0.5, -2.0), -20).left_out
    assert "not 20 valid" in check((-0.2232, -1.6095), -20, count=17).left_out
    assert "not 20 valid" in check((-0.1, -1.0), -20).left_out


async def test_two_runs_must_be_equal_within_the_declared_tolerance(start_lab, log, tmp_path):
    before, after = (
        await recorded(await start_lab(), log, "before"),
        await recorded(await start_lab(), log, "after"),
    )
    assert checks(await compared(before, after)) == ("pass", ["all_clean"])

    def nudge(reply):
        reply["choices"][0]["logprobs"]["content"][2]["top_logprobs"][3]["logprob"] -= 0.001

    lab = await start_lab()
    lab.tamper = rewriting(nudge, when=lambda body: "Question 4" in str(body))
    verdict = await compared(before, await recorded(lab, log, "nudged"), junit=tmp_path / "junit.xml")
    assert (checks(verdict), verdict["audits"]["violation"]) == (("fail", ["equality"]), 1)
    assert verdict["largest"]["abs_logprob_diff"] == {"value": pytest.approx(0.001), "source": f"{log}:5"}
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert suite.attrib == {"name": "driftgate", "tests": "7", "failures": "2", "errors": "0"}

    coarse = await recorded(await start_lab(dtype="bfloat16"), log, "coarse")
    assert [(await compared(before, coarse, policy=policy))["verdict"] for policy in ("fp32", "default")] == [
        "fail",
        "pass",
    ]


@pytest.mark.parametrize(("token", "reason"), [("258", "empty_reply"), ("33", "degenerate_reply")])
async def test_empty_or_degenerate_replies_that_match_do_not_qualify(start_lab, tmp_path, token, reason):
    lab, log = await start_lab(), write_log(tmp_path / "log.jsonl", [chat(), chat(logit_bias={token: 100})])
    assert checks(await compared(await recorded(lab, log, "a"), await recorded(lab, log, "b"))) == (
        "undecided",
        [reason],
    )


async def test_two_runs_must_hold_the_same_requests_and_be_two(start_lab, log):
    lab = await start_lab()
    whole = await recorded(lab, log, "whole")
    log.write_text("".join(log.read_text().splitlines(keepends=True)[1:]))
    with pytest.raises(
        ConfigError, match=r"part: dropped request: it lacks 1 of those in .*whole, the first from .*:1"
    ):
        await compared(whole, await recorded(lab, log, "part"))
    with pytest.raises(ConfigError, match="compared with itself"):
        await compared(whole, Path(shutil.copy(whole, whole.with_name("copy"))))
    with pytest.raises(ConfigError, match="compare takes two recordings, or one with"):
        await compared(whole)


async def test_requests_that_the_candidate_failed_while_recorded_keep_it_from_passing(start_lab, log):
    async def fail_one(request, handler):
        return web.Response(status=500) if "Question 2" in await request.text() else await handler(request)

    candidate = await start_lab()
    candidate.tamper = fail_one
    verdict = await compared(await recorded(candidate, log, "a"), reference=await start_lab())
    assert (checks(verdict), verdict["audits"]["clean"]) == (("undecided", ["unrecorded", "left_out"]), 5)


async def test_a_resumed_comparison_asks_nothing_twice(start_lab, log):
    lab = await start_lab()
    golden = await recorded(lab, log, "golden")
    first = await compared(golden, candidate=lab)
    lab.seen.clear()
    again = await compared(golden, candidate=lab, resume=True)
    assert (again["run"]["id"], again["audits"], lab.seen) == (first["run"]["id"], first["audits"], [])
    assert (await compared(golden, candidate=lab))["run"]["id"] != first["run"]["id"]


@pytest.mark.parametrize("options", [{"policy": "tokens-only"}, {"policy": "near-tie"}, {"max_kl": 0.01}])
async def test_rows_of_one_entry_do_not_make_every_token_a_tie(start_lab, log, options):
    path = await recorded(await start_lab(), log, "golden")
    golden = as_golden(path)
    for row in (row for prompt in golden["prompts"] for row in prompt["rows"]):
        row["top"] = row["top"][:1]
    path.write_text(json.dumps(golden))
    assert (await compared(path, candidate=await start_lab(weight_bits=2), **options))["audits"]["clean"] == 0


async def test_a_candidate_that_stops_short_or_refuses_most_requests_does_not_pass(start_lab, log):
    async def one_token(request, handler):
        request._read_bytes = json.dumps(await request.json() | {"max_tokens": 1}).encode()
        return await handler(request)

    async def picky(request, handler):
        return (
            await handler(request)
            if "Question" not in await request.text() or "0" in str((await request.json())["messages"])
            else web.Response(status=400)
        )

    control, candidate = await start_lab(), await start_lab()
    whole = await recorded(control, log, "control")
    candidate.tamper = one_token
    assert checks(await compared(whole, await recorded(candidate, log, "short"), reference=control)) == (
        "undecided",
        ["length_differs"],
    )
    candidate.tamper = picky
    assert checks(await compared(await recorded(candidate, log, "few"), reference=control)) == (
        "undecided",
        ["left_out"],
    )


async def test_resuming_tries_errors_again_and_is_bound_to_the_model(start_lab, log):
    lab = await start_lab()
    golden = await recorded(lab, log, "golden")
    lab.tamper = lambda request, handler: asyncio.sleep(0, web.Response(status=503))
    assert (await compared(golden, candidate=lab))["audits"]["error"] == 6
    lab.tamper = None
    assert (await compared(golden, candidate=lab, resume=True))["verdict"] == "pass"
    lab.seen.clear()
    await compared(golden, candidate=lab, resume=True, model="lab")
    assert len(lab.calls("prompt_logprobs")) == 6


async def test_junit_never_replaces_an_input_and_never_outlives_an_error(start_lab, log, tmp_path):
    lab, junit = await start_lab(), tmp_path / "junit.xml"
    golden = await recorded(lab, log, "golden")
    with pytest.raises(ConfigError, match="also reads that file"):
        await compared(golden, candidate=lab, junit=golden)
    assert (await compared(golden, candidate=lab, junit=junit))["verdict"] == "pass"
    with pytest.raises(ConfigError, match="cannot be read"):
        await compared(golden, tmp_path / "missing", junit=junit)
    assert junit.read_bytes() == b""
