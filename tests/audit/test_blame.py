"""A reference whose scoring is wrong convicts nobody, and hides nobody."""

import asyncio

import pytest

from tests.support.servers import chat, rewriting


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


async def test_a_scoring_error_too_small_to_contradict_still_cannot_convict(start_lab, start_proxy):
    reference = await start_lab()
    reference.tamper = lowered_by(0.3)
    record = await (await start_proxy(await start_lab(dtype="bfloat16"), reference)).audit(chat())
    assert (record.outcome, record.choices[0].method) == ("clean", "probes")


async def test_a_flag_that_no_probe_settles_is_no_violation(start_lab, start_proxy):
    async def no_probes(request, handler):
        return await (asyncio.Future() if "logprob_token_ids" in await request.json() else handler(request))

    reference = await start_lab()
    reference.tamper = no_probes
    proxy = await start_proxy(await start_lab(weight_bits=4), reference, reference_timeout=2)
    record = await proxy.audit(chat())
    assert (record.outcome, record.reason, record.flagged) == ("error", "reference_timeout", True)
    assert not record.findings
