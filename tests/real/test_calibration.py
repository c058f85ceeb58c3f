"""Calibrated on honest vLLM bfloat16, and judged on other prompts. The prompts are model-written."""

import json
import subprocess
from collections import Counter
from itertools import product

import pytest

from driftgate.core.policy import load_policy
from driftgate.core.verdict import Tally
from driftgate.runs.ledger import Ledger
from tests.real.traffic import TOPICS, chat, completion, through_proxy
from tests.support.process import DRIFTGATE

pytestmark = pytest.mark.vllm

FORMS = (
    "Tell me about {}.",
    "Write a story with {} in it.",
    "Give three facts on {}.",
    "Why should I study {}?",
)
OTHER_TOPICS = (
    "cheese", "glaciers", "radio", "ants", "castles", "soap", "jazz", "rockets", "cotton",
    "mirrors", "camels", "islands", "coins", "pianos", "spiders", "canals", "candles",
    "wheat", "dreams", "steel", "frogs", "libraries", "clouds", "tunnels", "olives",
)  # fmt: skip


def log_of(topics, count):
    pairs = list(product(topics, FORMS))[:count]
    bodies = (
        chat(form.format(topic), temperature=0.8 * (n % 3 > 0), seed=n)
        for n, (topic, form) in enumerate(pairs)
    )
    return "".join(json.dumps(body) + "\n" for body in bodies)


def test_q8_fails_within_ten_audits_and_bfloat16_does_not_in_a_hundred(
    tmp_path, vllm_bf16, vllm_f32, llamacpp_q8
):
    def run(*arguments, log):
        patient = "--reference", vllm_f32, "--reference-timeout", "600", "--concurrency", "8"
        command = [*DRIFTGATE, *arguments, "-", *patient]
        return subprocess.run(command, cwd=tmp_path, input=log, capture_output=True, text=True)

    def judge(candidate, count):
        done = run(
            "replay",
            "--candidate",
            candidate,
            "--policy",
            "fit.toml",
            "--json",
            log=log_of(OTHER_TOPICS, count),
        )
        return json.loads(done.stdout)

    assert (
        run("calibrate", "--control", vllm_bf16, "--output", "fit.toml", log=log_of(TOPICS, 60)).returncode
        == 0
    )
    print("\n" + (tmp_path / "fit.toml").read_text())
    coarse, honest = judge(llamacpp_q8, 10), judge(vllm_bf16, 100)
    tally = Tally(load_policy(tmp_path / "fit.toml"))
    for record in Ledger(str(tmp_path / "driftgate.db")).records(coarse["run"]["id"]):
        if not tally.fail.failed:
            tally.add(record)
    print(
        f"Q8_0: {coarse['verdict']} after {tally.evidence} audits, {coarse['audits']}\nbfloat16: "
        f"{honest['audits']}"
    )
    assert coarse["verdict"] == "fail"
    assert honest["verdict"] == "undecided"
    assert honest["evidence"]["replies"] == 100


def unfair_requests():
    """What a client can do to push a model where its rounding noise is worst."""
    for n in range(2):
        about = f"Tell me about {TOPICS[n]}."
        yield chat(about, logit_bias={str(30_000 + n): 100})
        yield chat(
            about, logit_bias=dict.fromkeys(map(str, range(40_000, 40_200)), 100), temperature=1, seed=n
        )
        yield chat(about, logit_bias=dict.fromkeys(map(str, range(100, 250)), 30), temperature=1, seed=n)
        yield chat(about, temperature=2, seed=n)
        yield chat(about, extra_body={"temperature": 50}, seed=n)
        yield chat(about, extra_body={"repetition_penalty": 20}, frequency_penalty=2)
        yield chat(about, frequency_penalty=-2, presence_penalty=-2)
        yield chat("Say hi." + "!" * n, extra_body={"ignore_eos": True})
        yield chat(about, extra_body={"structured_outputs": {"regex": "[qzxj0-9]{60}"}})
        yield completion([260 + n] * 60)
        yield completion([1 + n] * 30)
        yield completion([(7919 * (at + 31 * n)) ** 2 % 49_152 for at in range(40)])


def test_unfair_requests_do_not_convict_honest_bfloat16(tmp_path, vllm_bf16, vllm_f32):
    _, records = through_proxy(tmp_path, vllm_bf16, vllm_f32, requests=list(unfair_requests()))
    assert Counter(finding.message for record in records for finding in record.findings) == {}
    assert sum(record.outcome == "clean" for record in records) >= len(records) / 2
