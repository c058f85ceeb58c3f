"""Replies that are audited from text alone, and of which the client did not get what the model wrote."""

import json

import pytest

from driftgate.core.apis import APIS
from driftgate.core.evidence import AuditError
from tests.audit.from_text.test_from_text import MESSAGES, RESPONSES, message, start  # noqa: F401
from tests.support.calls import SCHEMA, hermes, reciting
from tests.support.servers import rewriting

PAY = {"type": "object", "properties": SCHEMA["properties"] | {"unit": {"enum": ["cents", "euros"]}}}
THOUGHT = "the old dog by the river will want his bread"


@pytest.fixture
def audit(start):  # noqa: F811
    async def audited(edit, body):
        proxy = await start()
        proxy.candidate.tamper = rewriting(edit, lambda sent: "max_tokens" in sent)
        return await proxy.audit(body, path=MESSAGES)

    return audited


@pytest.mark.parametrize(
    ("arguments", "clean"),
    [(None, True), ({}, False), ({"to": "the old man", "unit": "euros"}, False)],
    ids=str,
)
async def test_a_call_whose_arguments_were_lost_or_swapped_is_not_clean(audit, arguments, clean):
    def edit(reply):
        if arguments is not None:
            reply["content"][-1]["input"] = arguments

    asked = reciting(hermes([("pay", {"to": "the old man", "unit": "cents"})]), 0)
    record = await audit(edit, message("", **asked | {"tools": [{"name": "pay", "input_schema": PAY}]}))
    assert (record.outcome == "clean") is clean


@pytest.mark.parametrize(("temperature", "kept"), [(0, 99), (1, 99), (0, 2), (1, 2)])
async def test_an_answer_that_is_cut_after_its_thought_is_not_clean(audit, temperature, kept):
    def edit(reply):
        reply["content"][-1]["text"] = reply["content"][-1]["text"][:kept]
        reply["content"].insert(0, {"type": "thinking", "thinking": THOUGHT})

    asked = reciting(f"<think>\n{THOUGHT}\n</think>\n\nHe will not come to the river.", 0)
    record = await audit(edit, message("", **asked | {"tools": [], "temperature": temperature}))
    assert (record.outcome == "clean") is (kept == 99)


async def test_junk_is_a_violation_above_temperature_1_too(audit):
    def edit(reply):
        reply["content"][0]["text"] = reply["content"][0]["text"][:20] + "~^`|" * 12

    assert (await audit(edit, message("Q", temperature=1.05, max_tokens=50))).outcome == "violation"


async def test_a_sampled_reply_that_lost_its_end_is_not_clean_though_it_has_a_stop_sequence(audit):
    def edit(reply):
        text = reply["content"][0]["text"]
        reply["content"][0]["text"] = text[: len(text) * 4 // 5]

    record = await audit(edit, message("Q", temperature=0.7, top_p=0.9, stop_sequences=["###"]))
    assert record.reason == "text_incomplete"


@pytest.mark.parametrize("lost", ["instructions", "history"])
async def test_a_continued_response_whose_prompt_lost_something_is_not_clean(start, lost):  # noqa: F811
    async def forgetful(request, handler):
        if request.path == RESPONSES and (body := await request.json()).pop("previous_response_id"):
            body |= {"instructions": None, "input": first + body["input"]} if lost == "instructions" else {}
            request._read_bytes = json.dumps(body).encode()
        return await handler(request)

    def turn(text):
        return [
            {"role": "user", "content": [{"type": "input_text", "text": each} for each in (text, "Please.")]}
        ]

    proxy, first = await start(), turn("Tell me of the sea.")
    proxy.candidate.tamper = forgetful
    common = {"model": "lab", "max_output_tokens": 8, "temperature": 0, "instructions": "Be brief."}
    reply = await proxy.post(common | {"input": first, "previous_response_id": None}, path=RESPONSES)
    assert (await proxy.records(1))[0].outcome == "clean"
    body = common | {"input": turn("And the moon?"), "previous_response_id": json.loads(reply.data)["id"]}
    assert (await proxy.audit(body, path=RESPONSES)).flagged


def test_a_stream_whose_last_event_has_another_text_is_a_failure():
    def stream(final):
        output = [{"type": "message", "content": [{"type": "output_text", "text": final}]}]
        last = {"type": "response.completed", "response": {"status": "completed", "output": output}}
        return APIS["responses"].as_chunks([{"type": "response.output_text.delta", "delta": " Yes."}, last])

    assert stream("Yes.")[0]["choices"][0]["message"]["content"] == " Yes."
    with pytest.raises(AuditError, match="another text"):
        stream("No.")
