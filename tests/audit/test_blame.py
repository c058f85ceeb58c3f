"""A reference whose scoring is wrong convicts nobody, and hides nobody."""

import asyncio

import aiohttp
import pytest
from aiohttp import web

from driftgate.lab import Faults
from tests.support.servers import chat, rewriting

pytestmark = pytest.mark.slow


def scoring(edit):
    return rewriting(
        lambda reply: edit(reply["choices"][0]["prompt_logprobs"]), lambda body: "prompt_logprobs" in body
    )


def lowered_by(nats):
    def edit(rows):
        for row in rows[1:]:
            for entry in row.values():
                entry["logprob"] -= nats

    return scoring(edit)


@pytest.mark.parametrize("fault", [{"scoring_offset_after": 0}, {"scoring_shift": True}])
async def test_a_scoring_fault_is_blamed_on_the_reference(start_lab, start_proxy, fault):
    reference = await start_lab(**fault)
    honest = await (await start_proxy(await start_lab(dtype="bfloat16"), reference)).audit(chat())
    faulty = await (await start_proxy(await start_lab(kv_bits=4), reference)).audit(chat())
    assert (honest.outcome, honest.flagged, honest.choices[0].method) == ("reference_fault", False, "probes")
    assert "its scoring and its generation differ" in honest.detail
    assert faulty.outcome == "violation"


async def test_rows_that_do_not_line_up_are_the_references_fault(start_lab, start_proxy):
    reference = await start_lab()
    reference.tamper = scoring(lambda rows: rows.pop(0))
    record = await (await start_proxy(await start_lab(), reference)).audit(chat())
    assert record.outcome == "reference_fault"
    assert "not aligned" in record.detail


@pytest.mark.parametrize("nats", [0.15, 0.3, 0.45])
async def test_a_scoring_error_too_small_to_contradict_still_cannot_convict(start_lab, start_proxy, nats):
    reference = await start_lab()
    reference.tamper = lowered_by(nats)
    proxy = await start_proxy(await start_lab(dtype="bfloat16"), reference)
    for seed in range(3):
        record = await proxy.audit(chat(max_tokens=250, ignore_eos=True, temperature=1, seed=seed))
        assert (record.outcome, record.choices[0].method) == ("clean", "probes")


SCORING_FAULTS = [{"scoring_offset_after": 3}, {"scoring_shift": True}]


@pytest.mark.parametrize("fault", SCORING_FAULTS)
async def test_under_a_lying_reference_the_honest_are_cleared_and_the_faulty_fail(
    start_lab, start_proxy, fault
):
    honest = await start_proxy(await start_lab(dtype="bfloat16"), await start_lab(**fault))
    faulty = await start_proxy(await start_lab(kv_bits=4), await start_lab(**fault))
    for number in [*range(6), *range(6)]:
        await asyncio.gather(
            *(proxy.audit(chat(f"Question {number}", max_tokens=24)) for proxy in (honest, faulty))
        )
    stated = honest.auditor.verdict()
    assert stated["audits"] == {"clean": 11, "reference_fault": 1, "violation": 0, "skipped": 0, "error": 0}
    assert "audited by probes" in stated["scoring"]["message"]
    assert (faulty.auditor.verdict()["verdict"], faulty.auditor.verdict()["scoring"]["trusted"]) == (
        "fail",
        False,
    )


async def test_a_reference_that_ignores_salts_clears_the_honest_and_neither_convicts_nor_passes_the_faulty(
    start_lab, start_proxy
):
    honest, faulty = [
        await start_proxy(await start_lab(**options), await start_lab(ignore_salt=True))
        for options in ({"dtype": "bfloat16"}, {"kv_bits": 4})
    ]
    for number in range(6):
        await asyncio.gather(*(proxy.audit(chat(f"Question {number}")) for proxy in (honest, faulty)))
    assert honest.auditor.verdict()["audits"]["clean"] == 5
    stated = faulty.auditor.verdict()
    assert (stated["audits"]["reference_fault"], stated["evidence"]["against"]) == (6, 6)
    assert "despite a fresh salt" in stated["cache"]["message"]


async def test_scoring_is_trusted_again_once_it_has_matched_the_probes_for_a_while(
    start_lab, start_proxy, write_policy
):
    reference = await start_lab(scoring_offset_after=0)
    policy = write_policy("[reference]\nrecovery_audits = 3\nspot_check_rate = 0\nscreening_probes = 4")
    proxy = await start_proxy(await start_lab(), reference, policy=policy)
    broken = [await proxy.audit(chat(f"Before {number}")) for number in range(5)]
    reference.engine.faults = Faults()
    cured = [await proxy.audit(chat(f"After {number}")) for number in range(4)]
    assert [record.choices[0].method for record in broken + cured] == ["probes"] * 8 + ["scoring"]
    assert (cured[-1].cost.probes, proxy.auditor.verdict()["scoring"]["trusted"]) == (0, True)


async def test_a_spot_check_catches_scoring_that_vouches_for_a_faulty_candidate(
    start_lab, start_proxy, write_policy
):
    candidate, reference = await start_lab(weight_bits=2), await start_lab()

    async def scored_by_the_candidate(request, handler):
        if "prompt_logprobs" not in await request.json():
            return await handler(request)
        async with aiohttp.request("POST", candidate.url + request.path, data=await request.read()) as reply:
            return web.json_response(await reply.json())

    reference.tamper = scored_by_the_candidate
    for rate, outcome in ((0, "clean"), (1, "violation")):
        proxy = await start_proxy(
            candidate, reference, policy=write_policy(f"reference.spot_check_rate = {rate}")
        )
        assert (await proxy.audit(chat())).outcome == outcome


async def test_a_flag_that_no_probe_settles_is_no_violation(start_lab, start_proxy):
    async def no_probes(request, handler):
        return await (asyncio.Future() if "logprob_token_ids" in await request.json() else handler(request))

    reference = await start_lab()
    reference.tamper = no_probes
    proxy = await start_proxy(await start_lab(weight_bits=4), reference, reference_timeout=2)
    record = await proxy.audit(chat())
    assert (record.outcome, record.reason, record.flagged) == ("error", "reference_timeout", True)
    assert not record.findings
