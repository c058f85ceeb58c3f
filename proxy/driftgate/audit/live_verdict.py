"""A run's verdict, with what only a running auditor knows: the servers' health and the open audits."""

from dataclasses import replace
from typing import Any

from driftgate.audit.collecting.step_down import StepDown
from driftgate.core.evidence import Reason
from driftgate.core.verdict import Situation
from driftgate.core.verdict.forecast import seconds_to_verdict
from driftgate.engines.server import Server
from driftgate.runs.recorder import Recorder
from driftgate.runs.run import Run


def live_verdict(
    recorder: Recorder, situation: Situation, candidate: Server, reference: Server, step_down: StepDown
) -> dict[str, Any]:
    now, problem = situation.now, candidate.problem
    if candidate.engine is None:  # a resumed run may belong to the previous build
        why = problem.detail if problem else "it has not answered"
        situation = replace(situation, why_undecided=f"The candidate's build is not known: {why}")
    elif problem and problem.reason != Reason.CANDIDATE_TIMEOUT:  # a busy server is slow, not gone
        why_no_pass = f"The candidate is down, or is being replaced: {problem.detail}"
        situation = replace(situation, why_no_pass=why_no_pass)
    stepped_down = tuple(step_down.notes(now))
    overdue = _overdue(recorder.run, now)
    stated = recorder.verdict(replace(situation, overdue=overdue, blind_spots=stepped_down))
    return stated | {
        "seconds_to_verdict": seconds_to_verdict(recorder.run.fold, stated, now),
        "stepped_down": list(stepped_down),
        "servers": {each.connection.role: each.trouble for each in (candidate, reference)},
        "reference_silent_seconds": round(reference.connection.silent_seconds),
    }


def _overdue(run: Run, now: float) -> int:
    """How many open audits are late. A hung reply has no record until its client gives up."""
    rules = run.policy.verdict
    # The usual duration ignores the slowest replies, as long as they are under half the budget.
    usual = sorted(run.durations)[-1 - int(len(run.durations) * rules.budget / 2)] if run.durations else 0
    return run.open_before(now - max(rules.stall_seconds, 2 * usual))
