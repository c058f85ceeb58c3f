"""Any OpenAI-compatible server. Only standard fields are sent, since some servers refuse others."""

import asyncio
from dataclasses import replace
from typing import ClassVar

from driftgate.core.apis.asked import asked
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Decoding, EvidenceLevel, Reply
from driftgate.core.wire.jsontext import Json
from driftgate.core.wire.reply import cached_tokens, usage
from driftgate.engines.base import Engine
from driftgate.engines.connection import Connection
from driftgate.engines.dialect import OBSERVED_TOP_K, Dialect, Observation, Quirks
from driftgate.engines.entries import asking_for_usage, counted_choices
from driftgate.engines.identity import UNKNOWN, Identity
from driftgate.engines.logprob_kind import LogprobKind

MAX_TOP_K = 20

OLLAMA, _TENSORRT = "ollama", "tensorrt_llm"

_DEFAULT_TAG = ":latest"


def spellings(model: str) -> tuple[str, ...]:
    """The name, then its other form: Ollama lists `llama3:latest`, and takes `llama3` to mean it."""
    if model.endswith(_DEFAULT_TAG):
        return model, model.removesuffix(_DEFAULT_TAG)
    return model, model + _DEFAULT_TAG


class PlainDialect(Dialect):
    # `top_k`, `min_p` and `repetition_penalty` are not standard fields, so a server may ignore them.
    quirks = Quirks(logprobs=LogprobKind("raw", assumed=True), samples_as_asked=False)

    def served_model(self, requested: str | None) -> str | None:
        listed = (name for name in spellings(requested or "") if name in self.identity.models)
        return super().served_model(next(listed, requested))

    def reports_on(self, request: GenerationRequest, level: EvidenceLevel = "logprobs") -> bool:
        """Only chats: on other routes, some servers refuse `logprobs`, and some accept it and give none."""
        return level == "logprobs" and request.api == "chat"

    def observe(self, request: GenerationRequest, logprobs: bool = True) -> Observation:
        body, maker = request.body, self.identity.maker
        add_logprobs = not request.has_logprob_settings
        fields = request.asking_for_logprobs(OBSERVED_TOP_K) if add_logprobs else {}
        # Given any stream_options, TensorRT-LLM reports usage, and in every chunk.
        counts = maker == _TENSORRT and body.get("stream_options") is not None
        for_usage = {} if counts else asking_for_usage(request)
        omits_nulls = maker == OLLAMA or (maker == _TENSORRT and request.streamed)

        def hide(chunk: Json) -> bool:
            for choice in chunk["choices"] if add_logprobs else ():
                if omits_nulls:
                    choice.pop("logprobs", None)
                elif choice.get("logprobs"):
                    choice["logprobs"] = None
            if for_usage and chunk["choices"] and (maker == _TENSORRT or not chunk.get("usage")):
                chunk.pop("usage", None)
            return bool(chunk["choices"]) or not (for_usage and chunk.get("usage"))

        return Observation(fields | for_usage, hide)

    def decoding(self, request: GenerationRequest) -> Decoding:
        decoding = super().decoding(request)
        by_top_k_alone = decoding.greedy and request.body.get("temperature") != 0
        return (
            replace(decoding, steered=True)
            if by_top_k_alone and not self.quirks.samples_as_asked
            else decoding
        )


class Plain(Engine):
    name = "openai"
    loads_on_demand = True
    dialect_class: ClassVar[type[Dialect]] = PlainDialect

    @classmethod
    def recognises(cls, model: Json) -> bool:
        """`Plain` accepts any server, and so is tried last. A subclass accepts only its own engine."""
        return cls is Plain or super().recognises(model)

    @classmethod
    async def identify(cls, connection: Connection, models: list[Json]) -> Identity:
        """A hosted service's list of models changes often, so the list is not part of the build's name."""
        build = UNKNOWN
        if models and models[0].get("owned_by") == _TENSORRT:
            build = f"{(await connection.call_if_offered('/version')).get('version', UNKNOWN)} {_TENSORRT}"
        elif version := (await connection.call_if_offered("/api/version", ignore_errors=True)).get("version"):
            build = f"{version} {OLLAMA}"
        return Identity(cls.name, build, tuple(sorted(str(model["id"]) for model in models)))

    def same_engine_as(self, other: Engine) -> bool:
        """Two servers that were not recognised could be running anything."""
        return self.name == other.name != Plain.name

    async def read(self, request: GenerationRequest, chunks: list[Json]) -> Reply:
        choices = await asyncio.to_thread(counted_choices, chunks, asked(request).stops)
        return Reply(choices, self.dialect.decoding(request), cached_tokens(chunks), usage(chunks))

    def for_recording(self, request: GenerationRequest, top_k: int) -> Json:
        return request.body | request.asking_for_logprobs(min(top_k, MAX_TOP_K))
