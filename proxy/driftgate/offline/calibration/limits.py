"""Fits limits that all of the control's replies pass with a margin, and bounds their false-alarm rate."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from driftgate.core.checks import kl as kl_check
from driftgate.core.config import ConfigError
from driftgate.core.policy import Policy
from driftgate.offline.calibration.noise import Noise

MIN_REPLIES = 30
MEAN_MARGIN = 1.5
PEAK_MARGIN = 2.0
"""Wider than `MEAN_MARGIN`: a reply longer than any in the sample has more chances at a high peak."""
CONFIDENCE = 0.95
MIN_SLACK = 4


class LimitRule(NamedTuple):
    check: str
    key: str
    measure: str
    floor: float
    """The lowest limit to set. A bit-exact control shows no noise, but other honest builds have some."""


MEANS = (
    LimitRule("kl", "max_mean_kl", "mean", 1e-5),
    LimitRule("drift", "max_mean_abs_logprob_diff", "mean", 0.002),
    LimitRule("agreement", "max_mean_gap", "mean_gap", 0.002),
)
PEAKS = (
    LimitRule("kl", "max_capped_mean_kl", "capped", 1e-5),
    LimitRule("drift", "max_window_abs_logprob_diff", "window", 0.005),
    LimitRule("drift", "max_abs_logprob_diff", "max", 0.03),
    LimitRule("agreement", "tie_nats", "max_gap", 0.03),
)
MIN_SELF_DIFF = 0.1

_EXCESS_PER_KL = 5
"""Estimates excess surprise from mean KL. The ratio was 2 to 5 in five real builds of SmolLM2."""
_LEAST_EXCESS, _MOST_EXCESS = 0.02, 1.0
"""Bounds on `max_excess_nats`. The tokens needed to pass grow as 1 / limit², so a lower limit is of little
use."""
_TOKENS_FOR_EXCESS = 10_000


@dataclass(frozen=True, slots=True)
class Calibration:
    noise: Noise
    policy: Policy
    base: Policy
    fitted: set[tuple[str, str]]
    """The (table, key) of each policy value that was fitted."""
    cuts: int
    """How many check limits were fitted to an extreme of the sample. This is k in `false_alarm_bound`."""
    warnings: list[str]

    @property
    def false_alarm_bound(self) -> float:
        """An upper bound on the share of honest replies that the policy would flag, even without the margins.

        This is a distribution-free tolerance bound. n replies divide their distribution into n + 1 blocks,
        and k limits set at the sample's extremes exclude k of them. The share of replies that falls in those
        blocks follows Beta(k, n + 1 - k), and the bound is its `CONFIDENCE` quantile.
        """
        low, high = 0.0, 1.0
        while high - low > 1e-6:
            middle = (low + high) / 2
            low, high = (
                (low, middle) if self._shows_rate_under(self.noise.replies, middle) else (middle, high)
            )
        return high

    @property
    def replies_for_budget(self) -> int:
        """The sample size at which `false_alarm_bound` would be within the policy's budget."""
        replies = self.cuts
        while not self._shows_rate_under(replies, self.policy.verdict.budget):
            replies += max(1, replies // 100)
        return replies

    def _shows_rate_under(self, replies: int, rate: float) -> bool:
        fewer = sum(math.comb(replies, k) * rate**k * (1 - rate) ** (replies - k) for k in range(self.cuts))
        return fewer <= 1 - CONFIDENCE


def measuring(base: Policy) -> Policy:
    """The policy to measure noise under.

    It is `base` with the loosest limits on logprobs, no `sampling` check and no waivers. Every scoring is
    checked by probes.
    """
    tables: dict[str, dict[str, object]] = {
        "agreement": {"min_prefix_agreement": 0.0},
        "reference": {"spot_check_rate": 1.0},
        "surprise": {"max_excess_nats": _MOST_EXCESS},
    }
    for rule in (*MEANS, *PEAKS):
        tables.setdefault(rule.check, {})[rule.key] = math.inf
    return base.changed(**tables).without(["sampling"]).model_copy(update={"waivers": []})


def calibrate(noise: Noise, base: Policy, yardstick: Policy) -> Calibration:
    """Fit the limits that `base` enables. Warn of noise beyond both `base` and `yardstick`."""
    _require_enough(noise)
    tables: dict[str, dict[str, object]] = {}
    cuts = 0
    for rule in (*MEANS, *PEAKS):
        if base.action(rule.check) == "off" or getattr(getattr(base, rule.check), rule.key) == math.inf:
            continue
        if fit := (_fit_mean if rule in MEANS else _fit_peak)(noise, rule):
            tables.setdefault(rule.check, {}).update({key: _round_up(value) for key, value in fit.items()})
            cuts += len(fit)
    if base.action("surprise") != "off" and (excess := _fit_excess(noise)):
        tables["surprise"] = {"max_excess_nats": _round_up(excess)}
        cuts = cuts or 1
    if not cuts:
        raise ConfigError("the policy has no enabled limit that these replies could set")
    # A policy with a `spare_fraction`, such as `moe`, expects outliers, so it keeps its own `max_self_diff`.
    if noise.self_diffs and not base.limits(kl_check.CHECK).spare_fraction:
        limit = max(MIN_SELF_DIFF, 2 * PEAK_MARGIN * max(noise.self_diffs))
        tables["reference"] = {"max_self_diff": _round_up(limit)}
    fitted = {(table, key) for table, values in tables.items() for key in values}
    policy = base.changed(**tables).model_copy(update={"noise": noise.table()})
    return Calibration(noise, policy, base, fitted, cuts, _warnings(noise, base, yardstick))


def _require_enough(noise: Noise) -> None:
    if noise.replies >= MIN_REPLIES:
        return
    lost = {"repeats": noise.repeats, "with NaN": noise.with_nan, **noise.unchecked}
    others = ", ".join(f"{count:,} {why}" for why, count in lost.items() if count)
    raise ConfigError(
        f"too few replies to calibrate on: {noise.replies} distinct ones were checked, and at least "
        f"{MIN_REPLIES} are needed." + (f" Not counted: {others}." if others else "")
    )


def _fit_mean(noise: Noise, rule: LimitRule) -> dict[str, float]:
    """Fit a mean's limit and slack, to allow the usual noise plus one token as bad as the worst seen."""
    means, tokens = noise.values(rule.check, rule.measure), noise.tokens(rule.check, rule.measure)
    if not len(means):
        return {}
    peak = noise.values(rule.check, rule.measure.replace("mean", "max")).max()
    usual = np.quantile(means[tokens >= np.median(tokens)], 0.9)  # even long replies differ by prompt
    limit = max(rule.floor, MEAN_MARGIN * float(max((means - peak / tokens).max(), usual)))
    return {rule.key: limit, "slack_tokens": max(MIN_SLACK, MEAN_MARGIN * float(peak) / limit)}


def _fit_excess(noise: Noise) -> float | None:
    """Fit `max_excess_nats` to the larger of two estimates of the excess surprise.

    One comes from the mean KL, which needs few tokens. The other is the measured excess, which needs many.
    """
    kls = noise.values("kl", "mean")
    found = [_EXCESS_PER_KL * float(kls.mean())] if len(kls) else []
    if noise.excess_tokens >= _TOKENS_FOR_EXCESS:
        found.append(abs(noise.excess) / noise.excess_tokens + 1 / math.sqrt(noise.excess_tokens))
    return min(_MOST_EXCESS, max(_LEAST_EXCESS, MEAN_MARGIN * max(found))) if found else None


def _fit_peak(noise: Noise, rule: LimitRule) -> dict[str, float]:
    values = noise.values(rule.check, rule.measure)
    if rule.check == "agreement":  # gaps are too rare to fit alone, so add the drift that causes them
        values = np.concatenate([values, noise.values("drift", "max")])
    return {rule.key: max(rule.floor, PEAK_MARGIN * float(values.max()))} if len(values) else {}


def _round_up(value: float) -> float:
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(round(value / step, 6)) * step:.2g}")


