"""What probes can confirm, and what they cost."""

import pytest
from aiohttp import web

from tests.support.servers import chat, rewriting


def spoiling(*positions):
    """A candidate whose logprob of the served token is 6.8 nats off at each of these positions."""

    def edit(reply):
        for at in positions:
            reply["choices"][0]["logprobs"]["content"][at]["logprob"] -= 6.8

    return rewriting(edit)


@pytest.mark.parametrize("engine", ["vllm", "flare-old"])
@pytest.mark.parametrize(("positions", "outcome"), [((3, 9), "clean"), ((3, 9, 20), "violation")])
async def test_positions_are_spared_once_and_not_again_among_the_probes(
    start_engine, start_proxy, write_policy, engine, positions, outcome
):
    candidate = await start_engine("vllm")
    candidate.tamper = spoiling(*positions)
    policy = write_policy(
        "drift.spare_fraction = 0.05\ndrift.max_mean_abs_logprob_diff = inf\n"
        "drift.max_window_abs_logprob_diff = inf\n"
        "kl.action = 'off'\nreference.spot_check_rate = 1"
    )
    record = await (await start_proxy(candidate, await start_engine(engine), policy=policy)).audit(chat())
    assert record.outcome == outcome
    assert [round(finding.value, 1) for finding in record.findings] == [6.8] * (outcome == "violation")


async def test_a_position_that_one_check_spares_does_not_convict_when_another_has_it_probed(
    start_lab, start_proxy, write_policy
):
    candidate = await start_lab()
    candidate.tamper = spoiling(3, 9)
    policy = write_policy("drift.spare_fraction = 0.05")
    record = await (await start_proxy(candidate, await start_lab(), policy=policy)).audit(chat())
    assert {finding.check for finding in record.findings} == {"kl"}


async def test_positions_that_scoring_spared_are_not_spared_again_in_a_regeneration(
    start_engine, start_proxy, write_policy
):
    def edit(reply):
        for at, nats in ((3, 5), (20, 6.8), (25, 6.8)):
            reply["choices"][0]["logprobs"]["content"][at]["logprob"] -= nats

    candidate = await start_engine("vllm")
    candidate.tamper = rewriting(edit)
    policy = write_policy("drift.spare_fraction = 0.05\nkl.action = 'off'\nreference.screening_probes = 10")
    record = await (await start_proxy(candidate, await start_engine("sparkinfer"), policy=policy)).audit(
        chat()
    )
    assert {(finding.check, finding.position) for finding in record.findings} == {("drift", 3)}


@pytest.mark.parametrize("engine", ["vllm", "sglang", "flare"])
async def test_every_call_that_runs_the_references_model_is_paced_and_counted(
    start_engine, start_proxy, engine
):
    reference = await start_engine(engine)
    candidate = await start_engine("vllm", rope_base=100, early_stop=True)
    proxy = await start_proxy(candidate, reference, probe="top-k", reference_top_k=1)
    paced = []
    proxy.auditor.shared_reference.throttle.delay = lambda tokens, now: paced.append(tokens) or 0
    corrected = []
    proxy.auditor.shared_reference.throttle.correct = corrected.append
    costs = [(await proxy.audit(chat(temperature=heat, seed=1))).cost for heat in (0, 1)]
    calls = [seen for seen in reference.seen if seen.target.endswith(("completions", "/generate"))]
    assert len(paced) == len(calls)
    assert sum(cost.tokens for cost in costs) == sum(paced) + sum(corrected)
    assert sum(cost.scoring_calls + cost.probes for cost in costs) == len(calls)


async def refuse_bias(request, handler):
    """As a vLLM that speculates does."""
    return web.Response(status=400) if (await request.json()).get("logit_bias") else await handler(request)


@pytest.mark.parametrize(
    ("fault", "check"), [({"rope_base": 100}, "agreement"), ({"early_stop": True}, "stop")]
)
async def test_a_reference_that_speculates_still_confirms_a_fault(start_lab, start_proxy, fault, check):
    reference = await start_lab(speculative=True)
    reference.tamper = refuse_bias
    proxy = await start_proxy(await start_lab(**fault), reference, probe="top-k", reference_top_k=1)
    assert check in {finding.check for finding in (await proxy.audit(chat())).findings}
    assert reference.calls("allowed_token_ids")
