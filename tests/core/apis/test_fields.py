"""The table of request fields, against the SDKs that clients use."""

import pytest
from anthropic.types import message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from driftgate.core.apis import API_AT
from driftgate.core.apis.asked import MAX_STOPS, asked
from driftgate.core.apis.fields import FIELDS, Changes
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Unauditable

TURNS = [{"role": "user", "content": "Hi"}]


def request(**fields):
    return GenerationRequest("chat", {"messages": TURNS, "temperature": 0} | fields)


@pytest.mark.parametrize(
    "params",
    [
        chat_create_params.CompletionCreateParamsStreaming,
        completion_create_params.CompletionCreateParamsStreaming,
        response_create_params.ResponseCreateParamsStreaming,
        message_create_params.MessageCreateParamsStreaming,
    ],
    ids=["chat", "completions", "responses", "messages"],
)
def test_every_field_of_the_sdks_is_in_the_table(params):
    names = params.__required_keys__ | params.__optional_keys__
    assert {"model", "stream"} <= names
    missing = sorted(names - FIELDS.keys())
    assert not missing, (
        f"{params.__module__} has new fields. Read what each can change, and add it to that row of "
        f"driftgate/wire/fields.py, or to an opaque row if engines differ: {', '.join(missing)}"
    )


def test_only_a_field_that_changes_the_pick_steers():
    assert all(Changes.PICK in field.changes for field in FIELDS.values() if field.steers)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{}]},
        {"tools": [{}], "tool_choice": "auto", "parallel_tool_calls": False},
        {"reasoning_effort": "low"},
        {"prompt_cache_retention": "24h", "stop": ["x"]},
        {"a_sampler_of_next_year": 0.5},
    ],
)
def test_a_field_that_is_not_known_to_steer_keeps_agreement_and_the_rows(fields):
    assert (request(**fields).decoding.steered, request(**fields).penalised) == (False, False)


def test_only_what_no_check_can_allow_for_is_opaque():
    fields = {"x_trace": "1", "x_unset": None, "verbosity": "low", "reasoning_effort": "low", "user": "u"}
    assert request(**fields).opaque == {"x_trace": "1", "verbosity": "low"}


def test_a_bare_request_keeps_what_shapes_the_prompt_and_nothing_else():
    bare = request(reasoning_effort="low", documents=[{}], x_trace="1", store=True).bare("m")
    assert bare.body == {"model": "m", "messages": TURNS, "reasoning_effort": "low", "documents": [{}]}


def test_the_tools_of_a_message_are_those_of_the_chat_that_it_stands_for():
    tools = [{"name": "f", "input_schema": {"type": "object"}}]
    free, forced = (
        GenerationRequest.of("messages", {"messages": TURNS, "tools": tools, "tool_choice": {"type": kind}})
        for kind in ("auto", "any")
    )
    assert free.body["tools"] == [
        {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    ]
    assert (free.decoding.steered, forced.decoding.steered) == (False, True)


def test_too_many_stop_strings_are_not_passed_over():
    with pytest.raises(Unauditable, match="stop strings"):
        asked(request(stop=[str(number) for number in range(MAX_STOPS + 1)]))


def test_llamacpps_aliases_are_sampled_and_its_own_routes_are_not():
    assert [API_AT.get(path) for path in ("/responses", "/chat/completions", "/completions")] == [
        "responses",
        "chat",
        None,
    ]
