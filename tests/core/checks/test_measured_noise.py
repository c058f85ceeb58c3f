"""The checks on replies from real engines: the tables in docs/reference/policies.md."""

from dataclasses import replace

import numpy as np
import pytest

from driftgate.core.checks import REFERENCE_CHECKS
from driftgate.core.evidence import Decoding
from driftgate.core.policy import load_policy, run_checks
from tests.support.evidence import measured

# same top-1, mean and largest |Δ|, mean KL and its range over replies, worst greedy gap, exact greedy replies
TABLE = {
    "vllm-f32": ("100", "0.0000", "0.000", "0", "0", "0", "0", 30),
    "llamacpp-f32": ("99.9", "0.0008", "0.015", "1.5e-6", "8e-7", "3e-6", "0.003", 29),
    "vllm-bf16": ("98.3", "0.022", "0.22", "8.4e-4", "2e-4", "1.4e-3", "0.19", 16),
    "llamacpp-q8_0": ("96.8", "0.041", "0.36", "2.9e-3", "4e-4", "4.4e-3", "0.27", 7),
    "llamacpp-kv-q4_0": ("89.8", "0.14", "2.6", "3.5e-2", "8.6e-3", "7.4e-2", "2.2", 0),
    "llamacpp-q4_k_m": ("88.3", "0.18", "1.9", "4.5e-2", "1.6e-2", "7.5e-2", "2.2", 1),
}


def as_printed(figure):
    """Equal to anything that rounds to `figure`."""
    digits, _, exponent = figure.partition("e")
    step = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
    return pytest.approx(float(figure), abs=step / 2 if float(figure) else 1e-12)


def same_top1(reply):
    """The share of positions at which the candidate's best token is the reference's, drawn or not."""
    best = [
        scores.ids[np.lexsort((-scores.logprobs, scores.rows))][np.searchsorted(scores.rows, reply.positions)]
        for scores in (reply.candidate, reply.reference)
    ]
    return np.mean(best[0] == best[1])


@pytest.mark.parametrize("name", TABLE)
def test_the_measures_reproduce_the_table(name):
    policy = load_policy("exact").model_copy(update={"kl": load_policy("default").kl})
    results = [run_checks(REFERENCE_CHECKS, reply, policy) for reply in measured(name)]

    def column(check, measure):
        return [result[check].measures[measure] for result in results if not result[check].left_out]

    *figures, exact = TABLE[name]
    assert [
        100 * np.mean([same_top1(reply) for reply in measured(name)]),
        np.mean(column("drift", "mean")),
        max(column("drift", "max")),
        np.mean(column("kl", "mean")),
        min(column("kl", "mean")),
        max(column("kl", "mean")),
        max(column("agreement", "max_gap")),
    ] == [as_printed(figure) for figure in figures]
    assert column("agreement", "prefix_agreement").count(1.0) == exact


def violations(name, policy, replies=None):
    rules = load_policy(policy)
    results = (run_checks(REFERENCE_CHECKS, reply, rules) for reply in replies or measured(name, top_k=5))
    return sum(any(result.findings for result in each.values()) for each in results)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vllm-f32", {"default": 0, "exact": 0, "tokens-only": 0, "near-tie": 0}),
        ("llamacpp-f32", {"default": 0, "exact": 1, "tokens-only": 1, "near-tie": 0}),
        ("vllm-bf16", {"default": 0, "exact": 60, "tokens-only": 14, "near-tie": 0}),
        ("llamacpp-q8_0", {"default": 0, "exact": 60, "tokens-only": 23, "near-tie": 0}),
        ("llamacpp-kv-q4_0", {"default": 60, "exact": 60, "tokens-only": 30, "near-tie": 22}),
        ("llamacpp-q4_k_m", {"default": 60, "exact": 60, "tokens-only": 29, "near-tie": 25}),
    ],
)
def test_what_each_shipped_policy_flags(name, expected):
    assert {policy: violations(name, policy) for policy in expected} == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("granite-vllm-bf16", (2, 0)), ("granite-llamacpp-q4_k_m", (16, 14)), ("llamacpp-q8_0", (0, 0))],
)
def test_moe_bears_a_mixture_of_experts_and_catches_its_4_bit_build(name, expected):
    assert (violations(name, "default"), violations(name, "moe")) == expected


def test_honest_bfloat16_passes_when_compared_as_under_a_grammar():
    masked = [replace(reply, decoding=Decoding(masked=True)) for reply in measured("vllm-bf16", top_k=5)]
    assert violations(None, "default", masked) == 0
