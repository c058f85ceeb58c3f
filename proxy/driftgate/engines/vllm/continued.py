"""Scores and probes a reply to a prompt with images, by continuing the chat with the reply's text.

Token ids cannot carry images, so the prompt cannot be sent as ids. The server tokenises the reply's text
again, so each answer is used only if its ids are the intended ones.
"""

from collections.abc import Awaitable, Callable

from driftgate.core.apis import PATHS
from driftgate.core.apis.images import with_image_names
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks.result import first_difference
from driftgate.core.evidence import Reason, Row, Unauditable
from driftgate.core.wire.jsontext import Json
from driftgate.core.wire.reply import cached_tokens
from driftgate.engines.base import fresh_salt
from driftgate.engines.capabilities import NOT_ALIGNED, READ_CACHE, Continuation, Scoring
from driftgate.engines.connection import Connection
from driftgate.engines.entries import entries_in
from driftgate.engines.rows import make_row, token_ids
from driftgate.engines.tokenizer import ModelTokenizer
from driftgate.engines.vllm.replies import row_of

_CONTINUING = {"continue_final_message": True, "add_generation_prompt": False}


class ContinuedChat(Continuation):
    def __init__(
        self,
        connection: Connection,
        call: Callable[[str, Json, int], Awaitable[Json]],
        render: Callable[[GenerationRequest], Awaitable[list[int]]],
        tokenizer: ModelTokenizer,
        body: Json,
    ) -> None:
        """`body` has only what makes the prompt. `render` gives a chat's ids without running the model."""
        self._connection, self._call, self._render, self._tokenizer = connection, call, render, tokenizer
        self._body = body
        self._prompt: list[int] = []
        self._strips = False
        """Whether to strip the reply's leading space, because the chat template writes that space itself."""

    async def reach(self, prompt: list[int], reply: list[int]) -> int:
        self._prompt, reaches = prompt, {}
        for self._strips in (False, True):
            ids = await self._render(GenerationRequest("chat", await self._continued(prompt + reply, None)))
            reaches[self._strips] = first_difference(ids, prompt + reply) - len(prompt)
            if reaches[self._strips] >= len(reply) - 1:
                break
        self._strips = max(reaches, key=reaches.__getitem__)
        if reaches[self._strips] < 0:
            raise Unauditable(
                Reason.PROMPT_UNKNOWN, "the reference makes another prompt of the chat and its images"
            )
        return min(len(reply), reaches[self._strips] + 1)

    async def score(self, reply: list[int], top_k: int) -> Scoring:
        """Send all but the reply's last token. The one token that the call generates gives the last row."""
        sent = self._prompt + reply[:-1]
        answer = await self._ask(sent, top_k, fresh_salt(), {"prompt_logprobs": top_k})
        with self._connection.reading("a scoring call"):
            entries = answer["prompt_logprobs"][len(self._prompt) :]
            if len(entries) != len(reply) - 1:
                return Scoring([], NOT_ALIGNED)
            rows = [
                make_row(((int(name), each["logprob"]) for name, each in entry.items()), token)
                for entry, token in zip(entries, reply, strict=False)
            ]
            rows.append(self._last_row(answer))
        return Scoring(rows, READ_CACHE if cached_tokens([answer]) else None)

    async def probe(self, prefix: list[int], token: int | None, top_k: int, salt: str | None) -> Row:
        row = self._last_row(await self._ask(prefix, top_k, salt, {}))
        if token is not None and token not in row:  # the token that is drawn is always reported
            row |= self._last_row(await self._ask(prefix, top_k, salt, {"allowed_token_ids": [token]}))
        return row

    async def _ask(self, prefix: list[int], top_k: int, salt: str | None, fields: Json) -> Json:
        body = await self._continued(prefix, None if salt else fresh_salt())
        body |= {
            "max_tokens": 1,
            "temperature": 0,
            "cache_salt": salt or fresh_salt(),
            "return_token_ids": True,
        }
        body |= {"logprobs": True, "top_logprobs": top_k, "return_tokens_as_token_ids": True}
        answer = await self._call(PATHS["chat"], body | fields, len(prefix) * (top_k + 1))
        with self._connection.reading("a continued chat"):
            if token_ids(answer["prompt_token_ids"]) != prefix:
                raise Unauditable(Reason.TOKENS_UNCERTAIN, "after an image, a reply's text gave other tokens")
        return answer

    async def _continued(self, prefix: list[int], image_name: str | None) -> Json:
        turns = with_image_names(self._body["messages"], image_name)
        if not (reply := prefix[len(self._prompt) :]):
            return self._body | {"messages": turns}
        text = await self._tokenizer.decode(reply)
        said = {"role": "assistant", "content": text.lstrip(" ") if self._strips else text}
        return self._body | _CONTINUING | {"messages": [*turns, said]}

    def _last_row(self, answer: Json) -> Row:
        with self._connection.reading("a continued chat"):
            (entry,) = entries_in(answer["choices"][0])
            return row_of(entry, answer["choices"][0]["token_ids"][0])
