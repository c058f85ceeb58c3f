"""Starts and finishes one shard of a replay, so that a part of a log cannot pass for the whole.

The ledger notes which shards have finished. A replay that is not sharded is shard 0 of 1.
"""

import asyncio
import time
from contextlib import suppress

from driftgate.core.config import ConfigError
from driftgate.core.setting_types import Shard
from driftgate.runs.ledger import LedgerError
from driftgate.runs.recorder import POLL_SECONDS, Recorder

WHOLE = Shard(0, 1)


async def reopen(recorder: Recorder, shard: Shard) -> None:
    """Mark a resumed shard as unfinished, since its logs may have grown since it last finished."""
    assert recorder.run.id is not None
    try:
        await asyncio.to_thread(recorder.ledger.reopen_shard, recorder.run.id, shard.number)
    except LedgerError as error:
        raise ConfigError(f"the run cannot be resumed: {error}") from error


async def finish(recorder: Recorder, shard: Shard) -> set[int]:
    """Mark the shard as finished, and return all finished shards. Empty if any record is not stored."""
    with suppress(LedgerError):
        if recorder.run.id and not (recorder.unsaved or recorder.lost):
            return await asyncio.to_thread(recorder.ledger.finish_shard, recorder.run.id, shard.number)
    return set()


async def wait_for_other_shards(recorder: Recorder, shard: Shard, seconds: float) -> str | None:
    """Finish this shard and wait for the rest. Returns why a pass is ruled out if time runs out, else None.

    A fail is final, so it ends the wait.
    """
    deadline, done = time.monotonic() + seconds, set[int]()
    while True:
        done = await finish(recorder, shard) or done
        asked = time.monotonic()
        await recorder.settle()
        if recorder.run.tally.fail.failed or (len(done) == shard.of and recorder.run.synced_at >= asked):
            return None
        if time.monotonic() >= deadline:
            return f"Only {len(done)} of the {shard.of} shards have finished."
        await asyncio.sleep(POLL_SECONDS)
