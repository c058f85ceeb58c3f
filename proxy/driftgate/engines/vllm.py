"""vLLM's dialect. `docs/engines.md` says what each choice here rests on."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from driftgate.engines.base import (
    OBSERVED_TOP_K,
    UNKNOWN,
    Engine,
    Identity,
    Observation,
    Prober,
    Scoring,
    fresh_salt,
)
from driftgate.engines.connection import Connection
from driftgate.engines.defaults import PROMPT, neutral_settings
from driftgate.engines.rows import LOGIT, MAX_ALTERNATIVES, SENTINEL, is_nan, make_row, token_ids
from driftgate.evidence import Reply, Row, Served, Unauditable
from driftgate.wire.jsontext import Json, parse_object
from driftgate.wire.reply import Part, cached_tokens, parts_by_choice, usage
from driftgate.wire.request import PATHS, GenerationRequest

_ID_PREFIX = "token_id:"
_GRAMMARS = ("response_format", "structured_outputs", "structural_tag", "guided_", "functions")

_FOR_TOKENIZE = (
    "prompt",
    "messages",
    "tools",
    "chat_template",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
)
_NOT_FOR_RENDERING = (
    "stream",
    "stream_options",
    "n",
    "min_tokens",
    "max_completion_tokens",
    "logprobs",
    "top_logprobs",
    "prompt_logprobs",
    "logprob_token_ids",
    "priority",
    "request_id",
    "kv_transfer_params",
)

_Entry = tuple[str, Any, list[tuple[str, Any]]]
"""A served token's name and logprob, and its alternatives by name."""


