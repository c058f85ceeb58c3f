"""The llama.cpp engine. `docs/reference/engines.md` gives the evidence for the behaviour assumed here."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from driftgate.core.apis import Translation
from driftgate.core.apis.asked import NEUTRAL_SAMPLER
from driftgate.core.apis.chat import turns_with_calls
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks.markup import bare_call, marked_call, may_be_held_back
from driftgate.core.checks.result import first_difference
from driftgate.core.evidence import Decoding, EvidenceLevel, Reason, Reply, Row, Served, Unauditable
from driftgate.core.evidence.penalties import Penalties
from driftgate.core.wire.jsontext import Json, dump
from driftgate.core.wire.reply import Part, cached_tokens, parts_by_choice
from driftgate.engines.base import Engine
from driftgate.engines.capabilities import Probe, Prober, Tokenizer
from driftgate.engines.connection import CallRefused, Connection
from driftgate.engines.dialect import OBSERVED_TOP_K, Dialect, Observation, Quirks
from driftgate.engines.identity import UNKNOWN, Identity
from driftgate.engines.llamacpp.slots import Slots
from driftgate.engines.llamacpp.tokens import Entry, Vocabulary, may_have_gaps, recover
from driftgate.engines.logprob_kind import LogprobKind
from driftgate.engines.rows import is_nan, make_row, token_ids

_UNSUPPORTED = ("lora", "n_cache_reuse", "post_sampling_probs", "response_fields")
_NEUTRAL_DEFAULTS: Json = {
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "dry_multiplier": 0,
    "xtc_probability": 0,
    "typical_p": 1,
    "ignore_eos": False,
}
_PIECES_PER_CALL = 8192
_DEEP_TOP_K = 4096


class LlamaCppDialect(Dialect):
    quirks = Quirks(
        temperature_last=True,
        translation=Translation(
            known=True,
            results_first=False,
            between_results="",
            compact_json=True,
            keeps_billing_header=True,
            reads_all_options=False,
        ),
    )

    def decoding(self, request: GenerationRequest) -> Decoding:
        """llama.cpp takes its logprobs before a grammar rules any token out."""
        return request.decoding

    def reports_on(self, request: GenerationRequest, level: EvidenceLevel = "logprobs") -> bool:
        """llama.cpp has no token ids for a prompt with images."""
        return super().reports_on(request, level) and not request.images

    def served_model(self, requested: str | None) -> str | None:
        """With one model loaded, any name is accepted."""
        return super().served_model(None if len(self.identity.models) == 1 else requested)

    def observe(self, request: GenerationRequest, logprobs: bool = True) -> Observation:
        body = request.body
        for name in _UNSUPPORTED:
            if body.get(name):
                raise Unauditable(Reason.UNSUPPORTED_OPTION, name)
        add_logprobs = not (body.get("logprobs") or body.get("n_probs"))
        add_counts = request.streamed and not body.get("timings_per_token")
        fields: Json = {}
        if add_logprobs:
            fields["n_probs"] = OBSERVED_TOP_K  # unlike `logprobs`, allowed in streams with tools
        if add_counts:
            fields["timings_per_token"] = True  # its running token count shows where entries are missing

        def hide(chunk: Json) -> bool:
            choices = chunk.get("choices") or []
            for choice in choices if add_logprobs else ():
                if request.endpoint == "chat":
                    choice.pop("logprobs", None)
                else:
                    choice["logprobs"] = None
            if add_counts and choices and not any(choice.get("finish_reason") for choice in choices):
                chunk.pop("timings", None)
            return True

        return Observation(fields, hide)


class LlamaCpp(Engine, Tokenizer, Prober):
    name = "llamacpp"
    dialect_class = LlamaCppDialect
    loads_on_demand = True

    def __init__(self, connection: Connection, identity: Identity, kind: LogprobKind | None = None) -> None:
        super().__init__(connection, identity, kind)
        self._vocabularies: dict[str | None, Vocabulary] = {}
        self._fetching = asyncio.Lock()
        self._slots = Slots(identity.slots or 0)

    @classmethod
    async def identify(cls, connection: Connection, models: list[Json]) -> Identity:
        props = await connection.call_if_offered("/props")
        settings = props.get("default_generation_settings") or {}
        defaults = settings.get("params") or {}
        meta = (models[0].get("meta") if models else None) or {}
        weights = [PurePosixPath(props.get("model_path") or "").name, meta.get("size")]
        return Identity(
            engine=cls.name,
            build=" ".join(str(part) for part in [props.get("build_info", UNKNOWN), *weights] if part),
            models=tuple(str(model["id"]) for model in models),
            context=int(settings.get("n_ctx") or 0) or None,
            slots=min(int(props.get("total_slots") or 0), 256) or None,
            steers=any(defaults.get(name, value) != value for name, value in _NEUTRAL_DEFAULTS.items()),
            sampler=_sampler(defaults),
            penalties=_penalties(defaults),
        )

    async def read(self, request: GenerationRequest, chunks: list[Json]) -> Reply:
        choices = parts_by_choice(chunks)
        prompts = request.prompts
        per_prompt = max(1, len(choices) // len(prompts))
        prompt_ids: dict[int, list[int]] = {}
        served = []
        for index, parts in choices.items():
            which = index // per_prompt
            if which not in prompt_ids:
                prompt_ids[which] = await self._prompt_ids(request, prompts[which])
            served.append(await self._served(request, index, prompt_ids[which], parts))
        timed = (chunk["timings"].get("cache_n") for chunk in chunks if chunk.get("timings"))
        return Reply(served, request.decoding, cached_tokens(chunks) or next(timed, None))

    def for_recording(self, request: GenerationRequest, top_k: int) -> Json:
        return _NEUTRAL_DEFAULTS | request.body | {"n_probs": top_k, "cache_prompt": False}

    async def tokenize(self, model: str | None, text: str) -> list[int]:
        answer = await self.connection.call(
            "/tokenize", {"model": model, "content": text, "parse_special": True}
        )
        with self.connection.reading("/tokenize"):
            return token_ids(answer["tokens"])

    async def detokenize(self, model: str | None, tokens: list[int]) -> str:
        answer = await self.connection.call("/detokenize", {"model": model, "tokens": tokens})
        with self.connection.reading("/detokenize"):
            return str(answer["content"])

    async def render(self, model: str | None, request: GenerationRequest, salt: str | None) -> list[int]:
        """`/apply-template` runs the chat route's own code, so even with a `salt` nothing is generated."""
        with self.connection.reading("a request to render a prompt"):
            return await self._prompt_ids(
                GenerationRequest(request.endpoint, request.body | {"model": model}), request.prompts[0]
            )

    def forcing(self, request: GenerationRequest, text: str) -> Json:
        """llama.cpp refuses a request that has both a grammar and tools."""
        return {} if request.tools else {"grammar": f"root ::= {dump(text).decode()}"}

    async def markup_of(self, request: GenerationRequest, calls: Sequence[tuple[str, str]]) -> str | None:
        turns = turns_with_calls(calls)
        try:
            with self.connection.reading("/apply-template"):
                bodies = request.body, request.body | {"messages": request.body["messages"] + turns}
                before, after = [
                    (await self.connection.call("/apply-template", each))["prompt"] for each in bodies
                ]
        except CallRefused:  # the arguments may not be JSON
            return None
        text = str(after[first_difference(before, after) :])
        start = marked_call(text)
        return text[bare_call(text, (name for name, _ in calls)) if start is None else start :]

    async def stops_at(self, model: str | None, token: int) -> bool:
        if not (await self._pieces(model, [token]))[0].isascii():
            return False
        body = {
            "model": model,
            "prompt": [token],
            "n_predict": 2,
            "logit_bias": [[token, 1000]],
            "cache_prompt": False,
        }
        return (await self.connection.call("/completion", body)).get("stop_type") == "eos"

    @staticmethod
    def reproduction(model: str | None, prefix: list[int], top_k: int) -> tuple[str, Json]:
        body = {"model": model, "prompt": prefix, "n_predict": 1, "temperature": 0, "n_probs": top_k}
        return "/completion", body | {"cache_prompt": False}

    async def _prompt_ids(self, request: GenerationRequest, prompt: Any) -> list[int]:
        """Replies carry no prompt ids, so the candidate is asked to render and tokenise the prompt again."""
        if request.endpoint == "chat":
            prompt = (await self.connection.call("/apply-template", request.body))["prompt"]
        elif isinstance(prompt, list) and all(type(each) is int for each in prompt):
            return token_ids(prompt)
        body = {"model": request.model or "", "content": prompt, "add_special": True, "parse_special": True}
        return token_ids((await self.connection.call("/tokenize", body))["tokens"])

    async def _served(
        self, request: GenerationRequest, index: int, prompt: list[int], parts: list[Part]
    ) -> Served:
        # An unstreamed reply has one set of token counts, which are the first choice's.
        counted = request.streamed or index == 0
        prompt_tokens, total = _counts(parts[-1].chunk) if counted else (None, None)
        if prompt_tokens not in (None, len(prompt)):
            raise Unauditable(Reason.PROMPT_UNKNOWN, "the prompt, tokenised again, has another length")
        entries = await asyncio.to_thread(
            lambda: [each for part in parts for each in _entries(part, request.streamed)]
        )
        gaps = may_have_gaps(entries, total)
        vocabulary = await self._vocabulary(self.dialect.served_model(request.model)) if gaps else None
        served = recover(index, prompt, entries, total, vocabulary)
        complete = total == len(served.token_ids) and served.guessed_from is None
        served = replace(
            served,
            generated=total or 0,
            complete=complete,
            may_go_unreported=await asyncio.to_thread(_may_go_unreported, parts),
        )
        if request.streamed and any(entry.position is None for entry in entries):
            # With no running count, only the total can show that nothing but the end token is missing.
            end_token = parts[-1].choice.get("finish_reason") == "stop" and not request.sets("stop")
            if total not in (len(served.token_ids), len(served.token_ids) + end_token):
                served = replace(served, guessed_from=0)
        if not served.token_ids and not served.non_finite:
            raise Unauditable(
                Reason.NO_TOKEN_IDS, "the candidate's logprobs leave out the reply's first token"
            )
        # Drop tokens past the context length: after a context shift, the model has lost part of the prompt.
        return served.first(max(0, self.identity.context - len(prompt))) if self.identity.context else served

    async def _vocabulary(self, model: str | None) -> Vocabulary:
        async with self._fetching:
            if model not in self._vocabularies:
                listed = (await self.connection.call("/v1/models"))["data"]
                size = {each["id"]: each for each in listed}[model]["meta"]["n_vocab"]
                pieces: list[bytes] = []
                for start in range(0, size, _PIECES_PER_CALL):
                    pieces += await self._pieces(
                        model, list(range(start, min(size, start + _PIECES_PER_CALL)))
                    )
                self._vocabularies[model] = await asyncio.to_thread(Vocabulary, pieces)
            return self._vocabularies[model]

    async def _pieces(self, model: str | None, tokens: list[int]) -> list[bytes]:
        answer = await self.connection.call(
            "/tokenize", {"model": model, "content": tokens, "with_pieces": True}
        )
        with self.connection.reading("/tokenize"):
            pieces = [token["piece"] for token, _ in zip(answer["tokens"], tokens, strict=True)]
            return [piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces]

    @asynccontextmanager
    async def caching(self, salt: str | None, prompt: list[int], exclusive: bool) -> AsyncIterator[Json]:
        """Pin a slot only if the server has no other users, since it could be busy with their requests."""
        if self.identity.slots and exclusive:
            async with self._slots.taken(salt, prompt) as (slot, readable):
                yield {"id_slot": slot, "cache_prompt": readable}
        else:
            yield {"id_slot": -1, "cache_prompt": salt is not None and self._slots.was_used(salt)}

    @asynccontextmanager
    async def probing(
        self, model: str | None, top_k: int, exclusive: bool, salt: str | None = None
    ) -> AsyncIterator[Probe]:
        cache: Json = {}

        async def generate(prefix: list[int], token: int, forced: int | str, depth: int) -> Row:
            if not cache:
                cache.update(await stack.enter_async_context(self.caching(salt, prefix, exclusive)))
            body: Json = {"model": model, "prompt": prefix, "n_predict": 1, "n_probs": depth}
            body |= {"temperature": 0, "logit_bias": [[forced, 1000]], **cache}
            answer = await self.connection.call("/completion", body)
            cache["cache_prompt"] = salt is not None
            with self.connection.reading("a probe"):
                row = _row(answer["completion_probabilities"][0], token)
                if not row:
                    raise ValueError("no finite logprobs")
                return row

        async def probe(prefix: list[int], token: int | None, alternatives: list[int]) -> Row:
            # llama.cpp reports the sampled token's raw logprob, but reports nothing if that token ends
            # mid-character. So a bias forces a plain letter, or the served token if that is ASCII and missing
            # from the top list.
            row = await generate(prefix, token or 0, "a", top_k)
            if token is None or token in row:
                return row
            if (await self._pieces(model, [token]))[0].isascii():
                return await generate(prefix, token, token, top_k)
            return await generate(prefix, token, "a", _DEEP_TOP_K)

        async with AsyncExitStack() as stack:
            yield probe


