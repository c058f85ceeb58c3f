import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from driftgate.offline.logs import LoggedRequest, read_log
from tests.support.paths import DATA

FUNCTION = {
    "name": "depth",
    "description": "Depth.",
    "parameters": {"type": "object", "properties": {"of": {"type": "string"}}},
}
CALL = {"id": "c1", "type": "function", "function": {"name": "depth", "arguments": '{"of": "pond"}'}}
# What the client sent while the real tracers wrote their samples.
SENT = {
    "model": "demo-8b",
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "How deep? 雨"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": '{"m": 2}'},
    ],
    "temperature": 0.5,
    "max_tokens": 8,
    "tools": [{"type": "function", "function": FUNCTION}],
}
SENT_PROMPT = {"model": "demo-8b", "prompt": "Once", "max_tokens": 4}
SEED_AND_STOP = {"seed": 3, "stop": ["END"]}


def text(content):
    return {"type": "text", "content": content}


def asking(*parts):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.input.messages": [{"role": "user", "parts": list(parts)}],
    }


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


def typed(value):
    if isinstance(value, dict):
        return {
            "kvlistValue": {"values": [{"key": key, "value": typed(each)} for key, each in value.items()]}
        }
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(typed, value))}}
    if type(value) is int:
        return {"intValue": str(value)}
    return {{str: "stringValue", float: "doubleValue", bool: "boolValue"}[type(value)]: value}


def span(attributes, **fields):
    return {"attributes": typed(attributes)["kvlistValue"]["values"]} | fields


