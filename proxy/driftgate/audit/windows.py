"""Judging the start of a stream while the candidate is still writing it, for `--hold window`.

A stream is released a *window* of tokens at a time. To check a window is to audit all that has come so far,
on a record that is then thrown away. Many such checks must not convict more often than one audit would. So a
window convicts only on a finding that the whole reply is sure to have too. Any other finding keeps the text
held, until a later window or the audit of the whole reply settles it.
"""

from dataclasses import dataclass, field
from typing import Literal

from driftgate.core.checks.result import first_difference
from driftgate.core.evidence import CANDIDATE_FAILURES, Cost, Finding, Reason, Record, Row, Served
from driftgate.core.policy import Policy
from driftgate.engines.base import fresh_salt

_AT_ONE_POSITION = ("agreement", "drift", "prompt", "sampling")
_NEVER_JUDGED = (
    Reason.TOO_LONG,
    Reason.MULTIMODAL,
    Reason.STATEFUL,
    Reason.UNSUPPORTED_OPTION,
    Reason.OPTION_MATTERS,
    Reason.HIDDEN_TOKENS,
    Reason.NO_CHECK_APPLIED,
)
"""The audit of the whole reply would skip it for these reasons and release it, so holding gains nothing."""


WindowAdvice = Literal["release", "hold", "suspect", "convict", "unfinished"]
"""`suspect` is a `hold` for something that looks wrong."""


@dataclass(slots=True)
class WindowChecks:
    """What the checks of one stream's windows pass on to the next, and to the audit of the whole reply."""

    salt: str = field(default_factory=fresh_salt)
    cost: Cost = field(default_factory=Cost)
    convicted: Record | None = None
    _probed: dict[int, tuple[list[int], dict[int, Row]]] = field(default_factory=dict)
    """By choice: its prompt and tokens when it was last screened, and the reference's rows."""

    def rows_for(self, served: Served) -> dict[int, Row]:
        """The saved rows whose tokens are unchanged. Text may be tokenised differently once more has come."""
        ids, rows = self._probed.get(served.index, ([], {}))
        same = first_difference(ids, served.prompt_ids + served.token_ids) - len(served.prompt_ids)
        return {at: row for at, row in rows.items() if at < same}

    def keep(self, served: Served, rows: dict[int, Row]) -> None:
        self._probed[served.index] = served.prompt_ids + served.token_ids, rows


def advice_on_window(record: Record, policy: Policy) -> WindowAdvice:
    """What the relay should do with a window, given the record of its audit.

    An audit from text alone never convicts early, since it needs the usage, which ends the stream.
    """
    if blocking := [each for each in record.findings if policy.action(each.check) == "block"]:
        lasting = record.evidence != "text" and any(_lasts(each, policy) for each in blocking)
        return "convict" if lasting else "suspect"
    if record.outcome == "error" and record.reason not in CANDIDATE_FAILURES:
        return "unfinished"
    if record.flagged:
        return "suspect"
    return "release" if record.outcome in ("clean", "violation") or record.reason in _NEVER_JUDGED else "hold"


def _lasts(finding: Finding, policy: Policy) -> bool:
    """Whether the finding must also hold for the whole reply.

    More tokens can dilute a mean, or raise the number of positions that `spare_fraction` excuses.
    """
    spares = getattr(getattr(policy, finding.check), "spare_fraction", 0)
    certain = finding.check in _AT_ONE_POSITION or (finding.check == "health" and finding.gross)
    return certain and not (finding.pooled or spares)
