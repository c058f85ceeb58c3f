"""Reading the tally of an older checkpoint, whose records may have been pruned."""

from collections import Counter
from typing import Any

from driftgate.evidence import CANDIDATE_FAILURES, Reason


def from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept no kinds of traffic and no order, and called no skip neutral.

    Its totals give the rate among requests. They include the audits of the heavier sampling rates.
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
