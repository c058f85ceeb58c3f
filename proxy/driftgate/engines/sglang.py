"""The SGLang engine. `docs/reference/engines.md` gives the evidence for the behaviour assumed here."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from driftgate.core.apis import responses
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks.markup import THOUGHT_OPENS, thought_end
from driftgate.core.evidence import Delivered, EvidenceLevel, Reason, Reply, Row, Served, Unauditable
from driftgate.core.evidence.penalties import Penalties
from driftgate.core.wire.jsontext import Json
from driftgate.core.wire.reply import Part, cached_tokens, parts_by_choice, usage
from driftgate.engines.base import Engine, fresh_salt, without_default_penalties
from driftgate.engines.capabilities import (
    NOT_ALIGNED,
    READ_CACHE,
    Parser,
    Probe,
    ReplyScorer,
    SaltedCache,
    Scorer,
    Scoring,
    Tokenizer,
)
from driftgate.engines.connection import CallRefused, Connection
from driftgate.engines.dialect import OBSERVED_TOP_K, Dialect, Observation, Quirks
from driftgate.engines.entries import counted_choices, entries_of, served_from
from driftgate.engines.identity import UNKNOWN, Identity
from driftgate.engines.learned import Learned
from driftgate.engines.logprob_kind import LogprobKind
from driftgate.engines.penalties import penalties_by_trial
from driftgate.engines.rows import MAX_ALTERNATIVES, make_row, token_ids
from driftgate.engines.vllm.engine import with_template_arguments

_UNSUPPORTED = ("lora_path", "input_ids", "session_params", "custom_logit_processor")
_FOR_TOKENIZE = (
    "prompt",
    "messages",
    "tools",
    "tool_choice",
    "chat_template_kwargs",
    "continue_final_message",
)
_ID_SWITCHES = {"input_ids": "return_input_ids_in_sglext", "output_ids": "return_output_ids_in_sglext"}
_ID_HEADERS = {f"x-sglext-return-{name.replace('_', '-')}": switch for name, switch in _ID_SWITCHES.items()}


class SglangDialect(Dialect):
    quirks = Quirks(
        logprobs=LogprobKind("processed", assumed=True, always_after_penalties=True, truncated=False),
        keeps_alive_after_stream=True,
    )

    def served_model(self, requested: str | None) -> str | None:
        """Only `base:adapter` selects an adapter. Any other name, even an adapter's, gets the base model."""
        return super().served_model(_named_adapter(self.identity, requested))

    def fields_in_headers(self, headers: Mapping[str, str]) -> Json:
        return {switch: True for name, switch in _ID_HEADERS.items() if headers.get(name) == "1"}

    def reports_on(self, request: GenerationRequest, level: EvidenceLevel = "logprobs") -> bool:
        return request.translated_from is None or (request.api == "responses" and not request.streamed)

    def observe(self, request: GenerationRequest, logprobs: bool = True) -> Observation:
        body = request.body
        for name in _UNSUPPORTED:
            if body.get(name):
                raise Unauditable(Reason.UNSUPPORTED_OPTION, name)
        add_logprobs = (logprobs or request.api == "responses") and not request.has_logprob_settings
        fields = request.asking_for_logprobs(OBSERVED_TOP_K) if add_logprobs else {}
        if request.api == "responses":
            return Observation(fields, _hide_in_response) if add_logprobs else Observation({})
        if request.endpoint == "chat":
            added = [name for name, switch in _ID_SWITCHES.items() if not body.get(switch)]
            fields |= {_ID_SWITCHES[name]: True for name in added}
        else:
            added = [] if body.get("return_token_ids") else ["token_ids", "prompt_token_ids"]
            fields["return_token_ids"] = True

        def hide(chunk: Json) -> bool:
            choices, extension = chunk["choices"], chunk.get("sglext")
            for holder in (extension or {}, *choices):
                for name in added:
                    holder.pop(name, None)
            if extension == {}:
                del chunk["sglext"]
            ours = add_logprobs and choices and all(map(_carries_only_logprobs, choices))
            for choice in choices if add_logprobs else ():
                choice["logprobs"] = None
            return not ours and bool(choices or extension != {} or chunk.get("usage"))

        return Observation(fields, hide)


