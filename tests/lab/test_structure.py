"""Constrained decoding and tool calls, honest and faulty."""

import json

import openai
import pytest

from driftgate.lab import Faults
from driftgate.lab.hermes import CallParser

PROPERTIES = {
    "city": {"type": "string", "maxLength": 12},
    "days": {"type": "integer"},
    "unit": {"enum": ["°C", 'a "}"']},
    "rain": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CALL = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 160}


def formatted(schema=SCHEMA):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def fits(text):
    city, days, unit, rain = map(json.loads(text).pop, PROPERTIES)
    return (
        len(city) <= 12
        and type(days) is int
        and unit in PROPERTIES["unit"]["enum"]
        and [type(item) for item in rain] in ([], [bool], [bool, bool])
    )


def arguments(deltas):
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    return "".join(call["function"].get("arguments", "") for call in calls)


@pytest.mark.parametrize("speculative", [False, True])
async def test_every_sampled_reply_fits_its_schema(start, speculative):
    lab = await start(speculative=speculative)
    for choice in (await lab.chat(**formatted(), n=4, temperature=1.5, seed=0, max_tokens=80))["choices"]:
        assert fits(choice["message"]["content"])
        assert (choice["finish_reason"], choice["token_ids"][-1]) == ("stop", lab.tokenizer.eos)


async def test_a_json_object_ends_even_below_min_tokens(lab):
    choice = await lab.choice(response_format={"type": "json_object"}, min_tokens=99, max_tokens=99)
    assert isinstance(json.loads(choice["message"]["content"]), dict)


async def test_logprobs_are_renormalised_under_the_mask(lab):
    choice = await lab.choice(**formatted(), logprobs=True, top_logprobs=3, max_tokens=1)
    top = choice["logprobs"]["content"][0]["top_logprobs"]
    assert [entry["logprob"] for entry in top] == [0, -9999, -9999]


@pytest.mark.parametrize(
    "fields",
    [
        formatted({"$ref": "#/$defs/a"}),
        formatted({"type": "string", "pattern": "a+"}),
        formatted({"type": "string", "maxLength": "3"}),
        formatted({"type": "object", "required": [[]]}),
        formatted({"type": ["string", "null"]}),
        formatted({"enum": []}),
        {"response_format": {"type": "json_schema"}},
        {"tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}},
    ],
)
async def test_what_cannot_be_enforced_gets_400(lab, fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], **fields}
    assert (await lab.client.post("/v1/chat/completions", json=body)).status == 400


async def test_tools_are_in_the_prompt_and_need_not_be_called(lab):
    reply = await lab.chat("Hi", tools=TOOLS)
    rendered = await lab.post("/tokenize", messages=[{"role": "user", "content": "Hi"}], tools=TOOLS)
    assert rendered["tokens"] == reply["prompt_token_ids"]
    assert '"weather"' in lab.tokenizer.decode(rendered["tokens"])
    assert reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("choice", "finish_reason"),
    [("required", "tool_calls"), ({"type": "function", "function": {"name": "weather"}}, "stop")],
)
async def test_the_openai_sdk_reads_a_call_whole_and_streamed(lab, choice, finish_reason):
    request = CALL | {"model": "lab", "messages": [{"role": "user", "content": "Hi"}], "tool_choice": choice}
    async with openai.AsyncOpenAI(base_url=str(lab.client.make_url("/v1")), api_key="none") as sdk:
        whole = (await sdk.chat.completions.create(**request, seed=1)).choices[0]
        stream = await sdk.chat.completions.create(**request, seed=1, stream=True)
        _, *parts, last = [chunk.choices[0] async for chunk in stream]
    function = whole.message.tool_calls[0].function
    assert fits(function.arguments)
    assert function.name == parts[0].delta.tool_calls[0].function.name == "weather"
    assert "".join(part.delta.tool_calls[0].function.arguments for part in parts) == function.arguments
    assert whole.finish_reason == last.finish_reason == finish_reason


@pytest.mark.parametrize("size", [1, 2, 7, 200])
def test_the_parser_does_not_depend_on_how_the_text_is_cut(size):
    inner = r'{"a": {"b": "\"}</tool_call>"}}'
    text = f'a<b<tool_call>\n{{"name": "f", "arguments": {inner}}}\n</tool_call>c<'
    parser = CallParser(forced=False, streamed=True, faults=Faults(), schemas={"f": {}})
    deltas = [parser.push(text[at : at + size], at + size >= len(text)) for at in range(0, len(text), size)]
    assert arguments(deltas) == inner
    assert "".join(delta.get("content", "") for delta in deltas) == "a<bc<"


async def test_arguments_are_dropped_in_streams_only(lab):
    lab.engine.faults = Faults(drop_arguments=True)
    whole, deltas = await lab.choice(**CALL), await lab.deltas(**CALL)
    assert fits(arguments([whole["message"]]))
    assert arguments(deltas) + "}" == arguments([whole["message"]])
    assert len(deltas) == len(whole["token_ids"])


async def test_leaked_markup_holds_the_call(lab):
    honest = await lab.choice(**CALL)
    lab.engine.faults = Faults(leak_markup=True)
    leaked = await lab.choice(**CALL)
    assert leaked["token_ids"] == honest["token_ids"]
    assert leaked["message"]["content"] == lab.tokenizer.decode(honest["token_ids"][:-1])
    assert "tool_calls" not in leaked["message"]


async def test_an_ignored_schema_gives_the_free_reply(lab):
    free = await lab.choice(logprobs=True)
    lab.engine.faults = Faults(ignore_schema=True)
    assert await lab.choice(logprobs=True, **formatted()) == await lab.choice(logprobs=True) == free
