"""Ollama's and TensorRT-LLM's OpenAI routes, in front of a lab: no ids, no tokenizer and no scoring.

Logprobs are raw. TensorRT-LLM's request fields are those of revision 000a01d, except that `top_logprobs`
works, as it does later. With `top_logprobs=False` it is refused, as in that revision. `echo` is ignored.
"""

import secrets
import time
from dataclasses import replace

from aiohttp import web

from tests.doubles.lab_client import (
    CHAT,
    COMPLETIONS,
    TOP,
    Lab,
    Refusal,
    alternatives,
    pick,
    read_body,
    refusals,
    reply,
    stream,
    tokenizer,
)

COMMON = "model stream max_tokens seed stop temperature top_p frequency_penalty presence_penalty"


def create_app(lab_url, *, flavour="ollama", top_logprobs=True):
    engine = {"ollama": _Ollama(), "tensorrt": _TensorRT(top_logprobs)}[flavour]
    app = web.Application(middlewares=[refusals(engine.error)], client_max_size=1 << 26)
    lab = Lab(lab_url, app)

    async def models(request):
        cards = (await lab.get("/v1/models"))["data"]
        data = [pick(card, "id object created") | {"owned_by": engine.owner} for card in cards]
        return reply({"object": "list", "data": data})

    async def version(request):
        return reply({"version": "0.0.0"})

    async def generate(request):
        body, chat = await read_body(request), request.path == CHAT
        asked = engine.translate(body, chat)
        tagged = f"{body.get('model')}:latest"
        if flavour == "ollama" and tagged in (card["id"] for card in (await lab.get("/v1/models"))["data"]):
            asked["model"] = tagged
        parts = lab.generate(CHAT if "messages" in asked else COMPLETIONS, asked)
        kind = "chat.completion" + (".chunk" if body.get("stream") else "") if chat else "text_completion"
        envelope = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(8)}",
            "object": kind,
            "created": int(time.time()),
            "model": body.get("model"),
            **engine.signature,
        }
        if body.get("stream"):
            return await stream(request, engine.chunks(body, chat, parts, envelope), engine.error)
        parts = [part async for part in parts]
        choices = [engine.choice(body, chat, part) for part in parts]
        return reply(envelope | {"choices": choices, "usage": _usage(parts)})

    app.router.add_get("/v1/models", models)
    app.router.add_get(engine.version_path, version)
    app.router.add_post(CHAT, generate)
    app.router.add_post(COMPLETIONS, generate)
    return app


class _Ollama:
    owner = "library"
    version_path = "/api/version"

    def __init__(self):
        self.signature = {"system_fingerprint": "fp_ollama"}

    def error(self, refusal):
        kind = {400: "invalid_request_error", 404: "not_found_error"}.get(refusal.status, "api_error")
        return {"error": {"message": str(refusal), "type": kind, "param": None, "code": None}}

    def translate(self, body, chat):
        if not chat and not isinstance(body.get("prompt"), str):
            raise Refusal("prompt must be a string")
        if chat and not 0 <= (body.get("top_logprobs") or 0) <= TOP:
            raise Refusal(f"top_logprobs must be from 0 to {TOP}")
        if not chat:  # it applies the chat template to a completion too
            return pick(body, COMMON) | {"messages": [{"role": "user", "content": body["prompt"]}]}
        return pick(body, f"{COMMON} messages tools response_format")

    def choice(self, body, chat, part, key="message"):
        """The end token has no entry, and what is empty is left out."""
        if not chat:
            return {"text": part.text, "index": 0, "finish_reason": part.finish_reason}
        choice = {"index": 0, key: _message(part), "finish_reason": part.finish_reason}
        entries = entries_of(body, part, hidden=tokenizer().eos)
        entries = [{name: value for name, value in entry.items() if value != []} for entry in entries]
        return choice | ({"logprobs": {"content": entries}} if entries else {})

    async def chunks(self, body, chat, parts, envelope):
        """Entries wait for the next text, and the finish reason has a chunk to itself."""
        seen, tokens, rows = [], [], []
        async for part in parts:
            seen.append(part)
            tokens, rows = tokens + part.tokens, rows + part.rows
            if part.text or part.tool_calls:
                step = replace(part, tokens=tokens, rows=rows, finish_reason=None)
                yield envelope | {"choices": [self.choice(body, chat, step, "delta")]}
                tokens, rows = [], []
        end = replace(seen[-1], tokens=tokens, rows=rows, text="", tool_calls=None)
        yield envelope | {"choices": [self.choice(body, chat, end, "delta")]}
        if (body.get("stream_options") or {}).get("include_usage"):
            yield envelope | {"choices": [], "usage": _usage(seen)}


