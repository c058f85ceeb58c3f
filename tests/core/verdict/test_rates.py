"""The quick version of bench/verdict_rates.py, and the arithmetic that the guarantee rests on."""

import math
from dataclasses import replace
from statistics import median

import pytest

from bench import verdict_rates as simulation
from driftgate.core.verdict.bets import OverBudget, under_budget
from driftgate.core.verdict.passing import lapse_rule

pytestmark = pytest.mark.slow


def test_a_candidate_at_the_budget_does_not_fail_and_one_over_it_does_not_pass():
    assert simulation.share_ever("fail", 0.02, runs=40, audits=2000) == 0
    assert simulation.share_ever("pass", 0.03, runs=40, audits=2000) == 0


@pytest.mark.parametrize("proxies", [1, 50])
def test_both_error_rates_hold_when_audits_end_late_and_out_of_order(proxies):
    assert simulation.share_ever_when_late("pass", 0.1, runs=10, audits=1000, proxies=proxies) == 0
    assert simulation.share_ever_when_late("fail", 0.02, runs=20, audits=600, proxies=proxies) == 0


@pytest.mark.parametrize(
    ("verdict", "rate", "slow"), [("pass", 0.1, "slow_if_wrong"), ("fail", 0.02, "slow_unless_wrong")]
)
def test_out_of_order_audits_would_mislead_a_verdict_that_ignored_open_audits(verdict, rate, slow):
    def misled(seed):
        records = simulation.late(seed, simulation.traffic(seed, lambda _: rate), getattr(simulation, slow))
        return simulation.audits_to(
            verdict, (replace(each, oldest_open=None, outran=0) for each in records), 600
        )

    assert sum(misled(seed) is not None for seed in range(20)) >= 5


def test_slow_replies_delay_a_verdict_but_do_not_prevent_it():
    def audits_to(verdict, rate):
        return simulation.audits_to(
            verdict, simulation.late(0, simulation.traffic(0, lambda _: rate), lambda _: 0.1), 2000
        )

    assert 259 < audits_to("pass", 0) < 800
    assert audits_to("fail", 1) < 12


def test_a_pass_lapses_soon_after_the_rate_goes_over_budget_and_lasts_at_a_quarter_of_it():
    history = simulation.after_clean(20_000)
    assert max(simulation.audits_to_lapse(0.025, runs=10, history=history)) <= 1000
    assert sum(all(simulation.proof_holds(0.005, seed, history, 3000)) for seed in range(10)) >= 9


@pytest.mark.parametrize(("budget", "recent"), [(0.02, 1000), (0.001, 1000), (0.5, 1), (0.02, 5000)])
def test_the_lapse_count_is_the_largest_that_the_budget_rate_reaches_in_95_percent_of_windows(budget, recent):
    count, window = lapse_rule(budget, recent)

    def chance_of_at_least(count):
        return 1 - sum(math.comb(window, k) * budget**k * (1 - budget) ** (window - k) for k in range(count))

    assert chance_of_at_least(count) >= 0.95 > chance_of_at_least(count + 1)
    assert window == max(recent, 20 / budget)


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
