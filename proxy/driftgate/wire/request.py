"""What a generation request asks for, as far as an audit needs to know.

A Responses or Messages request is translated to the chat that it stands for.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal, Self

from driftgate.evidence import Decoding, Unauditable
from driftgate.wire import messages, responses
from driftgate.wire.jsontext import Json, parse_object

Endpoint = Literal["chat", "completions"]

Api = Literal["chat", "completions", "responses", "messages"]

PATHS: dict[Api, str] = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
}

APIS: dict[str, Api] = {path: api for api, path in PATHS.items()} | {
    "/chat/completions": "chat"  # llama.cpp's alias
}

# Fields that cannot make a greedy decoder pick anything but the best raw token. Engines keep adding
# samplers, so every field that is in neither table is taken to steer.
_HARMLESS = frozenset(
    """
    add_generation_prompt add_special_tokens cache_prompt cache_salt chat_template chat_template_kwargs
    continue_final_message echo id_slot include_reasoning include_stop_str_in_output logprob_token_ids
    logprobs max_completion_tokens max_tokens messages metadata min_p model n n_predict n_probs
    parallel_tool_calls priority prompt prompt_cache_key prompt_logprobs request_id return_token_ids
    return_tokens_as_token_ids safety_identifier seed service_tier skip_special_tokens stop stop_token_ids
    store stream stream_options temperature timings_per_token tool_choice top_k top_logprobs top_p user
    """.split()  # noqa: SIM905
)
_NEUTRAL: Json = {
    "best_of": 1,
    "frequency_penalty": 0,
    "ignore_eos": False,
    "logit_bias": {},
    "min_tokens": 0,
    "presence_penalty": 0,
    "repeat_penalty": 1,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "tools": [],
}

_SHAPE_THE_PROMPT: tuple[str, ...] = ("tools", "response_format", "chat_template", "chat_template_kwargs")
_SHAPE_THE_PROMPT += ("add_generation_prompt", "add_special_tokens", "continue_final_message")
_ROLES = {"system": "s", "user": "u", "assistant": "a"}

_GRAMMARS: tuple[str, ...] = (
    "response_format",
    "structured_outputs",
    "structural_tag",
    "guided_",
    "functions",
)
_GRAMMARS += ("regex", "ebnf", "json_schema")

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    endpoint: Endpoint
    body: Json
    translated_from: tuple[Api, Json] | None = None

    @classmethod
    def parse(cls, api: Api, data: bytes) -> Self:
        body = parse_object(data)
        if body is None:
            raise Unauditable("client_error", "the request is not a JSON object")
        return cls.of(api, body)

    @classmethod
    def of(cls, api: Api, body: Json) -> Self:
        if api == "chat" or api == "completions":
            return cls(api, body)
        try:
            return cls("chat", (responses if api == "responses" else messages).as_chat(body), (api, body))
        except (LookupError, TypeError, AttributeError):
            raise Unauditable(
                "client_error", f"the request does not have the shape of {PATHS[api]}"
            ) from None

    @property
    def api(self) -> Api:
        return self.translated_from[0] if self.translated_from else self.endpoint

    @property
    def sent(self) -> Json:
        """The body as the client sent it."""
        return self.translated_from[1] if self.translated_from else self.body

    def as_chunks(self, payloads: list[Json]) -> list[Json]:
        """Its reply, in the shape of a reply to `body`."""
        if self.translated_from is None:
            return payloads
        return [(responses if self.api == "responses" else messages).as_chunk(payloads)]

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
        """A list is a batch of prompts, unless it holds a token id, which makes it one.

        A chat has one, None.
        """
        prompt = self.body.get("prompt") if self.endpoint == "completions" else None
        batched = isinstance(prompt, list) and prompt and not any(type(each) is int for each in prompt)
        return list(prompt or ()) if batched else [prompt]

    @property
    def decoding(self) -> Decoding:
        changed = {name for name in self.body.keys() - _HARMLESS if self.sets(name)}
        temperature = self.body.get("temperature")
        return Decoding(
            greedy=temperature == 0 or self.body.get("top_k") == 1,
            steered=bool(changed),
            exotic=not changed <= _NEUTRAL.keys(),
            temperature=max(temperature, 0.01)
            if isinstance(temperature, int | float) and 0 < temperature < 1e6
            else None,
        )

    @property
    def may_use_grammar(self) -> bool:
        if self.tools and self.body.get("tool_choice") != "none":
            return True
        return any(self.sets(name) for name in self.body if name.startswith(_GRAMMARS))

    @property
    def penalised(self) -> bool:
        """Whether it may change some tokens' logits, and not only rule tokens out."""
        return any(self.sets(name) for name in self.body.keys() - _HARMLESS - {"response_format", "tools"})

    @property
    def portable(self) -> bool:
        """Whether any engine should make the same prompt of it. They differ on tools, parts and prefills."""
        if self.decoding.exotic or any(self.sets(name) for name in _SHAPE_THE_PROMPT):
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
        """Includes settings that are refused on their own, since adding ours would make the request valid."""
        if self.endpoint == "completions" and self.body.get("logprobs") is not None:
            return True
        return any(self.body.get(name) for name in ("logprobs", "top_logprobs", "logprob_token_ids"))

    def asking_for_logprobs(self, top_k: int) -> Json:
        """The standard fields that ask for `top_k` alternatives."""
        if self.api == "responses":
            return responses.asking_for_logprobs(self.sent, top_k)
        return {"logprobs": True, "top_logprobs": top_k} if self.endpoint == "chat" else {"logprobs": top_k}

    def single(self, choice: int) -> "GenerationRequest":
        """The request for just the prompt that a choice answers."""
        prompts, n = self.prompts, self.body.get("n")
        if len(prompts) == 1 and prompts[0] is None:
            return self
        which = choice // n if type(n) is int and n > 0 else choice
        return GenerationRequest(self.endpoint, self.body | {"prompt": prompts[min(which, len(prompts) - 1)]})

    def bare(self, model: str | None) -> "GenerationRequest":
        """Only what makes the prompt: no grammar, no unknown option, nothing for a server to store."""
        kept = ("messages", "prompt", *(name for name in _SHAPE_THE_PROMPT if name != "response_format"))
        body = {name: self.body[name] for name in kept if self.body.get(name) is not None}
        unused = {"tool_choice": "none"} if self.tools and self.body.get("tool_choice") == "none" else {}
        return GenerationRequest(self.endpoint, {"model": model} | body | unused)

    def sets(self, name: str) -> bool:
        """Whether the request gives the field a value that does something."""
        return self.body.get(name) not in (None, _NEUTRAL.get(name))

    def require_plain_tokens(self) -> None:
        """Refuse a request whose reply token ids alone cannot reproduce."""
        if self.body.get("prompt_embeds") or _has_media(self.body):
            raise Unauditable("multimodal", "token ids do not hold a request's images, audio or embeddings")
        if self.body.get("echo"):
            raise Unauditable("unsupported_option", "echo")


def _has_media(body: Json) -> bool:
    turns, prompt = body.get("messages"), body.get("prompt")
    if body.get("audio") or body.get("mm_payload"):
        return True
    if any(isinstance(each, dict) for each in (prompt if isinstance(prompt, list) else [prompt])):
        return True
    if isinstance(turns, list) and any(isinstance(each, dict) and each.get("audio") for each in turns):
        return True
    return isinstance(turns, list) and any(
        isinstance(part, dict) and part.get("type") not in _TEXT_PARTS
        for message in turns
        if isinstance(message, dict) and isinstance(message.get("content"), list)
        for part in message["content"]
    )
