import json

import pytest

from driftgate.core.config import ConfigError

CHAT = {"messages": [{"role": "user", "content": "Name a hinge."}]}


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


def test_hosts_and_credentials_in_a_body_are_dropped(outcomes):
    routed = {"api_key": "k", "api_base": "http://a.example", "kv_transfer_params": {"remote_host": "b"}}
    assert outcomes([CHAT | routed]) == [(1, CHAT)]


def test_media_is_replayed_only_if_it_is_inline(outcomes):
    linked, inline = (
        said([{"type": "image_url", "image_url": {"url": url}}])
        for url in ("https://a.example/x.png", "data:image/png;base64,AAAA")
    )
    assert outcomes([linked, inline]) == [(1, "remote_media"), (2, inline)]


@pytest.mark.parametrize(
    ("method", "url", "expected"),
    [
        ("POST", "https://a.example/openai/deployments/x/chat/completions?api-version=1", CHAT),
        ("POST", "https://a.example/v1/messages", CHAT),
        ("POST", "https://a.example/generate", "unsupported"),
        ("POST", "https://a.example/v1/chat/completions/batch", "unsupported"),
        ("POST", "https://a.example/v1/messages/count_tokens", "not_generation"),
        ("POST", "https://a.example/v1/embeddings", "not_generation"),
        ("OPTIONS", "https://a.example/v1/chat/completions", "not_generation"),
    ],
)
def test_method_and_path_decide_whether_a_call_is_a_generation_request(outcomes, method, url, expected):
    call = {"method": method, "url": url, "postData": {"text": json.dumps(CHAT)}}
    har = {"log": {"entries": [{"startedDateTime": "", "request": call}]}}
    batch = {"custom_id": "a", "method": method, "url": url, "body": CHAT}
    assert outcomes([har]) == outcomes([batch]) == [(1, expected)]


@pytest.mark.parametrize(
    ("method", "path", "body", "expected"),
    [
        ("POST", "/llm/ask", CHAT, "unsupported"),
        ("POST", "/generate_stream", {"inputs": "a"}, "unsupported"),
        ("POST", "/v1/models/m:streamGenerateContent", {"contents": []}, "unsupported"),
        ("POST", "/generate", None, "unsupported"),
        ("GET", "/v1/realtime?model=m", None, "unsupported"),
        ("GET", "/v1/responses/resp_1", None, "not_generation"),
        ("POST", "/messages/?session_id=1", {"jsonrpc": "2.0", "params": {"text": "a"}}, "not_generation"),
        ("POST", "/key/generate", {"duration": "1d"}, "not_generation"),
        ("POST", "/v1/threads/t/messages", {"role": "user", "content": "a"}, "not_generation"),
        ("POST", "/analytics", {"prompt": "welcome-v2"}, "not_generation"),
    ],
)
def test_on_an_unknown_route_the_body_tells_whether_a_model_may_have_written(
    outcomes, method, path, body, expected
):
    assert outcomes([{"custom_id": "a", "method": method, "url": path, "body": body}]) == [(1, expected)]


def test_an_access_logs_generation_route_is_not_taken_for_embeddings_by_its_body(outcomes):
    log = [{"path": path, "body": {"input": "a"}} for path in ("/generate", "/vectors")]
    log += [{"method": "GET", "path": "/v1/realtime", "body": "-"}]
    found = outcomes([{"path": "/v1/chat/completions", "body": CHAT}, *log])
    assert [each for _, each in found] == [CHAT, "unsupported", "not_generation", "unsupported"]


def test_a_batch_line_needs_no_method_or_url(outcomes):
    assert outcomes([{"custom_id": "a", "body": CHAT}]) == [(1, CHAT)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"proxy_server_request": CHAT | {"metadata": {"headers": {}}, "litellm_call_id": "a"}}, CHAT),
        ({"proxy_server_request": {"url": "http://a.example", "headers": {}, "body": CHAT}}, CHAT),
        ({"proxy_server_request": "{}", "messages": "{}"}, "no_body"),
        ({"proxy_server_request": said("a... (truncated 9 chars)")}, "truncated"),
        ({"model_parameters": {}} | said("redacted-by-litellm"), "redacted"),
        ({"model_parameters": {"extra_body": {"top_k": 1}}} | CHAT, CHAT | {"top_k": 1}),
        ({"model_parameters": {}, "model": "p/m", "custom_llm_provider": "p"} | CHAT, CHAT | {"model": "m"}),
        ({"model_parameters": {}, "call_type": "atext_completion"} | said("a"), {"prompt": "a"}),
        *(
            ({"model_parameters": {}, "call_type": call} | CHAT, "not_generation")
            for call in ("aembedding", "arerank", "aget_responses", "call_mcp_tool", "avideo_generation")
        ),
        *(
            ({"proxy_server_request": CHAT, "call_type": call}, "unsupported")
            for call in ("agenerate_content", "pass_through_endpoint", "_aresponses_websocket", "a_new_one")
        ),
        ({"model_parameters": {}, "call_type": "anthropic_messages"} | CHAT, "unsupported"),
    ],
)
def test_litellm_gives_the_request_without_the_gateways_fields(outcomes, fields, expected):
    assert outcomes([{"call_type": "acompletion"} | fields]) == [(1, expected)]


