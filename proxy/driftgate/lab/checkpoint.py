"""What the engine needs from a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from driftgate.lab.numerics import Array

Message = Mapping[str, str]
"""A `role` and its `content`, and under `calls` the markup of any tool calls that it made."""
Tools = Sequence[Mapping[str, Any]]

ASSISTANT_HEADER = "<|im_start|>assistant\n"


class Template(Protocol):
    def __call__(
        self, messages: Sequence[Message], add_generation_prompt: bool, tools: Tools = ()
    ) -> str: ...


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    rope_base: float
    norm_epsilon: float


@dataclass(frozen=True)
class Tokenizer:
    pieces: Sequence[bytes]
    """The bytes of each token, by id."""
    specials: frozenset[int]
    eos: int
    encode: Callable[[str], list[int]]
    render: Template
    """The chat template. `add_generation_prompt` adds the header of the assistant's next turn."""

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    shape: Shape
    tokenizer: Tokenizer
    tensor: Callable[[str], Array]
    """Reads a weight by its name in Hugging Face's Llama layout. Matrix products use the weight's dtype."""
    tied_head: bool
