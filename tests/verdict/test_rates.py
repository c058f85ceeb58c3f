"""The quick version of bench/verdict_rates.py, and the arithmetic that the guarantee rests on."""

import math
from statistics import median

import pytest

from bench import verdict_rates as simulation
from driftgate.verdict.bets import OverBudget, under_budget


def test_a_candidate_at_the_budget_does_not_fail_and_one_over_it_does_not_pass():
    assert simulation.share_ever("fail", 0.02, runs=40, audits=2000) == 0
    assert simulation.share_ever("pass", 0.03, runs=40, audits=2000) == 0


def test_an_always_wrong_candidate_fails_at_once_even_after_a_long_clean_stretch():
    assert max(simulation.audits_to_fail(1, runs=5)) == 3
    assert max(simulation.audits_to_fail(1, runs=5, clean_first=100_000)) <= 12


def test_a_clean_candidate_passes_as_soon_as_a_valid_test_can_and_not_much_later():
    fewest = math.log(0.01) / math.log(0.98)
    assert fewest < simulation.audits_to("pass", simulation.traffic(0, lambda _: 0), 300)


def test_a_rare_gross_fault_fails_though_it_is_within_the_ordinary_budget():
    assert median(simulation.audits_to_fail(0.008, runs=21, findings=simulation.GROSS)) <= 1500


@pytest.mark.parametrize("seed", range(5))
def test_a_fault_confined_to_long_prompts_is_found_and_named(seed):
    assert simulation.long_prompts_to_fail(seed) == (3, "prompt_tokens>=1024")


def test_the_exact_chance_of_ever_passing_at_the_budget_is_within_alpha():
    """Carries the binomial distribution forward, and takes out each path as it passes."""
    alive, passed = {0: 1.0}, 0.0
    for audits in range(1, 1501):
        step = {k: 0.98 * alive.get(k, 0) + 0.02 * alive.get(k - 1, 0) for k in range(min(audits, 40) + 1)}
        alive = {k: chance for k, chance in step.items() if not under_budget(audits, k, 0.02, 0.01)}
        passed += sum(step.values()) - sum(alive.values())
    assert 0.005 < passed <= 0.01


def test_the_exact_chance_of_a_false_alarm_is_within_the_threshold():
    """Every sequence of 12 audits, at a budget and a threshold low enough for alarms to be common."""
    chance = 0.0
    for bits in range(1 << 12):
        test = OverBudget(0.2, threshold=10)
        if any([test.add("kl" if bits >> at & 1 else None) for at in range(12)]):  # noqa: C419
            chance += 0.2 ** bits.bit_count() * 0.8 ** (12 - bits.bit_count())
    assert 0.01 < chance <= 0.1
