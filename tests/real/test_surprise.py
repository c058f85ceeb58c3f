"""Sampled replies with no logprobs: an engine at its default settings, on Messages or on Responses alone."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product

import pytest

from tests.real.agent_mix import send, user
from tests.real.traffic import TOPICS
from tests.support.process import serve

ASKS = (
    "Explain {} to a child.", "Write a story about {}.", "List five facts about {}.",
    "Write a poem about {}.",
    "Give the history of {}.", "Write a Python function about {}.", "Why do people like {}?",
    "Write a letter to a friend about {}.", "Describe {} in French.", "Write JSON that describes {}.",
    "Compare {} with trees.", "What is hard about {}?", "Write an advert for {}.", "Tell a joke about {}.",
)  # fmt: skip
AT_ONCE = 8


def until(decided, folder, candidate, reference, api):
    """Send distinct requests until `decided(verdict)`, or until there are no more."""
    asks = (ask.format(topic) for topic, ask in product(TOPICS, ASKS))
    bodies = ({"input": ask} if api == "responses" else {"messages": [user(ask)]} for ask in asks)
    flags = "--reference-timeout", "600", "--preflight", "off", "--reference-concurrency", str(AT_ONCE)
    with serve(folder, candidate, reference, *flags) as proxy, ThreadPoolExecutor(AT_ONCE) as pool:
        sent = 0
        while batch := list(islice(bodies, AT_ONCE)):
            sent += len(list(pool.map(lambda body: send(proxy.url, api, body, 32), batch)))
            proxy.records(sent, seconds=900)
            if decided(verdict := proxy.verdict()):
                break
    print(
        "\n", verdict["audits"], verdict["unaudited"], verdict["surprise"], verdict["reasons"][0]["message"]
    )
    return verdict


def settled(verdict, api):
    return verdict["verdict"] == "fail" or verdict["surprise"][api]["within"]


@pytest.mark.llamacpp
@pytest.mark.parametrize("api", ["messages", "responses"])
def test_a_4_bit_build_fails(tmp_path, llamacpp_q4, llamacpp_f32, api):
    verdict = until(lambda now: now["verdict"] != "undecided", tmp_path, llamacpp_q4, llamacpp_f32, api)
    assert (verdict["verdict"], verdict["reasons"][0]["check"]) == ("fail", "surprise")


@pytest.mark.llamacpp
@pytest.mark.parametrize("api", ["messages", "responses"])
def test_an_honest_build_is_shown_to_be_within_bounds(tmp_path, llamacpp_f32_twin, llamacpp_f32, api):
    verdict = until(lambda now: settled(now, api), tmp_path, llamacpp_f32_twin, llamacpp_f32, api)
    assert (verdict["surprise"][api]["within"], verdict["audits"]["violation"]) == (True, 0)


@pytest.mark.vllm
def test_honest_vllm_in_bfloat16_is_not_blamed(tmp_path, vllm_bf16, vllm_f32):
    """At its default temperature of 1, showing it to be within bounds can take more tokens than are sent."""
    verdict = until(lambda now: settled(now, "messages"), tmp_path, vllm_bf16, vllm_f32, "messages")
    assert (verdict["verdict"] == "fail", verdict["audits"]["violation"]) == (False, 0)
