"""A gateway that passes a server's streams on at a set pace, and can make them go wrong midway."""

import asyncio
import json
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web


@dataclass
class Pacing:
    upstream: str
    seconds: float = 0
    """Before each event."""
    wrong_from: int | None = None
    """From this event on, the stream is that of another prompt."""
    pings: int = 0
    """How many keep-alive comments come first, a quarter of a second apart."""
    pause_at: int | None = None
    """Before this event, the stream waits for `go_on`."""
    go_on: asyncio.Event = field(default_factory=asyncio.Event)
    ends_at: int | None = None
    sent: list[int] = field(default_factory=list)
    """For each stream, how many events had been written when it ended."""

    def app(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        return app

    async def _handle(self, request):
        data, url = await request.read(), self.upstream + request.path
        body = json.loads(data or "{}")
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), read_bufsize=1 << 20) as session:
            if not body.get("stream"):
                async with session.request(request.method, url, json=body or None) as reply:
                    return web.Response(
                        body=await reply.read(), status=reply.status, content_type=reply.content_type
                    )
            other = []
            if self.wrong_from is not None:
                turns = [{"role": "user", "content": "Count from 7 in steps of 13."}]
                asked = body | {"input" if "input" in body else "messages": turns}
                other = [each async for each in _events(session, url, asked)]
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            for _ in range(self.pings):
                await response.write(b": ping\n\n")
                await asyncio.sleep(0.25)
            await self._write(response, _events(session, url, body), other)
            return response

    async def _write(self, response, events, other):
        count, clock = 0, asyncio.get_running_loop().time
        due = clock()

        async def write(event):
            nonlocal count, due
            due += self.seconds
            await asyncio.sleep(due - clock())
            await response.write(event)
            count += 1

        try:
            async for event in events:
                if count == self.pause_at:
                    await self.go_on.wait()
                if count in (self.wrong_from, self.ends_at):
                    break
                await write(event)
            await events.aclose()
            for event in other[count:] if count == self.wrong_from else ():
                await write(event)
        except ConnectionError:
            pass
        finally:
            self.sent.append(count)


async def _events(session, url, body):
    async with session.post(url, json=body) as reply:
        while event := await reply.content.readuntil(b"\n\n"):
            yield event
