"""A drill finds a fault without being told which, and passes only what it has tried throughout."""

import asyncio
import random

import pytest
from aiohttp import web

from bench.detection import FAULTY
from bench.labs import drill, lab
from driftgate.core.config import ConfigError
from driftgate.offline.drill.kinds import kinds_for
from driftgate.offline.drill.target import Target
from tests.doubles import vllm_apis

QUICK_PASS = "verdict.budget = 0.2\nverdict.min_audits = 5"
NARROW = [each for each in FAULTY if any(word in each.name for word in ("RoPE", "Stop string", "Thought"))]


def kinds(verdict):
    return {row["kind"]: row for row in verdict["drill"]["kinds"]}


@pytest.mark.slow
@pytest.mark.parametrize("case", NARROW, ids=lambda case: case.name)
async def test_a_fault_in_one_kind_of_request_fails_the_build(case):
    async with lab(**case.candidate) as candidate, lab() as reference:
        verdict = await drill(candidate, reference)
    assert (verdict["verdict"], verdict["drill"]["stopped"]) == ("fail", "the verdict was decided")


async def test_it_stops_at_once_on_a_gross_fault(start_lab):
    verdict = await drill((await start_lab(stuck_token=True)).url, "self")
    assert (verdict["verdict"], kinds(verdict)["greedy chat"]["violation"]) == ("fail", 2)
    assert verdict["drill"]["requests"] <= 16


@pytest.mark.slow
async def test_a_pass_has_tried_every_kind_and_says_that_it_is_about_the_drill(
    start_lab, listen, write_policy
):
    async def no_schemas(request, handler):
        return (
            web.Response(status=400) if "response_format" in await request.text() else await handler(request)
        )

    labs = await start_lab(dtype="bfloat16"), await start_lab()
    for each in labs:
        each.tamper = no_schemas
    candidate, reference = [await vllm_apis.in_front_of(each, listen) for each in labs]
    verdict = await drill(candidate.url, reference.url, policy=write_policy(QUICK_PASS))
    tried = kinds(verdict)
    assert verdict["verdict"] == "pass"
    assert "about the drill's own requests" in verdict["reasons"][0]["message"]
    assert {"messages API", "responses API", "two calls", "prompt of 1,280 tokens"} <= tried.keys()
    assert tried.pop("JSON schema")["refused"] == 2
    assert all(row["clean"] for row in tried.values())


@pytest.mark.slow
async def test_a_kind_that_cannot_be_judged_holds_the_pass_back(start_lab, write_policy, monkeypatch):
    monkeypatch.setattr("driftgate.offline.drill.driver._ENOUGH_TO_FAIL", 0)
    candidate, reference = await start_lab(), await start_lab()
    verdict = await drill(
        candidate.url, reference.url, policy=write_policy(QUICK_PASS), reference_max_tokens=1500
    )
    assert verdict["verdict"] == "undecided"
    assert "could not be judged: prompt of 3," in verdict["reasons"][0]["message"]


@pytest.mark.parametrize(
    ("silent_on", "said"),
    [("", "first questions"), pytest.param("logprobs", "enough: greedy chat", marks=pytest.mark.slow)],
)
async def test_when_its_time_is_up_it_says_what_it_did_not_reach(start_lab, silent_on, said):
    async def silent(request, handler):
        if request.method == "POST" and silent_on in await request.text():
            await released.wait()
        return await handler(request)

    candidate, released = await start_lab(), asyncio.Event()
    candidate.tamper = silent
    verdict = await drill(candidate.url, "self", seconds=8 if silent_on else 0.5)
    released.set()
    assert verdict["verdict"] == "undecided"
    assert said in verdict["reasons"][0]["message"]


@pytest.mark.parametrize(("lab_has", "given"), [({"api_key": "k"}, {}), ({}, {"model": "nonesuch"})], ids=str)
async def test_a_missing_key_or_a_wrong_model_is_bad_input(start_lab, lab_has, given):
    with pytest.raises(ConfigError, match="answered 40"):
        await drill((await start_lab(**lab_has)).url, "self", **given)


async def test_a_server_that_is_down_is_bad_input(dead):
    with pytest.raises(ConfigError, match="did not answer"):
        await drill(dead.url, "self")


def test_a_seed_gives_the_same_requests_and_the_depths_reach_the_context():
    def requests(seed):
        rng = random.Random(seed)
        return [kind.requests(rng, "m", False) for kind in kinds_for(Target(("m",), 32_768, 14))]

    assert requests(1) == requests(1) != requests(2)
    depths = [
        kind.name for kind in kinds_for(Target(("m",), 32_768, 14)) if kind.name.startswith("prompt of")
    ]
    assert depths == [f"prompt of {each} tokens" for each in ("1,280", "5,120", "20,480", "27,788")]
