"""Tool calls and reasoning through the proxy: with the reference's parser, without it, and shared faults."""

import asyncio
import json

import pytest

from tests.support.calls import TOOLS, delivering, hermes, qwen3_coder, reciting
from tests.support.paths import DATA
from tests.support.servers import chat, until

CASES = {path.stem: json.loads(path.read_text()) for path in sorted((DATA / "cases").glob("*.json"))}
PAY = [("pay", {"to": " Ann ", "amount": 8422})]


@pytest.mark.slow
@pytest.mark.parametrize("scale_out", [True, False], ids=["oracle", "parser-free"])
@pytest.mark.parametrize("name", CASES)
async def test_a_reported_fault_fails_a_build_within_five_audits_and_the_right_reply_is_clean(
    start_lab, start_proxy, name, scale_out
):
    case, reference = CASES[name], await start_lab(scale_out=scale_out)
    fields = {"tools": None} | {
        key: each for key, each in case["request"].items() if key not in ("model", "messages")
    }
    bodies = [reciting(case["raw_generated_text"], number, **fields) for number in range(5)]
    in_prompt = "tools_as_the_faulty_engine_renders_them" in case
    honest, faulty = await start_lab(), await start_lab(flatten_schemas=in_prompt)
    if not in_prompt:
        honest.tamper, faulty.tamper = delivering(**case["right_reply"]), delivering(**case["wrong_reply"])
    record = await (await start_proxy(honest, reference, run="honest")).audit(bodies[0])
    assert (record.outcome, record.unverified) == ("clean", ())
    proxy = await start_proxy(faulty, reference, run="faulty")
    for body in bodies:
        await proxy.audit(body)
    verdict = proxy.auditor.verdict()
    assert (verdict["verdict"], verdict["reasons"][0]["check"]) == (
        "fail",
        "prompt" if in_prompt else "structure",
    )
    assert in_prompt or "parser" in verdict["suggestion"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("scale_out", [True, False])
@pytest.mark.slow
async def test_honest_calls_thoughts_and_bad_calls_are_clean_at_no_extra_generation(
    start_lab, start_proxy, stream, scale_out
):
    reference = await start_lab(scale_out=scale_out)
    proxy = await start_proxy(await start_lab(), reference, policy="near-tie")
    for text in (
        "<think>Pay her.</think>I will. " + hermes(PAY * 2),
        qwen3_coder(PAY),
        hermes([("wipe", {})]),
        '<tool_call>{"name": pay}</tool_call>',
    ):
        for limit in (400, 30):
            record = await proxy.audit(reciting(text, stream=stream, max_tokens=limit))
            assert record.outcome == "clean" or (limit, record.reason) == (30, "empty_reply"), text
            assert (record.unverified, record.flagged) == ((), False), text
    assert not reference.calls("structured_outputs")


@pytest.mark.slow
async def test_a_shared_fault_is_withheld_and_named_but_neither_fails_nor_holds_back_a_run(
    start_lab, start_proxy, write_policy
):
    candidate, reference = [await start_lab(drop_arguments=True, scale_out=True) for _ in range(2)]
    proxy = await start_proxy(
        candidate, reference, mode="block", policy=write_policy("[verdict]\nbudget = 0.4")
    )
    for number in range(12):
        assert (await proxy.post(reciting(hermes(PAY), number, stream=True))).status == 502
    assert {(each.withheld, each.findings[0].shared) for each in await proxy.records(12)} == {(True, True)}
    for number in range(16):
        await proxy.audit(chat(f"Question {number}", max_tokens=4))
    verdict = proxy.auditor.verdict()
    assert (verdict["verdict"], verdict["shared"]) == (
        "pass",
        {"tool calls whose arguments the parser broke": 12},
    )
    assert "shared with the reference" in verdict["reasons"][0]["message"]


@pytest.mark.parametrize(
    ("own", "theirs", "shared"),
    [
        ({"strip_arguments": True}, {"strip_arguments": True}, [True]),
        ({"strip_arguments": True}, {"alter_numbers": True}, [False]),
        ({"strip_arguments": True, "double_bos": True}, {"strip_arguments": True}, [False, True]),
    ],
)
async def test_only_the_very_same_fault_is_shared(start_lab, start_proxy, own, theirs, shared):
    proxy = await start_proxy(await start_lab(**own), await start_lab(**theirs))
    record = await proxy.audit(reciting(hermes(PAY)))
    assert [each.shared for each in record.findings] == shared
    assert proxy.auditor.verdict()["evidence"]["against"] == (False in shared)


async def test_a_server_shares_no_fault_with_itself(start_lab, start_proxy):
    lab = await start_lab(strip_arguments=True)
    record = await (await start_proxy(lab, lab)).audit(reciting(hermes(PAY)))
    assert [each.shared for each in record.findings] == [False]


async def test_a_held_client_is_refused_before_the_reference_has_written_the_text(start_lab, start_proxy):
    reference, written = await start_lab(), asyncio.Event()

    async def slow_to_write(request, handler):
        if "structured_outputs" in await request.json():
            await written.wait()
        return await handler(request)

    reference.tamper = slow_to_write
    proxy = await start_proxy(await start_lab(alter_numbers=True), reference, mode="block")
    assert (await proxy.post(reciting(hermes(PAY)))).status == 502
    await until(lambda: reference.calls("structured_outputs"))
    written.set()
    assert [each.withheld for each in await proxy.records(1)] == [True]


async def test_a_reference_that_leaves_thoughts_in_the_content_is_asked_once(start_lab, start_proxy):
    candidate, reference = [await start_lab(leak_reasoning=True) for _ in range(2)]
    proxy = await start_proxy(candidate, reference)
    records = [await proxy.audit(reciting(f"<think>Of {n}.</think>Hi.", tools=None)) for n in range(3)]
    assert {(each.outcome, each.unverified) for each in records} == {("clean", ())}
    assert len(reference.calls("structured_outputs")) == 1


@pytest.mark.parametrize("scale_out", [True, False])
async def test_offering_tools_leaves_no_numeric_check_out(start_lab, start_proxy, scale_out):
    proxy = await start_proxy(await start_lab(), await start_lab(scale_out=scale_out))
    for body in (chat(tools=TOOLS), reciting(hermes(PAY))):
        (choice,) = (await proxy.audit(body)).choices
        counts = {choice.measures[name]["positions"] for name in ("agreement", "drift", "kl")}
        assert min(counts) > 0
        assert choice.checked == choice.tokens
        assert counts == {choice.tokens} or not scale_out
    (choice,) = (await proxy.audit(chat(tools=TOOLS, temperature=1, seed=1))).choices
    assert choice.measures["sampling"]["positions"] > 0


async def test_a_forced_call_reports_only_the_positions_that_were_compared(start_lab, start_proxy):
    schema = {"type": "object", "properties": {"to": {"type": "string"}}, "required": ["to"]}
    tools = [{"type": "function", "function": {"name": "pay", "parameters": schema}}]
    body = chat(tools=tools, tool_choice="required", max_tokens=200)
    reference = await start_lab()
    (choice,) = (await (await start_proxy(await start_lab(), reference)).audit(body)).choices
    counts = [choice.measures[name]["positions"] for name in ("agreement", "drift", "kl")]
    assert 0 < max(counts) <= choice.checked < choice.tokens
    assert "prompt" in choice.measures
    faulty = await start_proxy(await start_lab(weight_bits=3), reference, run="faulty")
    assert {"drift", "kl"} <= {each.check for each in (await faulty.audit(body)).findings}


def with_schema(text, schema):
    return reciting(
        text, tools=None, response_format={"type": "json_schema", "json_schema": {"schema": schema}}
    )


SHORT = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 2}}, "required": ["a"]}


