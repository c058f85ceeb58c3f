"""Each trial, on a server that has the capability and on one that only answers 200."""

import asyncio
import json
import random

import pytest
from aiohttp import web

from tests.support.servers import rewriting


def editing(edit):
    """A `tamper` that lets `edit` change each request's body in place."""

    async def tamper(request, handler):
        body = await request.json()
        edit(body)
        request._read_bytes = json.dumps(body).encode()
        return await handler(request)

    return tamper


def entries(reply):
    return (reply["choices"][0].get("logprobs") or {}).get("content") or ()


def is_chat(body):
    return "messages" in body


@pytest.fixture
async def pair(start_lab):
    return await start_lab(), await start_lab(scale_out=True)


async def test_an_honest_pair_has_every_capability_and_only_the_reference_gets_chosen_ids(examine, pair):
    report = await examine(*pair)
    assert report.whole["fit"]
    assert report.having("absent", "gap", "unfit", "unknown") <= {("neighbour", "reference")}
    assert report["neighbour", "reference"]["status"] != "gap"
    assert report["top_k", "reference"]["measured"] == {"largest": 20}
    assert (report.advice["method"], report.advice["policy"], report.advice["left_out"]) == (
        "scoring",
        "default",
        {},
    )
    assert [bool(each.calls("logprob_token_ids")) for each in pair] == [False, True]


async def test_probe_top_k_spares_the_reference_too(examine, pair):
    report = await examine(*pair, probe="top-k")
    assert report["chosen_ids", "reference"]["status"] == "unknown"
    assert report.advice["flags"][-2:] == ["--probe", "top-k"]
    assert not pair[1].calls("logprob_token_ids")


@pytest.mark.parametrize(
    ("fault", "unfit"),
    [
        ({"scoring_offset_after": 0}, {"self_agreement"}),
        ({"scoring_shift": True}, {"alignment", "self_agreement"}),
        ({"ignore_salt": True}, {"cold_cache", "scoring"}),
        ({"nan_after": 0}, {"top_k"}),
    ],
)
async def test_a_broken_reference_is_unfit(examine, start_lab, fault, unfit):
    report = await examine(await start_lab(), await start_lab(**fault))
    assert report.having("unfit") == {(trial, "reference") for trial in unfit}
    assert (report.whole["fit"], report.advice) == (False, None)


@pytest.mark.parametrize(
    ("fault", "gap"),
    [
        ({"ignore_salt": True}, ("cold_cache", "candidate")),
        ({"double_bos": True}, ("template", "pair")),
        ({"weight_bits": 2}, ("closeness", "pair")),
    ],
)
async def test_a_faulty_candidate_can_still_be_audited(examine, start_lab, fault, gap):
    report = await examine(await start_lab(**fault), await start_lab())
    assert report.whole["fit"]
    assert report[gap]["status"] == "gap"
    assert report[gap]["fix"]


async def test_other_token_ids_are_unfit(examine, pair):
    pair[0].tamper = rewriting(
        lambda reply: reply["tokens"].reverse(), lambda body: "add_special_tokens" in body
    )
    assert (await examine(*pair)).having("unfit") == {("tokenizer", "pair")}


async def test_logits_are_unfit_and_the_flag_is_named(examine, pair):
    def to_logits(reply):
        for entry in entries(reply):
            for each in (entry, *entry["top_logprobs"]):
                each["logprob"] += 20

    pair[0].tamper = rewriting(to_logits, is_chat)
    report = await examine(*pair)
    assert report.having("unfit") == {("logprobs", "candidate")}
    assert "--logprobs-mode raw_logprobs" in report["logprobs", "candidate"]["fix"]


async def test_a_top_k_that_is_refused_is_unfit_and_one_that_is_cut_is_a_gap(examine, pair):
    def cut(reply):
        for entry in entries(reply):
            del entry["top_logprobs"][3:]

    async def at_most_7(request, handler):
        body = await request.json()
        too_many = max(body.get(name) or 0 for name in ("logprobs", "top_logprobs", "prompt_logprobs")) > 7
        return web.Response(status=400) if too_many else await handler(request)

    async def cutting(request, handler):
        return (
            await rewriting(cut, is_chat)(request, handler)
            if await small(request)
            else await handler(request)
        )

    async def small(request):
        return "messages" in (body := await request.json()) and (body.get("top_logprobs") or 0) <= 20

    pair[0].tamper, pair[1].tamper = cutting, at_most_7
    report = await examine(*pair)
    assert (report["top_k", "candidate"]["status"], report["top_k", "candidate"]["measured"]) == (
        "gap",
        {"largest": 3},
    )
    assert report.having("unfit") == {("top_k", "reference")}
    assert "--max-logprobs 20" in report["top_k", "reference"]["fix"]
    assert (await examine(*pair, reference_top_k=7)).whole["fit"]


