"""Writes a calibration as a commented TOML policy."""

import json
import textwrap
from datetime import UTC, date, datetime

from driftgate.core.config import printable
from driftgate.core.evidence import Binding
from driftgate.offline.calibration.limits import CONFIDENCE, MEAN_MARGIN, PEAK_MARGIN, Calibration


def bound_sentence(calibration: Calibration) -> str:
    sentence = (
        f"Sample size: {calibration.noise.replies:,} distinct replies. False-alarm bound: with "
        f"{CONFIDENCE:.0%} confidence, at most {calibration.false_alarm_bound:.1%} of such replies would be "
        "flagged, even without the margins."
    )
    budget = calibration.policy.verdict.budget
    if calibration.false_alarm_bound <= budget:
        return sentence
    needed = f"about {calibration.replies_for_budget:,} replies"
    return f"{sentence} To bring that bound within the budget of {100 * budget:g}% takes {needed}."


def policy_text(calibration: Calibration, binding: Binding) -> str:
    """Every key is written, so that the policy does not change when the shipped default does."""
    lines = [
        f"# Written by driftgate calibrate on {datetime.now(UTC).date()}.",
        f"# Control:   {printable(str(binding.candidate))}",
        f"# Reference: {printable(str(binding.reference))}",
        "#",
        f"# {'Measured noise, in nats':<24}"
        + "".join(f"{name:>10}" for name in ("mean", "median", "99%", "largest")),
        *(
            f"# {label:<24}" + "".join(f"{value:>10.2g}" for value in row)
            for label, row in calibration.noise.summary().items()
        ),
    ]
    method = (
        f"Limits on means are {MEAN_MARGIN:g} times what the sample needs, and limits on peaks "
        f"{PEAK_MARGIN:g} times. Each has a floor, for pairs with no noise. Over n tokens, a mean's limit is "
        "multiplied by 1 + slack_tokens / n."
    )
    warnings = [f"WARNING: {each}" for each in calibration.warnings]
    for paragraph in (bound_sentence(calibration), method, *warnings):
        lines += ["#", *textwrap.wrap(paragraph, 100, initial_indent="# ", subsequent_indent="# ")]

    tables = calibration.policy.model_dump(exclude={"version", "description", "waivers"}, exclude_none=True)
    lines += ["", "version = 1", f'description = "Calibrated on {calibration.noise.replies} replies."']
    for table, values in tables.items():
        lines += ["", f"[{table}]"]
        for key, value in values.items():
            lines.append(_toml_pair(key, value))
            if (table, key) in calibration.fitted:
                lines[-1] += f"  # fitted; was {getattr(getattr(calibration.base, table), key):g}"
    for waiver in calibration.policy.waivers:
        lines += ["", "[[waivers]]", *(_toml_pair(key, value) for key, value in waiver)]
    return "\n".join(lines) + "\n"


def _toml_pair(key: str, value: str | float | date | list[str] | dict[str, float]) -> str:
    if isinstance(value, dict):
        return f"{key} = {{ {', '.join(_toml_pair(*each) for each in value.items())} }}"
    return f"{key} = {json.dumps(value, ensure_ascii=False) if isinstance(value, str | list) else value}"
