"""Messages and Responses as agents send them, where the proxy sees only what the client got."""

import json

import pytest

from driftgate.core.apis import history
from driftgate.core.checks.wordings import string_spans
from driftgate.lab.recital import INSTRUCTION
from tests.doubles import vllm_apis
from tests.support.calls import SCHEMA, hermes, reciting
from tests.support.servers import chat, rewriting

MESSAGES, RESPONSES = vllm_apis.MESSAGES, vllm_apis.RESPONSES
TOOLS = [{"name": "pay", "input_schema": SCHEMA}]
PAY = [("pay", {"to": "the old man by the river", "amount": 8422})]


@pytest.fixture
def start(start_lab, start_proxy, listen):
    async def started(options=None, **faults):
        servers = await start_lab(**faults), await start_lab(scale_out=True)
        candidate, reference = [
            await vllm_apis.in_front_of(each, listen, repeatable=True) for each in servers
        ]
        proxy = await start_proxy(candidate, reference, reference_tokens_per_second=1e9, **options or {})
        proxy.candidate, proxy.reference = candidate, reference
        return proxy

    return started


def message(text, **fields):
    """It leaves the temperature to the server."""
    return {"model": "lab", "max_tokens": 100, "messages": [{"role": "user", "content": text}]} | fields


async def until_decided(proxy, count, **fields):
    for number in range(count):
        await proxy.audit(message(f"Question {number}", **fields), path=MESSAGES)
        if (stated := proxy.auditor.verdict())["verdict"] == "fail":
            break
    return stated


@pytest.mark.slow
async def test_an_honest_build_is_clean_and_shown_to_be_within_bounds(start):
    stated = await until_decided(await start(dtype="bfloat16"), 40, temperature=0.7, top_p=0.9)
    assert (stated["audits"]["clean"], stated["surprise"]["messages"]["within"]) == (40, True)


@pytest.mark.parametrize(
    ("fault", "fields"),
    [
        ({"weight_bits": 4}, {}),
        ({"force_greedy": True}, {}),
        ({"ignore_temperature": True}, {"temperature": 0.6}),
        ({"ignore_top_p": True}, {"top_p": 0.6}),
        ({"drop_spaces": True}, {"stream": True}),
        ({"early_stop": True}, {}),
    ],
    ids=str,
)
@pytest.mark.slow
async def test_a_broken_build_never_passes_at_any_temperature(start, fault, fields):
    stated = await until_decided(await start(**fault), 80 if "early_stop" in fault else 25, **fields)
    assert stated["verdict"] == "fail" or stated["surprise"]["messages"]["excess"] > 0.06


async def test_a_reference_whose_scoring_is_wrong_does_not_fail_an_honest_build(start):
    proxy = await start()
    proxy.reference.engine.faults = type(proxy.reference.engine.faults)(scoring_shift=True)
    stated = await until_decided(proxy, 8, max_tokens=30)
    assert (stated["verdict"], stated["scoring"]["trusted"], stated["audits"]["violation"]) == (
        "undecided",
        False,
        0,
    )
    assert abs(stated["surprise"]["messages"]["excess"]) < 0.3


async def test_token_ids_without_logprobs_are_judged_in_the_same_way(start):
    proxy = await start({"evidence": "ids"}, weight_bits=4)
    for number in range(12):
        await proxy.audit(chat(f"Question {number}", temperature=1, seed=number, max_tokens=100))
    assert proxy.auditor.verdict()["reasons"][0]["check"] == "surprise"


