"""The data that an audit works on (`tokens`) and leaves behind (`record`)."""

from driftgate.evidence.record import (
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
)
from driftgate.evidence.tokens import Decoding, Evidence, Floats, Reply, Row, Scores, Served

__all__ = [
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
]
