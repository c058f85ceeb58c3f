"""What a generation request asks for, as far as an audit needs to know.

A request on another API, such as Responses or Messages, is translated to the equivalent chat or completion.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from driftgate.core.apis import APIS, Endpoint, Translation
from driftgate.core.apis.fields import FIELDS, UNKNOWN, Changes, Field
from driftgate.core.apis.history import PREVIOUS
from driftgate.core.apis.images import has_other_media, image_urls
from driftgate.core.evidence import Decoding, Reason, Unauditable
from driftgate.core.wire.jsontext import Json, parse_object

_ROLES = {"system": "s", "user": "u", "assistant": "a"}

_GRAMMARS = (
    "response_format",
    "structured_outputs",
    "structural_tag",
    "regex",
    "ebnf",
    "json_schema",
    "grammar",
)


@dataclass(frozen=True)
class GenerationRequest:
    endpoint: Endpoint
    body: Json
    translated_from: tuple[str, Json] | None = None

    @classmethod
    def parse(cls, api: str, data: bytes) -> Self:
        body = parse_object(data)
        if body is None:
            raise Unauditable(Reason.CLIENT_ERROR, "the request is not a JSON object")
        return cls.of(api, body)

    @classmethod
    def of(cls, api: str, body: Json, translation: Translation = Translation()) -> Self:  # noqa: B008 (it is immutable)
        kind = APIS[api]
        try:
            translated = kind.translate(body, translation)
        except (LookupError, TypeError, AttributeError):
            raise Unauditable(
                Reason.CLIENT_ERROR, f"the request does not have the shape of {kind.path}"
            ) from None
        if translated is body:
            return cls("chat" if api == "chat" else "completions", body)
        return cls("chat" if "messages" in translated else "completions", translated, (api, body))

    @property
    def api(self) -> str:
        return self.translated_from[0] if self.translated_from else self.endpoint

    @property
    def for_any_engine(self) -> "GenerationRequest":
        """The request, without `translated_from` if only the candidate's engine reads that form as meant."""
        special = APIS[self.api].only_on or self.api == "completions"
        return GenerationRequest(self.endpoint, self.body) if special else self

    @property
    def sent(self) -> Json:
        """The body as the client sent it."""
        return self.translated_from[1] if self.translated_from else self.body

    def as_chunks(self, payloads: list[Json]) -> list[Json]:
        """The reply to this request, converted to the chat or completion shape that matches `body`."""
        return APIS[self.api].as_chunks(payloads)

    @property
    def lacks_history(self) -> bool:
        """Whether only the candidate has the earlier turns, so that no other server can be sent them."""
        return self.api == "responses" and bool(self.sent.get(PREVIOUS))

    @property
    def model(self) -> str | None:
        model = self.body.get("model")
        return model if isinstance(model, str) and model else None

    @property
    def streamed(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def tools(self) -> bool:
        return bool(self.body.get("tools"))

    @property
    def prompts(self) -> list[Any]:
        """The prompts of a completion. A list of token ids is one prompt. A chat gives `[None]`."""
        prompt = self.body.get("prompt") if self.endpoint == "completions" else None
        batched = isinstance(prompt, list) and prompt and not any(type(each) is int for each in prompt)
        return list(prompt or ()) if batched else [prompt]

    @cached_property
    def decoding(self) -> Decoding:
        temperature = self.body.get("temperature")
        return Decoding(
            greedy=temperature == 0 or self.body.get("top_k") == 1,
            steered=self.must_call or any(field.steers for field in self._fields.values()),
            exotic=bool(self.opaque),
            temperature=max(temperature, 0.01)
            if isinstance(temperature, int | float) and 0 < temperature < 1e6
            else None,
        )

    @cached_property
    def _fields(self) -> dict[str, Field]:
        return {name: FIELDS.get(name, UNKNOWN) for name in self.body if self.sets(name)}

    @property
    def opaque(self) -> Json:
        """The options that no check can allow for: unknown ones, and those that differ between engines."""
        return {name: self.body[name] for name, field in self._fields.items() if field.opaque}

    @property
    def prompt_options(self) -> Json:
        """The known fields that shape the prompt, besides its text."""
        return {
            name: self.body[name]
            for name, field in self._fields.items()
            if Changes.PROMPT in field.changes and field is not UNKNOWN and name not in ("messages", "prompt")
            if name != "tool_choice" or self.tools
        }

    @property
    def must_call(self) -> bool:
        choice = self.body.get("tool_choice")
        if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
            choice = allowed.get("mode")
        return self.tools and choice not in (None, "auto", "none")

    @property
    def may_use_grammar(self) -> bool:
        return self.forces_grammar or (self.tools and self.body.get("tool_choice") != "none")

    @property
    def without_grammar(self) -> "GenerationRequest":
        """The request without the fields that force a call or a format."""
        kept = {name: value for name, value in self.body.items() if not is_grammar(name)}
        return GenerationRequest(self.endpoint, kept | {"tool_choice": None})

    @property
    def forces_grammar(self) -> bool:
        """Whether a grammar may apply from the reply's first token."""
        return self.must_call or any(self.sets(name) for name in self.body if is_grammar(name))

    @property
    def penalised(self) -> bool:
        """Whether the request may change some tokens' logits, and not only rule tokens out."""
        return any(Changes.LOGITS in field.changes and not field.opaque for field in self._fields.values())

    @property
    def states_penalties(self) -> bool:
        """Whether the request sets all three penalties, so that none comes from the server's defaults."""
        names = "repetition_penalty", "presence_penalty", "frequency_penalty"
        return all(self.body.get(name) is not None for name in names)

    def outgrows_context(self, tokens: int) -> bool:
        """Whether the request itself sets a context too small for so many tokens, as Ollama's can."""
        return type(context := self.body.get("num_ctx")) is int and 0 < context <= tokens

    @property
    def portable(self) -> bool:
        """Whether all engines should render the same prompt. They differ on tools, parts and prefills."""
        if self.prompt_options:
            return False
        turns = self.body.get("messages")
        if self.endpoint == "completions" or not isinstance(turns, list):
            return self.endpoint == "completions"
        plain = all(
            isinstance(each, dict) and each.keys() == {"role", "content"} and isinstance(each["content"], str)
            for each in turns
        )
        roles = "".join(_ROLES.get(str(each["role"]), "?") for each in turns if plain)
        return re.fullmatch("s?(ua)*u", roles) is not None and all(each["content"].strip() for each in turns)

    @property
    def has_logprob_settings(self) -> bool:
        """Whether the client set logprob fields. Invalid ones count: the audit's could make them valid."""
        if self.endpoint == "completions" and self.body.get("logprobs") is not None:
            return True
        return any(self.body.get(name) for name in ("logprobs", "top_logprobs", "logprob_token_ids"))

    def asking_for_logprobs(self, top_k: int) -> Json:
        """The standard fields that ask for `top_k` alternatives."""
        return APIS[self.api].asking_for_logprobs(self.sent, top_k)

    def single(self, choice: int) -> "GenerationRequest":
        """The request for just the prompt that a choice answers."""
        prompts, n = self.prompts, self.body.get("n")
        if len(prompts) == 1 and prompts[0] is None:
            return self
        which = choice // n if type(n) is int and n > 0 else choice
        return GenerationRequest(self.endpoint, self.body | {"prompt": prompts[min(which, len(prompts) - 1)]})

    def bare(self, model: str | None) -> "GenerationRequest":
        """The request with only the fields that make its prompt: no grammar, unknown option or storage."""
        left = {"response_format", *self.opaque, *["tool_choice"] * self.must_call}
        kept = [
            name
            for name in ("messages", "prompt", *self.prompt_options)
            if name not in left and self.sets(name)
        ]
        return GenerationRequest(self.endpoint, {"model": model} | {name: self.body[name] for name in kept})

    def sets(self, name: str) -> bool:
        """Whether the request gives the field a value that does something."""
        return name != self.ignored_text_field and self.body.get(name) not in (
            None,
            *FIELDS.get(name, UNKNOWN).neutral,
        )

    @property
    def ignored_text_field(self) -> str:
        """The field that this endpoint ignores: `prompt` in a chat, or `messages` in a completion."""
        return "prompt" if self.endpoint == "chat" else "messages"

    @property
    def images(self) -> list[str]:
        """The URLs of the request's images. Most are `data:` URLs, which hold the image itself."""
        return image_urls(self.body) if self.endpoint == "chat" else []

    @property
    def has_remote_images(self) -> bool:
        return any(not url.startswith("data:") for url in self.images)

    def require_plain_tokens(self) -> None:
        """Raises if the prompt's token ids are not enough to reproduce the reply."""
        self.require_reproducible()
        if self.images:
            raise Unauditable(Reason.MULTIMODAL, "token ids do not hold a request's images")

    def require_reproducible(self) -> None:
        """Raises if no reference could be given what the reply depends on."""
        if has_other_media(self.body | {self.ignored_text_field: None}):
            raise Unauditable(Reason.MULTIMODAL, "the request has audio, video, files or embeddings")
        if self.body.get("echo"):
            raise Unauditable(Reason.UNSUPPORTED_OPTION, "echo")


def is_grammar(name: str) -> bool:
    return name in _GRAMMARS or name.startswith("guided_")
