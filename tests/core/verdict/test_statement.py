"""Which records lead to which verdict, and what the verdict object says about them."""

import random
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from driftgate.core.checks import CHECKS
from driftgate.core.policy import load_policy
from driftgate.core.verdict.diagnosis import suggestion
from tests.support.verdicts import DEFAULT, codes, ever, fold, many, record, verdict


def test_no_traffic_is_undecided_and_says_how_much_is_needed():
    stated = verdict([])
    needed = stated["audits_needed"]
    assert codes(stated) == ("undecided", ["evidence"])
    assert f"about {needed} more clean audits" in stated["reasons"][0]["message"]
    assert [verdict(many(count))["verdict"] for count in (needed - 1, needed)] == ["undecided", "pass"]


def test_a_pass_states_its_bound_its_coverage_and_what_it_has_not_seen():
    stated = verdict(many(300) + many(20, "skipped", reason="cut_short"))
    assert (stated["bound"], stated["coverage"]) == ({"violation_rate": 0.02, "confidence": 0.99}, 0.9375)
    assert stated["unseen"]["checks"] == ["agreement"]
    assert {"prompt_tokens>=1024", "tools", "cache_hit"} <= set(stated["unseen"]["slices"])
    message = stated["reasons"][0]["message"]
    assert message.startswith(
        "Among distinct replies, the violation rate is under 2%, with 99% confidence: 0 in 300"
    )
    assert message.endswith("Checks not seen: agreement.")


def test_a_fail_names_its_check_and_slice_in_plain_words_and_is_final():
    records = many(50, traits={"cache_hit": False}) + many(
        3, "violation", check="drift", traits={"cache_hit": True}
    )
    (reason,) = verdict(records)["reasons"]
    assert (reason["check"], reason["slice"]) == ("drift", "cache_hit")
    assert reason["message"].startswith("3 of 3 audited replies that hit the prefix cache are violations")
    assert verdict(records + many(5000, traits={"cache_hit": True}))["verdict"] == "fail"


def test_a_fault_that_is_everywhere_names_no_slice():
    records = [record("violation", traits={"greedy": at % 2 == 0}) for at in range(20)]
    assert [reason["slice"] for reason in verdict(records)["reasons"]] == ["all"]


@pytest.mark.parametrize(
    ("slice_name", "traits"),
    [
        ("prompt_tokens>=1024", {"prompt_tokens": 1024}),
        ("reply_tokens>=256", {"reply_tokens": 256}),
        ("load>=16", {"load": 16}),
        ("greedy", {"greedy": True}),
        ("streamed", {"streamed": True}),
        ("tools", {"tools": True}),
        ("model=adapter", {"model": "adapter"}),
    ],
)
def test_a_fault_too_rare_to_fail_overall_fails_in_its_slice(slice_name, traits):
    records = [each for _ in range(3) for each in [*many(200), record("violation", traits=traits)]]
    assert [reason["slice"] for reason in verdict(records)["reasons"]] == [slice_name]


def test_oversampled_requests_count_in_their_own_slice_and_nowhere_else():
    extra = {"drawn": ("large",), "request_bytes": 9000, "prompt_tokens": 2000}
    assert verdict(many(1000, traits=extra))["evidence"]["replies"] == 0
    stated = verdict(many(100) + many(3, "violation", traits=extra))
    assert [reason["slice"] for reason in stated["reasons"]] == ["request_bytes>=4096"]
    assert stated["slices"]["all"] == {"audits": 100, "violations": 0, "failed": False}


def sometimes(share, make):
    rng = random.Random(1)
    return [make() if rng.random() < share else record() for _ in range(1000)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "records",
    [
        many(1000, "error", reason="reference_unreachable"),
        many(1000, "skipped", reason="empty_reply"),
        many(1000, "skipped", reason="no_check_applied"),
        many(1000, "reference_fault"),
        sometimes(0.05, lambda: record("error", reason="reference_timeout", flagged=True)),
        sometimes(0.5, lambda: record("error", reason="candidate_error")),
        sometimes(0.1, lambda: record("error", reason="candidate_broke_off")),
        sometimes(0.2, lambda: record("error", reason="candidate_bad_reply")),
        many(1000, "violation", counted_choice=3),
        sometimes(0.5, lambda: record("skipped", reason="queue_full")),
        [record(outcome, fingerprint="same") for outcome in ["clean", "violation"] * 500],
        [record(outcome, fingerprint="same") for outcome in ["violation", "clean"] * 500],
        [record("violation", prompt_fingerprint="same", fingerprint=str(at)) for at in range(1000)],
    ],
    ids=[
        "dead reference",
        "empty replies",
        "every check off",
        "lying reference",
        "probes time out",
        "half are 500s",
        "broken streams",
        "garbled replies",
        "only in choices that were not drawn",
        "half are shed",
        "borderline repeat",
        "borderline repeat, violating first",
        "one prompt with many replies",
    ],
)
def test_without_evidence_there_is_neither_pass_nor_fail(records):
    assert ever(records) == {"undecided"}


