"""`--webhook`: posts each change of the verdict. Of the proxies that share a run, only one posts it."""

import asyncio
import html
import time
from contextlib import suppress
from typing import Any

import aiohttp
import structlog

from driftgate.core.config import tls_context
from driftgate.runs.ledger import LedgerError
from driftgate.serve.admin.proxy import Proxy

WATCH_SECONDS = 0.5
RETRY_SECONDS = (1, 5, 25)

log = structlog.get_logger()


async def announce_changes(proxy: Proxy, url: str) -> None:
    """Polls the verdict, since a pass can also end with no new audit, when its evidence grows old."""
    connector = aiohttp.TCPConnector(ssl=tls_context(proxy.settings.ca_file), force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=10)) as session:
        run, previous = None, "undecided"
        starting = True
        # True if the last announcement was not stored, so the ledger cannot recognise a repeat.
        ledger_missed = False
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            statement = proxy.verdict()
            now = _run_and_verdict(statement)
            if starting and _pass_lapsed_unannounced(proxy, statement):
                previous = "pass"
            if now[1] != previous or (now[0] != run and now[1] != "undecided"):
                first = await _claim_announcement(proxy, *now)
                if first is not False or ledger_missed:  # posting twice is better than never
                    await _announce(proxy, session, url, _message(statement, previous))
                starting, ledger_missed = False, first is None
            run, previous = now


def _run_and_verdict(statement: dict[str, Any]) -> tuple[str | None, str]:
    return statement["run"]["id"], statement["verdict"]


def _pass_lapsed_unannounced(proxy: Proxy, statement: dict[str, Any]) -> bool:
    stored = proxy.auditor.recorder.run.stored
    stale = any(reason["code"] == "stale" for reason in statement["reasons"])
    return stale and stored is not None and stored.announced == "pass"


async def _claim_announcement(proxy: Proxy, run: str | None, verdict: str) -> bool | None:
    """Whether this proxy is the first to announce the verdict, or None if the ledger cannot say."""
    if run is not None:
        with suppress(LedgerError):
            return await asyncio.to_thread(proxy.auditor.recorder.ledger.announce, run, verdict)
    return None


def _message(statement: dict[str, Any], previous: str) -> dict[str, Any]:
    """Chat services show `text`, and read its `&`, `<` and `>` as markup unless they are escaped."""
    text = f"driftgate: {statement['verdict']}. {statement['reasons'][0]['message']}"
    return {"text": html.escape(text, quote=False), "previous": previous, **statement}


async def _announce(proxy: Proxy, session: aiohttp.ClientSession, url: str, message: dict[str, Any]) -> None:
    (run, verdict), delivered = _run_and_verdict(message), False
    try:
        delivered = await _deliver(proxy, session, url, message)
    finally:  # also if a shutdown cancels the delivery
        if run and not delivered:
            with suppress(LedgerError):
                await asyncio.to_thread(proxy.auditor.recorder.ledger.forget_announcement, run, verdict)


async def _deliver(proxy: Proxy, session: aiohttp.ClientSession, url: str, message: dict[str, Any]) -> bool:
    for pause in (0, *RETRY_SECONDS):
        if pause and not await _still_current_after(pause, proxy, message):
            return False
        try:
            async with session.post(url, json=message, allow_redirects=False) as reply:
                if reply.status < 300:
                    return True
                problem = f"it answered {reply.status}"
        except (aiohttp.ClientError, TimeoutError) as error:  # its message holds the URL, often a secret
            problem = type(error).__name__
    proxy.audit_server.meter["webhook_failures",] += 1
    log.error("webhook failed", detail=problem)
    return False


async def _still_current_after(seconds: float, proxy: Proxy, message: dict[str, Any]) -> bool:
    """Wait, then say whether the message should still be posted.

    A fail always should. Any other verdict is dropped once it has changed, since a late pass could promote a
    build that has failed since.
    """
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        await asyncio.sleep(min(left, WATCH_SECONDS))
        run, verdict = _run_and_verdict(proxy.verdict())
        if message["verdict"] == "pass" and run != message["run"]["id"]:
            return False
        if message["verdict"] not in ("fail", verdict):
            return False
    return True
