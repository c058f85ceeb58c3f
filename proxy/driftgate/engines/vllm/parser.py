"""vLLM's routes that run its parsers without the model. They need `--enable-scale-out`."""

from collections import defaultdict
from functools import partial

from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Delivered
from driftgate.core.wire.jsontext import Json, walk
from driftgate.core.wire.reply import REFUSALS, delivered, parts_by_choice
from driftgate.engines.connection import CallRefused, Connection
from driftgate.engines.learned import Learned

RENDER, DERENDER = "/v1/chat/completions/render", "/v1/chat/completions/derender"

_NOT_OFFERED = (401, 403, 404, 405, 501)
_FOR_PARSERS = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "reasoning_effort")
_PROMPT_END_TOKENS = 64
_GREETING = [{"role": "user", "content": "Hi"}]
"""The parsers do not read the conversation, so it is not sent."""


class ParserRoutes:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._offered = True
        self._grammars: defaultdict[tuple[object, ...], Learned[bool | None]] = defaultdict(Learned)

    async def parse(
        self, model: str | None, request: GenerationRequest, prompt: list[int], reply: list[int]
    ) -> Delivered | None:
        choice = {"index": 0, "token_ids": reply, "finish_reason": "stop"}
        generated = {"choices": [choice], "prompt_token_ids": prompt[-_PROMPT_END_TOKENS:]}
        body = {"model": model, "generate_response": generated, "chat_request": _for_parsers(model, request)}
        answer = await self._call(DERENDER, body, len(reply))
        with self._connection.reading(DERENDER):
            return delivered(parts_by_choice([answer]))[0] if answer else None

    async def uses_grammar(self, model: str | None, request: GenerationRequest) -> bool | None:
        """The answer is cached. For optional calls, only a strict tool or a one-call limit can change it."""
        strict = any(isinstance(each, dict) and each.get("strict") for each in walk(request.body["tools"]))
        key = model, strict, request.sets("parallel_tool_calls")
        return await self._grammars[key].get(partial(self._renders_grammar, _for_parsers(model, request)))

    async def _renders_grammar(self, body: Json) -> bool | None:
        answer = await self._call(RENDER, body | {"max_tokens": 1}, 0)
        with self._connection.reading(RENDER):
            return bool(answer["sampling_params"].get("structured_outputs")) if answer else None

    async def _call(self, path: str, body: Json, tokens: int) -> Json | None:
        """None if the server lacks these routes, or does not take this request."""
        try:
            return await self._connection.call(path, body, tokens) if self._offered else None
        except CallRefused as refusal:
            if refusal.status not in (*_NOT_OFFERED, *REFUSALS):
                raise
            self._offered = refusal.status in REFUSALS
            return None


def _for_parsers(model: str | None, request: GenerationRequest) -> Json:
    fields = {name: request.body[name] for name in _FOR_PARSERS if request.sets(name)}
    return {"model": model, "messages": _GREETING, **fields}