def _warnings(noise: Noise, base: Policy, yardstick: Policy) -> list[str]:
    warnings = []
    if noise.with_nan:
        warnings.append(f"The control looks broken: {noise.with_nan:,} of its replies have NaN logprobs.")
    for rule in MEANS[:2]:
        means = noise.values(rule.check, rule.measure)
        ceiling = max(getattr(getattr(policy, rule.check), rule.key) for policy in (base, yardstick))
        if len(means) and np.median(means) > ceiling:
            warnings.append(
                f"The control looks broken: its typical reply has a mean {rule.check} of "
                f"{np.median(means):.2g}, and an honest server's is under {ceiling:g}. Check its weights and "
                "flags. For a mixture-of-experts model, use --policy moe."
            )
            break
    kls, tokens = noise.values("kl", "mean"), noise.tokens("kl", "mean")
    kls = kls[tokens >= 16]
    if len(kls) and (outliers := int(np.sum(kls > 10 * max(float(np.median(kls)), MEANS[0].floor)))):
        found = f"{outliers:,} of its replies have over ten times its usual KL"
        warnings.append(f"The control looks broken: {found}, and the limits were fitted to allow them.")
    unchecked = noise.unchecked.total()
    if unchecked > 0.1 * (unchecked + noise.replies):
        causes = ", ".join(f"{reason} ({count:,})" for reason, count in noise.unchecked.most_common(3))
        warnings.append(
            f"{unchecked:,} requests were not checked, so the limits may not suit them: {causes}."
        )
    return warnings
