"""Why an audit ended without a judgement, and the exceptions that carry those reasons.

A reason's value is its name in lower case. Records store that string, so a member is never renamed.
"""

from enum import StrEnum, auto
from typing import Literal, Self

Role = Literal["candidate", "reference", "server"]
"""`server` is the one server that `driftgate record` talks to."""

CallFailure = Literal["unreachable", "timeout", "refused", "bad_reply", "lacks", "unknown"]


class Reason(StrEnum):
    # The request is of a kind that cannot be audited.
    CLIENT_ERROR = auto()
    ENCODED_REQUEST = auto()
    MULTIMODAL = auto()
    STATEFUL = auto()
    TOO_LARGE = auto()
    TOO_LONG = auto()
    UNSUPPORTED_OPTION = auto()
    UNSUPPORTED_ROUTE = auto()

    # The audit was interrupted, or could not start.
    CLIENT_LEFT = auto()
    DAMAGED_RECORD = auto()
    ENGINE_UNKNOWN = auto()
    FIELDS_REFUSED = auto()
    INTERNAL = auto()
    MODEL_UNMAPPED = auto()
    QUEUE_FULL = auto()
    SHUTDOWN = auto()
    THROTTLED = auto()

    # The reply holds too little evidence.
    CUT_SHORT = auto()
    EMPTY_REPLY = auto()
    HIDDEN_TOKENS = auto()
    NO_CHECK_APPLIED = auto()
    NO_TOKEN_IDS = auto()
    NOT_LOGPROBS = auto()

    # Something looks wrong, but an honest engine might have done the same.
    DEFAULTS_UNKNOWN = auto()
    DELIVERY_UNKNOWN = auto()
    LOGPROBS_UNKNOWN = auto()
    OPTION_MATTERS = auto()
    OPTION_UNSETTLED = auto()
    PROMPT_UNKNOWN = auto()
    REFUSAL_UNCHECKED = auto()
    TEXT_INCOMPLETE = auto()
    TOKENS_UNCERTAIN = auto()
    UNCONFIRMED = auto()

    # A recorded item cannot be compared.
    DEGENERATE_REPLY = auto()
    LENGTH_DIFFERS = auto()
    PROMPT_DIFFERS = auto()
    REFERENCE_NAN = auto()
    ROWS_TOO_SHORT = auto()

    # The client got no usable reply.
    CANDIDATE_BAD_REPLY = auto()
    CANDIDATE_BROKE_OFF = auto()
    CANDIDATE_ERROR = auto()
    CANDIDATE_REJECTED = auto()
    CANDIDATE_STALLED = auto()
    CANDIDATE_SWALLOWED = auto()

    # One of driftgate's own calls failed. There is one for each `Role` and `CallFailure`.
    CANDIDATE_LACKS = auto()
    CANDIDATE_REFUSED = auto()
    CANDIDATE_TIMEOUT = auto()
    CANDIDATE_UNKNOWN = auto()
    CANDIDATE_UNREACHABLE = auto()
    REFERENCE_BAD_REPLY = auto()
    REFERENCE_LACKS = auto()
    REFERENCE_REFUSED = auto()
    REFERENCE_TIMEOUT = auto()
    REFERENCE_UNKNOWN = auto()
    REFERENCE_UNREACHABLE = auto()
    SERVER_BAD_REPLY = auto()
    SERVER_LACKS = auto()
    SERVER_REFUSED = auto()
    SERVER_TIMEOUT = auto()
    SERVER_UNKNOWN = auto()
    SERVER_UNREACHABLE = auto()

    @classmethod
    def of_call(cls, role: Role, failure: CallFailure) -> Self:
        return cls(f"{role}_{failure}")


CANDIDATE_FAILURES = (
    Reason.CANDIDATE_ERROR,
    Reason.CANDIDATE_BROKE_OFF,
    Reason.CANDIDATE_BAD_REPLY,
    Reason.CANDIDATE_REJECTED,
    Reason.CANDIDATE_STALLED,
    Reason.CANDIDATE_SWALLOWED,
)
"""The reasons which say that the client got no usable reply. They count against `pass`, not toward `fail`."""


class Unauditable(Exception):
    """The reply cannot be audited, through nobody's fault. The outcome is `skipped`."""

    def __init__(self, reason: Reason, detail: str | None = None) -> None:
        super().__init__(detail or reason)
        self.reason = reason
        self.detail = detail


class Neutral(Unauditable):
    """A skip that says nothing about the candidate, and so counts neither for nor against a pass."""


class AuditError(Exception):
    """The audit could not finish. The outcome is `error`, and `reason` starts with who is at fault."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail


class Unavailable(AuditError):
    """The candidate was down or overloaded, so the failure does not depend on the request's content."""
