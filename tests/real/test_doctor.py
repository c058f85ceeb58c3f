"""What doctor says of real servers, held against what is known of them."""

import json
import subprocess

import pytest

from tests.support.process import DRIFTGATE


def doctor(candidate, reference):
    command = [*DRIFTGATE, "doctor", "--candidate", candidate, "--reference", reference, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    return {(each["trial"], each["server"]): each for each in report["results"]}, report["advice"]


def statuses(results, server, *trials):
    return [results[trial, server]["status"] for trial in trials]


@pytest.mark.vllm
def test_vllm_scores_honours_salts_and_disturbs_its_neighbour(llamacpp_f32, vllm_f32):
    results, advice = doctor(llamacpp_f32, vllm_f32)
    assert statuses(results, "pair", "tokenizer", "template", "closeness") == ["ok"] * 3
    sound = ("token_ids", "logprobs", "scoring", "alignment", "self_agreement", "chosen_ids", "salt")
    assert statuses(results, "reference", *sound) == ["ok"] * len(sound)
    assert results["top_k", "reference"]["measured"]["largest"] == 20
    assert results["neighbour", "reference"]["measured"]["wiped"] > 0
    assert (advice["method"], advice["left_out"]) == ("scoring", {})


@pytest.mark.llamacpp
def test_llamacpp_ignores_vllms_fields_and_is_fit_all_the_same(llamacpp_q4, llamacpp_f32):
    results, advice = doctor(llamacpp_q4, llamacpp_f32)
    assert statuses(results, "reference", "salt", "scoring", "chosen_ids") == ["absent"] * 3
    assert results["salt", "reference"]["measured"]["fresh_salt"] > 0
    assert statuses(results, "reference", "cold_cache", "self_agreement", "logprobs", "top_k") == ["ok"] * 4
    assert results["closeness", "pair"]["measured"]["mean"] > 0.01  # 4-bit weights
    assert advice["method"] == "probes"
