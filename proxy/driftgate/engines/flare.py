"""The NVIDIA Flare engine. `docs/reference/engines.md` gives the evidence for the behaviour assumed here."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import takewhile

from driftgate.core.apis import PATHS, responses
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Decoding, EvidenceLevel, Reason, Reply, Row, Served, Unauditable
from driftgate.core.wire.jsontext import Json
from driftgate.core.wire.reply import cached_tokens, parts_by_choice, usage
from driftgate.engines.base import Engine
from driftgate.engines.capabilities import Probe, Scorer, Scoring
from driftgate.engines.connection import Connection, InvalidCall
from driftgate.engines.dialect import OBSERVED_TOP_K, Dialect, Observation, Quirks
from driftgate.engines.entries import ID_PREFIX, asking_for_usage, counted_choices, entries_in, entries_of
from driftgate.engines.identity import UNKNOWN, Identity
from driftgate.engines.logprob_kind import LogprobKind
from driftgate.engines.plain import MAX_TOP_K
from driftgate.engines.rows import MAX_ALTERNATIVES, is_nan, token_ids
from driftgate.engines.vllm.replies import names_another, row_of, scoring_of

_AS_IDS = {"return_tokens_as_token_ids": True}


class FlareDialect(Dialect):
    quirks = Quirks(samples_as_asked=False)

    def served_model(self, requested: str | None) -> str | None:
        return super().served_model(None)

    def reports_on(self, request: GenerationRequest, level: EvidenceLevel = "logprobs") -> bool:
        return level == "logprobs" and request.api != "messages"

    def observe(self, request: GenerationRequest, logprobs: bool = True) -> Observation:
        add_logprobs = not request.has_logprob_settings
        fields = request.asking_for_logprobs(OBSERVED_TOP_K) | _AS_IDS if add_logprobs else {}
        if request.api == "responses":
            return Observation(fields, _hide_in_response) if add_logprobs else Observation({})
        chat, for_usage = request.endpoint == "chat", asking_for_usage(request)
        add_ids = chat and not request.body.get("return_token_ids")
        fields |= {"return_token_ids": True} if chat else for_usage
        added = ["token_ids", "prompt_token_ids", "reused_prompt_tokens"] * add_ids
        added += ["logprobs"] * add_logprobs
        added += ["usage"] * bool(for_usage and (add_ids or not chat))

        def hide(chunk: Json) -> bool:
            choices = chunk["choices"]
            # Ids and logprobs travel in chunks of their own.
            ours = request.streamed and any(choice.get(name) for choice in choices for name in added)
            for holder in (chunk, *choices):
                for name in added:
                    holder.pop(name, None)
            for choice in () if chat else choices:
                choice.setdefault("logprobs", None)
            if not choices:
                return "usage" not in added
            return not ours or any(
                each.get(name) for each in choices for name in ("delta", "text", "finish_reason")
            )

        return Observation(fields, hide)

    def decoding(self, request: GenerationRequest) -> Decoding:
        """Flare clamps settings to its model package's ranges, so temperature 0 is not greedy."""
        return replace(super().decoding(request), greedy=False, temperature=None)


