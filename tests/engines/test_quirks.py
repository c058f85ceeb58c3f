"""What is particular to one dialect."""

import asyncio
import json
import subprocess

import pytest
from aiohttp import web

from driftgate.offline.explain import explain
from driftgate.settings import ExplainSettings
from tests.doubles import plain, sglang
from tests.support.process import DRIFTGATE
from tests.support.servers import Backend, chat, completion, rewriting


@pytest.mark.parametrize("stream", [False, True])
async def test_sglangs_scaled_logprobs_are_compared_once_the_temperature_is_undone(
    start_engine, start_proxy, stream
):
    reference = await start_engine("sglang")
    for faults, outcome in (({}, "clean"), ({"weight_bits": 3}, "violation")):
        proxy = await start_proxy(
            await start_engine("sglang", **faults), reference, candidate_logprobs="auto"
        )
        record = await proxy.audit(chat(temperature=0.5, seed=1, stream=stream))
        assert proxy.auditor.candidate.engine.logprob_kind.mode == "processed"
        assert record.outcome == outcome
        assert "kl" in record.choices[0].measures


@pytest.mark.parametrize(
    ("temperature", "reason"), [(0.0001, "no_check_applied"), (0.003, "no_check_applied"), (0.01, None)]
)
async def test_logprobs_scaled_by_a_tiny_temperature_do_not_convict(
    start_engine, start_proxy, temperature, reason
):
    pair = await start_engine("sglang"), await start_engine("vllm")
    proxy = await start_proxy(*pair, candidate_logprobs="auto")
    record = await proxy.audit(chat("sea 0", temperature=temperature, seed=0))
    assert (record.findings, record.reason) == ([], reason)


