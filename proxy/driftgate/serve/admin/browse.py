"""The routes that read the ledger: its runs and its audits. A browser gets a page, and anything else JSON."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from driftgate.core.config import ConfigError, unknown_key
from driftgate.core.evidence import OUTCOMES
from driftgate.core.policy import CHECK_NAMES, Policy
from driftgate.core.verdict.slices import DESCRIPTIONS, REPEATED, SCOPES, label
from driftgate.core.wire.jsontext import Json
from driftgate.runs import report
from driftgate.runs.conclusion import summary
from driftgate.runs.ledger import LedgerError, StoredRun, index, search
from driftgate.runs.report.audits import audit_of, exported
from driftgate.runs.report.stored import WHY_NO_REPORT, view_of_run
from driftgate.serve.admin.access import may_see_content
from driftgate.serve.admin.dashboard import page_response
from driftgate.serve.admin.proxy import Proxy

RUNS_PER_PAGE = 25
_INDEXING_SECONDS = 2
"""How long one request may spend on indexing the audits that an older release stored."""
_FILTERS = [each.name for each in fields(index.Filter)]
_FIXED_CHOICES: dict[str, dict[str, str]] = {
    "outcome": {name: name.replace("_", " ") for name in OUTCOMES},
    "check": {name: name for name in CHECK_NAMES},
    "slice": {name: label(name) for name in DESCRIPTIONS if name != REPEATED},
}


class _Answer(NamedTuple):
    data: Json
    page: Callable[[], bytes]
    status: int = 200


class _NotFound(Exception):
    pass


class _Reader:
    """Answers one request from the ledger. Its methods block, so they run in a thread."""

    def __init__(self, proxy: Proxy, request: web.Request) -> None:
        self.root = "../" * (request.path.count("/") - 1) or "./"
        self._ledger, self._current = proxy.auditor.recorder.ledger, proxy.auditor.recorder.run.id
        self._query, self._id = dict(request.query), request.match_info.get("id", "")
        self._show_content = may_see_content(request, proxy.settings)

    def runs(self) -> _Answer:
        self._allow("run", "before")
        name, before = self._query.get("run", ""), self._number("before", float) or math.inf
        found = list(islice(self._ledger.newest_runs(name, before), RUNS_PER_PAGE + 1))
        listed = [summary(self._ledger, *each) for each in found[:RUNS_PER_PAGE]]
        more = self._next("runs", before=listed[-1]["started"]) if len(found) > RUNS_PER_PAGE else None
        data: Json = {"runs": listed, "next": more}
        return _Answer(data, self._page("runs.html", current=self._current, **data))

    def run(self) -> _Answer:
        run, policy = self._one_run(self._id)
        data = summary(self._ledger, run, policy)

        def page() -> bytes:
            if run.binding.command in WHY_NO_REPORT:
                return self._page("runs.html", current=None, runs=[data], next=None)()
            view = view_of_run(self._ledger, run, policy)
            view.show_content = self._show_content
            return report.render(view, self.root)

        return _Answer(data, page)

    def audits(self) -> _Answer:
        if "id" in self._query:
            self._allow("id")
            return self._search(self._query["id"].strip())[1]
        self._allow("run", "before", *_FILTERS)
        wanted = index.Filter(**{name: self._query.get(name, "") for name in _FILTERS})
        for name, choices in _FIXED_CHOICES.items():
            value = getattr(wanted, name)
            if (
                value
                and value not in choices
                and not (name == "slice" and value.startswith(tuple(SCOPES.values())))
            ):
                raise ConfigError(f"{name} should be one of: {', '.join(choices)}")
        run, _ = self._one_run(self._query.get("run") or self._current or "")
        complete = search.catch_up(self._ledger, run.id, _INDEXING_SECONDS)
        found = search.listed(self._ledger, run, wanted, self._number("before", int))
        more = len(found) > search.PAGE and self._next("audits", run=run.id, before=found[-2].position)

        def page() -> bytes:
            names = {name: search.names_in(self._ledger, run, name) for name in ("model", "replica")}
            options = _FIXED_CHOICES | {name: {each: each for each in seen} for name, seen in names.items()}
            for name, value in asdict(wanted).items():
                if value and value not in options[name]:
                    options[name] = options[name] | {value: label(value) if name == "slice" else value}
            return self._list(found, complete, run=run, next=more, options=options, wanted=asdict(wanted))()

        return _Answer(_entries(found, complete) | {"next": more or None}, page)

    def audit(self) -> _Answer:
        found, answer = self._search(self._id)
        if not found:
            raise _NotFound(f"No audit has that id. {search.NOT_FOUND}")
        if len(found) > 1:
            return _Answer(answer.data | {"error": "Several audits have such an id."}, answer.page, 409)
        return _Answer(_as_json(found[0], self._show_content), answer.page)

    def _search(self, any_id: str) -> tuple[list[search.Found], _Answer]:
        """The audits with this id, and an answer that lists them. A single match gets the audit's page."""
        complete = search.catch_up(self._ledger, None, _INDEXING_SECONDS)
        found = search.by_any_id(self._ledger, any_id)

        def page() -> bytes:
            if len(found) != 1:
                return self._list(
                    found, complete, run=None, next=None, sought=any_id, not_found=search.NOT_FOUND
                )()
            about = {"run": found[0].run, "ledger": self._ledger.name, "show_content": self._show_content}
            return self._page("one_audit.html", audit=audit_of(found[0].record), **about)()

        return found, _Answer(_entries(found, complete) | {"next": None}, page)

    def _one_run(self, name: str) -> tuple[StoredRun, Policy]:
        if not (name and (found := next(self._ledger.newest_runs(name), None))):
            raise _NotFound("The ledger has no run with that name or id.")
        return found

    def _list(self, found: list[search.Found], complete: bool, **values: object) -> Callable[[], bytes]:
        return self._page("audits.html", found=found[: search.PAGE], complete=complete, **values)

    def _page(self, template: str, **values: object) -> Callable[[], bytes]:
        return partial(report.render_template, template, self.root, **values)

    def _next(self, route: str, **changes: object) -> str:
        """The URL of the next page. It is relative to the admin port's `/`, to work behind a path prefix."""
        return (
            f"{route}?{urlencode({name: value for name, value in (self._query | changes).items() if value})}"
        )

    def _allow(self, *names: str) -> None:
        for name in self._query.keys() - names:
            raise ConfigError(f"{name:.60}: {unknown_key(name[:60], names)}")

    def _number(self, name: str, kind: type) -> Any:
        try:
            value = kind(self._query.get(name) or 0)
        except ValueError:
            value = -1
        if not 0 <= value < 2**62:
            raise ConfigError(f"{name} should be a number, as in the link to the next page")
        return value


