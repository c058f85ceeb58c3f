"""What blocks a pass: failed requests, unjudged traffic, controls, open audits and recent regressions."""

from dataclasses import replace

import pytest

from driftgate.core.config import ConfigError
from driftgate.core.evidence import CANDIDATE_FAILURES, SAMPLING_BETS, ChoiceResult
from driftgate.core.policy import load_policy
from tests.support.verdicts import DEFAULT, codes, ever, fold, many, record, verdict

IMAGE = {"outcome": "skipped", "reason": "multimodal", "traits": {"media": True}}
CONTROL = {"drawn": ("control",)}


def one_in(count, total=600, **odd):
    """Clean records, except that every `count`-th one has the `odd` fields."""
    return [record(**odd) if at % count == 0 else record() for at in range(1, total + 1)]


def with_rules(**rules):
    return DEFAULT.changed(verdict=rules)


def messages(stated):
    return " ".join(reason["message"] for reason in stated["reasons"])


@pytest.mark.parametrize("reason", CANDIDATE_FAILURES)
def test_failed_requests_block_a_pass_and_their_traffic_is_named_but_the_run_does_not_fail(reason):
    records = one_in(5, 300, outcome="error", reason=reason, traits={"tools": True})
    assert ever(records) == {"undecided"}
    assert "It failed 60 of the 60 requests with tools." in messages(verdict(records))


def test_failures_and_violations_share_one_budget():
    failures, violations = (
        one_in(100, 3000, outcome="error", reason="candidate_error"),
        one_in(100, 3000, outcome="violation"),
    )
    assert [verdict(each)["verdict"] for each in (failures, violations)] == ["pass", "pass"]
    both = [failures[at] if at % 100 == 99 else violations[(at + 50) % 3000] for at in range(3000)]
    assert verdict(both)["verdict"] == "undecided"


def test_a_popular_prompt_that_is_always_wrong_counts_each_time():
    records = one_in(2, 1000, outcome="violation", fingerprint="popular", prompt_fingerprint="popular")
    assert ever(records) == {"undecided"}
    assert "500 of 1,000 requests count against a pass" in messages(verdict(records))


def test_repeated_clean_replies_do_not_hide_violations_but_do_count_in_the_failure_rate():
    def with_repeats(records):
        return [each for one in records for each in [one, *many(9, fingerprint="popular")]]

    assert verdict(with_repeats(one_in(25, outcome="violation")))["verdict"] != "pass"
    assert (
        verdict(with_repeats(many(300)) + one_in(200, 4000, outcome="error", reason="candidate_error"))[
            "verdict"
        ]
        == "pass"
    )


@pytest.mark.parametrize(("count", "expected"), [(11, "pass"), (9, "undecided")])
def test_up_to_a_tenth_of_requests_may_go_unjudged(count, expected):
    assert verdict(one_in(count, outcome="error", reason="reference_timeout"))["verdict"] == expected


@pytest.mark.parametrize(
    ("kind", "odd", "advice"),
    [
        ("images", IMAGE, 'To pass without them, add "images" to waived_traffic'),
        ("too_long", {"reason": "too_long", "traits": {"prompt_tokens": 5000}}, "--reference-max-tokens"),
        ("encoded_request", {"reason": "encoded_request"}, "waived_traffic"),
        (
            "api=messages",
            {"reason": "no_check_applied", "traits": {"endpoint": "messages"}},
            "waived_traffic",
        ),
        ("model=lora", {"reason": "model_unmapped", "traits": {"model": "lora"}}, "--model-map"),
        (
            "prompt_tokens>=4096",
            {"reason": "reference_timeout", "traits": {"prompt_tokens": 5000}},
            "--reference-timeout",
        ),
    ],
)
def test_a_kind_that_is_mostly_unjudged_holds_the_pass_back_until_it_is_waived_by_name(kind, odd, advice):
    odd = {"outcome": "skipped"} | odd
    (reason,) = verdict(one_in(25, **odd))["reasons"]
    assert (reason["code"], reason["slice"], advice in reason["message"]) == ("unjudged_traffic", kind, True)
    waived = verdict(one_in(3, **odd), with_rules(waived_traffic=[kind]))
    assert (waived["verdict"], "and 200 of them were not judged" in messages(waived)) == ("pass", True)
    assert verdict(one_in(25, **odd), with_rules(waived_traffic=["stateful"]))["verdict"] == "undecided"
    rare = verdict(one_in(50, **odd))
    assert (rare["verdict"], "12 of 12 " in messages(rare)) == ("pass", True)


