"""`clean` speaks for the whole reply and for all three stages, whatever the request carries."""

import json
import random

import pytest
from aiohttp import web

from driftgate.audit.reading import ReadReply
from driftgate.audit.stages.examine import Examination
from driftgate.core.wire.reply import delivered, parts_by_choice
from driftgate.lab import Faults
from tests.doubles import vllm_apis
from tests.support.servers import chat, completion, rewriting

TOOLS = [{"type": "function", "function": {"name": "track", "parameters": {"type": "object"}}}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
TURNS = chat()["messages"]

KINDS = {
    "tools": chat(tools=TOOLS),
    "stop that never occurs": chat(stop=["§"]),
    "reasoning effort": chat(reasoning_effort="low"),
    "unknown field": chat(x_team="blue"),
    "continued": chat(messages=[*TURNS, {"role": "assistant", "content": "Well"}]),
    "broken bytes": chat(temperature=1, seed=1, logit_bias={"228": 13}),
    "schema": chat(response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}),
}


def editing_text(edit):
    def edit_reply(reply):
        for choice in reply.get("choices", ()):
            holder, key = (choice["message"], "content") if "message" in choice else (choice, "text")
            holder[key] = edit(holder[key] or "")

    return rewriting(edit_reply)


def editing_requests(edit):
    async def tamper(request, handler):
        request._read_bytes = json.dumps(edit(await request.json())).encode()
        return await handler(request)

    return tamper


def answering(path, status):
    async def tamper(request, handler):
        return web.Response(status=status) if request.path == path else await handler(request)

    return tamper


def checks(record):
    return {finding.check for finding in record.findings}


@pytest.fixture
def start_pair(start_lab, start_proxy):
    """The proxy, the candidate and the reference. Keywords are the candidate's faults or proxy's settings."""

    async def start(**options):
        faults = {name: options.pop(name) for name in list(options) if hasattr(Faults(), name)}
        candidate, reference = await start_lab(**faults), await start_lab()
        return await start_proxy(candidate, reference, **options), candidate, reference

    return start


@pytest.mark.parametrize("kind", KINDS)
async def test_no_kind_of_request_excuses_a_cut_text_or_lost_spaces(start_pair, kind):
    proxy, candidate, _ = await start_pair(on_fail="continue")
    for stream in (False, True):
        honest = await proxy.audit(KINDS[kind] | {"stream": stream})
        assert (honest.outcome, honest.detail, honest.unverified) == ("clean", None, ())
    candidate.tamper = editing_text(lambda text: text[:2])
    assert "text" in checks(await proxy.audit(KINDS[kind]))
    candidate.tamper = None
    candidate.engine.faults = Faults(drop_spaces=True)
    if kind != "schema":  # its JSON has no spaces
        assert checks(await proxy.audit(KINDS[kind] | {"stream": True})) == {"text"}


@pytest.mark.parametrize("kind", ["tools", "stop that never occurs", "reasoning effort", "unknown field"])
@pytest.mark.parametrize(
    ("options", "check"),
    [
        ({"weight_bits": 2, "evidence": "ids"}, "agreement"),
        ({"early_stop": True}, "stop"),
        ({"double_bos": True}, "prompt"),
    ],
)
async def test_no_kind_of_request_turns_another_check_off(start_pair, kind, options, check):
    proxy, _, _ = await start_pair(**options)
    assert check in checks(await proxy.audit(KINDS[kind]))


async def test_a_schema_does_not_excuse_another_prompt(start_pair):
    proxy, _, _ = await start_pair(double_bos=True)
    assert checks(await proxy.audit(KINDS["schema"])) == {"prompt"}


async def test_a_calls_grammar_may_pick_the_tokens_after_its_markup(start_pair):
    proxy, candidate, _ = await start_pair()
    candidate.tamper = editing_requests(lambda body: body | {"tool_choice": "required"})
    record = await proxy.audit(chat(tools=TOOLS, max_tokens=64))
    assert (record.findings, "agreement" in record.choices[0].left_out) == ([], True)


async def test_a_field_that_shapes_the_prompt_is_rendered_with_it(start_pair):
    def with_effort(body):
        """As on vLLM, the tokeniser's route takes the effort only as an argument of the template."""
        given = body if "max_tokens" in body else body.get("chat_template_kwargs", {})
        system = (
            [{"role": "system", "content": given["reasoning_effort"]}] if "reasoning_effort" in given else []
        )
        return body | {"messages": system + body["messages"]} if "messages" in body else body

    proxy, candidate, reference = await start_pair()
    candidate.tamper = reference.tamper = editing_requests(with_effort)
    assert (await proxy.audit(KINDS["reasoning effort"])).outcome == "clean"
    assert not any(
        "messages" in seen.json for seen in reference.generations if "reasoning_effort" in seen.json
    )
    candidate.tamper = None
    assert checks(await proxy.audit(KINDS["reasoning effort"])) == {"prompt"}


