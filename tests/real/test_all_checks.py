"""Every check on real engines: a wide mix convicts no honest build, and real faults are named."""

import random
from collections import Counter

import pytest

from driftgate.core.policy import load_policy
from driftgate.core.verdict import Tally
from tests.real.llamacpp_server import llamacpp
from tests.real.traffic import CITY, TOPICS, WEATHER, chat, completion, through_proxy

KINDS = (
    {},
    {"temperature": 0.8},
    {"temperature": 1.2},
    {"temperature": 0.9, "top_p": 0.6},
    {"temperature": 1, "extra_body": {"top_k": 3}},
    {"temperature": 0.7, "frequency_penalty": 1, "presence_penalty": 0.5},
    {"logit_bias": {"260": -100, "284": 6}},
    {"stop": [" of"]},
    {"temperature": 0.8, "stop": ["e ", "."]},
    {"temperature": 0.8, "n": 2, "max_tokens": 4},
    {"tools": [{"type": "function", "function": WEATHER}], "tool_choice": "none"},
    {
        "response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}},
        "max_tokens": 14,
    },
    {"messages": [{"role": "user", "content": "Repeat exactly: 🦊🦊 你好 🦊🦊 你好"}], "temperature": 0.5},
    {"max_tokens": 1},
    None,
)


def mix(count):
    rng = random.Random(5)
    for number in range(count):
        fields = {"max_tokens": 8, "seed": number, "stream": rng.random() < 0.5}
        topic, kind = rng.choice(TOPICS), KINDS[number % len(KINDS)]
        if kind is None:
            yield completion(f"Some facts on {topic}:", **fields)
        else:
            yield chat(
                rng.choice(["What are {}?", "Name a city with {}.", "One word on {}?"]).format(topic),
                **fields | kind,
            )


def honest(folder, candidate, reference):
    replies, records = through_proxy(folder, candidate, reference, requests=list(mix(150)))
    print(
        " applied:",
        dict(Counter(name for each in records for choice in each.choices[:1] for name in choice.measures)),
    )
    tally = Tally(load_policy("default"))
    for record in records:
        tally.add(record)
    assert (tally.fail.failed, tally.sampler.replies >= 20) == (False, True)
    assert not any(isinstance(reply, Exception) for reply in replies)
    assert [finding.message for record in records for finding in record.findings] == []
    assert all(
        record.outcome == "clean" or (record.outcome == "skipped" and record.detail) for record in records
    )
    return sum(record.outcome == "clean" for record in records) / len(records)


@pytest.mark.vllm
def test_the_mix_convicts_nobody_on_vllm(tmp_path, vllm_bf16, vllm_f32):
    assert honest(tmp_path, vllm_bf16, vllm_f32) >= 0.9


@pytest.mark.llamacpp
def test_the_mix_convicts_nobody_on_llamacpp(tmp_path, llamacpp_f32_twin, llamacpp_f32):
    assert honest(tmp_path, llamacpp_f32_twin, llamacpp_f32) >= 0.8


@pytest.mark.llamacpp
@pytest.mark.parametrize(
    ("flags", "check"), [(("--chat-template", "chatml"), "prompt"), (("-ctk", "q4_0"), "kl")]
)
def test_a_real_fault_is_named(tmp_path, llamacpp_f32, flags, check):
    requests = [chat(f"Explain {topic}.", max_tokens=32) for topic in TOPICS[:4]]
    with llamacpp("F32", *flags) as candidate:
        _, records = through_proxy(tmp_path, candidate, llamacpp_f32, requests=requests)
    assert [record.findings[0].check for record in records] == [check] * 4
