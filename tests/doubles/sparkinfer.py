"""sparkinfer's wire format in front of a lab, as read from its server's source at 016185b.

Unlike the engine, it reports logprobs from before penalties and `logit_bias`, and never retries JSON mode.
"""

import secrets
import time
from collections import defaultdict
from contextlib import aclosing

from aiohttp import web

from tests.doubles.lab_client import (
    CHAT,
    COMPLETIONS,
    TOP,
    Lab,
    Refusal,
    pick,
    ranked,
    read_body,
    refusals,
    reply,
    stream,
    tokenizer,
)

MODEL = "lab"
CONTEXT = 4096
MAX_OUTPUT = 4096
LIMITS = {"model": MODEL, "max_context": CONTEXT, "max_output_tokens": MAX_OUTPUT}
MESSAGE_KEYS = {"role", "content", "reasoning_content", "name", "tool_call_id", "tool_calls"}
CONTROLS = "temperature top_k top_p seed stop presence_penalty frequency_penalty logit_bias n"


def create_app(lab_url, *, broken_scalars=False):
    """With `broken_scalars`, the `logprobs` of /v1/score are 14 to 25 nats too low, but not its top lists."""
    app = web.Application(middlewares=[refusals(_error)], client_max_size=32 << 20)
    lab = Lab(lab_url, app)

    async def models(request):
        card = {"schema_version": "2.4", "id": MODEL, "name": MODEL, "created": 0, "is_ready": True}
        card |= {"object": "model", "owned_by": "sparkinfer", "context_length": CONTEXT}
        return reply({"object": "list", "data": [card]})

    async def info(request):
        return reply(LIMITS)

    async def tokenize(request):
        return reply({"tokens": len(await _render(lab, await read_body(request))), **LIMITS})

    async def score(request):
        return reply(await _score(lab, await read_body(request), broken_scalars))

    async def generate(request):
        body = await read_body(request)
        generation = Generation(lab, request.path, body)
        await generation.admit()
        if body.get("stream"):
            return await stream(request, generation.chunks(), _error)
        return reply(await generation.whole())

    app.add_routes([web.get("/v1/models", models), web.get("/v1/info", info)])
    app.add_routes([web.post("/v1/tokenize", tokenize), web.post("/v1/score", score)])
    app.add_routes([web.post(CHAT, generate), web.post(COMPLETIONS, generate)])
    return app


class Generation:
    """One chat or completion request."""

    def __init__(self, lab, path, body):
        self.lab, self.path, self.body, self.chat = lab, path, body, path == CHAT
        self.job = {"temperature": 0, **pick(body, CONTROLS)}
        wanted = body.get("max_completion_tokens") or body.get("max_tokens") or 256
        self.job["max_tokens"] = min(wanted, MAX_OUTPUT)
        self.n = self.job.get("n", 1)
        self.greedy = not self.job["temperature"]
        self.tools = self.chat and bool(body.get("tools"))
        self.json_mode = self.chat and (body.get("response_format") or {}).get("type", "text") != "text"
        self.top = _count(body, "top_logprobs" if self.chat else "logprobs")
        self.asked = bool(body.get("logprobs")) and not self.tools
        self.echo = body.get("prompt") if body.get("echo") and not self.chat else ""
        self.head = {"id": f"{'chatcmpl' if self.chat else 'cmpl'}-{secrets.token_hex(8)}"}
        self.head |= {"created": int(time.time()), "model": MODEL}

    async def admit(self):
        body = self.body
        if not 1 <= self.n <= 8:
            raise Refusal("n must be from 1 to 8")
        if self.chat and body.get("top_logprobs") is not None and not body.get("logprobs"):
            raise Refusal("top_logprobs needs logprobs")
        if self.tools and self.json_mode:
            raise Refusal("tools and response_format cannot be combined")
        self.prompt = await _render(self.lab, body) if self.chat else _encode(body.get("prompt"))
        self.job |= pick(body, "messages tools tool_choice response_format" if self.chat else "prompt")
        if len(self.prompt) + self.job["max_tokens"] > CONTEXT:
            sizes = f"prompt={len(self.prompt)} max_tokens={self.job['max_tokens']}"
            raise Refusal(f"context overflow: {sizes} exceeds server ctx={CONTEXT}")

    async def parts(self, live):
        """Pairs of a choice's index and its next part. Greedy choices are copies of one."""
        job = self.job | {"stream": live, "n": 1 if self.greedy else self.n}
        async with aclosing(self.lab.generate(self.path, job)) as parts:
            async for part in parts:
                if self.json_mode and part.finish_reason == "length":
                    raise Refusal("the output was cut off before it satisfied response_format", 502)
                for index in range(self.n) if self.greedy else [part.index]:
                    yield index, part

    async def whole(self):
        choices, generated = [], 0
        async for index, part in self.parts(live=False):
            generated += 0 if self.greedy and index else len(part.tokens)
            steps = [] if self.json_mode else _steps(part)
            if isinstance(part.stop_reason, str):
                steps = steps[:-1]
            message = {"role": "assistant", "content": part.text}
            if part.tool_calls:
                message |= {"content": part.text or None, "tool_calls": part.tool_calls}
            choice = {"message": message} if self.chat else {"text": self.echo + part.text}
            logprobs = self.logprobs(steps, len(self.echo.encode())) if self.asked else None
            choices.append({"index": index, **choice, "logprobs": logprobs, "finish_reason": _reason(part)})
        kind = "chat.completion" if self.chat else "text_completion"
        return self.head | {"object": kind, "choices": choices, "usage": _usage(self.prompt, generated)}

    async def chunks(self):
        head = self.head | {"object": "chat.completion.chunk" if self.chat else "text_completion"}
        field, live = "content" if self.chat else "text", not (self.tools or self.json_mode)
        pending, offsets, generated = defaultdict(list), [len(self.echo.encode())] * self.n, 0

        def chunk(index, delta, steps=(), finish_reason=None):
            logprobs = self.logprobs(steps, offsets[index]) if steps else None
            choice = {"index": index, "delta": delta, "finish_reason": finish_reason, "logprobs": logprobs}
            return head | {"choices": [choice]}

        for index in range(self.n if self.chat or self.echo else 0):
            yield chunk(index, {"role": "assistant", "content": None} if self.chat else {"text": self.echo})
        async with aclosing(self.parts(live)) as parts:
            async for index, part in parts:
                generated += len(part.tokens)
                pending[index] += _steps(part) if self.asked and live else []
                if part.text:
                    yield chunk(index, {field: part.text}, pending.pop(index))
                    offsets[index] += len(part.text.encode())
                for place, call in enumerate(part.tool_calls or ()):
                    yield chunk(index, {"tool_calls": [{"index": place, **call}]})
                if part.finish_reason:
                    if pending[index]:
                        yield chunk(index, {field: ""}, pending.pop(index))
                    yield chunk(index, {}, finish_reason=_reason(part))
        yield head | {"choices": [], "usage": _usage(self.prompt, generated)}

    def logprobs(self, steps, offset):
        entries = [_entry(token, row[token]) | {"top_logprobs": _top(row, self.top)} for token, row in steps]
        if self.chat:
            return {"content": entries}
        sizes = [len(entry["token"].encode()) for entry in entries]
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{top["token"]: top["logprob"] for top in at["top_logprobs"]} for at in entries],
            "text_offset": [offset + sum(sizes[:place]) for place in range(len(sizes))],
        }