def _penalties(defaults: Json) -> Penalties:
    """The default penalties, which also count the end of the prompt.

    Empty if another default, such as DRY, changes greedy picks too.
    """
    others = _NEUTRAL_DEFAULTS | defaults
    presence, frequency, repeat = (
        float(others.pop(f"{name}_penalty")) for name in ("presence", "frequency", "repeat")
    )
    if any(others.get(name, value) != value for name, value in _NEUTRAL_DEFAULTS.items()):
        return Penalties()
    return Penalties(presence, frequency, repeat - 1, count_prompt=True)


def _sampler(defaults: Json) -> tuple[tuple[str, float], ...]:
    """The default sampler settings. Empty if they include one that the sampling check cannot model."""
    plain = _NEUTRAL_DEFAULTS | {"mirostat": 0, "dynatemp_range": 0, "top_n_sigma": -1, "min_keep": 0}
    plain["seed"] = 2**32 - 1  # this means a random seed. A fixed seed would repeat its draws
    if not defaults or any(defaults.get(name, value) != value for name, value in plain.items()):
        return ()
    stated = [
        (name, defaults[name]) for name in ("temperature", "top_k", "top_p", "min_p") if name in defaults
    ]
    return tuple((NEUTRAL_SAMPLER | dict(stated)).items()) if len(stated) == 4 else ()


