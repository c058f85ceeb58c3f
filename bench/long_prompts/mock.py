"""The relay benchmark's free model, behind a prefix cache. `python -m bench.long_prompts.mock PORT`

As in vLLM, the cache holds whole blocks by salt, and `prompt_logprobs` never reads it. `/computed` tells how
many prompt tokens were computed since it was last asked.
"""

import sys

import msgspec
from aiohttp import web

from bench.relay import dialect, model
from bench.relay.dialect import Json
from bench.relay.processes import HOST

BLOCK = 16


class Cache:
    def __init__(self) -> None:
        self.computed = 0
        self._blocks: set[int] = set()

    def prefill(self, body: Json, prompt: list[int], reply: list[int]) -> Json:
        """The usage's details. The last token is always computed, since it gives the logits."""
        chain, cached, tokens = hash(body.get("cache_salt")), 0, prompt + reply
        for end in range(BLOCK, len(tokens) + 1, BLOCK):
            chain = hash((chain, *tokens[end - BLOCK : end]))
            if chain in self._blocks and end < len(prompt) and body.get("prompt_logprobs") is None:
                cached = end
            self._blocks.add(chain)
        self.computed += len(prompt) - cached
        return {"prompt_tokens_details": {"cached_tokens": cached}}


def application() -> web.Application:
    cache = Cache()

    def chat(body: Json) -> Json:
        answer = dialect.chat(body)
        reply = model.tokenize(answer["choices"][0]["message"]["content"])
        answer["usage"] |= cache.prefill(body, dialect.prompt_ids(body), reply)
        return answer

    def completion(body: Json) -> Json:
        answer = dialect.completion(body)
        answer["usage"] |= cache.prefill(body, dialect.prompt_ids(body), [])
        return answer

    def computed(body: Json) -> Json:
        count, cache.computed = cache.computed, 0
        return {"count": count}

    routes = {
        "/health": lambda body: {},
        "/version": lambda body: {"version": "0.32.0"},
        "/v1/models": lambda body: dialect.MODELS,
        "/v1/chat/completions": chat,
        "/v1/completions": completion,
        "/tokenize": lambda body: {"tokens": dialect.prompt_ids(body)},
        "/detokenize": lambda body: {"prompt": model.detokenize(body["tokens"])},
        "/computed": computed,
    }

    async def handle(request: web.Request) -> web.Response:
        if request.path not in routes:
            raise web.HTTPNotFound
        body = msgspec.json.decode(await request.read() or b"{}")
        if turns := body.get("messages"):  # its template only joins the turns
            body["messages"] = [{"content": " ".join(turn["content"].strip() for turn in turns)}]
        answer = msgspec.json.encode(routes[request.path](body))
        return web.Response(body=answer, content_type="application/json")

    app = web.Application(client_max_size=1 << 30)
    app.router.add_route("*", "/{path:.*}", handle)
    return app


if __name__ == "__main__":
    web.run_app(application(), host=HOST, port=int(sys.argv[1]), access_log=None)
