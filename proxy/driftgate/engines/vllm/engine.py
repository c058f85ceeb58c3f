"""The vLLM engine. `docs/reference/engines.md` gives the evidence for the behaviour assumed here."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from driftgate.core.apis import PATHS, Translation, responses
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Delivered, EvidenceLevel, Reason, Reply, Row, Served, Unauditable
from driftgate.core.evidence.penalties import Penalties
from driftgate.core.wire.jsontext import Json, parse_object, without
from driftgate.core.wire.reply import cached_tokens, parts_by_choice, usage
from driftgate.engines.base import Engine, fresh_salt, without_default_penalties
from driftgate.engines.capabilities import (
    Continuation,
    ImageReader,
    Parser,
    Probe,
    ReplyScorer,
    SaltedCache,
    Scorer,
    Scoring,
    Tokenizer,
)
from driftgate.engines.connection import Connection, InvalidCall
from driftgate.engines.dialect import OBSERVED_TOP_K, Dialect, Observation, Quirks
from driftgate.engines.entries import entries_in
from driftgate.engines.identity import UNKNOWN, Identity
from driftgate.engines.logprob_kind import LogprobKind
from driftgate.engines.penalties import penalties_by_trial
from driftgate.engines.rows import LOGIT, MAX_ALTERNATIVES, token_ids
from driftgate.engines.tasks import MANY_TOKENS, run_in_thread
from driftgate.engines.vllm.continued import ContinuedChat
from driftgate.engines.vllm.defaults import Defaults
from driftgate.engines.vllm.fingerprints import AnsweringBuilds
from driftgate.engines.vllm.parser import ParserRoutes
from driftgate.engines.vllm.replies import row_of, scoring_of, served, served_response
from driftgate.engines.vllm.reply_scoring import ReplyScoringRoute
from driftgate.engines.vllm.watermark import PastDraws

T = TypeVar("T")

_FOR_IMAGES = ("mm_processor_kwargs", "media_io_kwargs")
_FOR_TOKENIZE = (
    *_FOR_IMAGES,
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
    "store",
    "metadata",
)

_LOW_PRIORITY = 1000
"""vLLM runs lower numbers first, and a request with no `priority` has 0."""

_FINGERPRINT = re.compile(r"vllm-[\w.+-]{1,100}-[0-9a-f]{8}", re.ASCII)
"""Matches the fingerprint that vLLM derives from its configuration. A custom one may differ by pod."""


class VllmDialect(Dialect):
    quirks = Quirks(
        logprobs=LogprobKind("raw", assumed=True),
        enforces_calls=True,
        ignore_eos_bans=False,
        translation=Translation(known=True),
        keeps_alive_after_stream=True,
    )

    def reports_on(self, request: GenerationRequest, level: EvidenceLevel = "logprobs") -> bool:
        return request.api != "messages"

    def observe(self, request: GenerationRequest, logprobs: bool = True) -> Observation:
        body = request.body
        if body.get("use_beam_search"):
            raise Unauditable(Reason.UNSUPPORTED_OPTION, "use_beam_search")
        if request.api == "responses":
            return _observe_response(request, logprobs)
        add_ids = not body.get("return_token_ids")
        own_logprobs = request.has_logprob_settings
        add_logprobs = logprobs and not own_logprobs
        fields = {"return_token_ids": True} | (
            _logprob_fields(request, OBSERVED_TOP_K) if add_logprobs else {}
        )
        added = ["token_ids", "prompt_token_ids"] * add_ids + ["logprobs"] * add_logprobs

        def hide(chunk: Json) -> bool:
            choices = chunk.get("choices") or []
            for holder in (chunk, *choices):
                for key in added:
                    if key in holder:
                        holder[key] = None
            # While a parser buffers, vLLM sends empty deltas only to those who asked for ids or logprobs.
            for choice in choices:
                if choice.get("delta") != {} or choice.get("finish_reason"):
                    return True
            return not (choices and add_ids and not own_logprobs)

        return Observation(fields, hide)

    def refused_for_nan(self, refusal: bytes) -> bool:
        error = (parse_object(refusal) or {}).get("error")
        message = error.get("message") if isinstance(error, dict) else None
        return str(message).startswith("Out of range float values are not JSON compliant")


class Vllm(Engine, Tokenizer, Scorer, ReplyScorer, SaltedCache, ImageReader, Parser):
    name = "vllm"
    dialect_class = VllmDialect

    def __init__(self, connection: Connection, identity: Identity, kind: LogprobKind | None = None) -> None:
        super().__init__(connection, identity, kind)
        self._builds = AnsweringBuilds()
        self._draws = PastDraws()
        self._priority: Json = {"priority": _LOW_PRIORITY}

    def forget_settings(self) -> None:
        super().forget_settings()
        self.defaults = Defaults(self.connection)
        self._parser = ParserRoutes(self.connection)
        self._reply_scoring = ReplyScoringRoute(self.connection)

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

    def note_build(self, chunks: list[Json]) -> None:
        if chunks:
            self._note(chunks[-1].get("system_fingerprint"))

    def _note(self, fingerprint: object) -> None:
        if isinstance(fingerprint, str) and _FINGERPRINT.fullmatch(fingerprint):
            before, now = self.identity.detail, self._builds.note(fingerprint)
            if now != before:
                self.identity = replace(self.identity, detail=now)
                if before:
                    self.forget_settings()
                self.on_detail(bool(before))

    async def read(self, request: GenerationRequest, chunks: list[Json]) -> Reply:
        truncated = request.may_use_grammar or self.logprob_kind.mode == "processed"
        hidden = request.body.get("include_reasoning") is False

        def choices() -> list[Served]:
            if request.api == "responses":
                return [served_response(chunks[0], truncated)]
            return [
                served(index, parts, truncated, hidden) for index, parts in parts_by_choice(chunks).items()
            ]

        counts = usage(chunks)
        short = counts[1] <= MANY_TOKENS if counts else 1 < len(chunks) <= MANY_TOKENS
        read = await run_in_thread(not short, choices)
        return Reply(read, self.dialect.decoding(request), cached_tokens(chunks), counts)

    def for_recording(self, request: GenerationRequest, top_k: int) -> Json:
        fields = {"return_token_ids": True, "cache_salt": fresh_salt(), **_logprob_fields(request, top_k)}
        return without_default_penalties(request) | fields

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

    async def render(self, model: str | None, request: GenerationRequest, salt: str | None) -> list[int]:
        if salt:
            body = without(request.body, _NOT_FOR_RENDERING)
            body |= {"max_tokens": 1, "return_token_ids": True, "cache_salt": salt}
        else:
            body = with_template_arguments(request.body)
            body = {name: body[name] for name in _FOR_TOKENIZE if body.get(name) is not None}
        body.pop(request.ignored_text_field, None)
        answer = await self.connection.call(
            PATHS[request.endpoint] if salt else "/tokenize", body | {"model": model}
        )
        with self.connection.reading("a request to render a prompt"):
            return token_ids(
                answer.get("prompt_token_ids") or answer["choices"][0]["prompt_token_ids"]
                if salt
                else answer["tokens"]
            )

    async def parse(
        self, model: str | None, request: GenerationRequest, prompt: list[int], reply: list[int], text: str
    ) -> Delivered | None:
        return await self._parser.parse(model, request, prompt, reply)

    async def uses_grammar(self, model: str | None, request: GenerationRequest) -> bool | None:
        return await self._parser.uses_grammar(model, request)

    def forcing(self, request: GenerationRequest, text: str) -> Json:
        return {"structured_outputs": {"choice": [text]}}

    async def stops_at(self, model: str | None, token: int) -> bool:
        answer = await self._complete(model, [token], fresh_salt(), _forcing(token) | {"max_tokens": 2})
        with self.connection.reading("a probe"):
            return bool(answer["choices"][0]["finish_reason"] == "stop")

    async def sampler_defaults(self, reference: Engine, model: str | None) -> Mapping[str, float]:
        """Defaults come from the model's files and the flags, so the candidate should match the reference."""
        return await reference.defaults.known(model) if isinstance(reference, Vllm) else {}

    async def repeated_draws(self, reference: Engine, model: str | None, ids: list[int]) -> frozenset[int]:
        watermarked = isinstance(reference, Vllm) and await reference.defaults.watermarks(model)
        return self._draws.repeated(ids) if watermarked else frozenset()

    async def _default_penalties(self, model: str | None) -> Penalties:
        stated = await self.defaults.stated(model)
        return Penalties.of(stated) if stated else await penalties_by_trial(self, self, model)

    @staticmethod
    def reproduction(model: str | None, prefix: list[int], top_k: int) -> tuple[str, Json]:
        body = {"model": model, "prompt": prefix, "max_tokens": 1, "temperature": 0, "logprobs": top_k}
        return "/v1/completions", body | {"cache_salt": fresh_salt()}

    async def score(self, model: str | None, prompt: list[int], reply: list[int], top_k: int) -> Scoring:
        fields = {"prompt_logprobs": top_k}
        body = await self._call(self.connection.call_unparsed, model, prompt + reply, fresh_salt(), fields)
        with self.connection.reading("a scoring call"):
            scoring = await run_in_thread(len(reply) > MANY_TOKENS, scoring_of, body, prompt, reply)
        self._note(scoring.fingerprint)
        return scoring

    async def score_reply(
        self, model: str | None, prompt: list[int], wanted: list[list[int]], top_k: int, salt: str
    ) -> Scoring | None:
        call, listed = partial(self._at_low_priority, self.connection.call), [ids[:top_k] for ids in wanted]
        return await self._reply_scoring.score(call, model, prompt, listed, salt)

    def continuation(self, model: str | None, request: GenerationRequest) -> Continuation:
        tokenizer, call = self.tokenizer(model), partial(self._at_low_priority, self.connection.call)
        assert tokenizer is not None
        body = request.bare(model).body | {
            name: request.body[name] for name in _FOR_IMAGES if request.sets(name)
        }
        return ContinuedChat(self.connection, call, partial(self.render, model, salt=None), tokenizer, body)

    @asynccontextmanager
    async def probing(
        self, model: str | None, top_k: int, exclusive: bool, salt: str | None = None
    ) -> AsyncIterator[Probe]:
        await self.learn_logprob_kind(model)
        processed = self.logprob_kind.mode == "processed"

        async def generate(prefix: list[int], fields: Json) -> tuple[Row, float]:
            fields |= {"logprobs": top_k, "return_tokens_as_token_ids": True}
            fields |= {"repetition_penalty": 1} if processed else {}
            answer = await self._complete(model, prefix, salt or fresh_salt(), fields)
            with self.connection.reading("a probe"):
                (entry,) = entries_in(answer["choices"][0])
                row = row_of(entry, None)
                return row, max(row.values()) - float(entry["logprob"])

        async def probe(prefix: list[int], token: int | None, alternatives: list[int]) -> Row:
            if token is None:
                return (await generate(prefix, {}))[0]
            wanted = list(dict.fromkeys([token, *alternatives]))[:MAX_ALTERNATIVES]
            row, shortfall = await generate(prefix, {"logprob_token_ids": wanted} if exclusive else {})
            # A greedy pick below the best token reveals a default repetition penalty that the trial missed.
            if shortfall > LOGIT and not self.penalties.repetition:
                self.penalties = replace(self.penalties, repetition=1)
            if token not in row and not processed:  # the sampled token is always reported, and raw
                row |= (await generate(prefix, _forcing(token)))[0]
            return row

        yield probe

    async def _complete(self, model: str | None, prompt: list[int], salt: str, fields: Json) -> Json:
        return await self._call(self.connection.call, model, prompt, salt, fields)

    async def _call(
        self,
        call: Callable[[str, Json, int], Awaitable[T]],
        model: str | None,
        prompt: list[int],
        salt: str,
        fields: Json,
    ) -> T:
        body = {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0, "cache_salt": salt}
        logprobs = len(prompt) * (fields.get("prompt_logprobs", -1) + 1)
        return await self._at_low_priority(call, "/v1/completions", body | fields, logprobs)

    async def _at_low_priority(
        self, call: Callable[[str, Json, int], Awaitable[T]], path: str, body: Json, logprobs: int
    ) -> T:
        priority = self._priority
        try:
            return await call(path, body | priority, logprobs)
        except InvalidCall:  # older releases refuse a priority unless they schedule by it
            if not priority:
                raise
        answer = await call(path, body, logprobs)
        self._priority = {}
        return answer


