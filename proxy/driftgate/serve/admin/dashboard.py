"""The live dashboard. It is rendered from the run's fold, so its cost does not grow with the run."""

import asyncio
import re
import time

from aiohttp import web

from driftgate.core.setting_types import Address
from driftgate.runs.ledger import Ledger, LedgerError, StoredRun
from driftgate.runs.report import Audit, View, content_security_policy, look_up, render
from driftgate.runs.run import Run
from driftgate.serve.admin.access import host_of, may_see_content
from driftgate.serve.admin.proxy import Proxy

LEDGER_SECONDS = 0.5
"""How long a page waits for the worst audits' records, before it is shown without them."""
REREAD_SECONDS = 60
"""How long those records are cached, and so how long a pruned one may still be shown."""
_RETURN_TO = re.compile(r"(runs/\w+)?#open-\w+|audits/\w+", re.ASCII)
"""Allowed redirects after signing in. `#open-ID` lies inside a collapsed audit, so the browser expands it."""


class _LedgerCache:
    """Caches the worst audits and the previous run. One read runs at a time, in case the ledger hangs."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: dict[str, Audit] = {}
        self._previous: dict[Run, StoredRun | None] = {}
        self._since = time.monotonic()
        self._reading: asyncio.Task[bool] | None = None

    async def fill(self, view: View, run: Run) -> None:
        ids = [each.id for each in view.worst]
        if time.monotonic() - self._since > REREAD_SECONDS:
            self._known, self._since = {}, time.monotonic()
        if not self._known.keys() >= set(ids) or (run.id and run not in self._previous):
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(self._read(ids, run))
            done, _ = await asyncio.wait([self._reading], timeout=LEDGER_SECONDS)
            view.ledger_answered = any(task.result() for task in done)
        view.audits, view.previous, view.ledger = self._known, self._previous.get(run), self._ledger.name

    async def _read(self, ids: list[str], run: Run) -> bool:
        known = {each: self._known[each] for each in ids if each in self._known}
        try:
            if run.id and run not in self._previous:
                self._previous = {
                    run: await asyncio.to_thread(self._ledger.run_before, run.id, run.binding, run.since)
                }
            self._known = known | await asyncio.to_thread(look_up, self._ledger, set(ids) - known.keys())
        except LedgerError:
            return False
        return True


def _traffic_url(traffic: Address, request: web.Request) -> str:
    """The URL for clients. If the proxy listens on every address, use the host that this visitor used."""
    everywhere = traffic.host in ("0.0.0.0", "::")
    return f"http://{traffic._replace(host=host_of(request)) if everywhere else traffic}"


def page_response(html: bytes, status: int = 200) -> web.Response:
    headers = {
        "Content-Security-Policy": f"{content_security_policy(served=True)}; frame-ancestors 'none'",
        "X-Frame-Options": "DENY",
        "Referrer-Policy": "no-referrer",
    }
    return web.Response(status=status, body=html, content_type="text/html", charset="utf-8", headers=headers)


def routes(proxy: Proxy) -> list[web.RouteDef]:
    stored, rendering = _LedgerCache(proxy.auditor.recorder.ledger), asyncio.Lock()

    async def page(request: web.Request) -> web.Response:
        run = proxy.auditor.recorder.run
        view = View.of(run.fold, proxy.verdict(), time.time())
        view.started = run.stored.started if run.stored else run.since
        view.traffic_url = _traffic_url(proxy.settings.listen, request)
        view.policy = proxy.auditor.policy  # as the run's policy, but a reload may have changed `[noise]`
        view.live, view.show_content = True, may_see_content(request, proxy.settings)
        await stored.fill(view, run)
        async with rendering:  # one page at a time, to leave a thread for the ledger's writer
            html = await asyncio.to_thread(render, view, "./")
        return page_response(html)

    async def unlock(request: web.Request) -> web.Response:
        """Makes a browser ask for the token, which it then sends for the page too."""
        if may_see_content(request, proxy.settings):
            then = request.query.get("then", "")
            where = then if _RETURN_TO.fullmatch(then) else "#worst"
            return web.Response(status=303, headers={"Location": f"./{where}"})
        if proxy.settings.admin_token:
            challenge = {"WWW-Authenticate": 'Basic realm="driftgate", charset="UTF-8"'}
            text = "Give the admin token as the password. Any user name will do.\n"
            return web.Response(status=401, text=text, headers=challenge)
        return web.Response(
            status=403, text="Off loopback, prompts and replies are shown only if serve has --admin-token.\n"
        )

    return [web.get("/", page), web.get("/unlock", unlock)]