def _counts(chunk: Json) -> tuple[int | None, int | None]:
    """The prompt's and the reply's token counts so far, as the engine reports them."""
    if timings := chunk.get("timings"):
        return timings.get("cache_n", 0) + timings["prompt_n"], timings["predicted_n"]
    usage = chunk.get("usage") or {}
    return usage.get("prompt_tokens"), usage.get("completion_tokens")


def _entries(part: Part, streamed: bool) -> list[Entry]:
    content = (part.choice.get("logprobs") or {}).get("content") or []
    count = _counts(part.chunk)[1] if streamed else None
    return [
        Entry(
            token=token_ids([each["id"]])[0],
            text=bytes(each.get("bytes") or b""),
            row=_row(each, each["id"]),
            non_finite=is_nan(each["logprob"]),
            position=None if count is None else count - len(content) + at,
        )
        for at, each in enumerate(content)
    ]


def _may_go_unreported(parts: list[Part]) -> frozenset[int]:
    """The alternatives that may get no entry when drawn, such as the end token."""
    entries = (each for part in parts for each in (part.choice.get("logprobs") or {}).get("content") or ())
    pieces = {
        top["id"]: bytes(top.get("bytes") or b"")
        for each in entries
        for top in each.get("top_logprobs") or ()
    }
    return frozenset(token for token, piece in pieces.items() if may_be_held_back(piece.decode("latin-1")))


def _row(entry: Json, served: int) -> Row:
    """A token from speculative decoding has a logprob of 0 and no alternatives, so its row is empty."""
    alternatives = entry.get("top_logprobs")
    listed = [*alternatives, entry] if alternatives else []
    return make_row(((each["id"], each["logprob"]) for each in listed), served)
