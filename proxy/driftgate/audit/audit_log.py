"""The log event that each audit becomes. It holds numbers and driftgate's own words, never a client's."""

import structlog

from driftgate.evidence import CONTROL, Reason, Record

log = structlog.get_logger()

_HEADLINES = {"mean_kl": ("kl", "mean"), "mean_drift": ("drift", "mean"), "max_gap": ("agreement", "max_gap")}


def headline_measures(record: Record) -> dict[str, float]:
    """The worst choice's value of each headline measure that was taken."""
    taken = {
        label: [choice.measures[check][name] for choice in record.choices if check in choice.measures]
        for label, (check, name) in _HEADLINES.items()
    }
    return {label: float(f"{max(values):.3g}") for label, values in taken.items() if values}


def log_audit(record: Record, run_id: str | None) -> None:
    first = record.findings[0] if record.findings else None
    fields = {
        "outcome": record.outcome,
        "message": "; ".join(finding.message for finding in record.findings[:4]) or None,
        "reason": record.reason,
        "detail": record.detail,
        **(
            {"check": first.check, "position": first.position, "value": first.value, "limit": first.limit}
            if first
            else {}
        ),
        "control": CONTROL in record.traits.drawn or None,
        "withheld": record.withheld or None,
        "prompt_tokens": record.traits.prompt_tokens,
        "reply_tokens": record.traits.reply_tokens,
        "checked_tokens": sum(choice.checked for choice in record.choices) or None,
        **headline_measures(record),
        "source": record.source,
        "traceparent": record.traceparent,
        "request_id": record.request_id,
        "id": record.id,
        "run": run_id,
    }
    routine = record.outcome in ("clean", "skipped") and record.reason != Reason.MODEL_UNMAPPED
    emit = log.info if routine else log.warning
    emit("audit", **{name: value for name, value in fields.items() if value is not None})