def test_litellms_messages_and_responses_calls_keep_their_apis(read):
    calls = {"anthropic_messages": CHAT | {"system": "s"}, "aresponses": {"model": "m", "input": "a"}}
    found = read([{"call_type": call, "proxy_server_request": body} for call, body in calls.items()])
    assert [(each.endpoint, each.body) for each in found] == list(
        zip(("messages", "responses"), calls.values(), strict=True)
    )


def test_responses_is_known_without_its_version(read):
    (found,) = read([{"custom_id": "a", "url": "https://a.example/openai/responses", "body": {"input": "a"}}])
    assert found.endpoint == "responses"


def test_a_capture_of_an_api_that_only_a_later_release_knows_is_still_generation(outcomes):
    assert outcomes([{"driftgate_capture": 1, "endpoint": "new", "body": CHAT}]) == [(1, "unsupported")]


def test_sharegpt_keeps_the_system_prompt_tools_and_calls(read):
    turns = [("human", "a"), ("function_call", '{"name": "f", "arguments": {"x": 1}}'), ("observation", "2")]
    turns = [{"from": who, "value": text} for who, text in [*turns, ("human", "b")]]
    first, second = read([{"system": "s", "tools": '[{"name": "f"}]', "conversations": turns}])
    assert first.body == {
        "messages": [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}],
        "tools": [{"type": "function", "function": {"name": "f"}}],
    }
    [call], result = second.body["messages"][2]["tool_calls"], second.body["messages"][3]
    assert call["function"] == {"name": "f", "arguments": '{"x":1}'}
    assert result == {"role": "tool", "tool_call_id": call["id"], "content": "2"}


def test_sharegpt_stops_a_conversation_at_an_unknown_speaker(outcomes):
    turns = [{"from": who, "value": "a"} for who in ("human", "narrator", "human")]
    assert outcomes([{"conversations": turns}]) == [(1, said("a")), (1, "malformed")]


@pytest.mark.parametrize(
    ("record", "field", "expected"),
    [
        ({"a": {"filters.lua": {"body": CHAT}}}, "a.filters.lua.body", CHAT),
        ({"a": json.dumps({"body": CHAT})}, "a.body", CHAT),
        ({"body": CHAT, "uri": "/llm"}, "body", CHAT),
        ({"body": CHAT, "request": "POST /v1/chat/completions HTTP/1.1"}, "body", CHAT),
        ({"body": CHAT, "request": "POST /tokenize HTTP/1.1"}, "body", "not_generation"),
        ({"body": json.dumps(CHAT)[:30]}, "body", "truncated"),
        ({"body": "-"}, "body", "no_body"),
    ],
)
def test_the_body_field_is_a_key_or_a_dotted_path(outcomes, record, field, expected):
    assert outcomes([record], body_field=field) == [(1, expected)]


def test_the_error_for_a_wrong_body_field_suggests_the_right_one(read):
    with pytest.raises(ConfigError, match=r"no field body\. Try --body-field http\.sent"):
        read([{"http": {"sent": json.dumps(CHAT)}}], body_field="body")


def test_the_only_field_that_holds_requests_is_taken_whatever_comes_before_it(outcomes):
    log = [
        {"method": "GET", "uri": "/health"},
        {"method": "POST", "uri": "/v1/chat/completions", "body": "-"},
        {"labels": {"prompt": "welcome-v2"}, "http": {"sent": json.dumps(CHAT)}, "response": CHAT},
        {"http": {"sent": ""}},
    ]
    assert outcomes(log) == [(1, "not_generation"), (2, "no_body"), (3, CHAT), (4, "no_body")]


