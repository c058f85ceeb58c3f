"""The `surprise` check, against samplers written out in plain Python."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from driftgate.core.checks import surprise
from driftgate.core.checks.draws import possible_draws
from driftgate.core.evidence import Decoding, Evidence, Sampler, Served
from driftgate.core.policy import load_policy

LIMITS = load_policy("default").surprise
SAMPLERS = [
    Sampler(1),
    Sampler(1.4, top_p=0.9),
    Sampler(0.7, top_k=20, top_p=0.8),
    Sampler(0.3, min_p=0.1),
    Sampler(0.8, 40, 0.95, 0.05, temperature_last=True),
]


def distribution(rng):
    logits = [rng.gauss(0, 3) for _ in range(300)]
    total = math.log(sum(map(math.exp, logits)))
    return sorted((each - total for each in logits), reverse=True)


def chances(logprobs, sampler):
    """Top-k, then top-p on what is left, and min-p, as vLLM and llama.cpp have them."""
    cutting = 1 if sampler.temperature_last else sampler.temperature
    weights = [math.exp((each - logprobs[0]) / cutting) for each in logprobs[: sampler.top_k or None]]
    kept = [
        at
        for at, weight in enumerate(weights)
        if weight >= sampler.min_p
        and (sampler.top_p == 1 or sum(weights[:at]) < sampler.top_p * sum(weights))
    ]
    final = {at: math.exp(logprobs[at] / sampler.temperature) for at in kept}
    return {at: weight / sum(final.values()) for at, weight in final.items()}


def result(tokens, logprobs, sampler, names=None, **fields):
    row = dict(enumerate(logprobs[:20]))
    served = Served(
        0, [1], tokens, [{}] * len(tokens), names=names or {}, sampler=replace(sampler, listed=20), **fields
    )
    rows = {at: row | {token: logprobs[token]} for at, token in enumerate(tokens)}
    return surprise.check(Evidence.of(served, rows, Decoding()), LIMITS)


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_an_exact_sampler_has_no_excess_and_never_draws_what_is_called_forbidden(sampler):
    rng = random.Random(0)
    for _ in range(8):
        logprobs = distribution(rng)
        drawn = chances(logprobs, sampler)
        allowed, left_open, tail = possible_draws(np.array(logprobs[:20]), sampler)
        assert set(np.flatnonzero(allowed)) <= drawn.keys()
        assert {at for at in drawn if at < 20} <= set(np.flatnonzero(allowed | left_open))
        assert sum(chance for at, chance in drawn.items() if at >= 20) <= tail + 1e-9
        listed = {at: chance for at, chance in drawn.items() if at < 20}
        excesses = (result([at], logprobs, sampler).measures.get("excess", 0) * p for at, p in listed.items())
        assert sum(excesses) == pytest.approx(0, abs=1e-9)


def test_tokens_that_begin_alike_are_one_outcome_and_so_are_end_tokens():
    logprobs = [math.log(each) for each in (0.9, 0.05, 0.03, 0.01, 0.001, *[1e-4] * 16)]
    names = {0: b"\n", 1: b"<|im_end|>", 2: b" the", 4: b"\n\n", 20: b"<|im_start|>"}
    excess = [result([token], logprobs, Sampler(1), names).measures["excess"] for token in (0, 4, 1, 20)]
    assert excess[0] == excess[1] < 0 < excess[2] == excess[3]


def test_an_unlisted_token_is_not_held_against_a_text_that_listed_ones_could_have_spelled():
    logprobs, sampler = distribution(random.Random(1)), Sampler(1, top_k=3)
    assert result([99], logprobs, sampler, {0: b" in", 99: b" inform"}).left_out
    assert result([99], logprobs, sampler, {0: b" in", 99: b" out"}).measures["excess"] > 3


@pytest.mark.parametrize("sampler", SAMPLERS[::2], ids=str)
def test_random_tokens_are_a_finding_and_honest_ones_are_not(sampler):
    rng = random.Random(2)
    drawn = chances(logprobs := distribution(rng), sampler)
    assert not result(rng.choices(list(drawn), list(drawn.values()), k=40), logprobs, sampler).findings
    assert result(rng.choices(range(100, 300), k=40), logprobs, sampler).findings


def test_guessed_tokens_are_measured_apart_and_those_under_a_grammar_not_at_all():
    logprobs = distribution(random.Random(3))
    measures = result([0] * 10, logprobs, Sampler(1), guessed_from=3, steered_from=8).measures
    assert (measures["certain_positions"], measures["positions"]) == (3, 8)
