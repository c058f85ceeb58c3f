"""Every replica and model is a slice, and a failure is traced to those that it rests on."""

import json
import random

import pytest

from driftgate.core.evidence import BASELINE, SAMPLING_BETS
from driftgate.core.policy import load_policy
from driftgate.core.verdict import Fold, Situation, statement
from driftgate.core.verdict.fail_tests import TESTS, named_share
from driftgate.core.verdict.slices import DESCRIPTIONS
from tests.support.verdicts import DEFAULT, fold, record


def served(tally, rates, audits, gross=False, seed=0, scope="replica"):
    """Requests go to random members, each wrong at its rate, until it is blamed. Returns their counts."""
    rng, counts = random.Random(seed), dict.fromkeys(rates, 0)
    for member in rng.choices(list(rates), k=audits):
        if not tally.culprits[scope].blames(member):
            counts[member] += 1
            outcome = "violation" if rng.random() < rates[member] else "clean"
            tally.add(record(outcome, gross=gross and rates[member] == 1, traits={scope: member}))
    return counts


def fleet(size, rate=0.0, **others):
    return {f"gpu{number}": rate for number in range(size)} | others


def test_any_number_of_named_slices_stay_within_their_shares_of_alpha():
    assert 7.99 < sum(map(named_share, range(100_000))) <= TESTS - len(DESCRIPTIONS) - 3


@pytest.mark.parametrize("scope", ["replica", "model"])
@pytest.mark.parametrize("gross", [False, True])
@pytest.mark.parametrize("history", [0, 3000])
def test_one_bad_member_in_fifty_is_named_within_ten_audits_and_nobody_else(scope, gross, history):
    tally = fold([])
    served(tally, fleet(50, 0.002), history, scope=scope)
    counts = served(tally, fleet(50, 0.002, gpu7=1), 2000, gross, seed=1, scope=scope)
    stated = statement(tally, Situation(0))
    assert (stated["verdict"], counts["gpu7"] <= 10) == ("fail", True)
    assert f"{scope}=gpu7" in [each["slice"] for each in stated["reasons"]]
    assert (tally.culprits[scope].named, tally.culprits[scope].everybody) == ([f"{scope}=gpu7"], False)


@pytest.mark.parametrize("seed", range(3))
def test_the_five_replicas_of_a_bad_node_are_stopped_and_the_rest_serve(seed):
    tally, bad = fold([]), [f"gpu{number}" for number in range(5)]
    served(tally, fleet(50) | dict.fromkeys(bad, 1), 1500, seed=seed)
    assert [each for each in fleet(50) if tally.culprits["replica"].blames(each)] == bad


@pytest.mark.parametrize(
    ("size", "rate", "gross"), [(1, 1, True), (2, 0.1, False), (20, 1, True), (50, 0.1, False)]
)
def test_a_fault_of_the_build_stops_every_replica_even_after_one_was_blamed(size, rate, gross):
    tally = fold([])
    served(tally, fleet(size, odd=1), 20 * size)
    assert tally.culprits["replica"].named == ["replica=odd"]
    counts = served(tally, fleet(size, rate), 3000, gross)
    assert all(map(tally.culprits["replica"].blames, fleet(size)))
    assert sum(counts.values()) * rate < 80


def test_a_failure_with_no_replica_to_its_name_stops_them_all():
    unnamed = fold([record("violation") for _ in range(6)])
    greedy = [record(traits={"replica": "a"}) for _ in range(8)]
    for each in greedy:
        each.choices[0].measures["sampling"] = dict.fromkeys(SAMPLING_BETS, 5.0)
    assert [each.culprits["replica"].blames("b") for each in (unnamed, fold(greedy))] == [True, True]


def test_a_check_that_only_logs_stops_nobody():
    tally = fold([], load_policy("default", {"kl": {"action": "log"}}))
    served(tally, fleet(3, gpu0=1), 60)
    assert (tally.fail.failed, tally.culprits["replica"].blames("gpu0")) == (True, False)


def test_other_replicas_open_audits_do_not_delay_naming_one():
    wrong = [record("violation", traits={"replica": "a"}, outran=500, outran_in_replica=0) for _ in range(5)]
    assert fold(wrong).fail.slices["replica=a"].shown_at
    for each in wrong:
        each.outran_in_replica = None
    assert not fold(wrong).fail.failed


def test_blame_survives_a_checkpoint_and_an_older_one_that_failed_blames_everybody():
    whole = Fold(DEFAULT)
    served(whole.tally, fleet(5, gpu0=1), 100)
    state = json.loads(whole.checkpoint())
    assert Fold.resumed(DEFAULT, json.dumps(state).encode()).tally.culprits["replica"].named == [
        "replica=gpu0"
    ]
    del state["tally"]["culprits"]
    assert Fold.resumed(DEFAULT, json.dumps(state).encode()).tally.culprits["replica"].blames("gpu1")


def test_a_failed_baseline_stops_every_replica_whichever_sent_its_prompts():
    traits = [{"replica": f"gpu{number}", "drawn": (BASELINE,)} for number in range(3)]
    tally = fold([record("violation", item=str(each), traits=each) for each in traits])
    assert (tally.fail.failed, tally.culprits["replica"].blames("gpu9")) == (True, True)


def test_replicas_that_are_wrong_on_the_same_few_prompts_are_all_stopped():
    tally = fold([])
    for turn in range(80):
        traits, key = {"replica": f"gpu{turn % 20}", "greedy": True}, str(turn % 3)
        tally.add(record("violation", fingerprint=key, prompt_fingerprint=key, traits=traits))
    assert all(map(tally.culprits["replica"].blames, fleet(20)))


def test_a_busy_model_within_its_budget_is_not_named_for_its_many_violations():
    for seed in range(20):
        tally, rng = fold([]), random.Random(seed)
        for _ in range(600):
            model, rate = ("base", 0.015) if rng.random() < 0.9 else (f"tuned{rng.randrange(10)}", 0.5)
            tally.add(record("violation" if rng.random() < rate else "clean", traits={"model": model}))
        assert "model=base" not in tally.culprits["model"].named


def test_a_replica_that_is_never_judged_holds_a_pass_back():
    def fleet_verdict(policy):
        audits = [record(traits={"replica": f"gpu{at % 20}"}) for at in range(600)]
        audits[::20] = [record("error", reason="reference_unreachable", traits={"replica": "gpu0"})] * 30
        return statement(fold(audits, policy), Situation(0))

    held = fleet_verdict(DEFAULT)
    assert (held["verdict"], held["reasons"][0]["slice"]) == ("undecided", "replica=gpu0")
    waived = fleet_verdict(load_policy("default", {"verdict": {"waived_traffic": ["replica=gpu0"]}}))
    assert (waived["verdict"], "'gpu0'" in waived["reasons"][0]["message"]) == ("pass", True)
