"""The plain dialect and the Responses API, on real servers."""

from collections import Counter

import openai
import pytest

from tests.real.traffic import TOPICS, plain_requests, through_proxy
from tests.support.conformance import comparable
from tests.support.process import serve

PLAIN = ("--candidate-engine", "openai", "--reference-engine", "openai")


@pytest.mark.llamacpp
def test_the_plain_dialect_tells_q4_from_f32(tmp_path, llamacpp_f32, llamacpp_f32_twin, llamacpp_q4):
    outcomes = {}
    for name, candidate in (("F32", llamacpp_f32_twin), ("Q4_K_M", llamacpp_q4)):
        (folder := tmp_path / name).mkdir()
        _, records = through_proxy(folder, candidate, llamacpp_f32, *PLAIN, requests=plain_requests())
        outcomes[name] = Counter(record.outcome for record in records)
        assert {choice.method for record in records for choice in record.choices} == {"regeneration"}
    assert outcomes["F32"]["violation"] == 0
    assert outcomes["F32"]["clean"] >= 14  # the greedy half
    assert outcomes["Q4_K_M"]["violation"] >= 14


@pytest.mark.vllm
@pytest.mark.parametrize("stream", [False, True])
def test_responses_through_vllm_are_audited_and_unchanged(tmp_path, vllm_f32, llamacpp_q4, stream):
    def ask(url, at):
        with openai.OpenAI(base_url=url + "/v1", api_key="unused", max_retries=0, timeout=900) as client:
            asked = {
                "input": f"Explain {TOPICS[at]}.",
                "max_output_tokens": 24,
                "temperature": 0.7 * (at % 2),
            }
            create = client.responses.with_streaming_response.create
            with create(model="smol", stream=stream, extra_body={"seed": at}, **asked) as reply:
                return comparable(reply.read())

    for reference, outcome in ((vllm_f32, "clean"), (llamacpp_q4, "violation")):
        (folder := tmp_path / outcome).mkdir()
        with serve(folder, vllm_f32, reference) as proxy:
            for at in range(4):
                assert ask(proxy.url, at) == ask(vllm_f32, at)
            records = proxy.records(4, seconds=600)
        # A 4-bit reference is noisy enough to contradict itself now and then.
        outcomes = [
            each.outcome for each in records if each.outcome != "reference_fault" or outcome == "clean"
        ]
        assert set(outcomes) == {outcome}
        assert all("kl" in each.choices[0].measures for each in records)
