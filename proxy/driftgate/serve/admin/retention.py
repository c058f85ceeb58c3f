"""`--keep-days`: deletes old audits from the ledger."""

import asyncio
import time

import structlog

from driftgate.runs.ledger import Ledger, LedgerError, OtherBuild, history

PRUNE_SECONDS = 3600

log = structlog.get_logger()


async def prune_hourly(ledger: Ledger, days: float) -> None:
    while True:
        batches, deleted = history.prune(ledger, time.time() - days * 86_400), 0
        try:
            while (count := await asyncio.to_thread(next, batches, None)) is not None:
                deleted += count
                await asyncio.sleep(0.05)  # let the recorder take the ledger's lock between batches
        except (LedgerError, OtherBuild) as error:
            log.warning("not pruned", detail=str(error))
        if deleted:
            log.info("pruned", records=deleted)
        await asyncio.sleep(PRUNE_SECONDS)
