"""Ollama: an OpenAI-compatible server that also has its own routes, and reports each model's defaults.

The defaults matter even at temperature 0, since Ollama applies a repetition penalty unless told otherwise.
`docs/reference/engines.md` gives the evidence for the behaviour assumed here.
"""

import re
from dataclasses import replace
from typing import Any

from driftgate.core.apis import APIS, Translation
from driftgate.core.apis.asked import NEUTRAL_SAMPLER
from driftgate.core.apis.ollama import chat_settings
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks.markup import SPECIAL
from driftgate.core.evidence import Decoding, EvidenceLevel
from driftgate.core.wire.jsontext import Json, parse_object
from driftgate.engines.connection import CallRefused, Connection
from driftgate.engines.dialect import OBSERVED_TOP_K, Observation, Quirks
from driftgate.engines.identity import UNKNOWN, Identity
from driftgate.engines.logprob_kind import LogprobKind
from driftgate.engines.plain import OLLAMA, Plain, PlainDialect

_DEFAULT_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0, "frequency_penalty": 0}
_DEFAULT_SAMPLER = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0}
_SAMPLER_KNOWN_UP_TO = (0, 24)
"""The latest version that was tested. Guessing a later one's defaults could wrongly fail its sampler."""

_ROUTE_DEFAULTS = {
    "chat": {"temperature": 1, "top_p": 1},
    "completions": {"temperature": 1, "top_p": 1},
    "responses": {"temperature": 1},
}
"""The values that these routes use for settings that a request omits, whatever the Modelfile says."""
_NOT_READ = ("min_p", "repetition_penalty", "repeat_penalty", "typical_p", "num_ctx", "max_completion_tokens")
"""Settings that the OpenAI and Anthropic routes ignore. The OpenAI routes also ignore `top_k`."""

_FROM_MODELFILE = (*NEUTRAL_SAMPLER, "typical_p", "mirostat", "seed", "max_tokens", "stop")


class OllamaDialect(PlainDialect):
    quirks = Quirks(
        logprobs=LogprobKind("raw"),
        temperature_last=None,
        translation=Translation(templates_completions=True),
    )

    def decoding(self, request: GenerationRequest) -> Decoding:
        """Ollama takes its logprobs before a grammar rules any token out."""
        return request.decoding

    def reports_on(self, request: GenerationRequest, level: EvidenceLevel = "logprobs") -> bool:
        own = APIS[request.api].only_on == OLLAMA
        return level == "logprobs" and (own or request.api == "chat") and not request.images

    def observe(self, request: GenerationRequest, logprobs: bool = True) -> Observation:
        if APIS[request.api].only_on != OLLAMA:
            return super().observe(request, logprobs)
        if request.has_logprob_settings:
            return Observation({})

        def hide(line: Json) -> bool:
            """Also drops a line that was sent only for the logprobs of tokens that a parser holds back."""
            del line["logprobs"]
            message = line.get("message")
            return (
                message is None or bool(line.get("done")) or any(map(message.get, message.keys() - {"role"}))
            )

        return Observation(request.asking_for_logprobs(OBSERVED_TOP_K), hide)


class Ollama(Plain):
    name = OLLAMA
    dialect_class = OllamaDialect

    @classmethod
    async def identify(cls, connection: Connection, models: list[Json]) -> Identity:
        """Ollama's identity names the plain engine, to match the runs and waivers stored under that name."""
        version = (await connection.call_if_offered("/api/version")).get("version", UNKNOWN)
        listed = (await connection.call_if_offered("/api/tags")).get("models") or ()
        digests = sorted(str(each.get("digest"))[:12] for each in listed)
        names = tuple(sorted(str(model["id"]) for model in models))
        return Identity(Plain.name, f"{version} {cls.name}", names, detail=" ".join(digests))

    def forget_settings(self) -> None:
        super().forget_settings()
        self._modelfiles: dict[str | None, Json] = {}

    async def as_understood(self, request: GenerationRequest) -> GenerationRequest:
        api = APIS[request.api]
        body = dict(request.body)
        if api.only_on != self.name:
            for name in (*_NOT_READ, *["top_k"] * (api.name != "messages")):
                body.pop(name, None)
        stated = {name: value for name, value in body.items() if value is not None}
        defaults = await self._defaults(self.dialect.served_model(request.model))
        return replace(request, body=defaults | _ROUTE_DEFAULTS.get(api.name, {}) | stated)

    async def _defaults(self, model: str | None) -> Json:
        """The model's default settings. Empty if `/api/show` is refused, as behind some gateways."""
        if model not in self._modelfiles:
            try:
                shown = await self.connection.call("/api/show", {"model": model})
                self._modelfiles[model] = chat_settings(_parameters(str(shown.get("parameters") or "")))
            except CallRefused as refusal:
                if refusal.status >= 500:
                    raise
                return {}
        version = tuple(map(int, re.findall(r"\d+", self.identity.version)[:2]))
        built_in = _DEFAULT_PENALTIES | (_DEFAULT_SAMPLER if () < version <= _SAMPLER_KNOWN_UP_TO else {})
        own = self._modelfiles[model]
        return built_in | {name: own[name] for name in _FROM_MODELFILE if name in own}


def _parameters(text: str) -> Json:
    """A Modelfile's parameters, as `/api/show` lists them. A stop that is a special token is left out."""
    parameters: Json = {}
    for line in text.splitlines():
        name, _, written = line.partition(" ")
        value: Any = (parse_object(f'{{"value": {written}}}'.encode()) or {}).get("value")
        if name != "stop":
            parameters[name] = value
        elif isinstance(value, str) and not SPECIAL.fullmatch(value):
            parameters.setdefault(name, []).append(value)
    return parameters