def with_template_arguments(body: Json) -> Json:
    """Copy the fields that the chat route gives the template into `chat_template_kwargs`, for `/tokenize`."""
    added = {name: body[name] for name in ("documents", "reasoning_effort") if body.get(name) is not None}
    own = body.get("chat_template_kwargs") or {}
    if not added or not isinstance(own, dict):
        return body
    thinking = {"enable_thinking": added["reasoning_effort"] != "none"} if "reasoning_effort" in added else {}
    return body | {"chat_template_kwargs": thinking | own | added}


def _forcing(token: int) -> Json:
    """Force one token. With speculative decoding, vLLM accepts this field but refuses `logit_bias`."""
    return {"allowed_token_ids": [token]}


def _logprob_fields(request: GenerationRequest, top_k: int) -> Json:
    return {"return_tokens_as_token_ids": True, **request.asking_for_logprobs(top_k)}


def _observe_response(request: GenerationRequest, logprobs: bool) -> Observation:
    body = request.sent
    add_ids = not body.get("enable_response_messages")
    add_logprobs = logprobs and not request.has_logprob_settings
    fields: Json = {"enable_response_messages": True}
    if add_logprobs:
        fields |= request.asking_for_logprobs(OBSERVED_TOP_K)

    def hide(event: Json) -> bool:
        added = ("input_messages", "output_messages") * add_ids + ("top_logprobs",) * add_logprobs
        response = event.get("response") or event
        response.update({name: None for name in added if name in response})
        if add_logprobs:
            responses.blank_logprobs(event)
        return True

    return Observation(fields, hide)