class Vllm(Engine):
    name = "vllm"
    scores = True
    gives_bare_ids = True
    enforces_calls = True

    def __init__(self, connection: Connection, identity: Identity) -> None:
        super().__init__(connection, identity)
        self._neutral: dict[str | None, Mapping[str, float]] = {}
        self._asking = asyncio.Lock()

    @classmethod
    async def identify(cls, connection: Connection, models: list[Json]) -> Identity:
        version = (await connection.call_if_offered("/version")).get("version", UNKNOWN)
        # Adapters come and go on one build, so only base models are part of it.
        bases = [model for model in models if not model.get("parent")]
        weights = sorted({str(model.get("root") or model["id"]) for model in bases})
        context = bases[0].get("max_model_len") if bases else None
        return Identity(
            engine=cls.name,
            build=" ".join([str(version), *weights]),
            models=tuple(str(model["id"]) for model in models),
            context=int(context) if context else None,
        )

    def observe(self, request: GenerationRequest, logprobs: bool = True) -> Observation:
        body = request.body
        if body.get("use_beam_search"):
            raise Unauditable("unsupported_option", "use_beam_search")
        add_ids = not body.get("return_token_ids")
        own_logprobs = _has_logprob_settings(request)
        add_logprobs = logprobs and not own_logprobs
        fields = {"return_token_ids": True} | (
            _logprob_fields(request, OBSERVED_TOP_K) if add_logprobs else {}
        )
        added = ["token_ids", "prompt_token_ids"] * add_ids + ["logprobs"] * add_logprobs

        def hide(chunk: Json) -> bool:
            choices = chunk.get("choices") or []
            for holder in (chunk, *choices):
                holder.update({key: None for key in added if key in holder})
            # While a parser buffers, vLLM sends empty deltas only to those who asked for ids or logprobs.
            filler = all(choice.get("delta") == {} and not choice.get("finish_reason") for choice in choices)
            return not (choices and filler and add_ids and not own_logprobs)

        return Observation(fields, hide)

    def refused_for_nan(self, refusal: bytes) -> bool:
        error = (parse_object(refusal) or {}).get("error")
        message = error.get("message") if isinstance(error, dict) else None
        return str(message).startswith("Out of range float values are not JSON compliant")

    async def read(self, request: GenerationRequest, chunks: list[Json]) -> Reply:
        masked = _may_be_masked(request)
        choices = await asyncio.to_thread(
            lambda: [_served(index, parts, masked) for index, parts in parts_by_choice(chunks).items()]
        )
        return Reply(choices, replace(request.decoding, masked=masked), cached_tokens(chunks), usage(chunks))

    def for_recording(self, request: GenerationRequest, top_k: int) -> Json:
        fields = {"return_token_ids": True, "cache_salt": fresh_salt(), **_logprob_fields(request, top_k)}
        return request.body | {"repetition_penalty": request.body.get("repetition_penalty") or 1} | fields

    async def tokenize(self, model: str | None, text: str) -> list[int]:
        answer = await self.connection.call(
            "/tokenize", {"model": model, "prompt": text, "add_special_tokens": False}
        )
        with self.connection.reading("/tokenize"):
            return token_ids(answer["tokens"])

    async def detokenize(self, model: str | None, tokens: list[int]) -> str:
        answer = await self.connection.call("/detokenize", {"model": model, "tokens": tokens})
        with self.connection.reading("/detokenize"):
            return str(answer["prompt"])

    async def render(self, model: str | None, request: GenerationRequest, by_generation: bool) -> list[int]:
        if by_generation:
            body = {name: value for name, value in request.body.items() if name not in _NOT_FOR_RENDERING}
            body |= {"max_tokens": 1, "return_token_ids": True, "cache_salt": fresh_salt()}
        else:
            body = {name: request.body[name] for name in _FOR_TOKENIZE if request.body.get(name) is not None}
        answer = await self.connection.call(
            PATHS[request.endpoint] if by_generation else "/tokenize", body | {"model": model}
        )
        with self.connection.reading("a request to render a prompt"):
            return token_ids(
                answer.get("prompt_token_ids") or answer["choices"][0]["prompt_token_ids"]
                if by_generation
                else answer["tokens"]
            )

    async def _stops_at(self, model: str | None, token: int) -> bool:
        answer = await self._complete(
            model, [token], fresh_salt(), {"logit_bias": {str(token): 100}, "max_tokens": 2}
        )
        with self.connection.reading("a probe"):
            return bool(answer["choices"][0]["finish_reason"] == "stop")

    async def sampler_defaults(self, reference: Engine, model: str | None) -> Mapping[str, float]:
        """They come from the model's files, and no route tells them. The reference's are what is expected."""
        return await reference.neutral_defaults(model) if isinstance(reference, Vllm) else {}

    async def neutral_defaults(self, model: str | None) -> Mapping[str, float]:
        async def generate(settings: Json) -> str:
            body = {
                "model": model,
                "prompt": PROMPT,
                "max_tokens": 32,
                "ignore_eos": True,
                "seed": 1,
                "cache_salt": fresh_salt(),
            }
            answer = await self.connection.call("/v1/completions", body | settings)
            with self.connection.reading("a request for a sample"):
                return str(answer["choices"][0]["text"])

        async with self._asking:
            if model not in self._neutral:
                self._neutral[model] = {}  # asked once only, even if that fails
                self._neutral[model] = await neutral_settings(generate)
        return self._neutral[model]

    @staticmethod
    def reproduction(model: str | None, prefix: list[int], top_k: int) -> tuple[str, Json]:
        body = {"model": model, "prompt": prefix, "max_tokens": 1, "temperature": 0, "logprobs": top_k}
        return "/v1/completions", body | {"cache_salt": fresh_salt()}

    async def score(self, model: str | None, prompt: list[int], reply: list[int], top_k: int) -> Scoring:
        answer = await self._complete(model, prompt + reply, fresh_salt(), {"prompt_logprobs": top_k})
        with self.connection.reading("a scoring call"):
            entries = answer["choices"][0]["prompt_logprobs"]
            rows = [
                make_row(((int(name), value["logprob"]) for name, value in (entry or {}).items()), token)
                for entry, token in zip(entries[len(prompt) :], reply, strict=False)
            ]
            if len(entries) != len(prompt) + len(reply) or not all(map(dict.__contains__, rows, reply)):
                return Scoring(rows, "its scores are not aligned with the tokens")
            return Scoring(
                rows, "it read its cache despite a fresh salt" if cached_tokens([answer]) else None
            )

    @asynccontextmanager
    async def probing(self, model: str | None, top_k: int, exclusive: bool) -> AsyncIterator[Prober]:
        salt = fresh_salt()

        async def generate(prefix: list[int], token: int, salt: str, fields: Json) -> tuple[Row, float]:
            fields |= {"logprobs": top_k, "return_tokens_as_token_ids": True}
            answer = await self._complete(model, prefix, salt, fields)
            with self.connection.reading("a probe"):
                ((_, picked, alternatives),) = _entries(answer["choices"][0]["logprobs"])
                row = make_row(_by_id(alternatives), token)
                return row, max(row.values()) - float(picked)

        async def probe(prefix: list[int], token: int, alternatives: list[int]) -> Row:
            wanted = list(dict.fromkeys([token, *alternatives]))[:MAX_ALTERNATIVES]
            row, shortfall = await generate(
                prefix, token, salt, {"logprob_token_ids": wanted} if exclusive else {}
            )
            # A model's generation_config.json can hold a repetition penalty, which no route reveals.
            self.steers = self.steers or shortfall > LOGIT
            if token not in row:  # a bias makes it the sampled token, which is always reported, and raw
                row |= (await generate(prefix, token, fresh_salt(), {"logit_bias": {str(token): 100}}))[0]
            return row

        yield probe

    async def _complete(self, model: str | None, prompt: list[int], salt: str, fields: Json) -> Json:
        body = {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0, "cache_salt": salt}
        logprobs = len(prompt) * (fields.get("prompt_logprobs", -1) + 1)
        return await self.connection.call("/v1/completions", body | fields, logprobs)


