"""The Responses and Messages APIs. vLLM's own Responses route is tried in `tests/real`."""

import pytest
from aiohttp import ClientSession, web

from tests.support.conformance import same_reply_when_sampled
from tests.support.servers import chat

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ANTHROPIC = {"anthropic-version": "2023-06-01"}


def response(text="Tell me of the sea.", **fields):
    return {"model": "lab", "input": text, "max_output_tokens": 16, "seed": 3} | fields


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("faults", "outcome"), [({}, "clean"), ({"weight_bits": 3}, "violation")])
async def test_a_response_is_audited_and_the_reference_is_asked_to_store_nothing(
    start_engine, start_proxy, stream, faults, outcome
):
    reference = await start_engine("vllm")
    proxy = await start_proxy(await start_engine("flare", **faults), reference)
    record = await proxy.audit(response(stream=stream, store=True, instructions="Be brief."), path=RESPONSES)
    assert (record.outcome, record.traits.endpoint) == (outcome, "responses")
    assert not any(seen.target == RESPONSES or "store" in seen.json for seen in reference.seen)


async def test_a_sampled_response_is_unchanged(start_engine, start_proxy):
    candidate = await start_engine("flare")
    own = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    requests = {"whole": response(), "streamed": response(stream=True), "own logprobs": response(**own)}
    await same_reply_when_sampled(await start_proxy(candidate), candidate.url, requests, RESPONSES)


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        (RESPONSES, response(conversation="conv_1"), "stateful"),
        (RESPONSES, response([{"type": "item_reference", "id": "msg_1"}]), "stateful"),
        (RESPONSES, response(response_format={"type": "json_object"}), "unsupported_option"),
        (RESPONSES, response(max_output_tokens=None, max_tokens=2), "unsupported_option"),
        (RESPONSES, response(tools=[{"type": "web_search"}]), "unsupported_option"),
        (
            RESPONSES,
            response([{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]),
            "multimodal",
        ),
        (MESSAGES, chat([{"type": "document", "source": {}}]), "multimodal"),
        (MESSAGES, chat([{"type": "server_tool_use"}]), "unsupported_option"),
    ],
)
async def test_what_cannot_be_reproduced_is_relayed_as_it_came_and_never_reaches_the_reference(
    start_mock, start_lab, start_proxy, path, body, reason
):
    async def answer(request):
        return web.json_response({"status": "completed", "output": [], "stop_reason": "end_turn"})

    candidate, reference = await start_mock(answer), await start_lab()
    record = await (await start_proxy(candidate, reference)).audit(body, path=path, headers=ANTHROPIC)
    assert (record.outcome, record.reason) == ("skipped", reason)
    assert ([seen.json for seen in candidate.seen], reference.seen) == ([body], [])


@pytest.fixture
def start_messages(start_lab):
    """A lab that also answers the Messages API, by its own chat route."""

    async def start(**options):
        lab = await start_lab(**options)

        async def messages(request, handler):
            if request.path != MESSAGES:
                return await handler(request)
            async with ClientSession() as client:
                made = await (
                    await client.post(lab.url + "/v1/chat/completions", json=await request.json())
                ).json()
            choice, usage = made["choices"][0], made["usage"]
            return web.json_response(
                {
                    "type": "message",
                    "content": [{"type": "text", "text": choice["message"]["content"]}],
                    "stop_reason": "max_tokens" if choice["finish_reason"] == "length" else "end_turn",
                    "usage": {
                        "input_tokens": usage["prompt_tokens"],
                        "output_tokens": usage["completion_tokens"],
                    },
                }
            )

        lab.tamper = messages
        return lab

    return start


async def test_greedy_messages_are_judged_by_their_text(start_messages, start_lab, start_proxy):
    reference, outcomes = await start_lab(), {}
    for name, faults in (("honest", {}), ("faulty", {"weight_bits": 3})):
        candidate = await start_messages(**faults)
        proxy = await start_proxy(candidate, reference)
        records = [
            await proxy.audit(chat(f"Tell me of {n} seas.", max_tokens=12), path=MESSAGES) for n in range(12)
        ]
        outcomes[name] = {each.outcome for each in records}
        assert {each.evidence for each in records} == {"text"}
        assert not candidate.calls("logprobs")
    assert "clean" in outcomes["honest"]
    assert "violation" in outcomes["faulty"] - outcomes["honest"]
