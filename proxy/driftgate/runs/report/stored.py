"""Builds a `View` from the ledger alone, with no running proxy."""

import re
import time
from dataclasses import asdict, replace

from driftgate.core.config import ConfigError
from driftgate.core.evidence.binding import WITH_BASELINE, without_detail
from driftgate.core.verdict import Situation, statement
from driftgate.runs.ledger import Ledger, StoredRun, history
from driftgate.runs.report.audits import look_up
from driftgate.runs.report.view import View

_WHY_NO_REPORT = {
    "compare": "which has no HTML report. Use its --json or --junit",
    "calibrate": "which sets no limits and so has no verdict. Replay the log under the policy that it wrote",
}
_UNFINISHED = (
    "The replay has not finished, or too much of its log was unreadable. "
    "If it was interrupted, run it again with --resume."
)
_AS_OF_LAST_AUDIT = "This is the replay's verdict as of its last audit, from the audits in the ledger."


def stored_view(ledger: Ledger, name: str, give_up_after: int) -> View:
    """The view of the latest run with that name or id. With no `name`, that of the latest run.

    A replay whose last `give_up_after` audits could not finish gave up, and so cannot pass.
    """
    found = ledger.latest_run(None, name)
    if found is None:
        raise ConfigError(f"{ledger.name} holds no audits" + (f" of a run named {name!r}" if name else ""))
    run, policy = found
    binding = run.binding
    if why := _WHY_NO_REPORT.get(binding.command):
        raise ConfigError(
            f"run {run.id} is from {binding.command}, {why}, or name a run of serve or replay with --run."
        )
    doubt = _unfinished(ledger, run)  # before loading, so that no finished shard lacks records
    fold = history.load(ledger, run.id, policy)
    offline, failures = binding.command != "serve", fold.overview.failures_in_a_row
    if offline and failures >= give_up_after:
        doubt = f"The replay gave up: its last {failures:,} audits could not finish."
    if run.successor:
        doubt = f"Run {run.successor} has replaced this run, so these audits may be of an earlier build."
    now = fold.overview.latest if offline else time.time()
    identity = binding.candidate or ""
    unsure = None if identity else "The candidate never said which build it is."
    build = binding.name, identity, without_detail(identity), *identity.split(" ")[1:2]
    situation = Situation(now, build, unsure, doubt, bool(run.tripped), unread={} if offline else None)
    situation = replace(situation, has_baseline=binding.inputs.startswith(WITH_BASELINE))
    about = {"id": run.id, "revision": run.revision, **asdict(binding)}
    view = View.of(fold, statement(fold.tally, situation) | {"run": about}, now)
    view.note = _AS_OF_LAST_AUDIT if offline else None
    view.audits = look_up(ledger, [each.id for each in view.worst])
    return view


def _unfinished(ledger: Ledger, run: StoredRun) -> str | None:
    """Says why a replay is incomplete. None if it is complete, or if the run is no replay."""
    if run.binding.command == "drill" and not ledger.finished_shards(run.id):
        return "The drill did not get through every kind of request."
    if run.binding.command != "replay":
        return None
    done = len(ledger.finished_shards(run.id))
    if not (sharded := re.search(r" in (\d+) shards$", run.binding.inputs)):
        return None if done else _UNFINISHED
    return None if done >= int(sharded[1]) else f"Only {done} of the {sharded[1]} shards have finished."
