"""Servers inside the test's own event loop, all on loopback."""

import asyncio
import json
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from driftgate.runs.ledger import Ledger

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


async def until(condition, seconds=30):
    """Wait for `condition()`. The limit only keeps a broken test from hanging."""
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)


def chat(text="Tell me of the sea.", **fields):
    message = {"role": "user", "content": text}
    return {"model": "lab", "messages": [message], "max_tokens": 32, "temperature": 0} | fields


def completion(prompt="The sea", **fields):
    return {"model": "lab", "prompt": prompt, "max_tokens": 32, "temperature": 0} | fields


def events(body):
    """The JSON events of a stream's bytes."""
    datas = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
    return [json.loads(data) for data in datas if data != b"[DONE]"]


@dataclass
class Seen:
    method: str
    target: str
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Backend:
    """A server that remembers its POSTs. `tamper(request, handler)` may stand in for their handling."""

    url: str = ""
    engine: object = None
    tamper: object = None
    seen: list = field(default_factory=list)
    version: str | None = None
    """Reported in place of its own, as by a new build."""
    loading: bool = False

    @property
    def middleware(self):
        @web.middleware
        async def remember(request, handler):
            if self.loading:
                return web.Response(status=503)
            if request.path == "/version" and self.version:
                return web.json_response({"version": self.version})
            if request.path in ("/v1/models", "/version"):
                return await handler(request)
            self.seen.append(Seen(request.method, request.raw_path, request.headers, await request.read()))
            return await (self.tamper(request, handler) if self.tamper else handler(request))

        return remember

    @property
    def generations(self):
        """The calls that ran the model, and not only its tokeniser."""
        return [seen for seen in self.seen if seen.target.endswith("completions")]

    def calls(self, with_field):
        return [seen.json for seen in self.seen if with_field in seen.json]


def rewriting(edit, when=lambda body: True):
    """A `tamper` that lets `edit` change plain JSON replies in place."""

    async def tamper(request, handler):
        response = await handler(request)
        if not when(await request.json()):
            return response
        reply = json.loads(response.body)
        edit(reply)
        return web.json_response(reply)

    return tamper


async def open_stream(request, **headers):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"} | headers)
    await response.prepare(request)
    return response


@dataclass
class Proxy:
    service: object
    settings: object
    client: aiohttp.ClientSession

    @property
    def url(self):
        return self.service.url

    @property
    def auditor(self):
        return self.service.auditor

    async def post(self, body, path=None, **options):
        """The finished response. Its body is in `.data`."""
        path = path or (CHAT if "messages" in body else COMPLETIONS)
        async with self.client.post(self.url + path, json=body, **options) as response:
            response.data = await response.read()
            return response

    async def records(self, count, seconds=30):
        await until(lambda: sum(self.auditor.verdict()["audits"].values()) >= count, seconds)
        ledger = Ledger(self.settings.ledger)
        records = list(ledger.records(self.auditor.verdict()["run"]["id"]))
        ledger.close()
        return records

    async def audit(self, body, **options):
        """Send one request, and return its record."""
        before = sum(self.auditor.verdict()["audits"].values())
        await self.post(body, **options)
        return (await self.records(before + 1))[-1]