@pytest.mark.parametrize("stream", [False, True])
async def test_an_agents_step_is_audited(start, stream):
    marked = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    used = {"type": "tool_use", "id": "c1", "name": "pay", "input": {"to": "Ann"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "Done."}
    turns = [
        {"role": "user", "content": [marked]},
        {"role": "assistant", "content": [{"type": "text", "text": "Paying."}, used]},
        {"role": "user", "content": [result, {"type": "text", "text": "And now?"}]},
    ]
    body = message(
        "", messages=turns, system=[marked], tools=TOOLS, stream=stream, thinking={"type": "adaptive"}
    )
    record = await (await start()).audit(body, path=MESSAGES)
    assert (record.outcome, "surprise" in record.choices[0].measures) == ("clean", True), record.detail


def calling(written, **fields):
    return message("", **reciting(written) | {"tools": TOOLS} | fields)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
async def test_a_calls_values_are_judged_and_its_layout_is_not(start, temperature, stream):
    proxy, compact = await start(), json.dumps({"name": "pay", "arguments": PAY[0][1]}, separators=(",", ":"))
    for written in (
        hermes(PAY),
        hermes(PAY * 2),
        f"I will pay.\n{hermes(PAY)}",
        f"<tool_call>\n{compact}\n</tool_call>",
    ):
        record = await proxy.audit(calling(written, temperature=temperature, stream=stream), path=MESSAGES)
        (choice,) = record.choices
        assert (record.outcome, 5 < choice.checked < choice.tokens / 2) == ("clean", True), written


@pytest.mark.parametrize("fault", ["alter_numbers", "lose_calls"])
@pytest.mark.parametrize("temperature", [0, 1])
async def test_a_parser_that_changes_calls_is_not_convicted_from_text_and_gets_no_pass(
    start, fault, temperature
):
    proxy = await start(**{fault: True})
    record = await proxy.audit(calling(hermes(PAY * 2), temperature=temperature), path=MESSAGES)
    assert not record.findings
    if record.outcome != "skipped":
        measures = record.choices[0].measures["surprise"]
        assert measures["excess"] / measures["positions"] > 0.06


@pytest.mark.parametrize(("word", "outcome"), [("dog", "clean"), ("sea", "violation")])
async def test_a_thought_is_rebuilt_and_can_convict(start, word, outcome):
    thought = "the old {} by the river will want his bread"

    def add_thought(reply):
        reply["content"].insert(0, {"type": "thinking", "thinking": thought.format(word)})

    proxy = await start()
    proxy.candidate.tamper = rewriting(add_thought)
    written = f"<think>\n{thought.format('dog')}\n</think>\n\nHe will."
    record = await proxy.audit(calling(written, tools=[]), path=MESSAGES)
    assert record.outcome == outcome, record.detail


@pytest.mark.parametrize(("fault", "outcome"), [({"double_bos": True}, "violation"), ({}, "clean")])
async def test_usage_is_held_against_the_references_count(start, fault, outcome):
    record = await (await start(**fault)).audit(message("Hi", tools=TOOLS, max_tokens=8), path=MESSAGES)
    assert (record.outcome, {each.check for each in record.findings} <= {"prompt"}) == (outcome, True)


async def test_a_translation_that_is_wrong_for_both_servers_convicts_nobody(start):
    def miscount(reply):
        reply["usage"]["input_tokens"] += 3

    proxy = await start()
    proxy.candidate.tamper = proxy.reference.tamper = rewriting(miscount, lambda body: "system" in body)
    assert (await proxy.audit(message("Hi", system="Be brief."), path=MESSAGES)).reason == "prompt_unknown"


@pytest.mark.parametrize("temperature", [0, 1])
async def test_a_reply_that_its_limit_cut_is_not_taken_to_have_ended_whatever_its_server_says(
    start, temperature
):
    proxy = await start()
    proxy.candidate.tamper = rewriting(lambda reply: reply.update(stop_reason="end_turn"))
    record = await proxy.audit(message("Hi", max_tokens=10, temperature=temperature), path=MESSAGES)
    assert (record.outcome, record.choices[0].tokens) == ("clean", 10)


async def test_a_sampler_setting_that_messages_lacks_is_not_assumed_to_work(start):
    assert (
        await (await start()).audit(message("Hi", min_p=0.5), path=MESSAGES)
    ).reason == "unsupported_option"


def remembering(proxy, forgets=False):
    """Has the candidate keep its replies, as vLLM does with its store on."""
    stored = {}

    async def tamper(request, handler):
        if request.path != RESPONSES:
            return await handler(request)
        body = await request.json()
        earlier = stored.get(body.pop("previous_response_id", None), [])
        body["input"] = [*earlier * (not forgets), {"role": "user", "content": body["input"]}]
        request._read_bytes = json.dumps(body).encode()
        reply = json.loads((response := await handler(request)).body)
        stored[reply["id"]] = body["input"] + reply["output"]
        return response

    proxy.candidate.tamper = tamper

    async def step(text, previous=None):
        body = {"model": "lab", "input": text, "max_output_tokens": 12, "temperature": 0}
        before = len(await proxy.records(0))
        reply = await proxy.post(body | {"previous_response_id": previous}, path=RESPONSES)
        return json.loads(reply.data)["id"], (await proxy.records(before + 1))[-1]

    return step


@pytest.mark.parametrize("evidence", ["logprobs", "text"])
async def test_a_previous_response_that_was_sampled_is_followed(start, evidence):
    proxy = await start({"evidence": evidence})
    step = remembering(proxy)
    name, first = await step("Tell me of the sea.")
    name, _ = await step("And the moon?", name)
    _, third = await step("And the sun?", name)
    assert (third.outcome, third.conversation, third.earlier_steps) == ("clean", first.conversation, 2)
    assert ("prompt" in third.unverified) == (evidence == "text")
    assert not any(seen.json.get("previous_response_id") for seen in proxy.reference.seen)


@pytest.mark.parametrize("evidence", ["logprobs", "text"])
async def test_a_candidate_that_forgets_the_earlier_turns_is_not_clean(start, evidence):
    step = remembering(await start({"evidence": evidence}), forgets=True)
    name, _ = await step("Tell me of the sea.")
    assert (await step("And the moon?", name))[1].reason == "prompt_unknown"


@pytest.mark.parametrize(
    ("evidence", "fault", "expected"),
    [("logprobs", {}, "clean"), ("logprobs", {"weight_bits": 3}, "violation"), ("text", {}, "stateful")],
)
async def test_with_no_memory_of_the_turns_the_candidates_prompt_ids_are_used(
    start, monkeypatch, evidence, fault, expected
):
    monkeypatch.setattr(history, "MAX_BYTES", 0)
    step = remembering(await start({"evidence": evidence}, **fault))
    name, _ = await step("Tell me of the sea.")
    name, second = await step("And the moon?", name)
    _, third = await step("And the sun?", name)
    assert (third.reason or third.outcome, third.conversation) == (expected, second.conversation)


def test_the_history_keeps_to_its_bound_and_keeps_nothing_that_was_not_to_be_stored(monkeypatch):
    monkeypatch.setattr(history, "MAX_BYTES", 3000)
    known = history.History()
    for name in "abc":
        known.note({"input": name * 1000}, {"id": name, "output": []})
    known.note({"input": "d", "store": False}, {"id": "d", "output": []})
    following = ({"input": "x", "previous_response_id": name} for name in "abcd")
    assert [known.spelled_out(each) is not each for each in following] == [False, True, True, False]


@pytest.mark.parametrize(("fault", "outcome"), [({}, "clean"), ({"stuck_token": True}, "skipped")], ids=str)
async def test_a_reply_under_a_grammar_with_ids_and_no_logprobs_is_judged_by_its_strings(
    start, fault, outcome
):
    proxy = await start({"evidence": "ids"}, **fault)
    schema = {"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]}
    shape = {"type": "json_schema", "json_schema": {"name": "note", "schema": schema}}
    asked = chat(INSTRUCTION + '{"note":"the old man by a river"}', response_format=shape, max_tokens=24)
    record = await proxy.audit(asked)
    assert (record.outcome, record.flagged) == (outcome, bool(fault))


def test_the_strings_of_a_cut_call_are_found_and_its_keys_and_names_are_not():
    text = '[{"name": "pay", "parameters": {"to": "a \\"b\\": c", "kind": "", "note": "cut he'
    assert [text[start:end] for start, end in string_spans(text, '{"pay": {}}')] == ['a \\"b\\": c', "cut he"]
