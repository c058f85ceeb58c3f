from driftgate.core.verdict import Fold, Situation, statement
from driftgate.core.verdict.forecast import seconds_to_verdict
from tests.support.verdicts import DEFAULT, many, record, verdict


def forecast(records, idle=0):
    """The records arrive 10 s apart."""
    fold = Fold(DEFAULT)
    for at, each in enumerate(records):
        each.time = 10 * at
        fold.add(each)
    now = records[-1].time + idle
    return seconds_to_verdict(fold, statement(fold.tally, Situation(now)), now)


def test_the_time_to_a_pass_follows_the_rate_of_evidence():
    assert forecast(many(59)) == 2000
    assert forecast(many(59), idle=580) == 4000
    assert forecast(many(259)) == 0


def test_a_run_that_is_failing_is_forecast_to_fail():
    assert 0 < forecast([*many(2, "violation"), record()]) < 100


def test_there_is_no_forecast_while_waiting_would_decide_nothing():
    assert forecast(many(50, fingerprint="same")) is None
    assert forecast(many(50) + many(50, "skipped", reason="too_long")) is None


def test_a_fault_at_depth_is_named_by_the_deepest_slice_that_holds_it():
    def at(tokens, outcome="clean"):
        return record(outcome, traits={"prompt_tokens": tokens})

    for depth, name in ((70_000, "prompt_tokens>=65536"), (500_000, "prompt_tokens>=128000")):
        steps = [each for _ in range(12) for each in (at(100), at(5000), at(40_000), at(depth, "violation"))]
        stated = verdict(steps)
        assert [each["slice"] for each in stated["reasons"]] == [name, "all"]
        assert "length threshold" in stated["suggestion"]
