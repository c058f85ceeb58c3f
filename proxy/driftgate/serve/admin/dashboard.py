"""The live dashboard. It is rendered from the run's fold, so its cost does not grow with the run."""

import asyncio
import time

from aiohttp import web

from driftgate.runs.ledger import Ledger, LedgerError
from driftgate.runs.report import Audit, View, content_security_policy, look_up, render
from driftgate.serve.admin.access import may_see_content
from driftgate.serve.admin.proxy import Proxy

LEDGER_SECONDS = 0.5
"""How long a page waits for the worst audits' records, before it is shown without them."""
REREAD_SECONDS = 60
"""How long those records are cached, and so how long a pruned one may still be shown."""


class _WorstAudits:
    """Caches the worst audits' records. At most one thread reads them, even if the ledger hangs."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: dict[str, Audit] = {}
        self._since = time.monotonic()
        self._reading: asyncio.Task[bool] | None = None

    async def fill(self, view: View) -> None:
        ids = [each.id for each in view.worst]
        if time.monotonic() - self._since > REREAD_SECONDS:
            self._known, self._since = {}, time.monotonic()
        if not self._known.keys() >= set(ids):
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(self._read(ids))
            done, _ = await asyncio.wait([self._reading], timeout=LEDGER_SECONDS)
            view.ledger_answered = any(task.result() for task in done)
        view.audits = self._known

    async def _read(self, ids: list[str]) -> bool:
        known = {each: self._known[each] for each in ids if each in self._known}
        try:
            self._known = known | await asyncio.to_thread(look_up, self._ledger, set(ids) - known.keys())
        except LedgerError:
            return False
        return True


def routes(proxy: Proxy) -> list[web.RouteDef]:
    worst, rendering = _WorstAudits(proxy.auditor.recorder.ledger), asyncio.Lock()

    async def page(request: web.Request) -> web.Response:
        view = View.of(proxy.auditor.recorder.run.fold, proxy.verdict(), time.time())
        view.policy = proxy.auditor.policy  # the run's rules, with the noise as last reloaded
        view.live, view.show_content = True, may_see_content(request, proxy.settings)
        await worst.fill(view)
        async with rendering:  # one page at a time, to leave a thread for the ledger's writer
            html = await asyncio.to_thread(render, view)
        headers = {
            "Content-Security-Policy": f"{content_security_policy(live=True)}; frame-ancestors 'none'",
            "X-Frame-Options": "DENY",
            "Referrer-Policy": "no-referrer",
        }
        return web.Response(body=html, content_type="text/html", charset="utf-8", headers=headers)

    async def unlock(request: web.Request) -> web.Response:
        """Makes a browser ask for the token, which it then sends for the page too."""
        if may_see_content(request, proxy.settings):
            return web.Response(status=303, headers={"Location": "./#worst"})
        if proxy.settings.admin_token:
            challenge = {"WWW-Authenticate": 'Basic realm="driftgate", charset="UTF-8"'}
            text = "Give the admin token as the password. Any user name will do.\n"
            return web.Response(status=401, text=text, headers=challenge)
        return web.Response(
            status=403, text="Off loopback, prompts and replies are shown only if serve has --admin-token.\n"
        )

    return [web.get("/", page), web.get("/unlock", unlock)]
