import json

import pytest

ASK = [{"role": "user", "content": "a"}]
CHAT = {"messages": ASK}
SYSTEM = {"role": "system", "content": "s"}
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}]}
JSON_MODE = {"response_format": {"type": "json_object"}}


def generation(**columns):
    return {"traceId": "t", "type": "GENERATION", "input": json.dumps(ASK)} | columns


def saying(content, **more):
    return {"input": [{"role": "user", "content": content} | more]}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"input": CHAT | TOOLS}, CHAT | TOOLS),
        ({"tool_definitions": {"f": json.dumps(FUNCTION)}}, CHAT | TOOLS),
        ({"input": CHAT | {"system": "s"}}, {"messages": [SYSTEM, *ASK]}),
        ({"input": [{"role": "user", "parts": [{"type": "text", "content": "a"}]}]}, CHAT),
        ({"metadata": {"attributes": {"gen_ai.system_instructions": "s"}}}, {"messages": [SYSTEM, *ASK]}),
        ({"metadata": JSON_MODE | {"team": "x"}}, CHAT | JSON_MODE),
        ({"modelParameters": {"max_tokens": "Infinity", "top_p": "0.9"}}, CHAT | {"top_p": 0.9}),
        ({"modelParameters": {"maxTokens": 5, "stop": '["x"]'}}, CHAT | {"max_tokens": 5, "stop": ["x"]}),
        ({"modelParameters": {"extra_body": {"top_k": 2}}}, CHAT | {"top_k": 2}),
        ({"modelParameters": {"openai_api_key": "k", "defaultHeaders": {"a": "k"}, "auth_token": "k"}}, CHAT),
        ({"type": "generation"}, CHAT),
        ({"type": "SPAN"}, "not_generation"),
        ({"type": "unheard of"}, "malformed"),
        ({"input": None}, "no_body"),
        ({"input": "Once upon a time"}, "unsupported"),
        ({"input": {"question": "a"}}, "unsupported"),
        ({"input": json.dumps(ASK)[:20]}, "truncated"),
        ({"input": "<truncated due to size exceeding limit>"}, "truncated"),
        ({"input": "<fully masked due to failed mask function>"}, "redacted"),
        (saying([{"type": "image_url", "image_url": {"url": "@@@langfuseMedia:id=1@@@"}}]), "unsupported"),
        (saying([{"type": "tool_use", "id": "c"}]), "unsupported"),
        (saying("a", additional_kwargs={"tool_calls": []}), "unsupported"),
    ],
)
def test_a_generation_is_rebuilt_whole_or_reported_with_its_cause(outcomes, columns, expected):
    assert outcomes([generation(**columns)]) == [(1, expected)]


def test_a_page_of_the_api_is_read_oldest_first(read):
    rows = [generation(model=f"m{n}", startTime=f"2026-03-02T09:00:0{n}Z") for n in (2, 1)]
    items = read(json.dumps({"data": rows, "meta": {"page": 1}}, indent=2))
    assert [(item.body["model"], item.arrival) for item in items] == [("m1", 1772442001), ("m2", 1772442002)]


def test_a_trace_does_not_repeat_the_request_of_its_generation(outcomes):
    trace = {"id": "t", "timestamp": "2026-03-02 09:00:00", "bookmarked": False, "input": json.dumps(CHAT)}
    assert outcomes([trace]) == [(1, "not_generation")]
