"""Capture, record and compare on real engines. The llama.cpp test runs one server at a time."""

import json
import subprocess

import pytest

from tests.real.llamacpp_server import llamacpp
from tests.real.traffic import chat, completion, send
from tests.support.offline import read_lines, write_log
from tests.support.process import DRIFTGATE, serve

REQUESTS = [
    request | {"max_tokens": 14}
    for request in (
        chat("What is the capital of France?", stream=True),
        chat("Explain tides.", temperature=0.8),
        chat("Write a line about owls."),
        chat("Count from one to ten.", stop=["five"]),
        chat("Is the sun a star?"),
        chat("Repeat exactly: 🦊🦊 你好 🦊🦊 你好"),
        completion(["The history of the bicycle begins", "Two plus two equals"]),
    )
]


@pytest.fixture
def run(tmp_path):
    def run(*arguments):
        done = subprocess.run([*DRIFTGATE, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode != 2, done.stderr
        return done

    return run


@pytest.fixture
def compare(run):
    def compare(*arguments):
        verdict = json.loads(run("compare", *arguments, "--json").stdout)
        largest = {name: float(f"{entry['value']:.2g}") for name, entry in verdict["largest"].items()}
        print(
            f"\n {verdict['job']}, {arguments[:2]}: {verdict['verdict']} {verdict['audits']} {largest}",
            end="",
        )
        return verdict["verdict"]

    return compare


@pytest.mark.llamacpp
def test_captured_traffic_replays_and_each_job_tells_q4_from_f32(tmp_path, run, compare):
    def record(url, name):
        assert run("record", "capture.jsonl", "--server", url, "--output", name).returncode == 0

    with llamacpp("F32") as url:
        with serve(tmp_path, url, url, "--sample-rate", "0", "--capture", "capture.jsonl") as proxy:
            for request in REQUESTS:
                send(proxy.url, request)
        replayed = json.loads(
            run("replay", "capture.jsonl", "--candidate", url, "--reference", url, "--json").stdout
        )
        assert replayed["audits"]["clean"] == len(REQUESTS)
        record(url, "control")
    assert len(read_lines(tmp_path / "control")[1]["rows"][0]["top"]) == 100
    with llamacpp("Q4_K_M") as url:
        record(url, "q4")
        assert compare("control", "--candidate", url) == "fail"
    with llamacpp("F32") as url:
        record(url, "again")
        assert compare("control", "--candidate", url) == "pass"
        # The model is so small that at every divergence its top 20 hold less than the published 0.99 of
        # the mass.
        assert compare("control", "q4", "--reference", url, "--max-kl", "0.01") != "pass"
        (tmp_path / "any-mass.toml").write_text(
            "extends = 'first-divergence'\ndivergence.min_common_mass = 0"
        )
        for policy in ((), ("--max-kl", "0.01", "--policy", "any-mass.toml")):
            assert compare("control", "again", "--reference", url, *policy) == "pass"
            assert compare("control", "q4", "--reference", url, *policy) == "fail"
    assert (compare("control", "again"), compare("control", "q4")) == ("pass", "fail")


@pytest.mark.vllm
def test_a_vllm_recording_judges_both_engines(tmp_path, run, compare, vllm_f32, vllm_bf16, llamacpp_f32):
    write_log(tmp_path / "log.jsonl", REQUESTS)
    for url, name in ((vllm_f32, "first"), (vllm_f32, "second"), (vllm_bf16, "bf16")):
        assert run("record", "log.jsonl", "--server", url, "--output", name).returncode == 0
    assert (compare("first", "second"), compare("first", "bf16")) == ("pass", "fail")
    assert compare("first", "bf16", "--reference", vllm_f32) == "pass"
    assert [compare("first", "--candidate", url) for url in (vllm_bf16, llamacpp_f32)] == ["pass", "pass"]
