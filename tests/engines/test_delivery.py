"""The stages of an audit, where the candidate or the reference tells less than vLLM does."""

import pytest

from tests.support.servers import chat, rewriting


def editing(edit):
    return rewriting(lambda reply: edit(reply["choices"][0]), when=lambda body: body.get("max_tokens") == 32)


def cut(choice):
    choice["message"]["content"] = choice["message"]["content"][:2]


def squeeze(choice):
    choice["message"]["content"] = choice["message"]["content"].replace(" ", "")


@pytest.mark.parametrize(
    ("candidate", "reference"),
    [
        ("ollama", "vllm"),
        ("ollama", "ollama"),
        ("sparkinfer", "vllm"),
        ("sglang", "sglang"),
        ("flare", "vllm"),
    ],
)
async def test_a_damaged_text_is_not_clean_however_the_tokens_are_named(
    start_engine, start_proxy, candidate, reference
):
    server = await start_engine(candidate)
    proxy = await start_proxy(server, await start_engine(reference), on_fail="continue")
    honest = await proxy.audit(chat())
    assert (honest.outcome, "delivery" in honest.unverified) == ("clean", False)
    server.tamper = editing(cut)
    assert "text" in {finding.check for finding in (await proxy.audit(chat())).findings}
    server.tamper = editing(squeeze)
    squeezed = await proxy.audit(chat())
    assert squeezed.outcome == "violation" or (squeezed.reason, squeezed.flagged) == (
        "delivery_unknown",
        True,
    )


async def test_a_reply_whose_last_tokens_are_unlisted_is_not_clean(start_engine, start_proxy):
    def lose_tokens(choice):
        del choice["logprobs"]["content"][20:]

    candidate = await start_engine("ollama")
    candidate.tamper = editing(lose_tokens)
    record = await (await start_proxy(candidate, await start_engine("vllm"))).audit(chat())
    assert (record.reason, record.choices[0].checked) == ("cut_short", 20)


@pytest.mark.parametrize(
    ("reference", "fields", "unverified"),
    [
        ("sglang", {}, ()),
        ("sglang", {"reasoning_effort": "low"}, ("prompt",)),
        ("ollama", {"max_tokens": 8}, ("prompt", "delivery")),
        ("ollama", {"max_tokens": 48}, ("prompt", "model", "delivery")),
    ],
)
async def test_a_clean_record_names_the_stages_that_the_reference_cannot_verify(
    start_engine, start_proxy, reference, fields, unverified
):
    record = await (await start_proxy(await start_engine("vllm"), await start_engine(reference))).audit(
        chat(**fields)
    )
    assert (record.outcome, record.unverified) == ("clean", unverified)


async def test_another_engine_cannot_vouch_for_an_unknown_field(start_engine, start_proxy):
    reference = await start_engine("sglang")
    proxy = await start_proxy(await start_engine("vllm", weight_bits=3), reference)
    record = await proxy.audit(chat(x_team="blue"))
    assert (record.reason, record.flagged) == ("option_unsettled", True)
    assert not any(b"x_team" in seen.body for seen in reference.seen)


@pytest.mark.parametrize(("faults", "found"), [({}, []), ({"double_bos": True}, ["prompt"])])
async def test_sglang_confirms_a_prompt_with_the_fields_that_shape_it(
    start_engine, start_proxy, faults, found
):
    proxy = await start_proxy(await start_engine("sglang", **faults), await start_engine("sglang"))
    record = await proxy.audit(chat(reasoning_effort="low"))
    assert [finding.check for finding in record.findings] == found
