import math
from math import exp, log

import pytest
from hypothesis import given
from hypothesis import strategies as st

from driftgate.core.checks import REFERENCE_CHECKS, agreement, drift, health, kl
from driftgate.core.evidence import Served, Transcript
from driftgate.core.policy import load_policy, run_checks
from tests.support.evidence import evidence

DEFAULT, EXACT, NEAR_TIE = (load_policy(name) for name in ("default", "exact", "near-tie"))


def greedy_with_gaps(*gaps, **decoding):
    """Token 0 is served each time, `gap` behind token 1, or ahead of it if the gap is 0."""
    rows = [{0: -1 - gap, 1: -1 if gap else -3} for gap in gaps]
    return evidence([0] * len(gaps), rows, rows, **{"greedy": True} | decoding)


def with_diffs(*diffs, at=-1.0):
    return evidence([0] * len(diffs), [{0: at - diff} for diff in diffs], [{0: at}] * len(diffs))


def test_agreement_reports_the_prefix_the_rate_and_each_flips_margin():
    result = agreement.check(greedy_with_gaps(0, 0.25, 0, 2.0), DEFAULT.agreement)
    expected = {
        "prefix_agreement": 0.75,
        "top1_rate": 0.5,
        "positions": 4,
        "mean_gap": 0.5625,
        "max_gap": 2,
        "margin_at_1": 0.25,
        "margin_at_3": 2,
    }
    assert result.measures == expected
    assert [finding.message for finding in result.findings] == [
        "agreement: gap to the reference's best token is 2, over the limit of 0.75, at position 3"
    ]


def test_a_disagreement_after_the_required_prefix_is_allowed():
    limits = DEFAULT.agreement.model_copy(update={"min_prefix_agreement": 0.75})
    assert not agreement.check(greedy_with_gaps(0, 0, 0, 2), limits).findings
    assert agreement.check(greedy_with_gaps(0, 0, 2, 0), limits).findings


@pytest.mark.parametrize(("gap", "agrees"), [(0.5, True), (0.51, False)])
def test_near_tie_allows_half_a_nat(gap, agrees):
    assert (not agreement.check(greedy_with_gaps(gap), NEAR_TIE.agreement).findings) == agrees


@pytest.mark.parametrize(("better", "agrees"), [(19, True), (20, False)])
def test_near_tie_refuses_a_token_outside_the_top_list_however_close(better, agrees):
    flat = {0: -5.1} | dict.fromkeys(range(1, better + 1), -5.0)
    result = agreement.check(evidence([0], [flat], [flat], greedy=True), NEAR_TIE.agreement)
    assert (not result.findings) == agrees


@pytest.mark.parametrize("decoding", [{"greedy": False}, {"steered": True}])
def test_agreement_says_when_it_does_not_apply(decoding):
    result = agreement.check(greedy_with_gaps(5, **decoding), DEFAULT.agreement)
    assert result.left_out
    assert not result.findings


def test_exact_passes_a_value_equal_to_its_band():
    assert not drift.check(with_diffs(0.1, *[0] * 19, at=-0.7), EXACT.drift).findings
    assert len(drift.check(with_diffs(0.101, *[0] * 19), EXACT.drift).findings) == 2


def test_a_mean_over_few_tokens_gets_a_wider_limit():
    assert not drift.check(with_diffs(0.2, 0.2), DEFAULT.drift).findings
    (finding,) = drift.check(with_diffs(*[0.2] * 200), DEFAULT.drift).findings
    assert (finding.value, finding.limit) == pytest.approx((0.2, 0.08 * (1 + 8 / 200)))


def test_the_window_finds_a_burst_that_the_mean_dilutes():
    (finding,) = drift.check(with_diffs(*[0] * 100, *[0.5] * 15, 0.6, *[0] * 100), DEFAULT.drift).findings
    assert (finding.measure, finding.position) == ("mean logprob difference over 16 tokens", 115)


