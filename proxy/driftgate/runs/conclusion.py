"""A stored run's verdict and summary, from the ledger alone. By default they are as of its last audit."""

import re
from dataclasses import replace
from typing import Any

from driftgate.core.evidence.binding import WITH_BASELINE, without_detail
from driftgate.core.policy import Policy
from driftgate.core.verdict import Fold, Situation, statement
from driftgate.core.wire.jsontext import Json
from driftgate.runs.ledger import Ledger, LedgerError, StoredRun, history, summaries

GIVE_UP_AFTER = 100
"""A replay stops after this many audits in a row end in errors, since the rest would too."""

_SUMMARY_VERSION = 1
_UNFINISHED = (
    "The replay has not finished, or too much of its log was unreadable. "
    "If it was interrupted, run it again with --resume."
)


def concluded(run: StoredRun, fold: Fold, finished: int, now: float | None = None) -> Json:
    """The run's verdict object, as of `now` or else of its last audit.

    `finished` counts the run's finished shards. Read it before loading `fold`, or a shard could count as
    finished while the fold lacks its last records.
    """
    binding, failures = run.binding, fold.overview.failures_in_a_row
    offline, why_no_pass = binding.command != "serve", _unfinished(run, finished)
    if offline and failures >= GIVE_UP_AFTER:
        why_no_pass = f"The replay gave up: its last {failures:,} audits could not finish."
    identity = binding.candidate or ""
    why_undecided = None if identity else "The candidate never said which build it is."
    build = binding.name, identity, without_detail(identity), *identity.split(" ")[1:2]
    situation = Situation(now or fold.overview.latest, build, why_undecided, why_no_pass, bool(run.tripped))
    situation = replace(
        situation, unread={} if offline else None, has_baseline=binding.inputs.startswith(WITH_BASELINE)
    )
    return statement(fold.tally, situation) | {"run": run.as_json}


def summary(ledger: Ledger, run: StoredRun, policy: Policy) -> Json:
    """One entry of the list of runs. This blocks, and may raise `LedgerError`."""
    finished = len(ledger.finished_shards(run.id))
    stamp = f"{_SUMMARY_VERSION} {run.size} {finished} {run.tripped} {bool(run.binding.candidate)}"
    if (results := summaries.kept(ledger.database, run.id, stamp)) is None:
        try:
            results = _results(run, history.load(ledger, run.id, policy), finished)
        except LedgerError as error:
            if error.transient:
                raise
            results = _results(run, Fold(policy), 0) | {"reason": f"Its audits cannot be read: {error}"}
        else:
            summaries.keep(ledger.database, run.id, stamp, results)
    return run.as_json | {"started": run.started, "successor": run.successor, **results}


def _results(run: StoredRun, fold: Fold, finished: int) -> Json:
    overview, outcomes = fold.overview, fold.tally.outcomes
    verdict, reason = _verdict(run, fold, finished)
    judged = outcomes["clean"] + outcomes["violation"]
    means = {name: each.total / each.count if each.count else None for name, each in overview.totals.items()}
    surprised = [test for test in fold.tally.surprise.values() if test.tokens]
    measures: dict[str, Any] = {
        "violation_rate": outcomes["violation"] / judged if judged else None,
        "coverage": judged / overview.audits if overview.audits else None,
        "mean_kl": means["kl"],
        "mean_drift": means["drift"],
        "largest_drift": overview.totals["peak"].largest if overview.totals["peak"].count else None,
        "excess_surprise": sum(each.excess for each in surprised) / sum(each.tokens for each in surprised)
        if surprised
        else None,
    }
    when = (overview.failed_at or run.tripped) if verdict == "fail" else None
    return {
        "verdict": verdict,
        "reason": reason,
        "concluded": when or overview.latest or None,
        "audits": dict(outcomes),
        "measures": measures,
    }


def _verdict(run: StoredRun, fold: Fold, finished: int) -> tuple[str | None, str]:
    if run.binding.command == "calibrate":
        return None, "A calibration measures noise, and has no verdict."
    if run.binding.command != "compare":
        stated = concluded(run, fold, finished)
        return stated["verdict"], stated["reasons"][0]["message"]
    if violations := fold.tally.outcomes["violation"]:
        return "fail", f"{violations:,} of the recorded items are violations."
    if finished:
        return "pass", "Every recorded item was checked, and is clean."
    return "undecided", "No item is a violation, but the ledger does not show that all were checked."


def _unfinished(run: StoredRun, finished: int) -> str | None:
    """Says why a replay or a drill is incomplete. None if it is complete, or if the run is neither."""
    if run.binding.command == "drill" and not finished:
        return "The drill did not get through every kind of request."
    if run.binding.command != "replay":
        return None
    if not (sharded := re.search(r" in (\d+) shards$", run.binding.inputs)):
        return None if finished else _UNFINISHED
    return (
        None if finished >= int(sharded[1]) else f"Only {finished} of the {sharded[1]} shards have finished."
    )
