"""vLLM's `/v1/responses` and `/v1/messages` in front of a lab. Every other request passes through.

The shapes follow the captured replies and the source of vLLM 0.32.0. Both routes are answered by the lab's
chat route, streamed if the client streams, so the lab's faults show in them. Nothing is stored, and there
are no images or reasoning.

    candidate = await vllm_apis.in_front_of(await start_lab(drop_spaces=True), listen)  # in a test
    async with vllm_apis.serving(lab_url) as url: ...  # anywhere else
"""

from contextlib import aclosing, asynccontextmanager, suppress

import msgspec
from aiohttp import web

from tests.doubles.lab_client import CHAT, Lab, Refusal, pick, read_body, reply
from tests.doubles.vllm_messages import Message
from tests.doubles.vllm_responses import Response
from tests.support.servers import Backend

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError"}


def create_app(lab_url, repeatable=False):
    """The Messages API has no seed. With `repeatable`, each such request is seeded by its own turns."""
    app = web.Application(client_max_size=32 << 20)
    lab = _Lab(lab_url, app)

    async def responses(request):
        return await _answer(request, lab, lambda body: Response(body, lab))

    async def messages(request):
        return await _answer(request, lab, lambda body: Message(body, repeatable))

    app.router.add_post(RESPONSES, responses)
    app.router.add_post(MESSAGES, messages)
    app.router.add_route("*", "/{path:.*}", lab.relay)
    return app


async def in_front_of(lab, listen, **options):
    """A `Backend`, given one from the `start_lab` fixture, and the `listen` fixture."""
    app = create_app(lab.url, **options)
    backend = Backend(engine=lab.engine)
    app.middlewares.append(backend.middleware)
    backend.url = await listen(app)
    return backend


@asynccontextmanager
async def serving(lab_url, **options):
    """Serves on a free port of loopback, and yields the URL."""
    runner = web.AppRunner(create_app(lab_url, **options), access_log=None, handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


class _Lab(Lab):
    async def relay(self, request):
        headers = pick(request.headers, "Content-Type Authorization")
        url, body = self.url + request.raw_path, await request.read()
        async with self._session.request(request.method, url, data=body, headers=headers) as answer:
            headers = pick(answer.headers, "Content-Type")
            if answer.content_length is not None:
                return web.Response(status=answer.status, headers=headers, body=await answer.read())
            response = web.StreamResponse(status=answer.status, headers=headers)
            with suppress(ConnectionResetError):
                await response.prepare(request)
                async for data in answer.content.iter_any():
                    await response.write(data)
            return response


async def _answer(request, lab, translate):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})

    async def send(event):
        await response.prepare(request)
        await response.write(
            b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))
        )

    try:
        body = await read_body(request)
        try:
            call = translate(body)
        except (KeyError, TypeError, AttributeError) as error:
            raise Refusal(f"The request is malformed: {error!r}") from None
        chat = call.chat | {"return_token_ids": True}
        if not body.get("stream"):
            return reply(await call.whole(await lab.post(CHAT, chat)))
        chat |= {"stream": True, "stream_options": {"include_usage": True}}
        async with aclosing(lab.events(CHAT, chat)) as chunks:
            with suppress(ConnectionResetError):
                async for event in call.events(chunks):
                    await send(event)
    except Refusal as refusal:
        error = {"type": _ERROR_TYPES.get(refusal.status, "InternalServerError"), "message": str(refusal)}
        if response.prepared:
            await send({"type": "error", "error": error})
        elif request.path == MESSAGES:
            return reply({"type": "error", "error": error}, refusal.status)
        else:
            return reply({"error": error | {"param": None, "code": refusal.status}}, refusal.status)
    return response
