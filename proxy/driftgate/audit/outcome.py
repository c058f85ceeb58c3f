"""Closing an audit's record, and deciding in block mode whether the client gets the reply."""

from typing import NamedTuple

from driftgate.core.evidence import CANDIDATE_FAILURES, AuditError, Reason, Record, Unauditable

SKIPS_DUE_TO_THE_REQUEST = (
    Reason.CLIENT_ERROR,
    Reason.REFUSAL_UNCHECKED,
    Reason.UNSUPPORTED_ROUTE,
    Reason.OPTION_MATTERS,
    Reason.MULTIMODAL,
    Reason.STATEFUL,
    Reason.HIDDEN_TOKENS,
    Reason.UNSUPPORTED_OPTION,
    Reason.ENCODED_REQUEST,
    Reason.TOO_LONG,
    Reason.CUT_SHORT,
    Reason.NO_CHECK_APPLIED,
    Reason.EMPTY_REPLY,
)
"""Skips that the request itself causes. An audit that judged nothing for any other reason is unfinished, and
`--on-unfinished reject` withholds its reply, unless the candidate itself failed the request."""


class HoldRule(NamedTuple):
    """Decides whether block mode withholds one held reply from its client."""

    blocking_checks: tuple[str, ...]
    reject_unfinished: bool
    overdue: bool = False
    """The relay stopped waiting, and has already treated the audit as unfinished."""
    awaits_shared: bool = False
    """A violation is replaced by the reference's answer unless the fault is shared, so wait to find out."""

    def blocked_by(self, record: Record) -> list[str]:
        checks = dict.fromkeys(finding.check for finding in record.findings)
        return [check for check in checks if check in self.blocking_checks]

    def withholds(self, record: Record) -> bool:
        if self.overdue:
            return self.reject_unfinished
        if self.blocked_by(record):
            return True
        # The client gets the candidate's own errors as they came. A garbled reply is not one of those.
        failed = record.reason in CANDIDATE_FAILURES and record.reason != Reason.CANDIDATE_BAD_REPLY
        excused = failed or record.reason in (None, *SKIPS_DUE_TO_THE_REQUEST)
        unjudged = record.outcome == "reference_fault" and not any(each.checked for each in record.choices)
        return self.reject_unfinished and (record.flagged or unjudged or not excused)


def close_record(record: Record, why: Exception | None, hold_rule: HoldRule | None = None) -> None:
    """Set the record's outcome from the exception `why`, if any, and note whether the reply is withheld."""
    if isinstance(why, Unauditable | AuditError):
        record.end_with(why)
    elif why is not None:
        record.outcome, record.reason, record.detail = "error", Reason.INTERNAL.value, _where(why)
    record.withheld = hold_rule is not None and hold_rule.withholds(record)


def _where(error: Exception) -> str:
    """Names a bug by its type and place, since its message could quote a prompt."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    place = f" in {trace.tb_frame.f_code.co_qualname}, line {trace.tb_lineno}" if trace else ""
    return type(error).__name__ + place
