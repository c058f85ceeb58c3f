"""The test models: their published checkpoints, and the conversion of those to F32 GGUF files."""

import json
import shutil
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (gives numpy the checkpoint's bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

from driftgate.lab.smollm2 import REPOSITORY, download
from tests.real.process import installed

SMOL = REPOSITORY
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
"""A small mixture of experts that calls tools by itself."""
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
]


def checkpoint(model: str = SMOL) -> Path:
    """Return the folder of the checkpoint. One copy feeds every engine, so all have the same weights."""

    def copy(folder: Path) -> None:
        if model == VISION:  # it has a processor's files too
            shutil.copytree(
                snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"]), folder
            )
            return
        snapshot = download() if model == SMOL else Path(snapshot_download(model, allow_patterns=_FILES))
        folder.mkdir()
        for name in _FILES:
            shutil.copyfile(snapshot / name, folder / name)

    return installed(model.split("/")[1], copy)


def convert(source: Path, target: Path) -> None:
    """Write the checkpoint in the folder `source` to the GGUF file `target`."""
    config = _read_json(source / "config.json")
    writer = gguf.GGUFWriter(target, config["model_type"])
    writer.add_name(source.name)
    _add_dimensions(writer, config)
    _add_tokenizer(writer, config, source)
    _add_weights(writer, config, source)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_dimensions(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(config["rope_theta"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _add_tokenizer(writer: gguf.GGUFWriter, config: dict[str, Any], source: Path) -> None:
    tokenizer = _read_json(source / "tokenizer.json")
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact" if config["model_type"] == "granitemoe" else "smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read_json(source / "tokenizer_config.json")["chat_template"])


def _add_weights(writer: gguf.GGUFWriter, config: dict[str, Any], source: Path) -> None:
    (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config["model_type"])
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, weight in load_file(source / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _pair_rotary_rows(weight, _head_size(config))
        if name.endswith("input_linear.weight"):  # each expert's gate, and then its up projection
            for part, half in zip(("gate", "up"), np.split(weight, 2, axis=1), strict=True):
                writer.add_tensor(f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", half.astype(np.float32))
        else:
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.astype(np.float32))


def _pair_rotary_rows(weight: np.ndarray, head_size: int) -> np.ndarray:
    """The checkpoint rotates row i of a head with row i + head_size/2; llama.cpp rotates neighbours."""
    head, row = np.divmod(np.arange(len(weight)), head_size)
    pair, side = np.divmod(row, 2)
    return weight[head * head_size + side * (head_size // 2) + pair]


def _head_size(config: dict[str, Any]) -> int:
    return config["hidden_size"] // config["num_attention_heads"]


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