def _logprob_fields(request: GenerationRequest, top_k: int) -> Json:
    depth = {"logprobs": True, "top_logprobs": top_k} if request.endpoint == "chat" else {"logprobs": top_k}
    return {"return_tokens_as_token_ids": True, **depth}


def _has_logprob_settings(request: GenerationRequest) -> bool:
    """Includes settings that vLLM refuses on their own, since ours would make the request valid."""
    body = request.body
    if body.get("logprob_token_ids"):
        return True
    if request.endpoint == "chat":
        return bool(body.get("logprobs") or body.get("top_logprobs"))
    return body.get("logprobs") is not None


def _may_be_masked(request: GenerationRequest) -> bool:
    if request.tools and request.body.get("tool_choice") != "none":
        return True
    return any(request.sets(name) for name in request.body if name.startswith(_GRAMMARS))


def _served(index: int, parts: list[Part], masked: bool) -> Served:
    prompts = (holder.get("prompt_token_ids") for part in parts for holder in part)
    prompt = next(filter(None, prompts), None)
    ids: list[int] = []
    rows: list[Row] = []
    non_finite: list[int] = []
    misaligned: list[int] = []
    for _, choice in parts:
        new_ids = token_ids(choice.get("token_ids") or ())
        entries = _entries(choice.get("logprobs"))
        if len(entries) != len(new_ids):
            entries = [("", SENTINEL, [])] * len(new_ids)
        for token, (name, logprob, alternatives) in zip(new_ids, entries, strict=True):
            if is_nan(logprob):
                non_finite.append(len(ids))
            if name.startswith(_ID_PREFIX) and name != f"{_ID_PREFIX}{token}":
                misaligned.append(len(ids))
            # Outside a grammar, a sentinel marks a row that a neighbour's logprob_token_ids overwrote.
            overwritten = not masked and any(not is_nan(v) and v <= SENTINEL for _, v in alternatives)
            rows.append({} if overwritten else make_row([*_by_id(alternatives), (token, logprob)], token))
            ids.append(token)
    if not prompt or not ids:
        raise Unauditable("no_token_ids", "the candidate did not report its token ids")
    return Served(index, token_ids(prompt), ids, rows, tuple(non_finite), misaligned=tuple(misaligned))


def _entries(logprobs: Json | None) -> list[_Entry]:
    if not logprobs:
        return []
    if "token_logprobs" in logprobs:
        values = logprobs["token_logprobs"]
        tops = logprobs.get("top_logprobs") or [None] * len(values)
        names = logprobs.get("tokens") or [""] * len(values)
        return [
            (name, value, list((top or {}).items()))
            for name, value, top in zip(names, values, tops, strict=True)
        ]
    return [
        (
            entry.get("token") or "",
            entry["logprob"],
            [(top["token"], top["logprob"]) for top in entry.get("top_logprobs") or ()],
        )
        for entry in logprobs.get("content") or ()
    ]


def _by_id(alternatives: list[tuple[str, Any]]) -> Iterator[tuple[int, Any]]:
    """Alternatives named by their text, as a client's own logprobs are, cannot be matched."""
    for name, logprob in alternatives:
        if name.startswith(_ID_PREFIX):
            yield int(name.removeprefix(_ID_PREFIX)), logprob