def test_a_waiver_covers_neither_failures_nor_refusals_nor_violations_of_its_kind():
    policy, images = with_rules(waived_traffic=["images"]), {"media": True}
    for odd in (
        {"outcome": "error", "reason": "candidate_error"},
        {"outcome": "skipped", "reason": "refusal_unchecked"},
        {"outcome": "violation"},
    ):
        assert verdict(one_in(20, traits=images, **odd), policy)["verdict"] != "pass"


def test_an_unreachable_reference_is_named_and_no_kind_of_traffic_is_blamed():
    stated = verdict(many(300, "error", reason="reference_unreachable"))
    assert codes(stated) == ("undecided", ["coverage", "evidence"])
    assert "Check that the reference is up." in messages(stated)


def test_loosened_coverage_rules_apply_and_the_pass_says_what_they_let_through():
    stated = verdict(one_in(3, **IMAGE), with_rules(min_coverage=0.5))
    assert (stated["verdict"], "200 of 200 requests with images" in messages(stated)) == ("pass", True)
    assert verdict(one_in(3, **IMAGE), with_rules(min_coverage=0.7))["verdict"] == "undecided"
    assert (
        verdict(one_in(8, outcome="skipped", reason="cut_short"), with_rules(min_coverage=0.8))["verdict"]
        == "undecided"
    )
    failing = one_in(20, outcome="error", reason="candidate_error")
    stated = verdict(failing, with_rules(max_candidate_error_rate=0.1))
    assert (stated["verdict"], "The candidate failed 30 of the last 600" in messages(stated)) == (
        "pass",
        True,
    )


def test_a_misspelt_kind_is_refused_with_the_right_names(write_policy):
    with pytest.raises(ConfigError, match=r"image is no kind of traffic. Use one of: .*images"):
        load_policy(write_policy('verdict.waived_traffic = ["image"]'))


def test_neutral_requests_count_neither_way_and_the_pass_says_how_many():
    stated = verdict(one_in(2, outcome="skipped", reason="client_left", neutral=True))
    assert (stated["verdict"], stated["coverage"], stated["evidence"]["replies"]) == ("pass", 1, 300)
    assert "count neither for nor against a pass: 300 whose client left" in messages(stated)


def test_partly_scored_abandoned_replies_count_in_the_denominator_of_the_violation_rate():
    start = replace(record(), outcome="skipped", reason="client_left", neutral=True)
    assert not fold([each for _ in range(20) for each in [*[start] * 99, record("violation")]]).fail.failed


def test_a_lapsed_pass_needs_new_clean_audits_and_does_not_return_while_the_rate_stays_high():
    before = many(20_000) + one_in(40, 520, outcome="error", reason="candidate_error")
    stated = verdict(before)
    assert codes(stated) == ("undecided", ["lapsed"])
    needed = stated["audits_needed"]
    assert [verdict(before + many(count))["verdict"] for count in (needed - 1, needed)] == [
        "undecided",
        "pass",
    ]
    tally = fold(before)
    for each in one_in(45, 3000, outcome="error", reason="candidate_error"):
        tally.add(each)
        assert not tally.proves_budget()


def test_evidence_waits_for_an_older_open_audit():
    outrunning = [record(time=at, oldest_open=0.5) for at in range(1, 400)]
    assert codes(verdict(outrunning, now=400)) == ("undecided", ["in_flight"])
    assert verdict([*outrunning, record(time=0.5)], now=400)["verdict"] == "pass"


def test_failures_withdraw_a_pass_without_waiting_for_an_older_open_audit():
    later = many(20, "error", reason="candidate_error", time=2, oldest_open=1)
    assert verdict(many(2000) + later)["verdict"] == "undecided"


def test_overdue_requests_withdraw_a_pass_before_they_end():
    assert [verdict(many(300), overdue=count)["verdict"] for count in (5, 6)] == ["pass", "undecided"]


def test_a_replay_counts_coverage_over_the_whole_log_and_live_traffic_over_recent_requests():
    records = many(500, **IMAGE) + many(1000)
    assert [verdict(records, unread=unread)["verdict"] for unread in (None, {})] == ["pass", "undecided"]


