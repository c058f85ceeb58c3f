"""Ollama with its own routes and its default settings, in front of a lab, as 0.24.0 was seen to behave."""

import json

from aiohttp import web

from tests.doubles import plain
from tests.doubles.lab_client import CHAT, COMPLETIONS, Lab, pick, read_body, reply

DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_penalty": 1.1}
NAMES = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}


def create_app(lab_url, *, modelfile=None, weights=("a" * 64,)):
    """`weights` has the model's digest, and may be changed later."""
    app, parameters = plain.create_app(lab_url), modelfile or {}
    lab = Lab(lab_url, app)

    async def tags(request):
        return reply({"models": [{"name": "lab", "digest": weights[0]}]})

    async def show(request):
        return reply({"parameters": "\n".join(f"{k:30} {json.dumps(v)}" for k, v in parameters.items())})

    async def generate(request):
        body, chat = await read_body(request), request.path == "/api/chat"

        def line(text, **fields):
            said = {"message": {"role": "assistant", "content": text}} if chat else {"response": text}
            return {"model": body["model"], **said, "done": False} | {k: v for k, v in fields.items() if v}

        if not body.get("messages" if chat else "prompt"):
            return reply(line("", done=True, done_reason="load"))
        stated = DEFAULTS | parameters | body.get("options", {})
        options = {NAMES.get(k, k): v for k, v in stated.items() if k not in NAMES.values()}
        context = options.pop("num_ctx", None)
        turns = body.get("messages") or [{"role": "user", "content": body["prompt"]}]
        asked = (
            {"prompt": body["prompt"]} if body.get("raw") else {"messages": turns[-1:] if context else turns}
        )
        asked |= pick(body, "model") | options | {"stream": body.get("stream", True)}
        parts = [part async for part in lab.generate(COMPLETIONS if body.get("raw") else CHAT, asked)]
        entries = [plain.entries_of(body, part, plain.tokenizer().eos) for part in parts]
        end = {
            "done": True,
            "done_reason": parts[-1].finish_reason,
            "prompt_eval_count": len(parts[0].prompt),
        }
        end["eval_count"] = sum(len(part.tokens) for part in parts)
        if not asked["stream"]:
            return reply(line(parts[0].text, logprobs=entries[0], **end))
        pieces = zip(parts, entries, strict=True)
        lines = [line(part.text, logprobs=own) for part, own in pieces if part.text or own] + [
            line("", **end)
        ]
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)
        written = "".join(
            json.dumps(each, separators=(",", ":"), ensure_ascii=False) + "\n" for each in lines
        )
        for start in range(0, len(written), 700):  # reads do not end where lines do
            await response.write(written[start : start + 700].encode())
        return response

    app.router.add_get("/api/tags", tags)
    app.router.add_post("/api/show", show)
    app.router.add_post("/api/chat", generate)
    app.router.add_post("/api/generate", generate)
    return app