def with_new_penalty(body):
    return body | {"repetition_penalty": body["x_penalty"]} if "x_penalty" in body else body


async def test_an_unknown_field_that_the_reference_acts_on_too_is_neither_blamed_nor_clean(start_pair):
    proxy, candidate, reference = await start_pair()
    candidate.tamper = reference.tamper = editing_requests(with_new_penalty)
    first = await proxy.audit(chat(x_penalty=3, api_key="sk-clients", metadata={"api_key": "sk-clients"}))
    assert (first.reason, first.flagged, first.findings) == ("option_matters", False, [])
    again = await proxy.audit(chat(x_penalty=3))
    assert (again.reason, first.cost.probes >= again.cost.probes + 4) == ("option_matters", True)
    assert len(reference.calls("x_penalty")) == 2
    assert not any(b"sk-clients" in seen.body for seen in reference.seen)


@pytest.mark.parametrize("obstacle", ["refused", "newer candidate", "noisy", "address"])
async def test_a_finding_that_the_reference_cannot_settle_is_flagged(start_lab, start_proxy, obstacle):
    candidate, reference, rng = await start_lab(), await start_lab(), random.Random(0)
    candidate.tamper = editing_requests(with_new_penalty)

    def hinder(body):
        if obstacle == "noisy" and body.get("messages") == TURNS and "cache_salt" in body:
            return body | {"temperature": 1, "seed": rng.randrange(1000)}
        return body | {"n": 0} if obstacle == "refused" and "x_penalty" in body else body

    reference.tamper = editing_requests(hinder)
    candidate.version = "0.33.0" if obstacle == "newer candidate" else None
    hook = {"x_hook": "http://127.0.0.1:1/"} if obstacle == "address" else {}
    record = await (await start_proxy(candidate, reference)).audit(chat(x_penalty=3, **hook))
    assert (record.reason, record.flagged, record.findings) == ("option_unsettled", True, [])
    assert not reference.calls("x_hook")


async def test_an_unknown_field_costs_nothing_without_a_finding_and_excuses_no_nan(start_pair):
    proxy, candidate, reference = await start_pair()
    assert (await proxy.audit(KINDS["unknown field"])).outcome == "clean"
    assert not reference.calls("x_team")
    reference.tamper = answering("/v1/chat/completions", 500)
    candidate.tamper = rewriting(
        lambda reply: reply["choices"][0]["logprobs"]["content"][3].update(logprob=None)
    )
    assert checks(await proxy.audit(KINDS["unknown field"])) == {"health"}


async def test_a_wrong_sampler_fails_under_an_unknown_field_and_an_unknown_sampler_does_not(start_pair):
    def with_new_sampler(body):
        return body | {"top_k": 1} if "x_team" in body else body

    for faults, verdict in (({"force_greedy": True}, "fail"), ({}, "undecided")):
        proxy, candidate, reference = await start_pair(**faults)
        candidate.tamper = reference.tamper = None if faults else editing_requests(with_new_sampler)
        for number in range(6):
            await proxy.audit(chat(f"Question {number}", temperature=1, seed=number, x_team="blue"))
        assert proxy.auditor.verdict()["verdict"] == verdict


@pytest.mark.parametrize(
    ("faults", "outcome", "reason"),
    [
        ({}, "skipped", "too_long"),
        ({"rope_base": 100, "rope_from": 60}, "skipped", "too_long"),
        ({"rope_base": 100}, "violation", None),
    ],
)
async def test_a_reply_that_was_checked_in_part_is_never_clean(start_pair, faults, outcome, reason):
    proxy, _, _ = await start_pair(reference_max_tokens=60, **faults)
    record = await proxy.audit(completion([300] * 5, max_tokens=64, ignore_eos=True))
    assert (record.outcome, record.reason, record.choices[0].checked) == (outcome, reason, 55)


@pytest.mark.parametrize(
    ("faults", "found"), [({}, set()), ({"double_bos": True}, {"prompt"}), ({"drop_spaces": True}, {"text"})]
)
async def test_the_prompt_and_the_delivery_of_an_over_long_request_are_checked(start_pair, faults, found):
    proxy, _, reference = await start_pair(reference_max_tokens=60, **faults)
    record = await proxy.audit(chat("word " * 50, stream=True))
    assert (checks(record), record.reason) == (found, None if found else "too_long")
    assert not any(b"word word word" in seen.body for seen in reference.generations)


@pytest.mark.parametrize(("path", "stage"), [("/tokenize", "prompt"), ("/detokenize", "delivery")])
async def test_a_failed_call_is_an_error_and_a_missing_route_a_blind_spot(start_pair, path, stage):
    proxy, _, reference = await start_pair()
    reference.tamper = answering(path, 500)
    assert (await proxy.audit(chat())).reason == "reference_refused"
    reference.tamper = answering(path, 404)
    record = await proxy.audit(chat())
    assert (record.outcome, record.unverified) == ("clean", (stage,))


