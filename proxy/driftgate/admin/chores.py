"""What a proxy does by the clock: announcing a changed verdict, and pruning the ledger."""

import asyncio
import html
import time
from typing import Any

import aiohttp
import structlog

from driftgate.admin.proxy import Proxy
from driftgate.config import tls_context
from driftgate.ledger import LedgerError, OtherBuild, history

WATCH_SECONDS = 0.5
RETRY_SECONDS = (1, 5, 25)
PRUNE_SECONDS = 3600

log = structlog.get_logger()


async def announce_changes(proxy: Proxy, url: str) -> None:
    """It looks by the clock, since a pass also ends when its evidence grows old."""
    connector = aiohttp.TCPConnector(ssl=tls_context(proxy.settings.ca_file), force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=10)) as session:
        run, previous = None, "undecided"
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            stated = proxy.verdict()
            now = stated["run"]["id"], stated["verdict"]
            changed = now[1] != previous or (now[0] != run and now[1] != "undecided")
            if changed and await _first_to_know(proxy, *now):
                await _deliver(proxy, session, url, _message(stated, previous))
            run, previous = now


async def _first_to_know(proxy: Proxy, run: str | None, verdict: str) -> bool:
    try:
        return run is None or await asyncio.to_thread(proxy.auditor.recorder.ledger.announce, run, verdict)
    except LedgerError:  # twice is better than never
        return True


def _message(stated: dict[str, Any], previous: str) -> dict[str, Any]:
    """`text` is what chat services show, and they read these three characters as markup."""
    text = f"driftgate: {stated['verdict']}. {stated['reasons'][0]['message']}"
    return {"text": html.escape(text, quote=False), "previous": previous, **stated}


async def _deliver(proxy: Proxy, session: aiohttp.ClientSession, url: str, message: dict[str, Any]) -> None:
    for pause in (0, *RETRY_SECONDS):
        await asyncio.sleep(pause)
        try:
            async with session.post(url, json=message, allow_redirects=False) as reply:
                if reply.status < 300:
                    return
                problem = f"it answered {reply.status}"
        except (aiohttp.ClientError, TimeoutError) as error:  # the error's words hold the URL, often a secret
            problem = type(error).__name__
    proxy.hub.meter["webhook_failures",] += 1
    log.error("webhook failed", detail=problem)


async def prune_hourly(proxy: Proxy, days: float) -> None:
    while True:
        batches, deleted = history.prune(proxy.auditor.recorder.ledger, time.time() - days * 86_400), 0
        try:
            while (count := await asyncio.to_thread(next, batches, None)) is not None:
                deleted += count
                await asyncio.sleep(0.05)  # the recorder needs the lock too
        except (LedgerError, OtherBuild) as error:
            log.warning("not pruned", detail=str(error))
        if deleted:
            log.info("pruned", records=deleted)
        await asyncio.sleep(PRUNE_SECONDS)
