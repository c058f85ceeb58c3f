"""The end of one shard of a replay. A part of a log must not pass for the whole."""

import asyncio
import time
from contextlib import suppress

from driftgate.audit.recorder import POLL_SECONDS, Recorder
from driftgate.ledger import LedgerError
from driftgate.settings import Shard


async def wait_for_other_shards(recorder: Recorder, shard: Shard, seconds: float) -> str | None:
    """Returns what still holds a pass back, if anything. A fail is final, so it ends the wait."""
    deadline, done = time.monotonic() + seconds, set[int]()
    while True:
        with suppress(LedgerError):
            if recorder.run.id and not (recorder.unsaved or recorder.lost):
                done = await asyncio.to_thread(recorder.ledger.finish_shard, recorder.run.id, shard.number)
        asked = time.monotonic()
        await recorder.settle()
        if recorder.run.tally.fail.failed or (len(done) == shard.of and recorder.run.heard >= asked):
            return None
        if time.monotonic() >= deadline:
            return f"Only {len(done)} of the {shard.of} shards have finished."
        await asyncio.sleep(POLL_SECONDS)
