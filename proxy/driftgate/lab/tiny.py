"""A seeded two-layer model that writes word salad with the statistics of a real one.

The weights are random, except for channel 0 of the residual stream. Every embedding sets it and no
layer writes to it, so the head can use it to favour words over stray bytes.

The weights are float64, so the order of a sum does not show once its result is rounded to float32:
a token's logprobs do not depend on the batch, on the cache, or on whether it was scored or generated.
"""

import re
from collections.abc import Sequence
from functools import cache

import msgspec
import numpy as np

from driftgate.lab.checkpoint import ASSISTANT_HEADER, Checkpoint, Message, Shape, Tokenizer, Tools
from driftgate.lab.numerics import Array

SHAPE = Shape(layers=2, heads=4, kv_heads=2, head_size=16, context=4096, rope_base=1e5, norm_epsilon=1e-5)
WIDTH = SHAPE.heads * SHAPE.head_size
MLP_WIDTH = 128
SEED = 7

# Standard deviations for a unit input. They set how peaked the model is and how much noise hurts it.
QUERY_KEY_GAIN = 1.4
ATTENTION_GAIN = 1.3
MLP_GAIN = 1.0
HEAD_GAIN = 4.8

PRIOR_CHANNEL_VALUE = 2.0
EOS_PRIOR = 1.2
OUTLIER_SCALE = 5.0

SYSTEM_PROMPT = "You are a small model in a lab, and you answer every question with some words."
SPECIALS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
WORDS = """
    a about after again air all also an and animal answer any are around as ask at away back be because
    been before begin between big bird boat book both bread bring but by call came can capital change
    child city cold come could country day did do does dog door down each earth end even every eye far
    few find fire first fish food for found fox from garden give go good great green grow had hand has
    have he help her here high hill his home house how if in into is it just keep kind know lab land
    large last learn leave letter life light like line little live long look made make many may me model
    moon more most mountain move much must my name near need never new next night no not now number of
    old on once one only open or other our out over own paper part people place plant play point question
    quick rain read right river road run said same say sea see she ship should show side small so some
    song sound star start still stone story such sun take tell than that the their them then there these
    they thing think this three through time to together tree try turn two under up us use very walk want
    was water way we well were what when where which while who why will wind with words work world would
    write year you your
"""
FRAGMENTS = "system user assistant The You What How Why Tell Write ing ed er es ly th an in on re st ou ar"


def load() -> Checkpoint:
    return Checkpoint("tiny", SHAPE, _tokenizer(), _weights().__getitem__, tied_head=False)


@cache
def _tokenizer() -> Tokenizer:
    """Ids 0 to 255 are the bytes. Text is cut into the longest pieces, from left to right."""
    longer = [*SPECIALS, *FRAGMENTS.split(), *(f" {word}" for word in WORDS.split())]
    pieces = [bytes([byte]) for byte in range(256)] + [text.encode() for text in longer]
    ids = {piece: token for token, piece in enumerate(pieces)}
    longest_first = sorted(pieces[256:], key=len, reverse=True)
    pattern = re.compile(b"|".join([*map(re.escape, longest_first), b"."]), re.DOTALL)
    return Tokenizer(
        pieces=pieces,
        specials=frozenset(ids[text.encode()] for text in SPECIALS),
        eos=ids[b"<|im_end|>"],
        encode=lambda text: [ids[piece] for piece in pattern.findall(text.encode())],
        render=_render,
    )


def _render(messages: Sequence[Message], add_generation_prompt: bool, tools: Tools = ()) -> str:
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": SYSTEM_PROMPT}, *messages]
    texts = [turn["content"] + turn.get("calls", "") for turn in messages]
    if tools:
        listing = "".join(f"{msgspec.json.encode(tool).decode()}\n" for tool in tools)
        texts[0] += f"\nYou may call these:\n<tools>\n{listing}</tools>"
    turns = "".join(
        f"<|im_start|>{turn['role']}\n{text}<|im_end|>\n" for turn, text in zip(messages, texts, strict=True)
    )
    return turns + ASSISTANT_HEADER if add_generation_prompt else turns


def _prior(piece: bytes) -> float:
    """Roughly the nats added to a token's logit wherever it stands."""
    if piece in (b".", b","):
        return 2.0
    if piece == b"<|im_end|>":
        return EOS_PRIOR
    if piece.startswith(b" ") and len(piece) > 1:
        return 0.0
    if piece.isascii() and piece.decode().isprintable() and not piece.startswith(b"<|"):
        return -7.0
    return -22.0


@cache
def _weights() -> dict[str, Array]:
    random = np.random.RandomState(SEED)  # Unlike Generator's, its stream is frozen across numpy versions.
    pieces = _tokenizer().pieces

    def matrix(outputs: int, inputs: int, gain: float = 1.0) -> Array:
        return np.asarray(random.standard_normal((outputs, inputs)) * gain / inputs**0.5)

    def reader(outputs: int, gain: float = 1.0) -> Array:
        weight = matrix(outputs, WIDTH, gain)
        weight[:, 0] = 0
        return weight

    def writer(inputs: int, gain: float) -> Array:
        weight = matrix(WIDTH, inputs, gain)
        weight[0] = 0
        return weight

    def norm() -> Array:
        return random.uniform(0.9, 1.1, WIDTH)

    embedding = random.standard_normal((len(pieces), WIDTH))
    embedding[:, 0] = PRIOR_CHANNEL_VALUE
    head = reader(len(pieces))
    head *= HEAD_GAIN / np.linalg.norm(head, axis=1, keepdims=True)
    head[:, 0] = [_prior(piece) for piece in pieces]
    weights = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": norm()}
    kv_width = SHAPE.kv_heads * SHAPE.head_size
    for index in range(SHAPE.layers):
        layer = {
            "input_layernorm": norm(),
            "self_attn.q_proj": reader(WIDTH, QUERY_KEY_GAIN),
            "self_attn.k_proj": reader(kv_width, QUERY_KEY_GAIN),
            "self_attn.v_proj": reader(kv_width),
            "self_attn.o_proj": writer(WIDTH, ATTENTION_GAIN),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": reader(MLP_WIDTH),
            "mlp.up_proj": reader(MLP_WIDTH),
            "mlp.down_proj": writer(MLP_WIDTH, MLP_GAIN),
        }
        _add_outliers(layer)
        weights |= {f"model.layers.{index}.{name}": weight for name, weight in layer.items()}
    return {f"{name}.weight": weight for name, weight in weights.items()}


def _add_outliers(layer: dict[str, Array]) -> None:
    """Scale a few channels up in one weight and down in its neighbour.

    The model's output is unchanged, and so is its floating-point noise. But an outlier widens the range
    of its quantisation group, and so coarsens the steps. That is why quantisation hurts a trained model.
    """
    outliers = slice(5, None, SHAPE.head_size)
    for norm, readers in (
        ("input_layernorm", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
        ("post_attention_layernorm", ("mlp.gate_proj", "mlp.up_proj")),
    ):
        layer[norm][outliers] /= OUTLIER_SCALE
        for name in readers:
            layer[name][:, outliers] *= OUTLIER_SCALE
    layer["self_attn.v_proj"][outliers] *= OUTLIER_SCALE
    layer["self_attn.o_proj"][:, outliers] /= OUTLIER_SCALE