async def _score(lab, body, broken_scalars):
    for pair in ("messages prompt", "completion completion_token_ids"):
        if len(pick(body, pair)) != 1:
            raise Refusal(f"give exactly one of {pair.replace(' ', ' and ')}")
    top = _count(body, "top_logprobs")
    prompt = await _render(lab, body) if body.get("prompt") is None else _encode(body["prompt"])
    forced = body.get("completion_token_ids") or _encode(body.get("completion"))
    if len(forced) > MAX_OUTPUT:
        raise Refusal(f"completion has {len(forced)} tokens, exceeds max_output_tokens={MAX_OUTPUT}")
    if (total := len(prompt) + len(forced)) > CONTEXT:
        raise Refusal(f"prompt + completion = {total} tokens exceeds server ctx={CONTEXT}")
    scored = await lab.post(COMPLETIONS, {"prompt": prompt + forced, "max_tokens": 1, "prompt_logprobs": TOP})
    rows = scored["choices"][0]["prompt_logprobs"][len(prompt) :]
    rows = [{int(token): value["logprob"] for token, value in row.items()} for row in rows]
    entries = [
        _entry(token, row[token] - (14 + token % 12 if broken_scalars else 0))
        for token, row in zip(forced, rows, strict=True)
    ]
    result = {"id": f"chatcmpl-{secrets.token_hex(8)}", "object": "score", "model": MODEL}
    columns = {"tokens": "token", "token_ids": "token_id", "bytes": "bytes", "logprobs": "logprob"}
    result |= {column: [entry[key] for entry in entries] for column, key in columns.items()}
    result |= {"sum_logprob": sum(result["logprobs"]), "usage": _usage(prompt, len(forced))}
    if top:
        result["top_logprobs"] = [[_entry(*pair) for pair in ranked(row, top)] for row in rows]
    return result


async def _render(lab, body):
    for place, message in enumerate(body.get("messages") or ()):
        if unknown := message.keys() - MESSAGE_KEYS:
            raise Refusal(f"messages[{place}] has the unsupported key {min(unknown)}")
    return (await lab.post("/tokenize", pick(body, "messages tools")))["tokens"]


def _encode(text):
    if not text or not isinstance(text, str):
        raise Refusal("expected one string that is not empty")
    return tokenizer().encode(text)


def _count(body, name):
    count = 0 if body.get(name) is None else body[name]
    if type(count) is not int or not 0 <= count <= TOP:
        raise Refusal(f"{name} must be an integer from 0 to {TOP}")
    return count


def _steps(part):
    return [step for step in zip(part.tokens, part.rows, strict=True) if step[0] != tokenizer().eos]


def _top(row, count):
    """In a chat, the lab gives rank 20's place to a sample from further down, so that list is one short."""
    pairs = ranked(row, count)
    if len(pairs) == len(row) and pairs[-1][0] == next(iter(row)):
        pairs.pop()
    return [_entry(*pair) for pair in pairs]


def _entry(token, logprob):
    piece = tokenizer().pieces[token]
    return {"token": piece.decode(errors="replace"), "token_id": token, "logprob": logprob, "bytes": [*piece]}


def _reason(part):
    return "tool_calls" if part.tool_calls and part.finish_reason == "stop" else part.finish_reason


def _usage(prompt, generated):
    counts = {"prompt_tokens": len(prompt), "completion_tokens": generated}
    timings = {"ttft_ms": 1.0, "generation_ms": 1.0 + generated, "decode_tps": 1000.0}
    return counts | {"total_tokens": len(prompt) + generated} | timings


def _error(refusal):
    return {"error": {"message": str(refusal)}}