async def test_ignored_chosen_ids_are_not_taken_for_honoured(examine, pair):
    pair[1].tamper = editing(lambda body: body.pop("logprob_token_ids", None))
    report = await examine(*pair)
    assert report["chosen_ids", "reference"]["detail"] == "logprob_token_ids is ignored"


@pytest.mark.parametrize("disturbs", [False, True])
async def test_a_neighbour_is_disturbed_only_if_its_lists_are_wiped(examine, pair, disturbs):
    probes = 0

    async def one_batch(request, handler):
        nonlocal probes
        body, before = await request.json(), probes
        probes += "logprob_token_ids" in body
        response = await handler(request)
        if not body.get("ignore_eos"):
            return response
        await asyncio.sleep(0.3)
        reply = json.loads(response.body)
        for entry in entries(reply) if disturbs and probes > before else ():
            entry["top_logprobs"][1:] = [{"token": "token_id:0", "logprob": -9999.0}] * 4
        return web.json_response(reply)

    pair[1].tamper = one_batch
    report = await examine(*pair)
    assert report["neighbour", "reference"]["status"] == ("gap" if disturbs else "ok")
    assert report.whole["fit"]


async def test_a_reference_that_gives_two_answers_is_unfit(examine, pair):
    rng = random.Random(1)

    def shake(reply):
        for entry in entries(reply):
            offset = rng.uniform(0, 3)
            for each in (entry, *entry["top_logprobs"]):
                each["logprob"] -= offset

    pair[1].tamper = rewriting(shake, is_chat)
    assert ("determinism", "reference") in (await examine(*pair)).having("unfit")


async def test_what_cannot_be_determined_is_unknown_and_no_failure(examine, pair):
    async def reticent(request, handler):
        if request.path == "/tokenize":
            return web.Response(status=404)
        response = await handler(request)
        reply = json.loads(response.body)
        reply.get("usage", {}).pop("prompt_tokens_details", None)
        return web.json_response(reply, status=response.status)

    pair[0].tamper = reticent
    report = await examine(*pair)
    assert report.whole["fit"]
    assert report.having("unknown") >= {
        ("tokenizer", "pair"),
        ("salt", "candidate"),
        ("cold_cache", "candidate"),
    }
    assert "--enable-prompt-tokens-details" in report["salt", "candidate"]["fix"]


async def test_a_server_that_is_down_or_goes_down_is_unfit(examine, pair, dead):
    assert (await examine(pair[0], dead)).having("unfit") == {("identity", "reference")}

    async def dies(request, handler):
        pair[1].loading = True
        return await handler(request)

    pair[1].tamper = dies
    assert (await examine(*pair)).having("unfit") == {("identity", "reference")}


async def test_a_server_that_answers_nonsense_is_unfit(examine, start_lab, start_mock):
    async def nonsense(request):
        return web.json_response({"choices": [{"logprobs": 3}], "tokens": "x"})

    assert not (await examine(await start_lab(), await start_mock(nonsense))).whole["fit"]


async def test_keys_and_model_names_reach_the_right_server(examine, start_lab):
    candidate = await start_lab(api_key="one", adapter="tuned")
    reference = await start_lab(api_key="two", served_name="base", adapter="other")
    keys = {"candidate_key": "one", "reference_key": "two"}
    assert not (await examine(candidate, reference)).whole["fit"]
    assert (await examine(candidate, reference, **keys)).having("unfit") == {("model", "pair")}
    mistyped = await examine(candidate, reference, model="tunde", **keys)
    assert mistyped["model", "pair"]["detail"] == "neither server lists the model"
    report = await examine(candidate, reference, model="tuned", model_map={"tuned": "other"}, **keys)
    assert report.whole["fit"]
    assert [report["generation", role]["detail"] for role in ("candidate", "reference")] == [
        "answers as tuned",
        "answers as other",
    ]


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "moe"),
        ("Qwen3-30B-A3B-Instruct", "moe"),
        ("Mixtral-8x7B-Instruct", "moe"),
        ("DeepSeek-R1-Distill-Llama-8B", "default"),
    ],
)
async def test_the_recommended_policy_fits_the_model(examine, start_lab, name, policy):
    report = await examine(await start_lab(served_name=name), await start_lab(served_name=name))
    assert report.advice["policy"] == policy
