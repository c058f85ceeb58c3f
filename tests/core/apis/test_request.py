import pytest

from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Unauditable


def decoding(**body):
    return GenerationRequest("chat", body).decoding


def test_an_omitted_temperature_is_not_assumed_to_be_greedy():
    bodies = {}, {"temperature": 0.001}, {"temperature": 0}, {"top_k": 1}
    assert [decoding(**body).greedy for body in bodies] == [False, False, True, True]


@pytest.mark.parametrize(
    "field",
    [
        {"frequency_penalty": 0.1},
        {"repetition_penalty": 1.1},
        {"repeat_penalty": 0},
        {"logit_bias": {"5": 1}},
        {"min_tokens": 4},
        {"response_format": {"type": "json_object"}},
        {"thinking_token_budget": 0},
        {"tools": [{}], "tool_choice": "required"},
    ],
)
def test_anything_that_could_pick_another_token_steers(field):
    assert decoding(**field).steered


def test_the_neutral_values_that_frameworks_send_do_not_steer():
    neutral = {
        "frequency_penalty": 0.0,
        "repetition_penalty": 1.0,
        "logit_bias": {},
        "tools": None,
        "x": None,
    }
    assert not decoding(top_p=0.5, user="u", response_format={"type": "text"}, **neutral).steered


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "image_url"}]}]},
        {"prompt": {"prompt_string": "a", "multimodal_data": ["AAAA"]}},
        {"prompt_embeds": "AAAA"},
    ],
)
def test_media_is_never_scored_from_token_ids(body):
    with pytest.raises(Unauditable, match=r"images|audio, video, files or embeddings"):
        GenerationRequest("completions" if "prompt" in body else "chat", body).require_plain_tokens()


@pytest.mark.parametrize(("mode", "must"), [("auto", False), ("required", True)])
def test_a_list_of_allowed_tools_requires_a_call_only_if_its_mode_does(mode, must):
    tools = [{"type": "function", "name": "f"}]
    chat = {"tools": tools, "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode}}}
    response = {"input": "Hi", "tools": tools, "tool_choice": {"type": "allowed_tools", "mode": mode}}
    requests = GenerationRequest.of("chat", chat), GenerationRequest.of("responses", response)
    assert [each.must_call for each in requests] == [must, must]
