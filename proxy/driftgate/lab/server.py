"""The HTTP routes."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from driftgate.lab.bodies import ApiError
from driftgate.lab.config import LabConfig
from driftgate.lab.engine import Engine, EngineError
from driftgate.lab.logprobs import Json
from driftgate.lab.protocol import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
    check_vocabulary,
)
from driftgate.lab.replies import ChatReply, CompletionReply, Reply
from driftgate.lab.scale_out import DerenderRequest, derendered, rendered
from driftgate.lab.sequence import Output

ENGINE = web.AppKey("engine", Engine)

MAX_BODY_BYTES = 32 << 20
ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


def create_app(config: LabConfig | None = None) -> web.Application:
    """Load the model, and return an application that serves it."""
    app = web.Application(middlewares=[_errors, _authorise], client_max_size=MAX_BODY_BYTES)
    app[ENGINE] = Engine(config or LabConfig())
    app.cleanup_ctx.append(_compute)
    app.add_routes(
        [
            web.get("/health", _health),
            web.get("/version", _version),
            web.get("/v1/models", _models),
            web.post("/tokenize", _tokenize),
            web.post("/detokenize", _detokenize),
            web.post("/v1/chat/completions", _chat),
            web.post("/v1/completions", _completions),
        ]
    )
    if app[ENGINE].config.scale_out:
        app.router.add_post("/v1/chat/completions/render", _render)
        app.router.add_post("/v1/chat/completions/derender", _derender)
    return app


async def _compute(app: web.Application) -> AsyncIterator[None]:
    task = asyncio.create_task(app[ENGINE].run())
    yield
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return _json(_error(error, error.status, error.param), error.status)
    except EngineError as error:
        return _json(_error(error, 500), 500)
    except web.HTTPClientError as error:
        return _json({"detail": error.reason}, error.status)


@web.middleware
async def _authorise(request: web.Request, handler: Handler) -> web.StreamResponse:
    key = request.app[ENGINE].config.api_key
    if key is not None and request.path.startswith("/v1"):
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        matches = secrets.compare_digest(given.encode(errors="replace"), key.encode(errors="replace"))
        if scheme.lower() != "bearer" or not matches:
            return _json({"error": "Unauthorized"}, 401)
    return await handler(request)


async def _health(request: web.Request) -> web.Response:
    return web.Response()


async def _version(request: web.Request) -> web.Response:
    return _json({"version": request.app[ENGINE].config.version})


async def _models(request: web.Request) -> web.Response:
    engine = request.app[ENGINE]
    now = int(time.time())
    permission = {
        "id": f"modelperm-{secrets.token_hex(8)}",
        "object": "model_permission",
        "created": now,
        "allow_create_engine": False,
        "allow_sampling": True,
        "allow_logprobs": True,
        "allow_search_indices": False,
        "allow_view": True,
        "allow_fine_tuning": False,
        "organization": "*",
        "group": None,
        "is_blocking": False,
    }
    card = {
        "id": engine.config.served_name,
        "object": "model",
        "created": now,
        "owned_by": "vllm",
        "root": engine.checkpoint.name,
        "parent": None,
        "max_model_len": engine.checkpoint.shape.context,
        "permission": [permission],
    }
    cards = [card]
    if adapter := engine.config.adapter:
        cards.append(card | {"id": adapter, "root": adapter, "parent": card["id"], "max_model_len": None})
    return _json({"object": "list", "data": cards})


async def _tokenize(request: web.Request) -> web.Response:
    engine = request.app[ENGINE]
    tokenizer = engine.checkpoint.tokenizer
    body = TokenizeRequest.read(await request.read(), engine.config.names)
    tokens = body.render(tokenizer) if body.prompt is None else tokenizer.encode(body.prompt)
    texts = [tokenizer.decode([token]) for token in tokens] if body.return_token_strs else None
    context = engine.checkpoint.shape.context
    return _json({"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": texts})


async def _detokenize(request: web.Request) -> web.Response:
    engine = request.app[ENGINE]
    body = DetokenizeRequest.read(await request.read(), engine.config.names)
    check_vocabulary(body.tokens, engine.checkpoint.tokenizer, "tokens")
    return _json({"prompt": engine.checkpoint.tokenizer.decode(body.tokens)})


async def _render(request: web.Request) -> web.Response:
    engine = request.app[ENGINE]
    body = ChatRequest.read(await request.read(), engine.config.names)
    return _json(rendered(body, engine.checkpoint, engine.faults))


async def _derender(request: web.Request) -> web.Response:
    engine = request.app[ENGINE]
    body = DerenderRequest.read(await request.read(), engine.config.names)
    return _json(derendered(body, engine.checkpoint, engine.faults))


async def _chat(request: web.Request) -> web.StreamResponse:
    return await _generate(request, ChatRequest, ChatReply)


async def _completions(request: web.Request) -> web.StreamResponse:
    return await _generate(request, CompletionRequest, CompletionReply)


async def _generate(
    request: web.Request, body_type: type[GenerationRequest], reply_type: type[Reply[Any]]
) -> web.StreamResponse:
    engine = request.app[ENGINE]
    config, checkpoint = engine.config, engine.checkpoint
    body = body_type.read(await request.read(), config.names)
    jobs = body.jobs(checkpoint, engine.faults)
    if body.watermarking and (key := config.watermark_key) is not None:
        jobs = [replace(job, sampling=replace(job.sampling, watermark_key=key)) for job in jobs]
    model = body.model or config.served_name
    reply = reply_type(body, jobs, checkpoint.tokenizer, model, _fingerprint(config), engine.faults)
    return await (_stream if body.stream else _collect)(request, reply)


def _outputs(request: web.Request, reply: Reply[Any]) -> AsyncGenerator[Output]:
    engine = request.app[ENGINE]
    adapter = engine.config.adapter
    return engine.generate(reply.jobs, adapter if reply.request.model == adapter else None)


async def _collect(request: web.Request, reply: Reply[Any]) -> web.Response:
    async with aclosing(_outputs(request, reply)) as outputs:
        async for output in outputs:
            if request.transport is None:
                return web.Response(status=499, reason="Client Closed Request")
            reply.add(output)
    return _json(reply.whole())


async def _stream(request: web.Request, reply: Reply[Any]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})

    async def send(chunks: list[Json]) -> None:
        for chunk in chunks:
            await response.write(b"data: " + msgspec.json.encode(chunk) + b"\n\n")

    with suppress(ConnectionError):
        await response.prepare(request)
        await send(reply.opening_chunks())
        try:
            async with aclosing(_outputs(request, reply)) as outputs:
                async for output in outputs:
                    reply.add(output)
                    await send(reply.chunks(output))
            await send(reply.closing_chunks())
        except EngineError as error:
            await send([_error(error, 500)])
        await response.write(b"data: [DONE]\n\n")
    return response


def _fingerprint(config: LabConfig) -> str:
    """The `system_fingerprint`. It covers the version, model and dtype, so it gives no fault away."""
    declared = hashlib.sha256(f"{config.model} {config.dtype}".encode())
    return f"vllm-{config.version}-{declared.hexdigest()[:8]}"


def _error(error: Exception, status: int, param: str | None = None) -> Json:
    return {"error": {"message": str(error), "type": ERROR_TYPES[status], "param": param, "code": status}}


def _json(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")