def test_bad_controls_block_a_pass_or_fail_the_run_and_unjudged_controls_do_neither():
    clean = many(300)
    same = [record("violation", traits=CONTROL, fingerprint=each.fingerprint) for each in clean[:3]]
    assert [reason["slice"] for reason in verdict(clean + same)["reasons"]] == ["control"]
    assert codes(verdict(clean + same[:1])) == ("undecided", ["controls"])
    failed = record("error", reason="candidate_error", traits=CONTROL)
    assert codes(verdict([*clean, failed])) == ("undecided", ["controls"])
    blind = verdict(clean + many(300, "skipped", reason="no_check_applied", traits=CONTROL))
    assert (blind["verdict"], blind["coverage"]) == ("pass", 1)
    assert "No untouched request (control) has been judged" in messages(blind)
    assert "(control)" not in messages(verdict([*clean, record(traits=CONTROL)]))
    assert verdict(many(300, traits=CONTROL))["verdict"] == "undecided"


@pytest.mark.parametrize(
    ("flagged", "clean", "expected"), [(2, 0, "pass"), (5, 20, "pass"), (5, 5, "undecided")]
)
def test_many_flagged_controls_block_a_pass_even_without_a_violation(flagged, clean, expected):
    suspects = many(flagged, "skipped", reason="tokens_uncertain", flagged=True, traits=CONTROL)
    assert verdict(many(300) + suspects + many(clean, traits=CONTROL))["verdict"] == expected


def test_one_failed_control_is_outweighed_by_answered_ones_that_cannot_be_judged():
    before = [*many(300), record("error", reason="candidate_error", traits=CONTROL)]
    answered = many(49, "skipped", reason="no_check_applied", traits=CONTROL)
    assert (verdict(before)["audits_needed"], verdict(before + answered)["verdict"]) == (490, "pass")


def test_a_pass_says_how_few_of_its_controls_were_judged():
    controls = many(2, traits=CONTROL) + many(28, "skipped", reason="no_check_applied", traits=CONTROL)
    assert "Only 2 of 30 untouched requests (controls)" in messages(verdict(many(300) + controls))


def test_repeats_do_not_make_a_rare_kind_look_common():
    repeats = [each for _ in range(10) for each in [*many(99, fingerprint="popular"), record(**IMAGE)]]
    assert verdict(many(300) + repeats)["verdict"] == "pass"


def test_the_narrowest_unjudged_kind_is_named_and_waiving_all_traffic_is_never_suggested():
    unjudged = {"outcome": "skipped", "reason": "no_check_applied", "traits": {"greedy": False, "model": "m"}}
    mostly = verdict(many(400, **unjudged) + many(300, traits={"greedy": True, "model": "m"}))["reasons"][0]
    assert (mostly["slice"], 'add "sampled"' in mostly["message"]) == ("sampled", True)
    wholly = verdict(many(400, **unjudged))["reasons"][0]
    assert (wholly["slice"], "waived_traffic" in wholly["message"]) == ("sampled", False)


def test_a_sampler_that_looks_wrong_holds_a_pass_back_before_it_fails():
    def drawn(nats):
        measures = {"sampling": dict.fromkeys(SAMPLING_BETS, nats)}
        return replace(record(), choices=[ChoiceResult(0, 9, 9, "scoring", measures, {})])

    suspect = [drawn(1) for _ in range(4)] + many(300)
    assert codes(verdict(suspect)) == ("undecided", ["sampler_in_doubt"])
    assert verdict([*suspect, drawn(-5)])["verdict"] == "pass"


def test_a_pass_names_the_stages_that_could_not_be_verified():
    stated = verdict(many(300, unverified=("prompt",), traits={"endpoint": "messages"}))
    stage = "the step from the request to the prompt's tokens"
    assert f"In 300 clean Messages requests, {stage} could not be verified." in messages(stated)


def test_a_pass_counts_the_replies_whose_choice_of_tokens_no_check_verified():
    forced = replace(record(), choices=[ChoiceResult(0, 9, 9, "scoring", {"kl": {}}, {})])
    assert "In 1 clean chat requests, the choice of each token" in messages(verdict([*many(300), forced]))
    assert "choice of each token" not in messages(verdict(many(300)))


def test_a_length_that_is_not_known_is_in_no_slice():
    assert not [name for name in verdict(many(3, "violation"))["slices"] if "_tokens" in name]