def batch(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


ASKED = asking(text("a"))
CONVERSATION = {
    "gen_ai.operation.name": "chat",
    "gen_ai.request.model": "demo-8b",
    "gen_ai.request.temperature": 0.5,
    "gen_ai.request.max_tokens": 8,
    "gen_ai.request.seed": 3,
    "gen_ai.request.stop_sequences": ["END"],
    "gen_ai.system_instructions": [text("Be brief.")],
    "gen_ai.tool.definitions": [{"type": "function"} | FUNCTION],
    "gen_ai.input.messages": [
        {"role": "user", "parts": [text("How deep? 雨")]},
        {
            "role": "assistant",
            "parts": [{"type": "tool_call", "id": "c1", "name": "depth", "arguments": {"of": "pond"}}],
        },
        {"role": "user", "parts": [{"type": "tool_call_response", "id": "c1", "response": {"m": 2}}]},
    ],
}
OPENINFERENCE = {
    "openinference.span.kind": "LLM",
    "llm.model_name": "demo-8b",
    "llm.invocation_parameters": '{"temperature": 0.5, "max_tokens": 8, "seed": 3, "stop": ["END"]}',
    "llm.tools.0.tool.json_schema": json.dumps(SENT["tools"][0]),
    "llm.input_messages.0.message.role": "system",
    "llm.input_messages.0.message.content": "Be brief.",
    "llm.input_messages.1.message.role": "user",
    "llm.input_messages.1.message.content": "How deep? 雨",
    "llm.input_messages.2.message.role": "assistant",
    "llm.input_messages.2.message.tool_calls.0.tool_call.id": "c1",
    "llm.input_messages.2.message.tool_calls.0.tool_call.function.name": "depth",
    "llm.input_messages.2.message.tool_calls.0.tool_call.function.arguments": '{"of": "pond"}',
    "llm.input_messages.3.message.role": "tool",
    "llm.input_messages.3.message.tool_call_id": "c1",
    "llm.input_messages.3.message.content": '{"m": 2}',
}
LAYOUTS = {
    "own keys": lambda attributes: attributes,
    "under attributes": lambda attributes: {"span_id": "a", "attributes": attributes},
    "JSON in strings": lambda attributes: {
        name: json.dumps(value) if isinstance(value, list) else value for name, value in attributes.items()
    },
    "OTLP span": lambda attributes: batch(span(attributes)),
    "OTLP event on a span": lambda attributes: batch(
        span({}, events=[span(attributes, name="gen_ai.client.inference.operation.details")])
    ),
}


@pytest.mark.parametrize("saved", [bytes, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n")])
@pytest.mark.parametrize(
    ("name", "in_chat", "in_both"),
    [
        ("openinference-otlp.jsonl", SEED_AND_STOP, {}),
        ("openllmetry-otlp.jsonl", {}, {"stream": False}),
        ("openllmetry-numbered.json", {}, {"stream": False}),
    ],
)
def test_a_real_tracers_spans_give_what_was_sent_and_no_header(read, saved, name, in_chat, in_both):
    items = read(saved((DATA / "logs" / name).read_bytes()))
    assert [(item.endpoint, item.body) for item in items] == [
        ("chat", SENT | in_chat | in_both),
        ("completions", SENT_PROMPT | in_both),
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("attributes", [CONVERSATION, OPENINFERENCE], ids=["gen_ai", "openinference"])
def test_a_conversation_with_tools_is_rebuilt_from_every_layout(outcomes, attributes, layout):
    assert outcomes([LAYOUTS[layout](attributes)]) == [(1, SENT | SEED_AND_STOP)]


def test_numbered_messages_are_in_the_order_of_their_numbers(read):
    attributes = {
        f"gen_ai.prompt.{n}.{key}": v for n in range(12) for key, v in (("role", "user"), ("content", str(n)))
    }
    [item] = read([dict(sorted(attributes.items()))])
    assert [message["content"] for message in item.body["messages"]] == list(map(str, range(12)))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        (
            asking(text("a"), {"type": "blob", "mime_type": "image/png", "content": "AAAA"}),
            said(
                [
                    {"type": "text", "text": "a"},
                    {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
                ]
            ),
        ),
        (ASKED | {"gen_ai.operation.name": "text_completion"}, {"prompt": "a"}),
        (
            ASKED | {"gen_ai.request.top_k": 40.0, "gen_ai.request.top_p": "0.9"},
            said("a") | {"top_k": 40, "top_p": 0.9},
        ),
        (
            ASKED | {"gen_ai.request.structured_output_schema": '{"type": "object"}'},
            said("a")
            | {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "reply", "schema": {"type": "object"}},
                }
            },
        ),
        ({"gen_ai.operation.name": "chat"}, "no_body"),
        (asking(), "no_body"),
        (asking({"type": "text"}), "no_body"),
        (asking(text("__REDACTED__")), "redacted"),
        (asking({"type": "file", "file_id": "f"}), "unsupported"),
        (asking({"type": "tool_call_response", "response": "2"}), "unsupported"),
        (asking({"type": "uri", "modality": "image", "uri": "https://a.example/x.png"}), "remote_media"),
        (ASKED | {"gen_ai.input.messages": '[{"role": "user", "parts": [{"ty'}, "truncated"),
        (ASKED | {"gen_ai.input.messages": "[" * 200 + "]" * 200}, "too_deep"),
        (ASKED | {"gen_ai.tool.definitions": [{"type": "function", "name": "f"}]}, "truncated"),
        (ASKED | {"gen_ai.tool.definitions": [{"type": "web_search"}]}, "unsupported"),
        (ASKED | {"gen_ai.response.finish_reasons": ["tool_calls"]}, "truncated"),
        (ASKED | {"gen_ai.output.type": "json"}, "unsupported"),
        (ASKED | {"gen_ai.request.temperature": "warm"}, "malformed"),
        (ASKED | {"gen_ai.operation.name": "invoke_agent"}, "not_generation"),
        (ASKED | {"gen_ai.operation.name": "ponder"}, "unsupported"),
        ({"gen_ai.prompt.7.role": "user", "gen_ai.prompt.7.content": "a"}, "truncated"),
        ({"event.name": "gen_ai.user.message"}, "unsupported"),
        ({"http.request.method": "GET"}, "not_generation"),
    ],
)
def test_a_span_is_rebuilt_whole_or_reported_with_its_cause(outcomes, attributes, expected):
    assert outcomes([batch(span(attributes))]) == [(1, expected)]


def test_dropped_attributes_spoil_a_span_unless_it_kept_the_whole_call(outcomes):
    whole = {"openinference.span.kind": "LLM", "llm.system": "openai", "input.value": json.dumps(SENT)}
    log = [batch(span(each, droppedAttributesCount=3)) for each in (ASKED, whole)]
    assert outcomes(log) == [(1, "truncated"), (2, SENT)]


def test_a_batch_is_read_in_the_order_that_its_calls_began_and_past_a_bad_span(outcomes):
    first, second = (span(asking(text(str(n))), startTimeUnixNano=f"177244200{n}000000000") for n in (1, 2))
    log = [batch(second, {"attributes": 3}, first)]
    assert outcomes(log) == [(1, "malformed"), (1, said("1")), (1, said("2"))]


def test_a_call_logged_as_an_event_and_as_a_span_is_read_once(outcomes):
    ids = {"traceId": "t", "spanId": "s"}
    event = {"resourceLogs": [{"scopeLogs": [{"logRecords": [span(ASKED, **ids)]}]}]}
    assert outcomes([event, batch(span({"gen_ai.operation.name": "chat"}, **ids))]) == [(1, said("a"))]


def test_a_spans_field_is_not_replayed_as_empty_messages():
    items = list(read_log(DATA / "logs" / "otel-span-attributes.jsonl", body_field="input"))
    assert [(item.reason, "leave out --body-field" in item.detail) for item in items] == [
        ("malformed", True)
    ] * 2


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


OBSERVATION = {"type": "GENERATION", "traceId": "t", "input": SENT, "modelParameters": {}, "metadata": {}}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=400)
@given(
    st.sampled_from([CONVERSATION, OPENINFERENCE, batch(span(CONVERSATION)), {"data": [OBSERVATION]}]),
    st.sampled_from([None, True, 1.5, "", "[", "x", [], [1], [{}], {}, {"a": []}]),
    st.data(),
)
def test_a_value_of_the_wrong_type_is_reported_or_harmless(read, record, wrong, data):
    record = json.loads(json.dumps(record))
    places = list(places_in(record))
    parent, key = places[data.draw(st.integers(0, len(places) - 1))]
    parent[key] = wrong
    for item in read([record]):
        assert item.body["messages"] if isinstance(item, LoggedRequest) else "deep?" not in item.detail
