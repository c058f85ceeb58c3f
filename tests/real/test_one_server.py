"""Real engines, one at a time: as their own reference, against a baseline, and in a drill."""

import json
import subprocess
import sys

import pytest

from tests.real.llamacpp_server import llamacpp

SECONDS = "300"


def driftgate(folder, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "driftgate", *arguments], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode in (0, 1, 3), done.stderr[-2000:]
    return done.stdout


def drill(folder, server, *flags):
    pair = "--candidate", server, "--reference", "self"
    verdict = json.loads(driftgate(folder, "drill", *pair, "--seconds", SECONDS, "--json", *flags))
    print("\n", verdict["verdict"], verdict["audits"], verdict["baseline"], verdict["drill"]["stopped"])
    print(*(each["message"][:300] for each in verdict["reasons"]), sep="\n")
    print(*(row for row in verdict["drill"]["kinds"] if row["found"]), sep="\n")
    return verdict


@pytest.mark.parametrize(
    "server",
    [
        pytest.param("vllm_bf16", marks=pytest.mark.vllm),
        pytest.param("llamacpp_f32", marks=pytest.mark.llamacpp),
    ],
)
def test_an_honest_build_is_not_blamed_by_itself(tmp_path, request, server):
    verdict = drill(tmp_path, request.getfixturevalue(server))
    assert (verdict["audits"]["violation"], verdict["audits"]["clean"] > 50) == (0, True)


@pytest.mark.llamacpp
def test_a_4_bit_build_fails_against_a_recording_and_the_recorded_build_does_not(tmp_path):
    with llamacpp("F32") as server:
        driftgate(
            tmp_path, "record", "--drill", "--server", server, "--limit", "24", "--output", "good.jsonl"
        )
        verdict = drill(tmp_path, server, "--baseline", "good.jsonl", "--seconds", "60")
        assert (verdict["audits"]["violation"], verdict["baseline"]["clean"] > 3) == (0, True)
    with llamacpp("Q4_K_M") as server:
        verdict = drill(tmp_path, server, "--baseline", "good.jsonl")
    assert (verdict["verdict"], verdict["reasons"][0]["slice"]) == ("fail", "baseline")


@pytest.mark.vllm
def test_the_drill_finds_the_faults_of_the_hermes_stream_parser(tmp_path, vllm_hermes):
    verdict = drill(tmp_path, vllm_hermes)
    faulty = [row["kind"] for row in verdict["drill"]["kinds"] if row["violation"]]
    assert (verdict["verdict"], verdict["reasons"][0]["check"]) == ("fail", "structure")
    assert "call with its name last" in faulty
