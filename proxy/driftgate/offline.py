"""The offline commands from their settings to their verdict, for the command line and the Python API
alike."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from driftgate import compare as comparing
from driftgate.audit import Auditor
from driftgate.config import ConfigError, require_writable
from driftgate.evidence import Progress, Record
from driftgate.ledger import Ledger
from driftgate.ledger.history import open_existing
from driftgate.logs import Inputs
from driftgate.policy import Policy, load_policy
from driftgate.recordings import open_recording
from driftgate.replay import Replay
from driftgate.report import write_junit
from driftgate.settings import CompareSettings, ReplaySettings

Report = Callable[[Progress], None]


async def replay(
    settings: ReplaySettings,
    logs: Sequence[str | Path],
    report: Report,
    policy: Policy | None = None,
    command: str = "replay",
) -> dict[str, Any]:
    _clear_junit(settings, logs)
    policy = policy or load_policy(settings.policy)
    inputs = Inputs(logs, settings.body_field, settings.limit)
    about = f"{inputs.names} {settings.model} {settings.model_map} {settings.body_field}"
    if settings.shard:
        if not settings.run:
            raise ConfigError(
                "--shard needs --run, with a name that this job's shards share and no other has"
            )
        about += f" in {settings.shard.of} shards"
        settings = settings.model_copy(update={"resume": True})
    async with Auditor(settings, policy, command=command, resume=settings.resume, inputs=about) as auditor:
        verdict = await Replay(auditor, settings, inputs).run(report)
    if settings.junit:
        write_junit(settings.junit, verdict)
    return verdict


async def compare(settings: CompareSettings, paths: Sequence[str | Path], report: Report) -> dict[str, Any]:
    _clear_junit(settings, paths)
    policy = _comparison_policy(settings, two_runs=not (settings.candidate or settings.reference))
    recordings = [open_recording(path) for path in paths]
    verdict = await comparing.compare(settings, policy, recordings, settings.resume, report)
    if settings.junit:
        write_junit(settings.junit, verdict, item_records(settings.ledger, verdict["run"]["id"]))
    return verdict


def _clear_junit(settings: ReplaySettings | CompareSettings, inputs: Sequence[str | Path]) -> None:
    """An earlier run's file must not be left to speak for a run that ends in an error."""
    if settings.junit:
        require_writable(settings.junit, spare=[*inputs, settings.policy, Ledger(settings.ledger).path])
        if settings.junit.is_file():
            settings.junit.write_bytes(b"")


def item_records(location: str, run_id: str) -> list[Record]:
    """The last record of each item of a comparison."""
    return list({record.item: record for record in stored_records(location, run_id)}.values())


def _comparison_policy(settings: CompareSettings, two_runs: bool) -> Policy:
    bound = {} if settings.max_kl is None else {"divergence": {"action": "block", "max_kl": settings.max_kl}}
    usual = "first-divergence" if bound else "fp32" if two_runs else "default"
    return load_policy(settings.policy if "policy" in settings.model_fields_set else usual, bound)


def stored_records(location: str, run_id: str) -> Iterator[Record]:
    with open_existing(location) as ledger:
        yield from ledger.records(run_id)
