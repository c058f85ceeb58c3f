"""The data that an audit works on (`tokens`) and leaves behind (`record`)."""

from driftgate.evidence.record import (
    CANDIDATE_FAILURES,
    LARGE_REQUEST_BYTES,
    OUTCOMES,
    AuditError,
    Binding,
    ChoiceResult,
    Cost,
    Finding,
    Method,
    Outcome,
    Record,
    Traits,
    Unauditable,
    fingerprint,
)
from driftgate.evidence.tokens import Decoding, Evidence, Floats, Reply, Row, Scores, Served

__all__ = [
    "CANDIDATE_FAILURES",
    "LARGE_REQUEST_BYTES",
    "OUTCOMES",
    "AuditError",
    "Binding",
    "ChoiceResult",
    "Cost",
    "Decoding",
    "Evidence",
    "Finding",
    "Floats",
    "Method",
    "Outcome",
    "Record",
    "Reply",
    "Row",
    "Scores",
    "Served",
    "Traits",
    "Unauditable",
    "fingerprint",
]