@pytest.mark.parametrize("log", [[{"a": CHAT, "b c": CHAT}], [{"a": CHAT}, {"b c": CHAT}]])
def test_several_fields_that_hold_requests_are_named(read, log):
    with pytest.raises(ConfigError, match=r"several fields.*--body-field a or --body-field 'b c'$"):
        read(log)


@pytest.mark.parametrize(
    "value",
    [
        {"messages": [{"role": "user", "parts": [{"type": "text", "content": "a"}]}]},
        {"messages": 3},
        {"prompt": 12},
        {"prompt": "welcome-v2"},
    ],
)
def test_a_field_that_holds_no_request_is_neither_taken_nor_advised(outcomes, value):
    assert outcomes([{"sent": value}]) == [(1, "malformed")]
    assert outcomes([{"sent": value}], body_field="other") == [(1, "no_body")]


@pytest.mark.parametrize(
    ("path", "body", "endpoint"),
    [("/v1/messages", CHAT, "messages"), ("/v1/responses", {"input": "a"}, "responses")],
)
def test_an_access_log_gives_requests_to_every_audited_route(read, path, body, endpoint):
    [item] = read([{"uri": path, "request_body": json.dumps(body)}])
    assert (item.endpoint, item.body) == (endpoint, body)


def test_the_error_for_default_nginx_escaping_names_the_setting_to_change(read):
    [item] = read([r'{"body": "{\x22prompt\x22: \x22a\x22}"}'], body_field="body")
    assert "escape=json" in item.detail


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        *((each, 1772442000) for each in ("1772442000.000", 1772442000000, "02/Mar/2026:10:00:00 +0100")),
        ("2026-03-02 09:00:00", 1772442000),
        ("02/03/2026", None),
        ("nan", None),
    ],
)
def test_an_arrival_time_is_read_only_if_it_is_unambiguous(read, time, expected):
    assert read([{"time": time, "body": CHAT}], body_field="body")[0].arrival == expected


def event(name, logged, **more):
    return {"timestamp": "2026-03-02T09:00:01", "event": f"request.{name}", "obj": logged, **more}


def native(text):
    return {"text": text, "sampling_params": {"max_new_tokens": 4, "stop": None}}


def test_sglang_gives_each_request_once_among_native_traffic(outcomes):
    templated, other = native("<user>Name a hinge."), native("Other")
    log = [
        "[2026-03-02 09:00:00] The server is ready",
        "[2026-03-02 09:00:01] " + json.dumps(event("received.openai", CHAT)),
        event("received", other),
        event("received", templated),
        event("finished", templated),
        event("finished", other),
    ]
    assert outcomes(log) == [(2, CHAT), (3, {"prompt": "Other", "max_tokens": 4})]


def test_sglang_dates_a_finished_request_from_its_start(read):
    logged = native("a") | {"input_ids": [1, 2], "stream": True}
    [item] = read([event("finished", logged, out={"meta_info": {"e2e_latency": 1.0}})])
    assert (item.body, item.arrival) == ({"prompt": [1, 2], "max_tokens": 4, "stream": True}, 1772442000)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (event("received.openai", said("a" * 1024 + "..." + "b" * 1024)), "truncated"),
        (event("received", native(None) | {"input_ids": [1] * 1024 + ["..."] + [2] * 1024}), "truncated"),
        (event("received", {"rid": "a"}), "no_body"),
        (event("received", native("a") | {"image_data": ["AAAA"]}), "unsupported"),
        (event("received", {"text": "a", "sampling_params": {"max_new_tokens": 0}}), "not_generation"),
    ],
)
def test_sglang_records_that_lack_the_whole_request_are_reported(outcomes, record, reason):
    assert outcomes([record]) == [(1, reason)]


@pytest.mark.parametrize(
    ("url", "field", "part"),
    [
        ("/v1/responses", "input", {"type": "input_image", "image_url": "https://a.example/x.png"}),
        ("/v1/responses", "input", {"type": "input_file", "file_url": "https://a.example/x.pdf"}),
        ("/v1/messages", "messages", {"type": "image", "source": {"url": "https://a.example/x.png"}}),
        ("/v1/messages", "messages", {"content": [{"source": {"url": "https://a.example/x.png"}}]}),
    ],
)
def test_no_api_is_replayed_with_a_link_that_the_server_would_fetch(outcomes, url, field, part):
    line = {
        "custom_id": "a",
        "method": "POST",
        "url": url,
        "body": {field: [{"role": "user", "content": [part]}]},
    }
    assert outcomes([line]) == [(1, "remote_media")]
