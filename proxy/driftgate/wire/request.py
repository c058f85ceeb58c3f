"""What a chat or completions request asks for, as far as an audit needs to know."""

import re
from dataclasses import dataclass
from typing import Any, Literal, Self

from driftgate.evidence import Decoding, Unauditable
from driftgate.wire.jsontext import Json, parse_object

Endpoint = Literal["chat", "completions"]

PATHS: dict[Endpoint, str] = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}

ENDPOINTS: dict[str, Endpoint] = {path: endpoint for endpoint, path in PATHS.items()} | {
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

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    endpoint: Endpoint
    body: Json

    @classmethod
    def parse(cls, endpoint: Endpoint, data: bytes) -> Self:
        body = parse_object(data)
        if body is None:
            raise Unauditable("client_error", "the request is not a JSON object")
        return cls(endpoint, body)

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
    def portable(self) -> bool:
        """Whether any engine should make the same prompt of it. They differ on tools, parts and prefills."""
        if self.decoding.exotic or any(self.sets(name) for name in _SHAPE_THE_PROMPT):
            return False
        messages = self.body.get("messages")
        if self.endpoint == "completions" or not isinstance(messages, list):
            return self.endpoint == "completions"
        plain = all(
            isinstance(each, dict) and each.keys() == {"role", "content"} and isinstance(each["content"], str)
            for each in messages
        )
        roles = "".join(_ROLES.get(str(each["role"]), "?") for each in messages if plain)
        return re.fullmatch("s?(ua)*u", roles) is not None and all(
            each["content"].strip() for each in messages
        )

    def single(self, choice: int) -> "GenerationRequest":
        """The request for just the prompt that a choice answers."""
        prompts, n = self.prompts, self.body.get("n")
        if len(prompts) == 1 and prompts[0] is None:
            return self
        which = choice // n if type(n) is int and n > 0 else choice
        return GenerationRequest(self.endpoint, self.body | {"prompt": prompts[min(which, len(prompts) - 1)]})

    def sets(self, name: str) -> bool:
        """Whether the request gives the field a value that does something."""
        return self.body.get(name) not in (None, _NEUTRAL.get(name))

    def require_plain_tokens(self) -> None:
        """Refuse a request whose reply token ids alone cannot reproduce."""
        if self.body.get("prompt_embeds") or _has_media(self.body):
            raise Unauditable("multimodal")
        if self.body.get("echo"):
            raise Unauditable("unsupported_option", "echo")


def _has_media(body: Json) -> bool:
    messages, prompt = body.get("messages"), body.get("prompt")
    if any(isinstance(each, dict) for each in (prompt if isinstance(prompt, list) else [prompt])):
        return True
    return isinstance(messages, list) and any(
        isinstance(part, dict) and part.get("type") not in _TEXT_PARTS
        for message in messages
        if isinstance(message, dict) and isinstance(message.get("content"), list)
        for part in message["content"]
    )