def _as_json(found: search.Found, with_content: bool) -> Json:
    """Without content, the hashes of the prompt and reply are left out too: they could confirm a guess."""
    bare = replace(found.record, fingerprint=None, prompt_fingerprint=None, seed_fingerprint=None, item=None)
    record = found.record if with_content else bare
    return exported(record, found.run, found.position, with_content)


def _entries(found: list[search.Found], complete: bool) -> Json:
    """A list of audits as JSON. It never includes prompts or replies, whoever asks."""
    entries = [_as_json(each, False) for each in found]
    return {"audits": entries[: search.PAGE], "complete": complete}


def routes(proxy: Proxy) -> list[web.RouteDef]:
    reading = asyncio.Lock()

    def handler(read: Callable[[_Reader], _Answer]) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            reader, as_page = _Reader(proxy, request), "text/html" in request.headers.get("Accept", "")

            def body_of(answer: _Answer) -> tuple[bytes, int]:
                return answer.page() if as_page else msgspec.json.encode(answer.data), answer.status

            try:
                async with reading:  # one thread at most, even if the ledger hangs
                    body, status = await asyncio.to_thread(lambda: body_of(read(reader)))
            except (ConfigError, _NotFound, LedgerError) as error:
                status = (
                    400 if isinstance(error, ConfigError) else 404 if isinstance(error, _NotFound) else 503
                )
                page = partial(report.render_template, "problem.html", reader.root, message=str(error))
                body, status = body_of(_Answer({"error": str(error)}, page, status))
            if as_page:
                return page_response(body, status)
            return web.Response(status=status, body=body, content_type="application/json")

        return handle

    paths = {
        "/runs": _Reader.runs,
        "/runs/{id}": _Reader.run,
        "/audits": _Reader.audits,
        "/audits/{id}": _Reader.audit,
    }
    return [web.get(path, handler(read)) for path, read in paths.items()]