async def test_a_plain_server_may_ignore_top_k(start_engine, start_proxy):
    proxy = await start_proxy(await start_engine("ollama"), await start_engine("vllm"))
    from_text = await proxy.audit(completion(temperature=1, top_k=1, seed=0))
    assert (from_text.findings, from_text.reason) == ([], "no_check_applied")
    stated = {"top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert (await proxy.audit(chat("sea 0", temperature=1, top_k=2, seed=0, **stated))).outcome == "clean"


async def test_a_token_that_a_regeneration_does_not_list_is_no_fault_of_the_reference(
    start_engine, start_proxy
):
    proxy = await start_proxy(await start_engine("vllm", weight_bits=2), await start_engine("sparkinfer"))
    records = [await proxy.audit(chat(f"海 {n}", max_tokens=4)) for n in range(8)]
    assert {(each.outcome, each.detail, each.scoring_fault) for each in records} == {
        ("violation", None, None)
    }


async def test_audits_rank_last_on_sglang_and_on_vllm(start_engine, start_proxy):
    candidate = await start_engine("vllm", weight_bits=3)
    on_sglang, on_vllm = (
        await start_engine("sglang", {"priority_scheduling": True}),
        await start_engine("vllm"),
    )
    for reference in (on_sglang, on_vllm):
        assert (await (await start_proxy(candidate, reference)).audit(chat())).outcome == "violation"
    assert {priority for _, priority in on_sglang.engine[sglang.PRIORITIES]} == {sglang.LOWEST_PRIORITY}
    assert all(
        call["priority"] > 0 for call in on_vllm.calls("prompt_logprobs") + on_vllm.calls("logprob_token_ids")
    )


async def test_a_vllm_that_refuses_priorities_is_asked_without(start_lab, start_proxy):
    async def refuse(request, handler):
        return web.Response(status=400) if "priority" in await request.json() else await handler(request)

    reference = await start_lab()
    reference.tamper = refuse
    proxy = await start_proxy(await start_lab(), reference)
    assert [(await proxy.audit(chat(text))).outcome for text in "ab"] == ["clean", "clean"]
    assert len(reference.calls("priority")) == 1


async def test_an_adapter_on_sglang_is_scored_on_that_adapter(start_engine, start_proxy):
    reference = await start_engine("sglang", adapter="tuned")
    for faults, outcome in (({}, "clean"), ({"wrong_adapter": True}, "violation")):
        candidate = await start_engine("sglang", adapter="tuned", **faults)
        proxy = await start_proxy(candidate, reference, candidate_logprobs="auto")
        assert (await proxy.audit(chat(model="lab:tuned"))).outcome == outcome
        assert (await proxy.audit(chat(model="tuned"))).outcome == "clean"


async def test_sparkinfers_broken_scalars_are_blamed_on_it(start_engine, start_proxy):
    reference = await start_engine("sparkinfer", {"broken_scalars": True})
    honest = await start_proxy(await start_engine("sparkinfer"), reference)
    record = await honest.audit(chat())
    assert (record.outcome, record.choices[0].method) == ("reference_fault", "regeneration")
    assert "its own top list" in record.detail
    faulty = await start_proxy(await start_engine("sparkinfer", weight_bits=3), reference)
    assert "violation" in [(await faulty.audit(chat(text))).outcome for text in ("Sea?", "Sky?", "Dog?")]


PROMPTS = ("The sea", "A dog", "Bread is", "The moon", "In the city")


async def test_completions_that_name_no_ids_do_not_contradict_sparkinfers_scoring(
    start_engine, start_proxy, write_policy
):
    reference, policy = await start_engine("sparkinfer"), write_policy("reference.spot_check_rate = 1")
    for faults, outcome in (({}, "clean"), ({"weight_bits": 2}, "violation")):
        proxy = await start_proxy(await start_engine("vllm", **faults), reference, policy=policy)
        records = [await proxy.audit(completion(prompt, max_tokens=4)) for prompt in PROMPTS]
        assert {(each.outcome, each.scoring_fault) for each in records} == {(outcome, None)}


async def test_completions_take_the_trust_from_sparkinfers_scoring_and_give_it_back(
    start_engine, start_proxy, write_policy
):
    def lower(reply):
        reply["logprobs"] = [each - 2 for each in reply["logprobs"]]
        for entry in (entry for listed in reply["top_logprobs"] for entry in listed):
            entry["logprob"] -= 2

    reference, policy = await start_engine("sparkinfer"), write_policy("reference.recovery_audits = 2")
    proxy = await start_proxy(await start_engine("vllm"), reference, policy=policy)
    reference.tamper = rewriting(lower, when=lambda body: "completion_token_ids" in body)
    record = await proxy.audit(completion(max_tokens=4))
    assert record.outcome == "reference_fault"
    assert "differ by 2 nats" in record.detail
    reference.tamper = None
    records = [await proxy.audit(completion(prompt, max_tokens=4)) for prompt in PROMPTS[:3]]
    assert [each.choices[0].method for each in records] == ["regeneration", "regeneration", "scoring"]


async def test_temperature_0_is_not_greedy_on_flare(start_engine, start_proxy):
    proxy = await start_proxy(await start_engine("flare"), await start_engine("vllm"))
    record = await proxy.audit(chat(temperature=0))
    assert (record.outcome, record.traits.greedy) == ("clean", False)
    assert {"agreement", "sampling"} <= record.choices[0].left_out.keys()


@pytest.mark.parametrize(("engine", "method"), [("flare", "scoring"), ("flare-old", "probes")])
async def test_a_flare_package_is_used_as_far_as_it_goes(start_engine, start_proxy, engine, method):
    reference = await start_engine(engine)
    proxy = await start_proxy(await start_engine("vllm", rope_base=100), reference, reference_top_k=2)
    record = await proxy.audit(chat())
    assert (record.outcome, record.choices[0].method) == ("violation", method)
    assert (len(reference.calls("logprob_token_ids")) > 1) == (engine == "flare")


def each_entry(edit):
    def edit_reply(reply):
        for entry in (reply["choices"][0].get("logprobs") or {}).get("content") or ():
            for each in (entry, *entry["top_logprobs"]):
                each["logprob"] = edit(each["logprob"])

    return rewriting(edit_reply, when=lambda body: "messages" in body and body.get("logprobs"))


async def test_a_vllm_that_reports_logits_is_skipped_and_the_flag_is_named(start_lab, start_proxy):
    candidate = await start_lab()
    candidate.tamper = each_entry(lambda logprob: logprob + 14)
    record = await (await start_proxy(candidate, await start_lab(), candidate_logprobs="auto")).audit(chat())
    assert (record.reason, "--logprobs-mode" in record.detail) == ("not_logprobs", True)


async def test_reasoning_that_vllm_hides_is_skipped_as_such(start_lab, start_proxy):
    candidate = await start_lab()
    candidate.tamper = rewriting(lambda reply: reply["choices"][0].update(token_ids=None, logprobs=None))
    proxy = await start_proxy(candidate, await start_lab())
    assert (await proxy.audit(chat(include_reasoning=False))).reason == "hidden_tokens"


async def test_explain_shows_an_audit_that_has_no_token_ids(start_engine, start_proxy):
    pair = await start_engine("ollama", weight_bits=3), await start_engine("ollama")
    proxy = await start_proxy(*pair, keep_content="all")
    record = await proxy.audit(chat())
    explained = await explain(ExplainSettings(ledger=proxy.settings.ledger), record.id, reprobe=False)
    assert (
        "".join(explained.names[token] for token in explained.token_ids)[:8]
        == record.content["text"]["0"][:8]
    )
    assert explained.commands == {}
    command = [*DRIFTGATE, "explain", record.id, "--ledger", proxy.settings.ledger]
    shown = await asyncio.to_thread(subprocess.check_output, command, text=True)
    assert "Logprobs at position" in shown
    assert "To reproduce it" not in shown


async def test_a_default_penalty_is_no_fault_where_only_text_shows_it(start_lab, listen, start_proxy):
    async def penalise(request, handler):
        request._read_bytes = json.dumps(await request.json() | {"repetition_penalty": 1.1}).encode()
        return await handler(request)

    lab = await start_lab()
    lab.tamper = penalise
    proxy = await start_proxy(Backend(await listen(plain.create_app(lab.url))), await start_lab())
    records = [await proxy.audit(completion(f"The sea of {number}")) for number in range(8)]
    assert "violation" not in {each.outcome for each in records}
    assert "defaults_unknown" in {each.reason for each in records}


async def test_a_candidate_that_ignores_temperature_0_is_caught_by_another_engine(start_engine, start_proxy):
    async def heat(request, handler):
        request._read_bytes = json.dumps(await request.json() | {"temperature": 1, "seed": 1}).encode()
        return await handler(request)

    candidate = await start_engine("vllm")
    candidate.tamper = heat
    record = await (await start_proxy(candidate, await start_engine("sglang"))).audit(chat())
    assert {finding.check for finding in record.findings} == {"agreement"}