class Flare(Engine, Scorer):
    """Support for `prompt_logprobs` and `logprob_token_ids` depends on how the model package was exported."""

    name = "flare"
    dialect_class = FlareDialect

    def __init__(self, connection: Connection, identity: Identity, kind: LogprobKind | None = None) -> None:
        super().__init__(connection, identity, kind)
        self._accepted: dict[str, bool] = {}

    @classmethod
    def recognises(cls, model: Json) -> bool:
        return isinstance(model.get("flare"), dict)

    @classmethod
    async def identify(cls, connection: Connection, models: list[Json]) -> Identity:
        names = tuple(str(model["id"]) for model in models)
        context = models[0].get("max_model_len") if models else None
        return Identity(cls.name, " ".join([UNKNOWN, *names]), names, int(context) if context else None)

    async def read(self, request: GenerationRequest, chunks: list[Json]) -> Reply:
        choices = await asyncio.to_thread(_chat_choices if request.api == "chat" else counted_choices, chunks)
        return Reply(choices, self.dialect.decoding(request), cached_tokens(chunks), usage(chunks))

    def for_recording(self, request: GenerationRequest, top_k: int) -> Json:
        return (
            request.body
            | self.dialect.observe(request).fields
            | request.asking_for_logprobs(min(top_k, MAX_TOP_K))
        )

    async def offers_scoring(self) -> bool:
        return await self._accepts("prompt_logprobs", {"max_tokens": 0, "prompt_logprobs": 1})

    async def _accepts(self, feature: str, fields: Json) -> bool:
        """Whether the package has a feature. The model card does not say, so `fields` are tried, once."""
        async with self._learning:
            if feature not in self._accepted:
                try:
                    self._accepted[feature] = bool(await self._complete([0, 0], fields))
                except InvalidCall:
                    self._accepted[feature] = False
        return self._accepted[feature]

    async def render(self, model: str | None, request: GenerationRequest, salt: str | None) -> list[int]:
        """Flare has no route to tokenise. A chat reports its prompt's ids, and a completion echoes them."""
        prompt = request.prompts[0]
        with self.connection.reading("a request to render a prompt"):
            if request.endpoint == "chat":
                body = request.bare(model).body | {"max_tokens": 1, "return_token_ids": True}
                return token_ids((await self.connection.call(PATHS["chat"], body))["prompt_token_ids"])
            if isinstance(prompt, list):
                return token_ids(prompt)
            if not await self.offers_scoring():
                raise Unauditable(
                    Reason.PROMPT_UNKNOWN, "without --prompt-logprobs, Flare cannot tokenise a prompt"
                )
            answer = await self._complete(prompt, {"max_tokens": 0, "echo": True, "logprobs": 0} | _AS_IDS)
            names = answer["choices"][0]["logprobs"]["tokens"]
            return token_ids([int(name.removeprefix(ID_PREFIX)) for name in names])

    @staticmethod
    def reproduction(model: str | None, prefix: list[int], top_k: int) -> tuple[str, Json]:
        return PATHS["completions"], {
            "prompt": prefix,
            "max_tokens": 1,
            "ignore_eos": True,
            "logprobs": top_k,
        }

    async def score(self, model: str | None, prompt: list[int], reply: list[int], top_k: int) -> Scoring:
        depth = min(top_k, MAX_TOP_K)
        body = {"prompt": prompt + reply, "max_tokens": 0, "prompt_logprobs": depth}
        room = (len(prompt) + len(reply)) * (depth + 1)
        answer = await self.connection.call_unparsed(PATHS["completions"], body, room)
        with self.connection.reading("a scoring call"):
            return await asyncio.to_thread(scoring_of, answer, prompt, reply)

    @asynccontextmanager
    async def probing(
        self, model: str | None, top_k: int, exclusive: bool, salt: str | None = None
    ) -> AsyncIterator[Probe]:
        takes_chosen_ids = await self._accepts("chosen ids", {"logprobs": 1, "logprob_token_ids": [0]})

        async def generate(prefix: list[int], fields: Json) -> Row:
            # Without `ignore_eos`, a token that ends the reply would get no logprob entry.
            fields |= {"logprobs": min(top_k, MAX_TOP_K), "ignore_eos": True}
            answer = await self._complete(prefix, fields | _AS_IDS)
            with self.connection.reading("a probe"):
                (entry,) = entries_in(answer["choices"][0])
                return row_of(entry, None)

        async def probe(prefix: list[int], token: int | None, alternatives: list[int]) -> Row:
            # `logprob_token_ids` replaces the top list, which may then lack the best token. So the top list
            # is asked for first.
            row = await generate(prefix, {})
            if token is not None and token not in row and takes_chosen_ids:
                wanted = list(dict.fromkeys([token, *alternatives]))[:MAX_ALTERNATIVES]
                row |= await generate(prefix, {"logprob_token_ids": wanted})
            return row

        yield probe

    async def _complete(self, prompt: list[int] | str, fields: Json) -> Json:
        room = 2 * len(prompt)  # an echoed prompt has logprob entries too
        return await self.connection.call(
            PATHS["completions"], {"prompt": prompt, "max_tokens": 1} | fields, room
        )


def _hide_in_response(event: Json) -> bool:
    for holder in (event, *responses.logprob_holders(event)):
        holder.pop("logprobs", None)
    return True


def _chat_choices(chunks: list[Json]) -> list[Served]:
    """Read a chat's one choice. Its last tokens have no entry if they are an end token or a stop string."""
    ((index, parts),) = parts_by_choice(chunks).items()
    prompt = next(filter(None, (chunk.get("prompt_token_ids") for chunk in chunks)), None)
    ids = token_ids([token for part in parts for token in part.choice.get("token_ids") or ()])
    if not prompt or not ids:
        raise Unauditable(Reason.NO_TOKEN_IDS, "the candidate did not report its token ids")
    pairs = list(takewhile(lambda pair: not names_another(*pair), zip(entries_of(parts), ids, strict=False)))
    rows = [row_of(entry, token) for entry, token in pairs] + [{} for _ in ids[len(pairs) :]]
    non_finite = tuple(at for at, (entry, _) in enumerate(pairs) if is_nan(entry["logprob"]))
    return [Served(index, token_ids(prompt), ids, rows, non_finite)]
