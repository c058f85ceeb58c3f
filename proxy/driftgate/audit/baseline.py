"""Holds the candidate against a trusted build's recording: on each new run, and then at intervals.

A round takes a few prompts, and at least one of each kind that the recording has. If one of them differs, the
round goes on, with more of that kind first, until the run has failed or the recording is used up.
"""

import asyncio
import random
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from itertools import chain, zip_longest
from pathlib import Path

from driftgate.core.config import ConfigError
from driftgate.core.evidence import Record
from driftgate.runs.recordings import Item, open_recording
from driftgate.runs.run import Run

PROMPTS_PER_ROUND = 8
MAX_PROMPTS = 200
"""The most that a round sends, however many differ."""
INTERVAL_SECONDS = 600
RETRY_SECONDS = 30
"""The pause after a round in which the candidate did not answer."""
_POLL_SECONDS = 0.2
_MAX_ERRORS = 3

Check = Callable[[Run, Item], Awaitable[Record]]
"""Compares one item, and returns its record once the run has counted it."""


class Baseline:
    def __init__(self, path: Path) -> None:
        self.recording = recording = open_recording(path)
        if recording.origin.source != "server":
            raise ConfigError(
                f"{recording.name}: a golden file has no requests to send. Use driftgate record."
            )
        kinds: dict[object, list[str]] = defaultdict(list)
        for key in recording:
            kinds[_kind(recording[key])].append(key)
        self._kinds = list(kinds.values())
        self.checked: Run | None = None
        """The latest run in which a round has ended."""
        self._rng = random.SystemRandom()

    async def watch(self, ready_run: Callable[[], Run | None], check: Check) -> None:
        """`ready_run` gives the current run, or None while the candidate is down."""
        clock, ended, answered = asyncio.get_running_loop().time, 0.0, True
        while True:
            due = clock() >= ended + (INTERVAL_SECONDS if answered else RETRY_SECONDS)
            if (run := ready_run()) and (due or run is not self.checked):
                answered = await self._round(run, ready_run, check)
                self.checked, ended = run, clock()
            await asyncio.sleep(_POLL_SECONDS)

    async def _round(self, run: Run, ready_run: Callable[[], Run | None], check: Check) -> bool:
        """False if the candidate failed a request. Prompts that were not clean before go first."""
        kinds = [self._rng.sample(keys, len(keys)) for keys in self._kinds]
        unsettled = [key for key, state in run.tally.baseline.items() if state in ("violation", "unjudged")]
        in_turns = (key for key in chain(*zip_longest(*kinds)) if key)
        waiting = deque(key for key in dict.fromkeys([*unsettled, *in_turns]) if key in self.recording)
        wanted, sent, errors = max(PROMPTS_PER_ROUND, len(kinds)) + len(unsettled), 0, 0
        while waiting and sent < min(wanted, MAX_PROMPTS) and errors < _MAX_ERRORS:
            if run.tally.fail.failed or ready_run() is not run:
                break
            record = await check(run, self.recording[key := waiting.popleft()])
            sent, errors = sent + 1, errors + (record.outcome == "error")
            if record.outcome != "clean" and not record.neutral:
                alike = set(next(keys for keys in kinds if key in keys))
                wanted, waiting = MAX_PROMPTS, deque(sorted(waiting, key=lambda each: each not in alike))
        return not errors


def _kind(item: Item) -> object:
    """Prompts of one kind are likely to show the same faults. Lengths differ in kind by a factor of 4."""
    depth = (len(item.prompt_ids) // 256).bit_length()
    return item.model, item.endpoint, item.decoding.steered, bool(item.request.get("tools")), (depth + 1) // 2
