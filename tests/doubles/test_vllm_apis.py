"""The double of vLLM's Responses and Messages routes, against the real SDKs and the lab's own chat route."""

import json

import anthropic
import openai
import pytest

from tests.doubles import vllm_apis
from tests.doubles.vllm_apis import MESSAGES, RESPONSES
from tests.doubles.vllm_responses import LOGPROBS
from tests.support.servers import chat

TURNS = chat()["messages"]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}

streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
async def url(start_lab, stack):
    return await stack.enter_async_context(vllm_apis.serving((await start_lab()).url, repeatable=True))


@pytest.fixture
async def gpt(url, stack):
    return await stack.enter_async_context(
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)
    )


@pytest.fixture
async def claude(url, stack):
    return await stack.enter_async_context(anthropic.AsyncAnthropic(base_url=url, api_key="-", max_retries=0))


async def respond(gpt, stream, **fields):
    fields = {"model": "lab", "input": TURNS, "max_output_tokens": 32, "temperature": 0} | fields
    if not stream:
        return await gpt.responses.create(**fields)
    async with gpt.responses.stream(**fields) as events:
        deltas = [event.delta async for event in events if event.type.endswith(".delta")]
        response = await events.get_final_response()
    calls = [item.arguments for item in response.output if item.type == "function_call"]
    assert "".join(deltas) == response.output_text + "".join(calls)
    return response


async def message(claude, stream, temperature=0, **fields):
    fields = {"model": "lab", "messages": TURNS, "max_tokens": 32} | fields
    fields["extra_body"] = {"temperature": temperature}
    if not stream:
        return await claude.messages.create(**fields)
    async with claude.messages.stream(**fields) as events:
        return await events.get_final_message()


@streamed_or_not
async def test_a_response_has_the_text_ids_and_logprobs_of_the_same_chat(gpt, stream):
    asked = {"logprobs": True, "top_logprobs": 2, "extra_body": {"return_token_ids": True}}
    completion = await gpt.chat.completions.create(**chat(max_tokens=6), **asked)
    (choice,) = completion.choices
    asked = {"include": [LOGPROBS], "top_logprobs": 2, "extra_body": {"enable_response_messages": True}}
    response = await respond(gpt, stream, max_output_tokens=6, **asked)
    assert (response.output_text, response.status) == (choice.message.content, "incomplete")
    assert response.input_messages[0]["tokens"] == completion.prompt_token_ids
    assert response.output_messages[0]["tokens"] == choice.token_ids
    entries = response.output[0].content[0].logprobs
    assert [entry.to_dict() for entry in entries] == [entry.to_dict() for entry in choice.logprobs.content]
    plain = await respond(gpt, stream)
    assert (plain.output_messages, plain.output[0].content[0].logprobs) == (None, None)


@streamed_or_not
async def test_a_response_calls_a_tool_takes_its_result_and_follows_a_schema(gpt, stream):
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA}]
    forced = {"tool_choice": {"type": "function", "name": "f"}, "max_output_tokens": 99}
    (call,) = (await respond(gpt, stream, tools=tools, **forced)).output
    assert (call.name, list(json.loads(call.arguments))) == ("f", ["ok"])
    called = {"type": "function_call", "call_id": call.call_id, "name": "f", "arguments": call.arguments}
    turns = [*TURNS, called, {"type": "function_call_output", "call_id": call.call_id, "output": "calm"}]
    shape = {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}}
    response = await respond(
        gpt, stream, input=turns, text=shape, extra_body={"enable_response_messages": True}
    )
    assert list(json.loads(response.output_text)) == ["ok"]
    assert "tool\ncalm" in response.input_messages[0]["message"]


@streamed_or_not
async def test_a_message_has_the_text_of_the_same_chat_and_names_its_stop_string(gpt, claude, stream):
    completion = await gpt.chat.completions.create(**chat(max_tokens=6))
    text = completion.choices[0].message.content
    whole = await message(claude, stream, max_tokens=6)
    assert (whole.content[0].text, whole.stop_reason) == (text, "max_tokens")
    counts = (
        whole.usage.input_tokens,
        whole.usage.cache_read_input_tokens,
        whole.usage.cache_creation_input_tokens,
    )
    assert sum(counts) == completion.usage.prompt_tokens
    stop = text[-6:]
    cut = await message(claude, stream, stop_sequences=[stop])
    assert (cut.content[0].text, cut.stop_reason, cut.stop_sequence) == (text[:-6], "stop_sequence", stop)


@streamed_or_not
async def test_a_message_calls_a_tool_and_takes_its_result(claude, stream):
    tools = [{"name": "f", "input_schema": SCHEMA}]
    first = await message(
        claude, stream, tools=tools, tool_choice={"type": "tool", "name": "f"}, max_tokens=99
    )
    (call,) = first.content
    assert (first.stop_reason, call.name, list(call.input)) == ("tool_use", "f", ["ok"])

    async def after(result):
        turns = [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": call.id, "name": "f", "input": call.input}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": result}]},
        ]
        return (await message(claude, stream, tools=tools, messages=TURNS + turns)).content[0].text

    assert await after("calm") != await after("a great wind")


async def test_a_repeatable_message_is_sampled_the_same_way_each_time(claude):
    first, again, greedy = [(await message(claude, False, heat)).content[0].text for heat in (1, 1, 0)]
    assert first == again != greedy


@streamed_or_not
async def test_refusals_reach_the_sdks_as_errors(gpt, claude, stream):
    with pytest.raises(openai.NotFoundError):
        await respond(gpt, stream, model="absent")
    with pytest.raises(anthropic.BadRequestError, match="only text"):
        await message(
            claude, stream, messages=[{"role": "user", "content": [{"type": "image", "source": {}}]}]
        )


async def test_a_chat_stream_passes_through(gpt):
    chunks = await gpt.chat.completions.create(**chat(stream=True))
    whole = await gpt.chat.completions.create(**chat())
    assert (
        "".join([chunk.choices[0].delta.content async for chunk in chunks])
        == whole.choices[0].message.content
    )


@streamed_or_not
@pytest.mark.parametrize(("faults", "outcome"), [({}, "clean"), ({"weight_bits": 3}, "violation")])
async def test_the_proxy_audits_both_routes(start_lab, listen, start_proxy, stream, faults, outcome):
    candidate = await vllm_apis.in_front_of(await start_lab(**faults), listen)
    proxy = await start_proxy(candidate, await start_lab())
    response = {"model": "lab", "input": TURNS, "max_output_tokens": 32, "temperature": 0, "stream": stream}
    for path, body in ((RESPONSES, response), (MESSAGES, chat(stream=stream))):
        record = await proxy.audit(body, path=path)
        assert (path, record.outcome) == (path, outcome), record
