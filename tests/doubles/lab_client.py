"""What the doubles share: a client for a lab that serves `tiny`, and a writer of event streams."""

from dataclasses import dataclass
from functools import cache

import aiohttp
import msgspec
from aiohttp import web

from driftgate.lab import tiny

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
TOP = 20


class Refusal(Exception):
    """An error of the lab's or of a double's, for the double to put in its engine's shape."""

    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


@dataclass
class Part:
    """One token of a streamed choice, or all of an unstreamed one."""

    index: int
    prompt: list[int]
    tokens: list[int]
    rows: list[dict[int, float | None]]
    """Raw logprobs by id for each token: its own first, then at least the top 19."""
    text: str
    tool_calls: list[dict] | None
    finish_reason: str | None
    stop_reason: str | int | None
    cached_tokens: int = 0
    """For the whole request, and only when unstreamed."""


class Lab:
    """Its session lives as long as `app`."""

    def __init__(self, url, app):
        self.url = url
        app.cleanup_ctx.append(self._connect)

    async def _connect(self, app):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as self._session:
            yield

    async def get(self, path):
        async with self._session.get(self.url + path) as response:
            return await _read(response)

    async def post(self, path, body):
        async with self._session.post(self.url + path, json=body) as response:
            return await _read(response)

    async def events(self, path, body):
        """The chunks of a stream, without `[DONE]`."""
        async with self._session.post(self.url + path, json=body) as response:
            if response.status != 200:
                await _read(response)
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = msgspec.json.decode(line[6:])
                    if "error" in chunk:
                        raise Refusal(chunk["error"]["message"], 500)
                    yield chunk

    async def generate(self, path, body):
        """Yields `Part`s. The lab is always asked for ids and logprobs, so the text cannot depend on them."""
        body = body | {"return_token_ids": True, "return_tokens_as_token_ids": True}
        body |= {"logprobs": True, "top_logprobs": TOP} if path == CHAT else {"logprobs": TOP}
        prompts = {}
        if body.get("stream"):
            async for chunk in self.events(path, body):
                for part in _parts(chunk, prompts):
                    yield part
        else:
            for part in _parts(await self.post(path, body), prompts):
                yield part


@cache
def tokenizer():
    """Has `pieces` (each id's bytes), `specials` and `eos`."""
    return tiny.load().tokenizer


def pick(body, names):
    """The fields among the space-separated `names` that are set."""
    return {name: body[name] for name in names.split() if body.get(name) is not None}


def ranked(row, count):
    """The likeliest `count` pairs of id and logprob."""
    return sorted(row.items(), key=lambda pair: (-(pair[1] or 0), pair[0]))[:count]


def alternatives(row, count):
    """`ranked` for a chat row, less a draw that may have displaced rank 20."""
    top = ranked(row, TOP)
    if len(row) == TOP and top[-1][0] == next(iter(row)):
        top.pop()
    return top[:count]


async def read_body(request):
    try:
        body = msgspec.json.decode(await request.read())
    except msgspec.DecodeError:
        body = None
    if not isinstance(body, dict):
        raise Refusal("The body must be a JSON object.")
    return body


def reply(body, status=200):
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def refusals(shape):
    """A middleware that answers a `Refusal` with `shape(refusal)`."""

    @web.middleware
    async def middleware(request, handler):
        try:
            return await handler(request)
        except Refusal as refusal:
            return reply(shape(refusal), refusal.status)

    return middleware


async def stream(request, chunks, shape):
    """Sends `chunks`, then `[DONE]`. A `Refusal` after the first chunk is sent as `shape(refusal)`."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})

    async def send(data):
        await response.prepare(request)
        await response.write(b"data: " + data + b"\n\n")

    try:
        try:
            async for chunk in chunks:
                await send(msgspec.json.encode(chunk))
        except Refusal as refusal:
            if not response.prepared:
                raise
            await send(msgspec.json.encode(shape(refusal)))
        await send(b"[DONE]")
    except ConnectionResetError:
        pass
    finally:
        await chunks.aclose()
    return response


async def _read(response):
    body = msgspec.json.decode(await response.read())
    if response.status != 200:
        error = body.get("error")
        raise Refusal(error["message"] if isinstance(error, dict) else str(body), response.status)
    return body


def _parts(body, prompts):
    for choice in body["choices"]:
        index = choice["index"]
        prompts.setdefault(index, choice.get("prompt_token_ids") or body.get("prompt_token_ids"))
        if choice.get("token_ids"):
            message = choice.get("message") or choice.get("delta") or {}
            yield Part(
                index=index,
                prompt=prompts[index],
                tokens=choice["token_ids"],
                rows=_rows(choice["logprobs"]),
                text=choice.get("text") or message.get("content") or "",
                tool_calls=message.get("tool_calls"),
                finish_reason=choice["finish_reason"],
                stop_reason=choice.get("stop_reason"),
                cached_tokens=body["usage"]["prompt_tokens_details"]["cached_tokens"]
                if "usage" in body
                else 0,
            )


def _rows(logprobs):
    if "content" in logprobs:
        rows = [{top["token"]: top["logprob"] for top in at["top_logprobs"]} for at in logprobs["content"]]
    else:
        rows = logprobs["top_logprobs"]
    return [{int(label.removeprefix("token_id:")): value for label, value in row.items()} for row in rows]
