"""Compares the candidate with a trusted build's recording: on each new run, and then at intervals.

A round takes a few prompts, and at least one of each kind that the recording has. If one of them differs, the
round goes on with more of that kind, until the run has failed or those are used up.
"""

import asyncio
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import chain, zip_longest
from pathlib import Path

from driftgate.audit.baseline.item import ItemComparison, ends_by_itself, opens_json
from driftgate.audit.calls.throttle import Throttle
from driftgate.audit.outcome import close_record
from driftgate.core.config import ConfigError, printable
from driftgate.core.evidence import BASELINE, Record, Traits, fingerprint
from driftgate.engines import Server
from driftgate.engines.server import FIRST_TRY_SECONDS
from driftgate.runs.recorder import Recorder
from driftgate.runs.recordings import Item, Recording, open_recording
from driftgate.runs.run import Run
from driftgate.settings import AuditSettings, ServeSettings

PROMPTS_PER_ROUND = 8
PROMPTS_AFTER_FINDING = 64
"""How many more prompts of the same kind are sent after a finding. If all are clean, that is enough to show
that the one finding is within the default budget."""
INTERVAL_SECONDS = 600
RETRY_SECONDS = 30
"""The pause after a round in which the candidate failed a request. It doubles, up to `INTERVAL_SECONDS`."""
_POLL_SECONDS = 0.2
_MAX_ERRORS = 3


class Baseline:
    def __init__(
        self,
        recording: Recording,
        settings: AuditSettings,
        candidate: Server,
        recorder: Recorder,
        throttle: Throttle,
        waived: Callable[[], tuple[str, ...]],
    ) -> None:
        """`throttle` keeps the rounds to their share of the candidate's time."""
        self._recording, self._settings, self._waived = recording, settings, waived
        self._candidate, self._recorder, self._throttle = candidate, recorder, throttle
        self._scope = settings.breaker_scope if isinstance(settings, ServeSettings) else "run"
        self._kinds: dict[str, list[str]] = defaultdict(list)
        """The prompts of each kind, by the names that their records have: KIND/KEY."""
        for key in recording:
            self._kinds[kind := _kind(recording[key])].append(f"{kind}/{key}")
        self._tried: Run | None = None
        self._rng = random.SystemRandom()

    async def tried(self) -> None:
        """Wait until a round has been tried in the current run, unless the candidate is down."""
        while (run := self._ready_run()) and run is not self._tried:
            await asyncio.sleep(_POLL_SECONDS / 4)

    async def watch(self) -> None:
        ended, failures = 0.0, 0
        while True:
            pause = (
                min(INTERVAL_SECONDS, RETRY_SECONDS * 2 ** (failures - 1)) if failures else INTERVAL_SECONDS
            )
            if (run := self._ready_run()) and (run is not self._tried or time.monotonic() >= ended + pause):
                errors = await self._round(run)
                if self._ready_run() is run:
                    self._tried, ended, failures = (
                        run,
                        time.monotonic(),
                        min(failures + 1, 10) if errors else 0,
                    )
            await asyncio.sleep(_POLL_SECONDS)

    def _ready_run(self) -> Run | None:
        run, candidate = self._recorder.run, self._candidate
        return run if candidate.engine and not candidate.problem and run.loaded else None

    def _is_settled(self, run: Run) -> bool:
        """Whether the run has failed for all traffic. If a scoped breaker lets some through, rounds go on."""
        culprits = run.tally.culprits.get(self._scope)
        return run.tally.fail.failed and (culprits is None or culprits.everybody)

    async def _round(self, run: Run) -> int:
        """Returns how many requests the candidate failed."""
        waiting, followed_up, errors = self._drawn(run), set[str](), 0
        while waiting and errors < _MAX_ERRORS and not self._is_settled(run):
            await asyncio.sleep(self._throttle.delay(0, time.monotonic()))
            if self._ready_run() is not run:
                break
            record = await self._compared(run, name := waiting.popleft())
            errors += record.outcome == "error"
            if record.findings and (kind := name.partition("/")[0]) not in followed_up:
                followed_up.add(kind)
                unsent = [
                    each for each in self._kinds[kind] if each != name and each not in run.tally.baseline
                ]
                waiting = deque(dict.fromkeys([*unsent[:PROMPTS_AFTER_FINDING], *waiting]))
            record.ends_round = not waiting
            self._recorder.add(run, record, recorded := asyncio.Event())
            await recorded.wait()
        return errors

    def _drawn(self, run: Run) -> deque[str]:
        """A round's prompts: a random draw across the kinds, plus some that were violations or unjudged."""
        kinds = [self._rng.sample(names, len(names)) for names in self._kinds.values()]
        in_turns = [name for name in chain(*zip_longest(*kinds)) if name]
        again = [name for name in in_turns if run.tally.baseline.get(name) in ("violation", "unjudged")]
        drawn = in_turns[: max(PROMPTS_PER_ROUND, len(kinds))]
        return deque(dict.fromkeys([*drawn, *again[:PROMPTS_PER_ROUND]]))

    async def _compared(self, run: Run, name: str) -> Record:
        engine, item, why = self._candidate.engine, self._recording[name.partition("/")[2]], None
        assert engine is not None
        record = Record(source=f"baseline {printable(item.source)}", item=name, waived=self._waived())
        record.traits = Traits(item.endpoint, drawn=(BASELINE,), greedy=True)
        record.prompt_fingerprint, record.by_itself = item.key, self._settings.audits_itself
        policy, start = run.policy.without(record.waived), time.monotonic()
        try:
            await ItemComparison(item, self._recording.origin, engine, policy, self._settings.model_map).run(
                record
            )
        except Exception as error:
            why = error
        self._throttle.took(time.monotonic() - start)
        # Check the build again: if the candidate was just replaced, the findings may be the new build's.
        if record.findings:
            await self._candidate.identify(FIRST_TRY_SECONDS)
        record.build_changed = run is not self._recorder.run
        close_record(record, why)
        return record


def open_baseline(path: Path) -> Recording:
    if (recording := open_recording(path)).origin.source != "server":
        raise ConfigError(f"{recording.name}: a golden file has no requests to send. Use driftgate record.")
    return recording


def _kind(item: Item) -> str:
    """A key for prompts that are likely to show the same faults. Lengths are grouped by factors of 4."""
    depth = ((len(item.prompt_ids) // 256).bit_length() + 1) // 2
    traits = item.model, item.endpoint, item.decoding.steered, bool(item.request.get("tools")), depth
    checks = ends_by_itself(item), opens_json(item)
    return fingerprint(repr((traits, checks)).encode(errors="replace"))
