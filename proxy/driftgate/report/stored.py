"""The view of a run in the ledger."""

import re
import time
from dataclasses import asdict

from driftgate.config import ConfigError
from driftgate.evidence.binding import without_detail
from driftgate.ledger import Ledger, StoredRun, history
from driftgate.report.audits import look_up
from driftgate.report.view import View
from driftgate.verdict import Situation, statement

_NO_PAGE = {
    "compare": "whose verdict is on a fixed set of items and not on a rate. Use its --json or --junit",
    "calibrate": "which sets no limits and so has no verdict. Replay the log under the policy that it wrote",
}
_UNFINISHED = (
    "The replay has not finished, or too much of its log was unreadable. "
    "If it was interrupted, give it --resume."
)
_AS_OF_LAST_AUDIT = "This replay is stated as of its last audit, on the audits that the ledger holds."


def stored_view(ledger: Ledger, name: str, give_up_after: int) -> View:
    """The latest run, or the latest with that name or id.

    A replay that ends in `give_up_after` failed audits gave up, and so has not passed.
    """
    found = ledger.latest_run(None, name)
    if found is None:
        raise ConfigError(f"{ledger.name} holds no audits" + (f" of a run named {name!r}" if name else ""))
    run, policy = found
    binding = run.binding
    if why := _NO_PAGE.get(binding.command):
        raise ConfigError(
            f"run {run.id} is from {binding.command}, {why}, or name a run of serve or replay with --run."
        )
    doubt = _unfinished(ledger, run)  # first, so that a shard counted as finished is all in the fold
    fold = history.load(ledger, run.id, policy)
    offline, failures = binding.command != "serve", fold.overview.failures_in_a_row
    if offline and failures >= give_up_after:
        doubt = f"The replay gave up: its last {failures:,} audits could not finish."
    if run.successor:
        doubt = f"Run {run.successor} has taken this one's place, so these audits may be of an earlier build."
    now = fold.overview.latest if offline else time.time()
    identity = binding.candidate or ""
    unsure = None if identity else "The candidate never said which build it is."
    build = binding.name, identity, without_detail(identity), *identity.split(" ")[1:2]
    situation = Situation(
        now, build, unsure, doubt, tripped=bool(run.tripped), unread={} if offline else None
    )
    about = {"id": run.id, "revision": run.revision, **asdict(binding)}
    view = View.of(fold, statement(fold.tally, situation) | {"run": about}, now)
    view.note = _AS_OF_LAST_AUDIT if offline else None
    view.audits = look_up(ledger, [each.id for each in view.worst])
    return view


def _unfinished(ledger: Ledger, run: StoredRun) -> str | None:
    if run.binding.command != "replay":
        return None
    done = len(ledger.finished_shards(run.id))
    if not (sharded := re.search(r" in (\d+) shards$", run.binding.inputs)):
        return None if done else _UNFINISHED
    return None if done >= int(sharded[1]) else f"Only {done} of the {sharded[1]} shards have finished."