def test_noise_in_the_far_tail_is_no_drift():
    assert not drift.check(with_diffs(*[2] * 20, at=-20), DEFAULT.drift).findings
    assert drift.check(evidence([0], [{0: -0.1}], [{0: -20}]), DEFAULT.drift).findings


def distributions(size):
    weights = st.lists(st.floats(0.01, 1), min_size=size, max_size=size)
    return weights.map(lambda values: [value / sum(values) for value in values])


@given(distributions(6), distributions(6), st.sets(st.integers(1, 4)), st.sets(st.integers(1, 4)))
def test_kl_is_the_plain_formula_and_never_above_the_true_value(p, q, in_p, in_q):
    reference, candidate = ({t: log(d[t]) for t in {0, *listed}} for d, listed in ((p, in_p), (q, in_q)))
    shared = reference.keys() & candidate.keys()
    p_other, q_other = 1 - sum(p[t] for t in shared), 1 - sum(q[t] for t in shared)
    plain = sum(p[t] * log(p[t] / q[t]) for t in shared) + p_other * log(p_other / q_other)
    measures = kl.check(evidence([0], [candidate], [reference]), DEFAULT.kl).measures
    assert measures["mean"] == pytest.approx(plain, abs=1e-12)
    assert measures["common_mass"] == pytest.approx(1 - p_other)
    assert measures["mean"] <= sum(a * log(a / b) for a, b in zip(p, q, strict=True)) + 1e-12


def test_kl_and_drift_see_through_a_grammars_renormalising_but_not_a_real_change():
    reference = {0: -3.0, 1: -4.0, 2: -0.1}
    allowed = log(exp(-3) + exp(-4))
    honest, swapped = {0: -3 - allowed, 1: -4 - allowed}, {0: -4 - allowed, 1: -3 - allowed}
    results = run_checks(REFERENCE_CHECKS, evidence([0], [honest], [reference], masked=True), DEFAULT)
    assert results["kl"].measures["mean"] == pytest.approx(0, abs=1e-12)
    assert results["drift"].measures["max"] == pytest.approx(0, abs=1e-12)
    assert drift.check(evidence([0], [swapped], [reference], masked=True), DEFAULT.drift).findings
    assert kl.check(evidence([0], [swapped], [reference], masked=True), DEFAULT.kl).findings


def test_no_check_passes_on_missing_rows():
    results = run_checks(
        REFERENCE_CHECKS, evidence([0, 0], [{}, {}], [{1: -1.0}, {1: -1.0}], greedy=True), DEFAULT
    )
    assert all(result.left_out and not result.measures for result in results.values())


def test_health_names_the_first_nan():
    (finding,) = health.check(
        Transcript(Served(0, [1], [5, 6, 7], [{5: -1.0}, {}, {}], (1, 2))), DEFAULT.health
    ).findings
    assert (finding.position, finding.value, finding.gross) == (1, 2, True)


def test_moe_sees_a_small_shift_at_most_positions_and_bears_one_in_twenty_of_any_size():
    steady, shifted, flipped = ({0: math.log(p), 1: math.log(1 - p)} for p in (0.5, 0.6, 1e-9))
    for reference, expected in (([shifted] * 100, ["mean capped KL"]), ([flipped] * 5 + [steady] * 95, [])):
        results = run_checks(
            REFERENCE_CHECKS, evidence([1] * 100, [steady] * 100, reference), load_policy("moe")
        )
        assert [finding.measure for result in results.values() for finding in result.findings] == expected


@pytest.mark.parametrize("length", [1, 2, 20, 400])
def test_moe_never_convicts_on_one_token_and_does_on_many(length):
    def findings(flips):
        candidate = [{0: -0.01, 1: -37.0}] * length
        reference = [{0: -37.0, 1: -0.01}] * flips + candidate[flips:]
        results = run_checks(
            REFERENCE_CHECKS, evidence([0] * length, candidate, reference, greedy=True), load_policy("moe")
        )
        return {name for name, result in results.items() if result.findings}

    assert findings(1) == set()
    assert findings(length) == ({"kl", "drift", "agreement"} if length > 1 else set())