def test_replies_that_probes_cleared_count_in_the_denominator_of_the_violation_rate():
    records = [each for _ in range(10) for each in [*many(99, "reference_fault"), record("violation")]]
    assert verdict(records)["verdict"] == "undecided"


def test_a_pass_ends_when_the_last_clean_audit_is_old_or_the_reference_stops_answering():
    clean = many(2000)
    assert codes(verdict(clean, now=901)) == ("undecided", ["stale"])
    assert codes(verdict(clean + many(251, "error", reason="reference_timeout"))) == (
        "undecided",
        ["coverage"],
    )


def test_a_gross_violation_blocks_a_pass_until_enough_distinct_clean_replies_follow():
    before = [*many(1000), record("violation", gross=True)]
    stated = verdict(before + many(2000, fingerprint="same"))
    assert (codes(stated), stated["audits_needed"]) == (("undecided", ["recent_gross"]), 999)
    assert verdict(before + many(1000))["verdict"] == "pass"


def test_min_audits_delays_a_pass_until_that_many_audits_are_done():
    stated = verdict(many(400), DEFAULT.changed(verdict={"min_audits": 1000}))
    assert (stated["verdict"], stated["audits_needed"]) == ("undecided", 600)


def test_an_undecided_run_forecasts_how_many_audits_a_verdict_will_take():
    def message(records):
        return verdict(records)["reasons"][0]["message"]

    assert message(many(2, "violation")).endswith("At the present rate the run fails in about 1 more audit.")
    assert "At the present rate that takes about" in message([*many(200), record("violation")])


def test_checks_that_only_log_fail_the_run_but_do_not_trip_the_breaker():
    policy = DEFAULT.changed(kl={"action": "log"})
    logged, enforced = fold(many(10, "violation"), policy), fold(many(10, "violation", check="drift"), policy)
    assert (logged.fail.failed, logged.enforced.failed, enforced.enforced.failed) == (True, False, True)


def test_nothing_is_decided_about_a_build_that_is_not_known():
    assert codes(verdict(many(300), why_undecided="not known")) == ("undecided", ["unsure"])


def test_a_waiver_is_always_shown_and_its_expiry_ends_the_pass(write_policy):
    policy = load_policy(
        write_policy("[[waivers]]\ncheck='kl'\nbuild='b1'\nreason='new kernel'\nexpires=2030-01-31")
    )
    last_second = datetime(2030, 1, 31, 23, 59, 59, tzinfo=UTC).timestamp()
    waived = many(300, waived=("kl",), time=last_second)
    during, after = (verdict(waived, policy, now, build=("b1",)) for now in (last_second, last_second + 1))
    shown = {"check": "kl", "build": "b1", "reason": "new kernel", "expires": "2030-01-31"}
    assert (during["verdict"], during["waivers"]) == ("pass", [shown | {"state": "active"}])
    assert (codes(after), after["waivers"][0]["state"]) == (("undecided", ["waiver_expired"]), "expired")
    again = [record(fingerprint=each.fingerprint, time=last_second + 1) for each in waived[:10]]
    resumed = verdict(waived + again, policy, last_second + 1, build=("b1",))
    assert (resumed["verdict"], resumed["evidence"]["replies"]) == ("undecided", 10)
    assert verdict([], policy, build=("b2",))["waivers"][0]["state"] == "for another build"


def test_replies_that_were_clean_and_now_violate_fail_the_run_but_rare_noise_in_repeats_does_not():
    def again(outcome, first):
        return record(outcome, fingerprint=first.fingerprint)

    firsts, rng = many(300), random.Random(2)
    (reason,) = verdict(firsts + [again("violation", each) for each in firsts[:5]])["reasons"]
    assert (reason["code"], reason["slice"]) == ("over_budget", "repeated")
    noisy = [again("violation" if rng.random() < 0.01 else "clean", each) for each in firsts * 50]
    assert verdict(firsts + noisy)["verdict"] != "fail"


def test_repeats_of_one_clean_request_do_not_hide_unchecked_traffic():
    now = [
        each
        for _ in range(200)
        for each in [*many(4, fingerprint="popular"), record("error", reason="reference_timeout")]
    ]
    assert codes(verdict(many(300) + now)) == ("undecided", ["coverage"])


def test_the_audits_needed_are_those_that_clear_every_obstacle():
    before = many(400) + many(600, "error", reason="reference_timeout")
    needed = verdict(before)["audits_needed"]
    assert [verdict(before + many(count))["verdict"] for count in (needed - 1, needed)] == [
        "undecided",
        "pass",
    ]


def test_a_check_that_reads_no_logprobs_and_names_no_cause_gets_no_guess_about_the_weights(monkeypatch):
    monkeypatch.setitem(CHECKS, "stop", replace(CHECKS["stop"], suggests=None))
    assert suggestion("stop", [], first_token_sound=False) is None
    assert "the weights" in suggestion("kl", [], first_token_sound=False)