@pytest.mark.parametrize("text", ['{"a":"long"}', '{"a":3}', "{}", "Hello there."])
@pytest.mark.parametrize(("theirs", "expected"), [({}, "violation"), ({"ignore_schema": True}, "clean")])
async def test_a_breach_convicts_only_if_the_references_grammar_forbids_it(
    start_lab, start_proxy, text, theirs, expected
):
    proxy = await start_proxy(await start_lab(ignore_schema=True), await start_lab(**theirs))
    record = await proxy.audit(with_schema(text, SHORT))
    assert (record.outcome, record.unverified) == (expected, ())


@pytest.mark.parametrize("scale_out", [True, False])
async def test_tags_in_the_text_beside_a_call_may_not_vanish(start_lab, start_proxy, scale_out):
    candidate = await start_lab()
    proxy = await start_proxy(candidate, await start_lab(scale_out=scale_out))
    body = reciting("Use <div> and a[0] here." + hermes(PAY))
    assert (await proxy.audit(body)).outcome == "clean"
    call = {"name": "pay", "arguments": json.dumps(PAY[0][1])}
    candidate.tamper = delivering("Use and a here.", None, [call], "tool_calls")
    assert (await proxy.audit(body)).outcome == "violation"


async def test_a_closing_marker_in_an_argument_teaches_nothing_about_thoughts(start_lab, start_proxy):
    candidate = await start_lab()
    proxy = await start_proxy(candidate, await start_lab())
    assert (await proxy.audit(reciting(hermes([("pay", {"note": "a </think> b"})])))).outcome == "clean"
    candidate.tamper = delivering("Hi.")
    assert (await proxy.audit(reciting("<think>Nine crates.</think>Hi."))).outcome == "violation"


async def test_a_bad_call_that_both_servers_swallow_is_not_the_candidates_failure(start_lab, start_proxy):
    candidate, reference = await start_lab(), await start_lab()
    candidate.tamper = delivering()
    proxy, body = (
        await start_proxy(candidate, reference),
        reciting('<tool_call>{"arguments": {}}</tool_call>'),
    )
    assert (await proxy.audit(body)).outcome == "violation"

    async def swallowing(request, handler):
        forced = "structured_outputs" in await request.json()
        return await (delivering()(request, handler) if forced else handler(request))

    reference.tamper = swallowing
    assert (await proxy.audit(body)).outcome == "clean"


@pytest.mark.parametrize("written", ['{"a":"x"', '```json\n{"a":"x"}\n```', "<p>No.</p>", "`a` is x."])
async def test_no_way_of_starting_or_ending_hides_an_ignored_schema(start_lab, start_proxy, written):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    fields = {"tools": None, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    proxy = await start_proxy(await start_lab(ignore_schema=True), await start_lab())
    record = await proxy.audit(reciting(written, **fields))
    assert record.findings or record.flagged
