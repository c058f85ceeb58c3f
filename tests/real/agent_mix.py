"""The kinds of request that agents send, through the OpenAI and Anthropic SDKs. They are model-written."""

import json
from collections import Counter, defaultdict

import anthropic
import openai

from tests.real.process import SERVED_NAME
from tests.support.process import serve

TEMPLATE = """\
{%- if tools %}<|im_start|>system
You may call these functions:
{% for tool in tools %}{{ tool.function.name }} {{ tool.function.parameters | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{%- if message.content is string %}{{ message.content }}
{%- elif message.content %}{{ message.content | map(attribute='text') | join(' ') }}{% endif %}
{%- if message.tool_calls %}{% for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{% endif %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
"""The test model's own template has no tools. This one writes them as Hermes does."""

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The weather in a city."}
SYSTEM = "You are a careful assistant."
ASK, AGAIN = "What is the weather in Paris?", "What is the weather in Rome?"
CACHED = {"cache_control": {"type": "ephemeral"}}


def user(content):
    return {"role": "user", "content": content}


def text(words, **fields):
    return {"type": "text", "text": words} | fields


def _chat_kinds():
    tools = [{"type": "function", "function": WEATHER | {"parameters": SCHEMA}}]
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
    used = [user(ASK), {"role": "assistant", "tool_calls": [call]}]
    used.append({"role": "tool", "tool_call_id": "c1", "content": "Rain, 12 degrees."})
    shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    return {
        "plain": {"messages": [user("Describe a harbour.")]},
        "parts": {"messages": [user([text("Two questions."), text("Why is the sea salty?")])]},
        "tools offered": {"messages": [user(ASK)], "tools": tools},
        "tool result": {"messages": used, "tools": tools},
        "required call": {"messages": [user(ASK)], "tools": tools, "tool_choice": "required"},
        "schema": {"messages": [user("Name a city, as JSON.")], "response_format": shape},
    }


def _responses_kinds():
    tools = [{"type": "function", "parameters": SCHEMA} | WEATHER]
    call = {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": '{"city": "Paris"}'}
    used = [user(ASK), call, {"type": "function_call_output", "call_id": "c1", "output": "Rain, 12 degrees."}]
    thought = {"type": "reasoning", "id": "r1", "summary": []}
    thought["content"] = [{"type": "reasoning_text", "text": "I should look that up."}]
    shape = {"format": {"type": "json_schema", "name": "place", "schema": SCHEMA}}
    return {
        "plain": {"input": "Describe a market."},
        "instructions": {
            "input": [user([{"type": "input_text", "text": "Explain tides."}])],
            "instructions": SYSTEM,
        },
        "tools offered": {"input": ASK, "tools": tools},
        "tool result": {"input": used, "tools": tools},
        "reasoning item": {"input": [used[0], thought, *used[1:]], "tools": tools},
        "required call": {"input": [*used, user(AGAIN)], "tools": tools, "tool_choice": "required"},
        "schema": {"input": "Name a city, as JSON.", "text": shape},
    }


def _messages_kinds():
    tools = [WEATHER | {"input_schema": SCHEMA}]
    call = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Paris"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [text("Rain."), text("12 degrees.")]}
    used = [user(ASK), {"role": "assistant", "content": [text("I will look."), call]}, user([result])]
    thought = {"type": "thinking", "thinking": "I should look that up.", "signature": "s"}
    billing = text("x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch=a5145;")
    return {
        "plain": {"messages": [user("Describe a forest.")]},
        "greedy": {"messages": [user("Explain rain.")], "extra_body": {"temperature": 0}},
        "system blocks": {
            "system": [billing, text(SYSTEM), text(" Answer at length.", **CACHED)],
            "messages": [user([text("One question."), text("How is bread made?", **CACHED)])],
            "metadata": {"user_id": "u1"},
        },
        "stop sequence": {"messages": [user("Describe a river.")], "stop_sequences": ["."]},
        "tools offered": {"messages": [user(ASK)], "tools": tools},
        "tool result": {"messages": used, "tools": tools},
        "result and text": {
            "messages": [*used[:2], user([result, text("Should I take a coat?")])],
            "tools": tools,
        },
        "thinking": {
            "messages": [used[0], {"role": "assistant", "content": [thought, call]}, used[2]],
            "tools": tools,
            "thinking": {"type": "adaptive"},
        },
        "required call": {"messages": [*used, user(AGAIN)], "tools": tools, "tool_choice": {"type": "any"}},
    }


KINDS = [
    (api, f"{name}, streamed" if stream else name, fields | {"stream": stream})
    for api, kinds in (("chat", _chat_kinds), ("responses", _responses_kinds), ("messages", _messages_kinds))
    for name, fields in kinds().items()
    for stream in (False, True)
]


def send(url, api, fields, length=48):
    """The reply as the SDK parsed it, or the error that it raised."""
    options = {"api_key": "unused", "max_retries": 0, "timeout": 900}
    client = (
        anthropic.Anthropic(base_url=url, **options)
        if api == "messages"
        else openai.OpenAI(base_url=url + "/v1", **options)
    )
    with client:
        try:
            if api == "responses":
                reply = client.responses.create(model=SERVED_NAME, max_output_tokens=length, **fields)
            else:
                route = client.messages if api == "messages" else client.chat.completions
                reply = route.create(model=SERVED_NAME, max_tokens=length, **fields)
            return [each.to_dict(warnings=False) for each in (reply if fields.get("stream") else [reply])]
        except (openai.APIError, anthropic.APIError) as error:
            return error


def audit_mix(folder, candidate, reference, kinds=KINDS):
    """Send each kind through `driftgate serve`, and print how many of each API were audited."""
    records, table = [], defaultdict(Counter)
    with serve(folder, candidate, reference, "--reference-timeout", "600", "--preflight", "off") as proxy:
        for done, (api, name, fields) in enumerate(kinds, 1):
            reply = send(proxy.url, api, fields)
            records.append(record := proxy.records(done, seconds=900)[-1])
            table[api][record.reason or record.outcome] += 1
            if record.outcome != "clean":
                said = [each.message for each in record.findings] or record.detail
                print(f"\n{api}, {name}: {said}\n  {json.dumps(reply, default=str)[-600:]}")
        print("\n", {api: dict(counts) for api, counts in table.items()}, proxy.verdict()["surprise"])
    return records
