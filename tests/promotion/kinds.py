"""Kinds of request, each an endless seeded series."""

import random
from dataclasses import dataclass, field

from bench import labs
from tests.doubles.vllm_apis import MESSAGES, RESPONSES
from tests.support.servers import CHAT, COMPLETIONS

LONG = 1024
"""The prompt of a long request has more tokens than this."""

LOW_LIMIT = 128
"""A lowered `--reference-max-tokens`."""


@dataclass(frozen=True)
class Request:
    path: str
    body: dict


@dataclass(frozen=True)
class Kind:
    fields: dict = field(default_factory=dict)
    path: str = CHAT
    max_tokens: int = 16
    preamble: int = 0
    """Words that every prompt starts with. Each is one token."""
    low_limit: bool = False
    """It is audited with `LOW_LIMIT`."""

    @property
    def sampled(self):
        return bool(self.fields.get("temperature"))

    def request(self, number, stream, common):
        rng = random.Random(2 * number + stream)
        words = random.Random(0).choices(_WORDS, k=self.preamble) + rng.choices(_WORDS, k=6)
        text = "Tell " + " ".join(words)
        turns = [{"role": "user", "content": text}]
        body = {"model": "lab", "temperature": 0, "stream": stream}
        if self.path == RESPONSES:
            body |= {"input": turns, "max_output_tokens": self.max_tokens}
        else:
            body |= {"prompt": text} if self.path == COMPLETIONS else {"messages": turns}
            body |= {"max_tokens": self.max_tokens}
        if self.path != MESSAGES:
            body["seed"] = rng.getrandbits(30)
        return Request(self.path, body | self.fields | common)


_WORDS = [word for word in labs.WORDS if word != "friend"]  # which the lab spells with several tokens
_SAMPLED = {"temperature": 0.7}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
_FUNCTION = {"name": "f", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL_TOKENS = 80

KINDS = {
    "greedy": Kind(),
    "sampled": Kind(_SAMPLED),
    "penalised": Kind({"presence_penalty": 0.1, "min_tokens": 1}),
    "logprobs": Kind({"logprobs": True, "top_logprobs": 2}),
    "multibyte": Kind(labs.KINDS["multibyte"](random.Random(0))),
    "tools_offered": Kind({"tools": _TOOLS}),
    "forced_call": Kind({"tools": _TOOLS, "tool_choice": "required"}, max_tokens=_CALL_TOKENS),
    "schema": Kind(
        {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": _SCHEMA}}},
        max_tokens=32,
    ),
    "stop_occurs": Kind({"stop": ["e ", "d "]}),
    "stop_never_occurs": Kind({"stop": ["Observation:"]}),
    "reasoning_effort": Kind({"reasoning_effort": "low"}),
    "unknown_field": Kind({"acme_tenant": "blue"}),
    "long": Kind(preamble=LONG - 32, max_tokens=10),
    "reply_crosses_limit": Kind(preamble=LOW_LIMIT - 80, max_tokens=56, low_limit=True),
    "prompt_over_limit": Kind(preamble=LOW_LIMIT, low_limit=True),
    "completions": Kind(path=COMPLETIONS, preamble=16),
    "responses": Kind(path=RESPONSES),
    "responses_sampled": Kind(_SAMPLED, RESPONSES),
    "responses_forced_call": Kind(
        {"tools": [{"type": "function", **_FUNCTION}], "tool_choice": "required"}, RESPONSES, _CALL_TOKENS
    ),
    "messages": Kind(path=MESSAGES),
    "messages_sampled": Kind(_SAMPLED, MESSAGES),
    "messages_forced_call": Kind(
        {"tools": [{"name": "f", "input_schema": _SCHEMA}], "tool_choice": {"type": "any"}},
        MESSAGES,
        _CALL_TOKENS,
    ),
}
