"""A request that cannot be replayed counts against a pass, and is never taken for something else."""

import json

import pytest

from tests.offline.logs.test_goreplay import record
from tests.offline.logs.test_langfuse import ASK, CHAT, generation


def span(**attributes):
    return {"span_id": "s", "attributes": attributes}


def event(body):
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": [{"body": {"stringValue": body}}]}]}]}


@pytest.mark.parametrize(
    ("logged", "expected"),
    [
        (span(**{"langfuse.observation.type": "generation"}), "unsupported"),
        (span(**{"mlflow.spanType": '"CHAT_MODEL"'}), "unsupported"),
        (span(**{"ai.prompt.messages": json.dumps(ASK)}), "unsupported"),
        (event(json.dumps(CHAT)), "unsupported"),
        (event("Started"), "not_generation"),
        (
            span(**{"traceloop.span.kind": "workflow", "traceloop.entity.input": json.dumps(ASK)}),
            "not_generation",
        ),
        (span(**{"db.statement": "SELECT 1"}), "not_generation"),
        (span(path="/v1/chat/completions", request_body=json.dumps(CHAT)[:20]), "truncated"),
        ({"id": 1, "timestamp": 2, "data_type": "http", "request_body": CHAT}, CHAT),
        ({"http": {"path": "/tokenize", "body": CHAT}}, "not_generation"),
        (generation(prompt="welcome-v2"), CHAT),
        (generation(output={"tool_calls": [{"id": "1"}]}), "truncated"),
        (generation(modelParameters={"tool_choice": {"type": "any"}}), "unsupported"),
        (generation(modelParameters={"text": {"format": {"type": "json_object"}}}), "unsupported"),
        ({"messages": [{"role": "user", "content": "", "parts": []}]},) * 2,
    ],
    ids=str,
)
def test_a_record_is_replayed_as_it_was_sent_or_counted_for_what_it_is(outcomes, logged, expected):
    assert outcomes([logged]) == [(1, expected)]


def test_a_credential_among_the_settings_is_left_out_at_any_depth(outcomes):
    settings = {"X-Api-Key": "s3cret", "auth": "s3cret", "azure_endpoint": "https://s3cret"}
    settings |= {"model_kwargs": {"extra_headers": {"Authorization": "s3cret"}, "api_key": "s3cret"}}
    assert outcomes([generation(modelParameters=settings)]) == [(1, CHAT | {"model_kwargs": {}})]


def test_goreplay_reads_a_chat_on_any_path_and_counts_requests_that_lost_their_separator(outcomes):
    def posted(body, path):
        return record(json.dumps(body).encode(), start=b"POST %b HTTP/1.1" % path)

    log = posted(CHAT, b"/invocations") + posted(CHAT, b"/tokenize") + posted({"user": "a"}, b"/login")
    log += (record(b"{}", kind=2) + 3 * posted(CHAT, b"/v1/chat/completions")).replace(
        "🐵🙈🙉".encode(), b"???"
    )
    assert [found for _, found in outcomes(log)] == [CHAT, *["not_generation"] * 2, *["malformed"] * 3]
