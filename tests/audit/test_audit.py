"""Whole audits, through the proxy, between labs."""

import asyncio
import json
from pathlib import Path

import pytest
from aiohttp import web

from driftgate.audit.calls.throttle import Throttle
from tests.support.servers import Backend, chat, completion, rewriting, until

MIX = {
    "greedy": chat(),
    "sampled": chat(temperature=1.2, top_p=0.9, seed=1),
    "three choices": chat(temperature=1, n=3, seed=2),
    "batched": completion(["The sea", "A dog"], n=2, temperature=1, seed=3),
    "token ids": completion([300, 301, 302]),
    "batched token ids": completion([[300, 301], [302]]),
    "stop string": chat(stop=[" the", "zzz"], min_tokens=20),
    "multi-byte": chat(
        "🦊 你好", temperature=1, seed=4, logit_bias=dict.fromkeys(map(str, "你".encode()), 9)
    ),
    "own logprobs": chat(logprobs=True, top_logprobs=2),
    "penalties": chat(frequency_penalty=2, repetition_penalty=1.5),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", MIX)
@pytest.mark.slow
async def test_honest_noise_is_clean_and_a_fault_is_a_violation(start_lab, start_proxy, kind, stream):
    reference, body = await start_lab(), MIX[kind] | {"stream": stream}
    honest = await start_proxy(await start_lab(dtype="bfloat16"), reference)
    faulty = await start_proxy(await start_lab(weight_bits=4), reference)
    assert ((await honest.audit(body)).outcome, (await faulty.audit(body)).outcome) == ("clean", "violation")


@pytest.mark.parametrize("fault", [{"kv_bits": 4}, {"rope_base": 10_000}])
async def test_each_kind_of_fault_is_named_in_one_line(start_lab, start_proxy, fault):
    record = await (await start_proxy(await start_lab(**fault), await start_lab())).audit(chat())
    finding = record.findings[0]
    assert finding.message == (
        f"kl: mean KL is {finding.value:.4g}, over the limit of 0.0075, worst at position {finding.position}"
    )


async def test_every_distinct_choice_is_audited_under_one_outcome(start_lab, start_proxy):
    lab = await start_lab()
    proxy = await start_proxy(lab, lab)
    assert [each.index for each in (await proxy.audit(MIX["batched"])).choices] == [0, 1, 2, 3]
    assert [each.index for each in (await proxy.audit(chat(n=3, temperature=1, top_k=1))).choices] == [0]
    assert proxy.auditor.verdict()["audits"]["clean"] == 2


async def test_a_clean_audit_costs_one_call_and_a_spot_check_a_few_more(start_lab, start_proxy, write_policy):
    for rate, probes in ((0, {0}), (1, {3, 4})):  # two of them learn its logprobs
        reference = await start_lab()
        policy = write_policy(f"reference.spot_check_rate = {rate}")
        record = await (await start_proxy(await start_lab(), reference, policy=policy)).audit(chat())
        assert (record.outcome, record.cost.scoring_calls) == ("clean", 1)
        assert record.cost.probes in probes
        assert len(reference.generations) == 1 + record.cost.probes


async def test_probes_ask_the_exact_prefix_for_both_sides_tokens_under_fresh_salts(start_lab, start_proxy):
    candidate, reference = await start_lab(weight_bits=4), await start_lab()
    proxy = await start_proxy(candidate, reference, keep_content="violations")
    record = await proxy.audit(chat())
    (score,), probes = reference.calls("prompt_logprobs"), reference.calls("logprob_token_ids")
    kept = record.content["choices"][0]
    assert score["prompt"] == kept["prompt_ids"] + kept["token_ids"]
    for probe in probes:
        at = len(probe["prompt"]) - len(kept["prompt_ids"])
        assert (probe["prompt"], probe["max_tokens"]) == (score["prompt"][: len(probe["prompt"])], 1)
        assert set(probe["logprob_token_ids"]) == set(
            map(int, kept["rows"][at] | kept["reference_rows"][str(at)])
        )
    await proxy.audit(chat())
    assert len({seen.json["cache_salt"] for seen in reference.generations}) == len(reference.generations)
    assert not any({"cache_salt", "logprob_token_ids"} & seen.json.keys() for seen in candidate.seen)


async def test_top_k_probes_reach_a_token_outside_the_list_without_logprob_token_ids(start_lab, start_proxy):
    reference = await start_lab()
    proxy = await start_proxy(await start_lab(rope_base=100), reference, probe="top-k", reference_top_k=1)
    record = await proxy.audit(chat())
    assert "agreement" in {finding.check for finding in record.findings}
    assert reference.calls("allowed_token_ids")
    assert not reference.calls("logprob_token_ids")


async def test_a_server_audited_against_itself_never_gets_logprob_token_ids(
    start_lab, start_proxy, write_policy
):
    lab = await start_lab()
    record = await (await start_proxy(lab, lab, policy=write_policy("reference.spot_check_rate = 1"))).audit(
        chat()
    )
    assert record.cost.probes
    assert not lab.calls("logprob_token_ids")


@pytest.mark.parametrize("nan", [None, float("nan")])
async def test_nan_from_the_candidate_is_a_violation_even_with_the_reference_dead(
    start_lab, start_proxy, nan
):
    candidate = await start_lab()
    candidate.tamper = rewriting(
        lambda reply: reply["choices"][0]["logprobs"]["content"][3].update(logprob=nan)
    )
    record = await (await start_proxy(candidate)).audit(chat())
    assert (record.outcome, record.findings[0].check, record.findings[0].position) == (
        "violation",
        "health",
        3,
    )


async def cannot_write(request, handler):
    error = {"error": {"message": "Out of range float values are not JSON compliant: nan", "code": 400}}
    if request.method == "POST" and "logprobs" in await request.json():
        return web.json_response(error, status=400)
    return await handler(request)


async def test_a_new_builds_400_for_a_nan_does_not_count_against_the_old_one(start_lab, start_proxy):
    candidate = await start_lab()
    proxy = await start_proxy(candidate)
    old = proxy.auditor.recorder.run
    candidate.tamper, candidate.version = cannot_write, "0.33.0"
    await proxy.post(chat())
    await until(lambda: old.tally.outcomes["violation"])
    assert (old.tally.against, proxy.auditor.recorder.run is old) == (0, False)


@pytest.mark.parametrize(("mode", "status"), [("log", 200), ("block", 502)])
async def test_vllms_400_for_a_nan_that_it_cannot_write_is_a_violation(start_lab, start_proxy, mode, status):
    candidate = await start_lab()
    candidate.tamper = cannot_write
    proxy = await start_proxy(candidate, mode=mode)
    assert (await proxy.post(chat())).status == status
    assert [finding.check for finding in (await proxy.records(1))[0].findings] == ["health"]


async def test_a_penalty_that_both_servers_apply_by_default_is_no_disagreement(start_lab, start_proxy):
    async def with_default_penalty(request, handler):
        request._read_bytes = json.dumps({"repetition_penalty": 3} | await request.json()).encode()
        return await handler(request)

    candidate, reference = await start_lab(), await start_lab()
    candidate.tamper = with_default_penalty
    proxy = await start_proxy(candidate, reference)
    assert [finding.check for finding in (await proxy.audit(chat())).findings] == ["agreement"]
    reference.tamper = with_default_penalty
    record = await proxy.audit(chat())
    assert record.outcome == "clean"
    assert "agreement" in record.choices[0].measures


@pytest.mark.parametrize(
    ("body", "options", "reason"),
    [
        (chat("word " * 50), {"reference_max_tokens": 40}, "too_long"),
        (chat(mm_payload="AAAA"), {}, "multimodal"),
        (completion(echo=True), {}, "unsupported_option"),
        (chat(model="nonesuch"), {}, "client_error"),
        (chat(temperature=1), {"policy": "tokens-only"}, "no_check_applied"),
        (completion([[300] * 5, [300] * 50], max_tokens=8), {"reference_max_tokens": 40}, "too_long"),
        (completion([300] * 38), {"reference_max_tokens": 40}, "too_long"),
        (chat(logit_bias={"258": 100}), {}, "empty_reply"),
        (chat(), {"max_reply_mib": 0.002}, "too_large"),
    ],
)
async def test_what_cannot_be_checked_is_skipped_with_its_reason(
    start_lab, start_proxy, body, options, reason
):
    record = await (await start_proxy(await start_lab(), await start_lab(), **options)).audit(body)
    assert (record.outcome, record.reason) == ("skipped", reason)


async def test_the_reference_is_never_asked_for_more_than_its_cap(start_lab, start_proxy):
    reference = await start_lab()
    record = await (await start_proxy(await start_lab(), reference, reference_max_tokens=25)).audit(
        completion([300] * 5)
    )
    assert max(len(seen.json["prompt"]) for seen in reference.generations) == 25
    assert (record.reason, record.choices[0].tokens, record.choices[0].checked) == ("too_long", 32, 20)


async def test_the_reference_gets_no_more_calls_at_once_than_its_cap(start_lab, start_proxy):
    reference, active = await start_lab(), [0]

    async def counting(request, handler):
        active.append(active[-1] + 1)
        await asyncio.sleep(0.05)
        try:
            return await handler(request)
        finally:
            active.append(active[-1] - 1)

    reference.tamper = counting
    proxy = await start_proxy(await start_lab(), reference, reference_concurrency=2)
    await asyncio.gather(*(proxy.post(chat(max_tokens=2)) for _ in range(8)))
    await proxy.records(8)
    assert max(active) == 2


def test_the_throttle_allows_a_seconds_burst_and_then_paces():
    throttle = Throttle(per_second=100)
    assert [throttle.delay(100, now=50.0) for _ in range(3)] == [0, 1, 2]
    assert throttle.delay(300, now=1000.0) == 2


async def test_each_server_gets_only_its_own_key(start_lab, start_proxy):
    candidate, reference = await start_lab(api_key="clients"), await start_lab(api_key="audits")
    proxy = await start_proxy(candidate, reference, reference_key="audits")
    assert (await proxy.audit(chat(), headers={"Authorization": "Bearer clients"})).outcome == "clean"
    assert {seen.headers["Authorization"] for seen in reference.seen} == {"Bearer audits"}
    assert (await proxy.post(chat())).status == 401


async def test_a_wrong_reference_key_says_what_to_check(start_lab, start_proxy):
    record = await (await start_proxy(await start_lab(), await start_lab(api_key="k"))).audit(chat())
    assert record.detail == "the reference answered 401 to /v1/completions. Check --reference-key."


async def test_model_names_are_mapped_and_an_unlisted_adapter_is_not_scored_on_the_base(
    start_lab, start_proxy
):
    candidate, reference = await start_lab(), await start_lab(served_name="trusted")
    proxy = await start_proxy(candidate, reference)
    assert (await proxy.audit(chat())).outcome == "clean"

    async def as_adapter(request, handler):
        request._read_bytes = json.dumps(await request.json() | {"model": "lab"}).encode()
        return await handler(request)

    candidate.tamper = as_adapter
    assert (await proxy.audit(chat(model="adapter"))).reason == "model_unmapped"
    mapped = await start_proxy(candidate, reference, model_map="adapter=trusted")
    assert (await mapped.audit(chat(model="adapter"))).outcome == "clean"


async def test_an_unknown_engine_is_relayed_untouched_and_the_flag_is_named(listen, start_proxy):
    async def anything(request):
        return web.json_response({"data": [], "got": await request.text()})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", anything)
    proxy = await start_proxy(Backend(await listen(app)))
    assert json.loads(json.loads((await proxy.post(chat())).data)["got"]) == chat()
    (record,) = await proxy.records(1)
    assert record.reason == "engine_unknown"
    assert "--candidate-engine" in record.detail


async def test_by_default_nothing_of_the_content_or_credentials_is_stored(start_lab, start_proxy):
    candidate, reference = await start_lab(weight_bits=4), await start_lab()
    for keep, kept in (("none", False), ("violations", True)):
        proxy = await start_proxy(candidate, reference, keep_content=keep, reference_key="sk-audits")
        await proxy.audit(chat("a private matter"), headers={"Authorization": "Bearer sk-clients"})
        ledger = Path(proxy.settings.ledger)
        stored = b"".join(path.read_bytes() for path in ledger.parent.glob(ledger.name + "*"))
        assert (b"private" in stored, b"token_ids" in stored, b"sk-" in stored) == (kept, kept, False)
