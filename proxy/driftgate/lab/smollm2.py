"""SmolLM2-135M-Instruct from the Hugging Face hub. Only this module needs the `lab` extra."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from driftgate.lab.checkpoint import Checkpoint, Message, Shape, Tokenizer, Tools
from driftgate.lab.config import LabError
from driftgate.lab.numerics import Array

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = (
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)


def download() -> Path:
    """Return the folder of the model's files, fetching them (270 MB) unless they are all cached."""
    with _lab_extra():
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = [try_to_load_from_cache(REPOSITORY, name) for name in FILES]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    try:
        # By name, since a mirror may serve a repository's files and no listing of them.
        fetched = [hf_hub_download(REPOSITORY, name) for name in FILES]
    except Exception as error:  # The hub passes on its HTTP client's errors, which vary by version.
        raise LabError(f"could not download {REPOSITORY}: {error}") from error
    return Path(fetched[0]).parent


def load() -> Checkpoint:
    with _lab_extra():
        import ml_dtypes  # noqa: F401  (teaches numpy the bfloat16 in which the weights are stored)
        from safetensors import safe_open

    folder = download()
    config = msgspec.json.decode((folder / "config.json").read_bytes())
    shape = Shape(
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_size=config["hidden_size"] // config["num_attention_heads"],
        context=config["max_position_embeddings"],
        rope_base=config["rope_theta"],
        norm_epsilon=config["rms_norm_eps"],
    )
    weights: Any = safe_open(folder / "model.safetensors", framework="numpy")

    def tensor(name: str) -> Array:
        return np.asarray(weights.get_tensor(name), np.float32)

    tokenizer = _tokenizer(folder, eos=config["eos_token_id"])
    return Checkpoint(REPOSITORY, shape, tokenizer, tensor, tied_head=config["tie_word_embeddings"])


def _tokenizer(folder: Path, eos: int) -> Tokenizer:
    with _lab_extra():
        import tokenizers
        from jinja2.sandbox import ImmutableSandboxedEnvironment

    bpe: Any = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(bpe, "compile"):  # From tokenizers 1.0, only a compiled tokenizer can encode.
        bpe = bpe.compile()
    source = msgspec.json.decode((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    template = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(source)

    def render(messages: Sequence[Message], add_generation_prompt: bool, tools: Tools = ()) -> str:
        return template.render(messages=messages, add_generation_prompt=add_generation_prompt, tools=tools)

    # A byte-level vocabulary writes visible bytes as themselves, and the rest as U+0100 onwards.
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    to_byte = {256 + index: byte for index, byte in enumerate(hidden)}
    spellings = (str(bpe.id_to_token(token)) for token in range(bpe.get_vocab_size()))
    return Tokenizer(
        pieces=[spelling.translate(to_byte).encode("latin-1") for spelling in spellings],
        specials=frozenset(token for token, added in bpe.get_added_tokens_decoder().items() if added.special),
        eos=eos,
        encode=lambda text: bpe.encode(text, add_special_tokens=False).ids,
        render=render,
    )


@contextmanager
def _lab_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise LabError(
            f"the smollm2 model needs the `lab` extra ({error.name} is missing): pip install 'driftgate[lab]'"
        ) from error
