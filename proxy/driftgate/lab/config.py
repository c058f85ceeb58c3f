"""A lab server's settings, and the faults that can be injected into it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any

MODELS = ("tiny", "smollm2")
DTYPES = ("float32", "bfloat16")


class LabError(ValueError):
    """The lab cannot run as it was asked to. The message is meant for the operator."""


@dataclass(frozen=True)
class Faults:
    """The defaults are an honest server."""

    weight_bits: int | None = None
    """Round the layers' weights to this many bits."""
    kv_bits: int | None = None
    """Round keys and values to this many bits as they enter the cache."""
    rope_base: float | None = None
    """Use this RoPE base in place of the model's."""
    rope_from: int = 0
    """The first position at which `rope_base` applies."""
    scoring_offset_after: int | None = None
    """After this many requests, make scoring report a reply's first tokens 20 to 30 nats too low."""
    scoring_shift: bool = False
    """Score each prompt token against the next position's distribution."""
    ignore_salt: bool = False
    """Share the prefix cache between salts, and let scoring read it."""
    stale_blocks: bool = False
    """On a prefix-cache hit, return another prefix's block in place of the last one."""
    batch_leak: bool = False
    """Let requests that decode in one batch overwrite each other's newest keys and values."""
    nan_after: int | None = None
    """Overflow the final activations from this position of the reply, counted from 0."""
    stuck_token: bool = False
    """After a few tokens, stop refreshing the sampler's state, so that it repeats its last draw."""
    double_bos: bool = False
    """Give a chat prompt its first special token twice."""
    force_greedy: bool = False
    """Decode greedily at any temperature."""
    ignore_temperature: bool = False
    """Use 1.0 for any temperature above 0."""
    ignore_top_k: bool = False
    """Sample without the request's top-k."""
    ignore_top_p: bool = False
    """Sample without the request's top-p."""
    biased_acceptance: bool = False
    """Speculate, and above temperature 0 accept the draft's token too readily."""
    ignore_eos_token: bool = False
    """Generate on past the end token."""
    early_stop: bool = False
    """End a reply after a few tokens, and give "stop" as the reason."""
    missed_stop: bool = False
    """Look for stop strings within each token only."""
    split_utf8: bool = False
    """Decode each token alone."""
    drop_spaces: bool = False
    """Strip the leading space from some streamed deltas."""
    drop_arguments: bool = False
    """In a stream, lose the fragment that closes a tool call's arguments."""
    leak_markup: bool = False
    """Miss tool calls, and leave their markup in the content."""
    ignore_schema: bool = False
    """Do not apply the mask of `response_format` or `tool_choice`."""
    wrong_adapter: bool = False
    """Serve the adapter's requests with the base model."""
    zero_logprobs: bool = False
    """Report 0 for every generated logprob after the first position."""
    shifted_logprobs: bool = False
    """Report each generated position's distribution one position late."""
    rename_calls: bool = False
    """Deliver each tool call under a name that was not offered."""
    alter_numbers: bool = False
    """Add one to each whole number among a call's arguments."""
    guess_types: bool = False
    """Deliver an argument that is a string of digits as a number."""
    strip_arguments: bool = False
    """Strip the white space from both ends of each string argument."""
    lose_calls: bool = False
    """Deliver only a reply's first tool call."""
    swallow_bad_calls: bool = False
    """Drop a call that is malformed or names an unknown tool, instead of leaving it in the content."""
    leak_reasoning: bool = False
    """Leave the `<think>` block in the content."""
    flatten_schemas: bool = False
    """Leave the properties of nested objects out of the tools that the prompt lists."""

    def __post_init__(self) -> None:
        for name, bits in (("weight-bits", self.weight_bits), ("kv-bits", self.kv_bits)):
            if bits is not None and not 2 <= bits <= 16:
                raise LabError(f"{name} must be from 2 to 16, not {bits}")
        if self.rope_base is not None and not 1 <= self.rope_base < math.inf:
            raise LabError(f"rope-base must be finite and at least 1, not {self.rope_base}")
        for name, count in (
            ("rope-from", self.rope_from),
            ("scoring-offset-after", self.scoring_offset_after),
            ("nan-after", self.nan_after),
        ):
            if count is not None and count < 0:
                raise LabError(f"{name} must be 0 or more, not {count}")
        if self.rope_from and self.rope_base is None:
            raise LabError("rope-from needs rope-base")

    @property
    def forward_pass(self) -> "Faults":
        """The faults that shape the prefix cache's contents. Changing one discards that cache."""
        return Faults(
            self.weight_bits, self.kv_bits, self.rope_base, self.rope_from, stale_blocks=self.stale_blocks
        )


# Each fault's name on the command line, and the parser of its value, or None if it takes no value.
FAULTS: dict[str, Callable[[str], float] | None] = {
    "weight-bits": int,
    "kv-bits": int,
    "rope-base": float,
    "rope-from": int,
    "scoring-offset-after": int,
    "nan-after": int,
    **{fault.name.replace("_", "-"): None for fault in fields(Faults) if fault.type is bool},
}


def parse_faults(specs: Iterable[str]) -> Faults:
    """Read faults written as `NAME` or `NAME=VALUE`."""
    values: dict[str, Any] = {}
    for spec in specs:
        name, equals, text = spec.partition("=")
        if name not in FAULTS:
            raise LabError(f"unknown fault {name!r}; choose from {', '.join(FAULTS)}")
        read = FAULTS[name]
        if read is None and equals:
            raise LabError(f"{name} takes no value")
        try:
            values[name.replace("-", "_")] = True if read is None else read(text)
        except ValueError:
            kind = "a whole number" if read is int else "a number"
            raise LabError(f"write {name}=N, where N is {kind}; got {spec!r}") from None
    return Faults(**values)


@dataclass(frozen=True)
class LabConfig:
    model: str = "tiny"
    dtype: str = "float32"
    served_name: str = "lab"
    api_key: str | None = None
    version: str = "0.32.0-lab"
    faults: Faults = field(default_factory=Faults)
    adapter: str | None = None
    """Also serve a LoRA adapter under this name, which seeds its weights."""
    speculative: bool = False
    watermark_key: int | None = None
    """Watermark sampled text with this key, unless a request says `watermarking: false`."""
    scale_out: bool = False
    """Serve the render and derender routes of chat, as vLLM does with `--enable-scale-out`."""

    def __post_init__(self) -> None:
        for name, value, known in (("model", self.model, MODELS), ("dtype", self.dtype, DTYPES)):
            if value not in known:
                raise LabError(f"unknown {name} {value!r}; choose from {', '.join(known)}")
        if not self.served_name:
            raise LabError("the served name must not be empty")
        if self.api_key == "":
            raise LabError("the API key must not be empty")
        if self.adapter in ("", self.served_name):
            raise LabError("the adapter's name must not be empty or the served name")
        if self.watermark_key is not None and (self.watermark_key < 0 or self.speculative):
            raise LabError("a watermark needs a key of 0 or more, and a server that does not speculate")
        if self.faults.wrong_adapter and self.adapter is None:
            raise LabError("wrong-adapter needs an adapter")

    @property
    def names(self) -> tuple[str, ...]:
        """What a request may give as its model."""
        return (self.served_name,) if self.adapter is None else (self.served_name, self.adapter)
