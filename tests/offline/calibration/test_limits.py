"""Calibrating on replies from real engines."""

import math

import pytest

from driftgate.core.checks import REFERENCE_CHECKS
from driftgate.core.config import ConfigError
from driftgate.core.evidence import Binding, ChoiceResult, Finding, Record
from driftgate.core.policy import load_policy, run_checks
from driftgate.offline.calibration import Noise, calibrate, measuring, policy_text
from tests.support.evidence import measured

DEFAULT = load_policy("default")


def as_records(replies, policy=DEFAULT):
    for number, reply in enumerate(replies):
        results = run_checks(REFERENCE_CHECKS, reply, measuring(policy))
        assert not any(result.findings for result in results.values())
        measures = {name: result.measures for name, result in results.items() if not result.left_out}
        yield Record(
            "clean", fingerprint=str(number), choices=[ChoiceResult(0, 48, 48, "scoring", measures, {})]
        )


def fitted(name, count=60, policy=DEFAULT, extra=()):
    return calibrate(Noise([*as_records(measured(name, 5)[:count], policy), *extra]), policy, DEFAULT)


def flagged(replies, policy):
    return sum(
        any(each.findings for each in run_checks(REFERENCE_CHECKS, reply, policy).values())
        for reply in replies
    )


def test_fitted_on_half_of_bfloat16_it_passes_the_other_half_and_flags_most_of_q8():
    calibration = fitted("vllm-bf16", 30)
    assert calibration.warnings == []
    assert flagged(measured("vllm-bf16", 5), calibration.policy) == 0
    assert flagged(measured("llamacpp-q8_0", 5)[30:], calibration.policy) >= 20


@pytest.mark.parametrize("length", [1, 2, 4, 8, 16])
def test_limits_fitted_on_long_replies_allow_for_short_ones(length):
    assert flagged(measured("vllm-bf16", 5, length), fitted("vllm-bf16", 30).policy) == 0


def test_a_bit_exact_pair_gets_a_floor_that_another_float32_engine_passes():
    policy = fitted("vllm-f32").policy
    assert flagged(measured("llamacpp-f32", 5), policy) == 0
    assert flagged(measured("vllm-bf16", 5), policy) == 60


def test_the_false_alarm_bound_is_the_tolerance_bound_for_the_sample():
    calibration = fitted("vllm-bf16")
    rate, cuts = calibration.false_alarm_bound, calibration.cuts
    assert cuts == 7
    assert sum(math.comb(60, k) * rate**k * (1 - rate) ** (60 - k) for k in range(cuts)) == pytest.approx(
        0.05, abs=1e-4
    )
    assert (
        585 <= calibration.replies_for_budget <= 595
    )  # half the 95th percentile of chi-squared(14), over 2%


def test_a_small_sample_is_refused_and_repeats_do_not_enlarge_it():
    with pytest.raises(
        ConfigError,
        match=r"20 distinct ones were checked, and at least 30 are needed\. Not counted: 20 repeats",
    ):
        fitted("vllm-bf16", 20, extra=as_records(measured("vllm-bf16", 5)[:20]))


def test_a_control_that_looks_broken_is_warned_of():
    nan = Record("violation", findings=[Finding("health", "count of NaN logprobs", 0, 1, 0, gross=True)])
    outlier = next(as_records(measured("llamacpp-q4_k_m", 5)))
    outlier.fingerprint = "another"
    for calibration, words in (
        (fitted("llamacpp-q4_k_m"), "its typical reply has a mean kl"),
        (fitted("vllm-bf16", extra=[nan]), "1 of its replies have NaN"),
        (fitted("vllm-bf16", extra=[outlier]), "1 of its replies have over ten times"),
    ):
        (warning,) = calibration.warnings
        assert warning.startswith(f"The control looks broken: {words}")


@pytest.mark.parametrize("base", ["default", "moe", "near-tie"])
def test_the_written_policy_loads_as_fitted_and_keeps_what_its_base_lifts(tmp_path, base):
    calibration = fitted("vllm-bf16", policy=load_policy(base))
    binding = Binding("calibrate", "", "", "", "", "vllm\n[kl]\naction = 'off'", "vllm 0.32.0")
    (tmp_path / "fit.toml").write_text(policy_text(calibration, binding))
    policy = load_policy(tmp_path / "fit.toml")
    assert policy.model_dump(exclude={"description"}) == calibration.policy.model_dump(
        exclude={"description"}
    )
    assert (policy.drift.max_abs_logprob_diff == math.inf, policy.kl.action == "off") == (
        base == "moe",
        base == "near-tie",
    )


def test_the_policy_carries_the_noise_that_it_was_fitted_to():
    calibration = fitted("vllm-bf16")
    noise, kls = calibration.policy.noise, calibration.noise.values("kl", "mean")
    assert noise.replies == len(kls)
    assert (noise.mean_kl.mean, noise.mean_kl.largest) == pytest.approx((kls.mean(), kls.max()), rel=0.01)


def test_the_tolerated_excess_surprise_follows_the_controls_noise(tmp_path):
    def tolerance(name):
        (path := tmp_path / name).write_text(
            policy_text(fitted(name), Binding("calibrate", "", "", "a", "b"))
        )
        return load_policy(str(path)).surprise.max_excess_nats

    assert (tolerance("vllm-bf16"), tolerance("llamacpp-q4_k_m") > 0.1) == (0.02, True)