async def test_a_check_that_the_policy_turned_off_is_neither(start_pair, write_policy):
    proxy, _, reference = await start_pair(policy=write_policy('prompt.action = "off"'))
    reference.tamper = answering("/tokenize", 500)
    record = await proxy.audit(chat())
    assert (record.outcome, record.unverified) == ("clean", ())


async def test_a_swallowed_reply_is_the_candidates_failure_where_text_cannot_convict_it(
    start_pair, write_policy
):
    proxy, candidate, _ = await start_pair(policy=write_policy('text.action = "off"'))
    assert (await proxy.audit(chat(logit_bias={"258": 100}))).reason == "empty_reply"
    candidate.tamper = editing_text(lambda text: "")
    record = await proxy.audit(chat())
    assert (record.outcome, record.reason) == ("error", "candidate_swallowed")


@pytest.mark.parametrize(
    ("faults", "outcome"),
    [({}, "clean"), ({"drop_spaces": True}, "violation"), ({"weight_bits": 2}, "violation")],
)
async def test_what_a_client_got_before_it_left_is_judged(start_pair, monkeypatch, faults, outcome):
    begin = Examination.__init__

    def as_if_left(self, sample, reply, *rest):
        last = {"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]}
        seen = delivered(parts_by_choice([*reply.chunks[:24], last]))
        begin(
            self,
            sample,
            ReadReply(reply.request, [*reply.chunks[:24], last], seen, False, whole=False),
            *rest,
        )

    monkeypatch.setattr(Examination, "__init__", as_if_left)
    proxy, _, _ = await start_pair(**faults)
    assert (await proxy.audit(chat(stream=True, stop=["a stop string that holds back"]))).outcome == outcome


FROM_TEXT = {
    "length": {"max_tokens": 12},
    "end token": {"max_tokens": 200},
    "stop that never occurs": {"max_tokens": 12, "stop": ["zzzz"]},
    "stop that occurs": {"max_tokens": 24, "stop": ["e ", "."]},
    "tools": {"max_tokens": 12, "tools": TOOLS},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", FROM_TEXT)
async def test_from_text_alone_a_damaged_reply_is_not_clean_and_an_honest_one_not_blamed(start_pair, kind):
    proxy, candidate, _ = await start_pair(evidence="text", on_fail="continue")
    bodies = [chat(f"Question {number}", **FROM_TEXT[kind]) for number in range(8)]
    honest = [await proxy.audit(body) for body in bodies]
    assert {each.outcome for each in honest} - {"skipped"} == {"clean"}
    assert not any(each.flagged or each.reason == "text_incomplete" for each in honest)
    for damage in (
        lambda text: text[:2],
        lambda text: text.rstrip().rpartition(" ")[0],
        lambda text: "".join(text.split()),
    ):
        candidate.tamper = editing_text(damage)
        damaged = [
            await proxy.audit(body)
            for body, each in zip(bodies, honest, strict=True)
            if each.traits.reply_tokens
        ]
        assert "clean" not in {each.outcome for each in damaged}


async def test_from_text_alone_usage_and_the_reference_together_convict_a_cut(start_pair):
    proxy, candidate, _ = await start_pair(evidence="text")
    candidate.tamper = editing_text(lambda text: text[:2])
    assert "text" in checks(await proxy.audit(chat()))


async def test_from_text_alone_an_early_stop_is_not_clean(start_pair):
    proxy, _, _ = await start_pair(evidence="text", early_stop=True)
    records = [await proxy.audit(chat(f"Question {number}")) for number in range(4)]
    assert {each.outcome for each in records} == {"skipped"}
    assert ("text_incomplete", True) in {(each.reason, each.flagged) for each in records}


async def test_from_text_alone_a_prompt_may_be_token_ids(start_pair):
    proxy, _, _ = await start_pair(evidence="text")
    assert (await proxy.audit(completion([300, 301, 302], max_tokens=4))).outcome == "clean"


async def test_a_message_names_the_stages_that_nobody_sees(start_lab, start_proxy, listen):
    lab = await start_lab()
    proxy = await start_proxy(
        *[await vllm_apis.in_front_of(each, listen) for each in (lab, await start_lab())]
    )
    body = chat(max_tokens=8, thinking={"type": "disabled"})
    record = await proxy.audit(body, path=vllm_apis.MESSAGES)
    assert (record.outcome, record.unverified) == ("clean", ("prompt", "delivery"))
    lab.tamper = editing_text(lambda text: text[:2])
    assert (await proxy.audit(body, path=vllm_apis.MESSAGES)).outcome != "clean"
    assert checks(await proxy.audit(chat(), path=vllm_apis.MESSAGES)) == {"text"}