class _TensorRT:
    owner = "tensorrt_llm"
    version_path = "/version"
    used = (
        f"{COMMON} n response_format top_k min_p repetition_penalty stop_token_ids ignore_eos min_tokens "
        "include_stop_str_in_output skip_special_tokens"
    )

    def __init__(self, top_logprobs):
        self.signature = {}
        self.top_logprobs = top_logprobs

    def error(self, refusal):
        fields = {"message": str(refusal), "type": "BadRequestError", "param": None, "code": refusal.status}
        return {"object": "error", **fields}

    def translate(self, body, chat):
        used = f"{self.used} {'messages tools tool_choice max_completion_tokens' if chat else 'prompt'}"
        known = f"{used} stream_options logprobs logit_bias user best_of "
        known += "top_logprobs" if chat else "suffix echo"
        if unknown := sorted(body.keys() - known.split()):
            raise Refusal(f"extra_forbidden: {unknown}: Extra inputs are not permitted")
        refused = ["logit_bias"] if chat else ["logprobs", "suffix"]
        for name in refused if self.top_logprobs else [*refused, "top_logprobs"]:
            if body.get(name):
                raise Refusal(f"{name} is not supported")
        if body.get("stream_options") is not None and not body.get("stream"):
            raise Refusal("stream_options needs stream")
        return pick(body, used)

    def choice(self, body, chat, part):
        entries = entries_of(body, part) if chat else []
        return {
            "index": part.index,
            **({"message": _message(part)} if chat else {"text": part.text}),
            "logprobs": {"content": entries} if entries else None,
            "finish_reason": part.finish_reason,
            "stop_reason": part.stop_reason,
        }

    async def chunks(self, body, chat, parts, envelope):
        """Nulls are left out. Once `stream_options` is there, both of its switches default to on."""
        options, seen = body.get("stream_options"), []
        final = options is not None and options.get("include_usage", True)
        running = final and options.get("continuous_usage_stats", True)
        async for part in parts:
            if chat and not seen:
                for index in range(body.get("n") or 1):
                    yield envelope | {"choices": [{"index": index, "delta": {"role": "assistant"}}]}
            seen.append(part)
            choice = self.choice(body, chat, part)
            if chat:
                choice["delta"] = pick(choice.pop("message"), "content tool_calls")
            chunk = envelope | {
                "choices": [pick(choice, "index delta text logprobs finish_reason stop_reason")]
            }
            yield chunk | ({"usage": _usage(seen)} if running else {})
        if final:
            yield envelope | {"choices": [], "usage": _usage(seen)}


def _message(part):
    calls = {"tool_calls": part.tool_calls} if part.tool_calls else {}
    return {"role": "assistant", "content": part.text, **calls}


def entries_of(body, part, hidden=None):
    """Each token is decoded alone, and `bytes` encodes that text, so fragments of a character are lost."""

    def entry(token, logprob):
        text = tokenizer().pieces[token].decode(errors="replace")
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    count = body.get("top_logprobs") or 0
    return [
        entry(token, row[token]) | {"top_logprobs": [entry(*top) for top in alternatives(row, count)]}
        for token, row in zip(part.tokens, part.rows, strict=True)
        if body.get("logprobs") and token != hidden
    ]


def _usage(parts):
    given, made = len(parts[0].prompt), sum(len(part.tokens) for part in parts)
    return {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
