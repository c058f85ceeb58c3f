"""The Llama forward pass, over new tokens of several sequences at once.

The sequences' rows are stacked, so each weight is read once a step; only attention is per sequence.
Every operation's result is rounded to the working precision, as a GPU kernel's would be.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from driftgate.lab.cache import KVCache
from driftgate.lab.checkpoint import Checkpoint
from driftgate.lab.config import Faults, LabError
from driftgate.lab.numerics import Array, project, quantise, to_bfloat16, to_float32


@dataclass(frozen=True)
class Layer:
    attention_norm: Array
    qkv: Array
    output: Array
    mlp_norm: Array
    gate_up: Array
    down: Array


class Llama:
    def __init__(self, checkpoint: Checkpoint, dtype: str, faults: Faults) -> None:
        self.shape = checkpoint.shape
        if faults.rope_from >= self.shape.context:
            raise LabError(f"rope-from must lie within the model's context of {self.shape.context} tokens")
        self._checkpoint = checkpoint
        self._faults = faults
        self._round = to_bfloat16 if dtype == "bfloat16" else to_float32
        self._embedding = self._load("model.embed_tokens")
        self._head = self._embedding if checkpoint.tied_head else self._load("lm_head")
        self._final_norm = self._load("model.norm")
        self._layers = [self._load_layer(f"model.layers.{index}") for index in range(self.shape.layers)]
        self._cos, self._sin = self._rope_tables()

    def new_cache(self) -> KVCache:
        return KVCache(self.shape, self._embedding.dtype)

    def forward(self, batch: Sequence[tuple[Sequence[int], KVCache]]) -> list[Array]:
        """Extend each cache by its tokens, and return their final states, one array per sequence."""
        spans = [slice(*ends) for ends in pairwise(accumulate((len(new) for new, _ in batch), initial=0))]
        positions = [cache.length + offset for new, cache in batch for offset in range(len(new))]
        cos, sin = self._cos[positions], self._sin[positions]
        for new, cache in batch:
            cache.reserve(cache.length + len(new))

        x = to_float32(self._embedding[[token for new, _ in batch for token in new]])
        for index, layer in enumerate(self._layers):
            queries, keys, values = self._qkv(layer, self._norm(x, layer.attention_norm), cos, sin)
            mixed = [
                self._attend(queries[span], keys[span], values[span], cache.states[index], cache.length)
                for span, (_, cache) in zip(spans, batch, strict=True)
            ]
            x = self._round(x + self._linear(self._round(np.concatenate(mixed)), layer.output))
            x = self._round(x + self._mlp(layer, self._norm(x, layer.mlp_norm)))

        for new, cache in batch:
            cache.length += len(new)
        x = self._norm(x, self._final_norm)
        return [x[span] for span in spans]

    def logits(self, states: Array) -> Array:
        return self._linear(states, self._head)

    def draft_logits(self, tokens: Sequence[int]) -> Array:
        """The draft model for speculation: this model without its layers, and with its logits halved."""
        return self.logits(self._norm(to_float32(self._embedding[list(tokens)]), self._final_norm)) / 2

    def _linear(self, x: Array, weight: Array) -> Array:
        return self._round(project(x, weight))

    def _norm(self, x: Array, gain: Array) -> Array:
        mean_square = (x * x).sum(axis=-1, keepdims=True) / x.shape[-1]
        return self._round(x / np.sqrt(mean_square + self.shape.norm_epsilon) * gain)

    def _qkv(self, layer: Layer, x: Array, cos: Array, sin: Array) -> tuple[Array, Array, Array]:
        heads, kv_heads, half = self.shape.heads, self.shape.kv_heads, self.shape.head_size // 2
        qkv = self._linear(x, layer.qkv).reshape(len(x), heads + 2 * kv_heads, -1)
        qk, values = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
        qk = self._round(qk * cos + np.concatenate([-qk[..., half:], qk[..., :half]], axis=-1) * sin)
        queries, keys = qk[:, :heads], qk[:, heads:]
        if bits := self._faults.kv_bits:
            keys, values = quantise(keys, bits), quantise(values, bits)
        return queries, keys, values

    def _attend(self, queries: Array, keys: Array, values: Array, cached: Array, start: int) -> Array:
        count, _, size = queries.shape
        kv_heads, end = self.shape.kv_heads, start + count
        cached[0, :, start:end] = keys.swapaxes(0, 1)
        cached[1, :, start:end] = values.swapaxes(0, 1)
        # The query heads that share a KV head become extra rows of one product.
        grouped = queries.swapaxes(0, 1).reshape(kv_heads, -1, size) * size**-0.5
        scores = grouped @ cached[0, :, :end].swapaxes(1, 2)
        if count > 1:
            future = np.triu(np.full((count, count), -np.inf, scores.dtype), 1)
            scores.reshape(-1, count, end)[..., start:] += future
        scores -= scores.max(axis=-1, keepdims=True)
        np.exp(scores, out=scores)
        mixed: Array = scores @ cached[1, :, :end] / scores.sum(axis=-1, keepdims=True)
        return mixed.reshape(-1, count, size).swapaxes(0, 1).reshape(count, -1)

    def _mlp(self, layer: Layer, x: Array) -> Array:
        both = self._linear(x, layer.gate_up)
        width = both.shape[1] // 2
        half_gate = both[:, :width] * 0.5
        # SiLU by way of tanh, which cannot overflow.
        activated = half_gate * (1 + np.tanh(half_gate)) * both[:, width:]
        return self._linear(self._round(activated), layer.down)

    def _rope_tables(self) -> tuple[Array, Array]:
        bases = np.full((self.shape.context, 1), float(self.shape.rope_base))
        if self._faults.rope_base is not None:
            bases[self._faults.rope_from :] = self._faults.rope_base
        exponents = np.arange(0, self.shape.head_size, 2) / self.shape.head_size
        angles = np.arange(self.shape.context)[:, None] / bases**exponents
        angles = np.concatenate([angles, angles], axis=-1)[:, None, :]
        return self._round(np.cos(angles)), self._round(np.sin(angles))

    def _load(self, *names: str, bits: int | None = None) -> Array:
        """The named weights, stacked."""
        parts = [self._checkpoint.tensor(f"{name}.weight") for name in names]
        weight = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return self._round(quantise(weight, bits) if bits else weight).astype(weight.dtype, copy=False)

    def _load_layer(self, name: str) -> Layer:
        bits = self._faults.weight_bits
        return Layer(
            attention_norm=self._load(f"{name}.input_layernorm"),
            qkv=self._load(*(f"{name}.self_attn.{part}_proj" for part in "qkv"), bits=bits),
            output=self._load(f"{name}.self_attn.o_proj", bits=bits),
            mlp_norm=self._load(f"{name}.post_attention_layernorm"),
            gate_up=self._load(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj", bits=bits),
            down=self._load(f"{name}.mlp.down_proj", bits=bits),
        )
