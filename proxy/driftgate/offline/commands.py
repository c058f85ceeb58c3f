"""Runs `replay`, `drill` and `compare`, from settings to verdict. The CLI and `api.py` both call this."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from driftgate.audit import Auditor
from driftgate.core.config import ConfigError, require_writable
from driftgate.core.evidence import Progress, Record
from driftgate.core.policy import Policy, load_policy
from driftgate.offline import compare as comparing
from driftgate.offline.drill import Drill
from driftgate.offline.logs import Inputs
from driftgate.offline.replay import Replay
from driftgate.runs.ledger import Ledger
from driftgate.runs.ledger.history import open_existing
from driftgate.runs.recordings import open_recording
from driftgate.runs.report import write_junit
from driftgate.settings import CompareSettings, DrillSettings, ReplaySettings

OnProgress = Callable[[Progress], None]


async def replay(
    settings: ReplaySettings,
    logs: Sequence[str | Path],
    on_progress: OnProgress,
    policy: Policy | None = None,
    command: str = "replay",
    inputs: Inputs | None = None,
) -> dict[str, Any]:
    """`inputs`, if given, take the place of the logs."""
    _clear_junit(settings, logs)
    policy = policy or load_policy(settings.policy)
    inputs = inputs or Inputs(logs, settings.body_field, settings.limit)
    about = f"{inputs.names} {settings.model} {settings.model_map} {settings.body_field}"
    if settings.shard:
        if not settings.run:
            raise ConfigError("--shard needs --run: give this job's shards one name that no other job has")
        about += f" in {settings.shard.of} shards"
        settings = settings.model_copy(update={"resume": True})
    async with Auditor(settings, policy, command=command, resume=settings.resume, inputs=about) as auditor:
        verdict = await Replay(auditor, settings, inputs).run(on_progress)
    if settings.junit:
        write_junit(settings.junit, verdict)
    return verdict


async def drill(settings: DrillSettings, on_progress: OnProgress) -> dict[str, Any]:
    _clear_junit(settings, [])
    policy, about = (
        load_policy(settings.policy),
        f"seed {settings.seed} {settings.model} {settings.model_map}",
    )
    async with Auditor(settings, policy, command="drill", resume=False, inputs=about) as auditor:
        verdict = await Drill(auditor, settings, on_progress).run()
    if settings.junit:
        write_junit(settings.junit, verdict)
    return verdict


async def compare(
    settings: CompareSettings, paths: Sequence[str | Path], on_progress: OnProgress
) -> dict[str, Any]:
    _clear_junit(settings, paths)
    policy = _comparison_policy(settings, two_runs=not (settings.candidate or settings.reference))
    recordings = [open_recording(path) for path in paths]
    verdict = await comparing.compare(settings, policy, recordings, settings.resume, on_progress)
    if settings.junit:
        write_junit(settings.junit, verdict, item_records(settings.ledger, verdict["run"]["id"]))
    return verdict


def _clear_junit(
    settings: ReplaySettings | CompareSettings | DrillSettings, inputs: Sequence[str | Path]
) -> None:
    """Empty the JUnit file first, so that CI cannot read an earlier result if this run ends in an error."""
    if settings.junit:
        require_writable(
            settings.junit,
            must_not_overwrite=[
                *inputs,
                getattr(settings, "baseline", None),
                settings.policy,
                Ledger(settings.ledger).path,
            ],
        )
        if settings.junit.is_file():
            settings.junit.write_bytes(b"")


def item_records(location: str, run_id: str) -> list[Record]:
    """The last record of each item of a comparison."""
    return list({record.item: record for record in stored_records(location, run_id)}.values())


def _comparison_policy(settings: CompareSettings, two_runs: bool) -> Policy:
    bound = {} if settings.max_kl is None else {"divergence": {"action": "block", "max_kl": settings.max_kl}}
    default = "first-divergence" if bound else "fp32" if two_runs else "default"
    return load_policy(settings.policy if "policy" in settings.model_fields_set else default, bound)


def stored_records(location: str, run_id: str) -> Iterator[Record]:
    with open_existing(location) as ledger:
        yield from ledger.records(run_id)
