"""A real fault that shows only at depth: the candidate attends only to the last 4,096 tokens."""

import pytest

from tests.real.long_chats import CONTEXT, Conversation
from tests.real.vllm_server import vllm
from tests.support.process import fetch, serve

pytestmark = pytest.mark.vllm


def test_a_fault_that_shows_only_at_depth_fails_the_build_and_is_named(tmp_path, vllm_long):
    window = "--hf-overrides", '{"sliding_window": 4096}'
    with (
        vllm("bfloat16", "--max-model-len", str(CONTEXT), *window) as candidate,
        serve(tmp_path, candidate, vllm_long, "--reference-timeout", "600") as proxy,
    ):
        shallow = [Conversation(seed, 32, opening_notes=60) for seed in range(3)]
        deep = [Conversation(seed, 32) for seed in range(6)]
        for done, chat in enumerate(shallow + deep, 1):
            fetch(proxy.url + "/v1/chat/completions", chat.next_request())
            records, verdict = proxy.records(done, seconds=1800), proxy.verdict()
            if verdict["verdict"] == "fail":
                break
    print(
        [(each.traits.prompt_tokens, each.outcome, each.cost.tokens) for each in records], verdict["reasons"]
    )
    assert [each.outcome for each in records] == ["clean"] * 3 + ["violation"] * (len(records) - 3)
    assert verdict["verdict"] == "fail"
    assert "length threshold" in verdict["suggestion"]
    assert verdict["cache"]["trusted"]