class Sglang(Engine, Tokenizer, Scorer, ReplyScorer, SaltedCache, Parser):
    """Audits' calls set no priority, because SGLang ranks such calls behind all that set one."""

    name = "sglang"
    dialect_class = SglangDialect

    @classmethod
    async def identify(cls, connection: Connection, models: list[Json]) -> Identity:
        info = await connection.call_if_offered("/server_info")
        # /server_info has the arguments that it was started with, and /model_info the weights in use.
        loaded = await connection.call_if_offered("/model_info")
        base_first = sorted(models, key=lambda model: bool(model.get("parent")))
        context = base_first[0].get("max_model_len") if models else None
        build = [info.get("version", UNKNOWN), info.get("model_path"), info.get("quantization")]
        return Identity(
            engine=cls.name,
            build=" ".join(str(part) for part in build if part),
            models=tuple(str(model["id"]) for model in base_first),
            context=int(context) if context else None,
            fixed_seed=bool(info.get("enable_deterministic_inference")),
            takes_adapters=bool(info.get("enable_lora") or info.get("lora_paths")),
            detail=" ".join(
                str(loaded[name]) for name in ("model_path", "weight_version") if loaded.get(name)
            ),
        )

    async def read(self, request: GenerationRequest, chunks: list[Json]) -> Reply:
        def choices() -> list[Served]:
            if request.api == "responses":
                return counted_choices(chunks)
            extension = {name: ids for chunk in chunks for name, ids in (chunk.get("sglext") or {}).items()}
            return [_served(index, parts, extension) for index, parts in parts_by_choice(chunks).items()]

        return Reply(
            await asyncio.to_thread(choices),
            self.dialect.decoding(request),
            cached_tokens(chunks),
            usage(chunks),
        )

    def for_recording(self, request: GenerationRequest, top_k: int) -> Json:
        fields = (
            self.dialect.observe(request).fields
            | request.asking_for_logprobs(top_k)
            | {"cache_salt": fresh_salt()}
        )
        if adapter := self._adapter(request.model):
            fields["model"] = f"{self.identity.models[0].partition(':')[0]}:{adapter}"
        return without_default_penalties(request) | fields

    async def tokenize(self, model: str | None, text: str) -> list[int]:
        return await self._tokenized({"prompt": text, "add_special_tokens": False})

    async def detokenize(self, model: str | None, tokens: list[int]) -> str:
        answer = await self.connection.call("/detokenize", {"tokens": tokens, "skip_special_tokens": False})
        with self.connection.reading("/detokenize"):
            return str(answer["text"])

    async def render(self, model: str | None, request: GenerationRequest, salt: str | None) -> list[int]:
        """`/tokenize` runs the code that serves a chat, but takes only some of the fields that shape one."""
        if isinstance(prompt := request.prompts[0], list):
            return token_ids(prompt)
        if salt and request.prompt_options:
            body = request.bare(model).body | request.prompt_options | {"max_tokens": 1}
            one_token = GenerationRequest(request.endpoint, body)
            sent = self.for_recording(one_token, 1) | {"cache_salt": salt}
            return (await self.ask(one_token, sent)).choices[0].prompt_ids
        request = GenerationRequest(request.endpoint, with_template_arguments(request.body))
        return await self._tokenized(
            {name: request.body[name] for name in _FOR_TOKENIZE if request.sets(name)}
        )

    async def _tokenized(self, body: Json) -> list[int]:
        answer = await self.connection.call("/tokenize", body)
        with self.connection.reading("/tokenize"):
            return token_ids(answer["tokens"])

    def forget_settings(self) -> None:
        super().forget_settings()
        self._arguments = Learned[Json]()

    async def parse(
        self, model: str | None, request: GenerationRequest, prompt: list[int], reply: list[int], text: str
    ) -> Delivered | None:
        """SGLang's parsing routes need a parser's name, so pass the ones that the server was started with."""
        started = await self._arguments.get(partial(self.connection.call_if_offered, "/server_info"))
        thoughts, calls = started.get("reasoning_parser"), started.get("tool_call_parser")
        # `/separate_reasoning` cannot be told that the prompt opened a thought, or that thinking was off.
        if not (thoughts or calls) or (
            thoughts and not THOUGHT_OPENS.match(text.lstrip()) and thought_end(text)
        ):
            return None
        seen = Delivered(text)
        try:
            with self.connection.reading("a request to parse a reply"):
                if thoughts and THOUGHT_OPENS.match(text.lstrip()):
                    body = {"text": text, "reasoning_parser": thoughts}
                    split = await self.connection.call("/separate_reasoning", body)
                    seen = Delivered(split["text"] or "", split["reasoning_text"] or "")
                if calls and request.tools and request.body.get("tool_choice") != "none":
                    body = {"text": seen.content, "tool_call_parser": calls, "tools": request.body["tools"]}
                    found = await self.connection.call("/parse_function_call", body)
                    made = tuple((str(each["name"]), str(each["parameters"])) for each in found["calls"])
                    seen = replace(seen, content=found["normal_text"] or "", calls=made)
        except CallRefused as refusal:
            if refusal.status >= 500:
                raise
            return None
        return seen

    def forcing(self, request: GenerationRequest, text: str) -> Json:
        return {"regex": re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", text)}

    async def stops_at(self, model: str | None, token: int) -> bool:
        forcing = {"max_new_tokens": 2, "logit_bias": {str(token): 100}}
        meta = await self._generate(model, [token], fresh_salt(), forcing, {})
        with self.connection.reading("a probe"):
            return bool(meta["finish_reason"]["type"] == "stop")

    async def _default_penalties(self, model: str | None) -> Penalties:
        return await penalties_by_trial(self, self, model)

    @staticmethod
    def reproduction(model: str | None, prefix: list[int], top_k: int) -> tuple[str, Json]:
        body = {"input_ids": prefix, "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
        return "/generate", body | {
            "return_logprob": True,
            "top_logprobs_num": top_k,
            "cache_salt": fresh_salt(),
        }

    async def score(self, model: str | None, prompt: list[int], reply: list[int], top_k: int) -> Scoring:
        scoring, cached = await self._score(model, prompt, reply, top_k, fresh_salt())
        return replace(scoring, fault=READ_CACHE) if cached else scoring

    async def score_reply(
        self, model: str | None, prompt: list[int], wanted: list[list[int]], top_k: int, salt: str
    ) -> Scoring | None:
        return (await self._score(model, prompt, [ids[0] for ids in wanted], top_k, salt))[0]

    async def _score(
        self, model: str | None, prompt: list[int], reply: list[int], top_k: int, salt: str
    ) -> tuple[Scoring, bool]:
        """The scores, and whether any of the prompt came from the cache."""
        # SGLang always reports null for the first position, so start one token before the reply.
        fields = {"return_logprob": True, "top_logprobs_num": top_k, "logprob_start_len": len(prompt) - 1}
        meta = await self._generate(model, prompt + reply, salt, {"max_new_tokens": 0}, fields)
        with self.connection.reading("a scoring call"):
            own, listed = meta["input_token_logprobs"][1:], meta["input_top_logprobs"][1:]
            # The vocabulary's last id is reported as 0.
            if len(own) != len(reply) or any(
                at[1] not in (token, 0) for at, token in zip(own, reply, strict=True)
            ):
                return Scoring([], NOT_ALIGNED), False
            rows = [
                _row([*(top or ()), (at[0], token)], token)
                for at, top, token in zip(own, listed, reply, strict=True)
            ]
            return Scoring(rows), bool(meta.get("cached_tokens"))

    @asynccontextmanager
    async def probing(
        self, model: str | None, top_k: int, exclusive: bool, salt: str | None = None
    ) -> AsyncIterator[Probe]:
        async def probe(prefix: list[int], token: int | None, alternatives: list[int]) -> Row:
            token = token or 0
            wanted = list(dict.fromkeys([token, *alternatives]))[:MAX_ALTERNATIVES]
            fields = {"return_logprob": True, "top_logprobs_num": top_k, "token_ids_logprob": wanted}
            meta = await self._generate(model, prefix, salt or fresh_salt(), {"max_new_tokens": 1}, fields)
            with self.connection.reading("a probe"):
                return _row([*meta["output_top_logprobs"][0], *meta["output_token_ids_logprobs"][0]], token)

        yield probe

    async def _generate(
        self, model: str | None, tokens: list[int], salt: str, sampling: Json, fields: Json
    ) -> Json:
        """Call `/generate` for its `meta_info`. Temperature 0 and no penalty keep the output logprobs raw."""
        body: Json = {"input_ids": tokens, "cache_salt": salt, "lora_path": self._adapter(model)}
        body["sampling_params"] = {"temperature": 0, "repetition_penalty": 1, **sampling}
        room = len(tokens) * (fields.get("top_logprobs_num", 0) + 1)
        return (await self.connection.call("/generate", body | fields, room)).get("meta_info") or {}

    def _adapter(self, model: str | None) -> str | None:
        """The adapter that `model` names, either by its listed name or as `base:adapter`."""
        return model if model in self.identity.models[1:] else _named_adapter(self.identity, model)


def _named_adapter(identity: Identity, model: str | None) -> str | None:
    """The adapter in `base:adapter`. An unlisted one counts if the server takes adapters: it may be new."""
    models, name = identity.models, (model or "").partition(":")[2].strip()
    possible = name in models[1:] or identity.takes_adapters or not models
    return name if name and possible and model not in models[:1] else None


def _hide_in_response(reply: Json) -> bool:
    responses.blank_logprobs(reply)
    return True


def _carries_only_logprobs(choice: Json) -> bool:
    delta = choice.get("delta")
    empty = delta is not None and all(value is None for value in delta.values())
    return empty and bool(choice.get("logprobs")) and not choice.get("finish_reason")


def _served(index: int, parts: list[Part], extension: Json) -> Served:
    """Read one choice. Entries have no ids, and a stream may lose some. `spelling.py` aligns them later."""
    if "output_ids" in extension:
        prompt, ids = extension.get("input_ids"), extension["output_ids"][index]
    else:
        prompt = next(filter(None, (part.choice.get("prompt_token_ids") for part in parts)), None)
        ids = [token for part in parts for token in part.choice.get("token_ids") or ()]
    if not prompt or not ids:
        raise Unauditable(Reason.NO_TOKEN_IDS, "the candidate did not report its token ids")
    if not (entries := entries_of(parts)):
        return Served(index, token_ids(prompt), token_ids(ids), [{} for _ in ids])
    for entry in (each for own in entries for each in (own, *(own.get("top_logprobs") or ()))):
        # A completion spells part of a character in Latin-1, which may also be some whole token's text.
        if "bytes" not in entry and max(entry["token"], default="") <= "\xff":
            entry["bytes"] = list(entry["token"].encode("latin-1"))
    listed = served_from(index, entries)
    return replace(listed, prompt_ids=token_ids(prompt), true_ids=token_ids(ids), complete=True)


def _row(triples: list[Any], served: int) -> Row:
    return make_row(((each[1], each[0]) for each in triples), served)
