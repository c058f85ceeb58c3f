"""Real Ollama against llama.cpp, on its own routes and on those of OpenAI and Anthropic."""

import json
import subprocess
import sys
import urllib.request

import pytest

from tests.real.ollama_server import OWN_TEMPLATE, ollama
from tests.support.process import serve

pytestmark = pytest.mark.llamacpp

LENGTH = 32


def user(text):
    return [{"role": "user", "content": text}]


def own(path, fields, **options):
    return path, fields | {"options": {"num_predict": LENGTH} | options}


GREEDY = [
    own("/api/chat", {"messages": user("Describe a harbour in detail.")}, temperature=0),
    own("/api/generate", {"prompt": "Explain tides.", "system": "Be clear.", "stream": False}, temperature=0),
    own("/api/generate", {"prompt": "The history of bread begins", "raw": True}, temperature=0, num_ctx=2048),
    (
        "/v1/chat/completions",
        {"messages": user("Describe a forest."), "temperature": 0, "max_tokens": LENGTH},
    ),
]
OTHERS = [
    own("/api/chat", {"messages": user("Write a story about a fox.")}),
    own("/api/chat", {"messages": user("Why is the sea salty?"), "stream": False}, top_p=1, seed=3),
    own("/api/chat", {"messages": user("Name a city, as JSON."), "format": "json"}, temperature=0),
    own("/api/generate", {"prompt": "a b c d e f", "raw": True}, temperature=0, stop=[" i j"]),
    own("/api/generate", {"prompt": "🙂你好🙂你好🙂你好", "raw": True}, temperature=0),
    ("/v1/chat/completions", {"messages": user("Describe a market."), "stream": True, "max_tokens": LENGTH}),
]
FROM_TEXT = [
    ("/v1/completions", {"prompt": "Describe a river.", "temperature": 0, "max_tokens": LENGTH}),
    ("/v1/messages", {"messages": user("Explain rain."), "temperature": 0, "max_tokens": LENGTH}),
    ("/v1/messages", {"messages": user("Explain snow."), "top_p": 1, "stream": True, "max_tokens": LENGTH}),
    ("/v1/responses", {"input": "Explain wind.", "top_p": 1, "max_output_tokens": LENGTH}),
]


def post(url, path, body):
    """The reply's lines."""
    sent = json.dumps({"model": "smol"} | body).encode()
    request = urllib.request.Request(url + path, sent, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=300) as reply:
        return reply.read().splitlines()


def audit(folder, candidate, reference, requests):
    records = []
    with serve(folder, candidate, reference, "--reference-timeout", "300", "--preflight", "off") as proxy:
        for done, (path, body) in enumerate(requests, 1):
            post(proxy.url, path, body)
            records.append(record := proxy.records(done, seconds=300)[-1])
            print(
                path,
                record.outcome,
                record.detail,
                checks(record),
                [each.message for each in record.findings],
            )
    return records


def checks(record):
    return sorted({name for choice in record.choices for name in choice.measures})


def test_an_honest_build_is_clean_under_its_default_penalty(tmp_path, ollama_f32, llamacpp_f32):
    records = audit(tmp_path, ollama_f32, llamacpp_f32, GREEDY + OTHERS)
    assert {record.outcome for record in records} == {"clean"}
    assert all("agreement" in checks(record) for record in records[: len(GREEDY)])


def test_without_that_penalty_the_routes_with_no_logprobs_are_audited_too(tmp_path, llamacpp_f32):
    with ollama("F32", OWN_TEMPLATE, "PARAMETER repeat_penalty 1") as candidate:
        records = audit(tmp_path, candidate, llamacpp_f32, [*FROM_TEXT, OTHERS[-1]])
    assert {record.outcome for record in records} == {"clean"}
    assert "sampling" in checks(records[-1])


def test_each_route_has_the_defaults_that_driftgate_takes_it_to_have():
    """With one seed, equal settings give equal text."""

    def text(path, body):
        reply = json.loads(post(url, path, body)[0])
        message = reply.get("message") or (reply.get("choices") or [{}])[0].get("message")
        return message["content"] if message else (reply.get("output") or [reply])[0]["content"][0]["text"]

    asked = {"messages": user("Write a story about a fox."), "stream": False}
    stated = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0, "repeat_penalty": 1.1}
    with ollama("F32", OWN_TEMPLATE, "PARAMETER seed 5") as url:
        usual = text(*own("/api/chat", asked, **stated))
        openai = text(*own("/api/chat", asked, **stated | {"temperature": 1, "top_p": 1}))
        warm = text(*own("/api/chat", asked, **stated | {"temperature": 1}))
        assert len({usual, openai, warm}) == 3
        assert text(*own("/api/chat", asked)) == text("/v1/messages", asked | {"max_tokens": LENGTH}) == usual
        assert text("/v1/chat/completions", asked | {"max_tokens": LENGTH, "top_k": 1}) == openai
        assert text("/v1/responses", {"input": asked["messages"], "max_output_tokens": LENGTH}) == warm


def test_a_client_gets_the_same_lines_sampled_or_not(tmp_path, ollama_f32, llamacpp_f32):
    def lines(url, path, body):
        parsed = map(json.loads, post(url, path, body))
        return [{k: v for k, v in each.items() if not k.endswith(("_at", "_duration"))} for each in parsed]

    with serve(tmp_path, ollama_f32, llamacpp_f32, "--preflight", "off") as proxy:
        for request in GREEDY[:2]:
            assert lines(proxy.url, *request) == lines(ollama_f32, *request)


def test_a_4_bit_build_is_caught_on_each_route(tmp_path, llamacpp_f32):
    with ollama("Q4_K_M", OWN_TEMPLATE) as candidate:
        assert {record.outcome for record in audit(tmp_path, candidate, llamacpp_f32, GREEDY)} == {
            "violation"
        }


def test_the_template_that_ollama_picks_by_itself_is_a_prompt_finding(tmp_path, llamacpp_f32):
    with ollama("F32") as candidate:
        records = audit(tmp_path, candidate, llamacpp_f32, [GREEDY[0], GREEDY[-1]])
        pair = "--candidate", candidate, "--reference", llamacpp_f32
        doctor = subprocess.run(
            [sys.executable, "-m", "driftgate", "doctor", *pair], capture_output=True, text=True
        )
    print(doctor.stdout)
    assert [[each.check for each in record.findings] for record in records] == [["prompt"]] * 2
    assert "template: Start the candidate with a Modelfile" in doctor.stdout
