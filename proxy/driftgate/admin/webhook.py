"""What a proxy does by the clock: announcing a changed verdict, and pruning the ledger."""

import asyncio
import html
import time
from contextlib import suppress
from typing import Any

import aiohttp
import structlog

from driftgate.admin.proxy import Proxy
from driftgate.config import tls_context
from driftgate.ledger import LedgerError

WATCH_SECONDS = 0.5
RETRY_SECONDS = (1, 5, 25)

log = structlog.get_logger()


async def announce_changes(proxy: Proxy, url: str) -> None:
    """It looks by the clock, since a pass also ends when its evidence grows old."""
    connector = aiohttp.TCPConnector(ssl=tls_context(proxy.settings.ca_file), force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=10)) as session:
        run, previous = None, "undecided"
        starting = True
        alone = False  # whether the ledger missed the last announcement, and so cannot tell what is news
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            stated = proxy.verdict()
            now = _state(stated)
            if starting and _pass_lapsed_unannounced(proxy, stated):
                previous = "pass"
            if now[1] != previous or (now[0] != run and now[1] != "undecided"):
                first = await _first_to_know(proxy, *now)
                if first is not False or alone:  # twice is better than never
                    await _announce(proxy, session, url, _message(stated, previous))
                starting, alone = False, first is None
            run, previous = now


def _state(stated: dict[str, Any]) -> tuple[str | None, str]:
    return stated["run"]["id"], stated["verdict"]


def _pass_lapsed_unannounced(proxy: Proxy, stated: dict[str, Any]) -> bool:
    stored = proxy.auditor.recorder.run.stored
    stale = any(reason["code"] == "stale" for reason in stated["reasons"])
    return stale and stored is not None and stored.announced == "pass"


async def _first_to_know(proxy: Proxy, run: str | None, verdict: str) -> bool | None:
    """None if the ledger cannot say."""
    if run is not None:
        with suppress(LedgerError):
            return await asyncio.to_thread(proxy.auditor.recorder.ledger.announce, run, verdict)
    return None


def _message(stated: dict[str, Any], previous: str) -> dict[str, Any]:
    """`text` is what chat services show, and they read these three characters as markup."""
    text = f"driftgate: {stated['verdict']}. {stated['reasons'][0]['message']}"
    return {"text": html.escape(text, quote=False), "previous": previous, **stated}


async def _announce(proxy: Proxy, session: aiohttp.ClientSession, url: str, message: dict[str, Any]) -> None:
    (run, verdict), delivered = _state(message), False
    try:
        delivered = await _deliver(proxy, session, url, message)
    finally:  # a shutdown may have cut it short
        if run and not delivered:
            with suppress(LedgerError):
                await asyncio.to_thread(proxy.auditor.recorder.ledger.forget_announcement, run, verdict)


async def _deliver(proxy: Proxy, session: aiohttp.ClientSession, url: str, message: dict[str, Any]) -> bool:
    for pause in (0, *RETRY_SECONDS):
        if pause and not await _still_news_after(pause, proxy, message):
            return False
        try:
            async with session.post(url, json=message, allow_redirects=False) as reply:
                if reply.status < 300:
                    return True
                problem = f"it answered {reply.status}"
        except (aiohttp.ClientError, TimeoutError) as error:  # the error's words hold the URL, often a secret
            problem = type(error).__name__
    proxy.audit_server.meter["webhook_failures",] += 1
    log.error("webhook failed", detail=problem)
    return False


async def _still_news_after(seconds: float, proxy: Proxy, message: dict[str, Any]) -> bool:
    """A late pass could promote a build that has failed since. A fail is worth hearing even after a reset."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        await asyncio.sleep(min(left, WATCH_SECONDS))
        run, verdict = _state(proxy.verdict())
        if message["verdict"] == "pass" and run != message["run"]["id"]:
            return False
        if message["verdict"] not in ("fail", verdict):
            return False
    return True
