"""Builds a `View` from the ledger alone, with no running proxy."""

import time

from driftgate.core.config import ConfigError
from driftgate.core.policy import Policy
from driftgate.runs.conclusion import concluded
from driftgate.runs.ledger import Ledger, StoredRun, history
from driftgate.runs.report.audits import look_up
from driftgate.runs.report.view import View

WHY_NO_REPORT = {
    "compare": "which has no HTML report. Use its --json or --junit",
    "calibrate": "which sets no limits and so has no verdict. Replay the log under the policy that it wrote",
}


def stored_view(ledger: Ledger, name: str) -> View:
    """The view of the latest run whose name is `name` or whose id starts with it. "" matches every run."""
    found = ledger.latest_run(None, name)
    if found is None:
        raise ConfigError(f"{ledger.name} holds no audits" + (f" of a run named {name!r}" if name else ""))
    if not name:
        found = ledger.empty_run_after(found[0]) or found
    return view_of_run(ledger, *found)


def view_of_run(ledger: Ledger, run: StoredRun, policy: Policy) -> View:
    if why := WHY_NO_REPORT.get(run.binding.command):
        raise ConfigError(
            f"run {run.id} is from {run.binding.command}, {why}, or name a run of serve or replay with --run."
        )
    finished = len(ledger.finished_shards(run.id))  # before loading, so that no finished shard lacks records
    fold = history.load(ledger, run.id, policy)
    verdict = concluded(run, fold, finished)
    view = View.of(fold, verdict, fold.overview.latest or run.started)
    if run.binding.command != "serve":
        view.note = f"This is the {run.binding.command}'s verdict as of its last audit, from the ledger."
    elif verdict["verdict"] == "pass":
        view.expired = bool(run.successor) or concluded(run, fold, 0, time.time())["verdict"] != "pass"
    view.started, view.successor, view.ledger = run.started, run.successor, ledger.name
    view.previous = ledger.run_before(run.id, run.binding, run.started)
    view.audits = look_up(ledger, [each.id for each in view.worst])
    return view
