"""What the top of a page says besides the verdict: trouble with the servers, and why the run is a new one."""

from typing import Any

from driftgate.core.evidence import Binding
from driftgate.core.evidence.binding import same_build
from driftgate.runs.ledger import StoredRun
from driftgate.runs.report.wording import duration


def reference_trouble(verdict: dict[str, Any]) -> str | None:
    """Why a running proxy cannot use its reference at present, or None if it can."""
    if problem := verdict["servers"]["reference"]:
        return str(problem)
    silent = verdict["reference_silent_seconds"]
    return f"it has left a call unanswered for {duration(silent)}" if silent else None


def warnings(verdict: dict[str, Any]) -> list[tuple[str, str]]:
    """A headline and a detail for each problem of a running proxy that its verdict's reasons do not state."""
    found = [
        ("The reference does not answer, so no new reply is checked.", reference_trouble(verdict)),
        ("The candidate does not answer.", verdict["servers"]["candidate"]),
        ("The ledger cannot be used.", verdict["ledger"]["problem"]),
    ]
    found += [
        (
            f"Preflight found a problem with the {each['trial']}.",
            ". ".join(filter(None, (each["detail"].rstrip("."), each["fix"]))),
        )
        for each in verdict["doctor"]["results"]
        if each["status"] in ("gap", "unfit")
    ]
    stated = " ".join(each["message"] for each in verdict["reasons"])
    return [(headline, detail) for headline, detail in found if detail and detail not in stated]


def what_changed(before: StoredRun, run: dict[str, Any]) -> str:
    """A headline that says why `run`, the verdict object's `run` key, replaced the run `before`."""
    old: Binding = before.binding
    renamed = (old.name, before.revision) != (run["name"], run["revision"])
    if renamed or not same_build(old.candidate, run["candidate"]):
        return "The build changed"
    if not same_build(old.reference, run["reference"]):
        return "The reference changed"
    return "The policy changed" if old.policy_hash != run["policy_hash"] else "A new run was started"
