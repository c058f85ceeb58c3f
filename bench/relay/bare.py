"""The plainest relay that aiohttp's server and client make. `python -m bench.relay.bare PORT UPSTREAM`"""

import sys

import aiohttp
import uvloop
from aiohttp import web

from bench.relay.processes import HOST


async def application(upstream: str) -> web.Application:
    session = aiohttp.ClientSession(upstream, connector=aiohttp.TCPConnector(limit=0))

    async def relay(request: web.Request) -> web.StreamResponse:
        body, sent = await request.read(), {"Content-Type": request.content_type}
        async with session.request(request.method, request.path, data=body, headers=sent) as reply:
            headers = {"Content-Type": reply.headers["Content-Type"]}
            if reply.content_length is not None:
                return web.Response(status=reply.status, body=await reply.read(), headers=headers)
            response = web.StreamResponse(status=reply.status, headers=headers)
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
            return response

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", relay)
    app.on_cleanup.append(lambda app: session.close())
    return app


if __name__ == "__main__":
    port, loop = int(sys.argv[1]), uvloop.new_event_loop()
    web.run_app(application(sys.argv[2]), host=HOST, port=port, backlog=4096, access_log=None, loop=loop)
