"""Converts older checkpoints. They cannot be recomputed, since their records may have been deleted."""

from collections import Counter
from typing import Any

from driftgate.core.evidence import CANDIDATE_FAILURES, Reason


def from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    """Version 1 did not store kinds of traffic, arrival order or neutral skips, so those start empty.

    The rate among requests is rebuilt from its outcome totals, which include oversampled requests.
    """
    outcomes, unaudited = old["outcomes"], Counter(old["unaudited"])
    checked = outcomes["clean"] + outcomes["violation"]
    bad = max(outcomes["violation"], old["against"]) + sum(unaudited[each] for each in CANDIDATE_FAILURES)
    flags = zip(old["checked"]["_values"], old["candidate_failures"]["_values"], strict=True)
    causes = [None if fine else Reason.CANDIDATE_ERROR if failed else "unrecorded" for fine, failed in flags]
    totals = {None: checked, "reference_fault": outcomes["reference_fault"], **unaudited}
    evidence = {
        "replies": _rate(old["evidence"], old["against"]),
        "requests": _rate(outcomes["clean"] + bad, bad),
        "traffic": {
            "latest": [[[], cause] for cause in causes],
            "ever": [[[[], cause], count] for cause, count in totals.items() if count],
        },
        "controls": [],
    }
    return old | {
        "as_audited": evidence,
        "as_arrived": evidence,
        "order": {"waiting": [], "filed": 0, "oldest_open": None},
        "neutral": {},
        "controls": {},
        "unverified": {},
        "tokens_scored": [0, 0],
    }


def _rate(audits: int, against: int) -> dict[str, Any]:
    return {"audits": audits, "against": against, "lapses": 0, "since_lapse": [0, 0], "_bad_at": []}
