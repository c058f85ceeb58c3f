"""The forward pass against a plain one, and the tiny model's likeness to a trained one."""

import numpy as np
import pytest

from driftgate.lab import Faults, tiny
from driftgate.lab.llama import Llama
from driftgate.lab.numerics import log_softmax, project, quantise, to_bfloat16
from driftgate.lab.runner import Runner
from driftgate.lab.sampling import Sampling
from driftgate.lab.sequence import Job, Sequence

CHECKPOINT = tiny.load()


def plain_logprobs(tokens):
    """Llama as on paper: float64, no cache, one head at a time, RoPE by complex multiplication."""
    shape, count = CHECKPOINT.shape, len(tokens)
    half = shape.head_size // 2
    turn = np.exp(1j * np.outer(range(count), shape.rope_base ** (-np.arange(half) / half)))

    def weight(name):
        return CHECKPOINT.tensor(f"{name}.weight")

    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + shape.norm_epsilon) * weight(name)

    def rotate(x):
        return (x[:, :half] + 1j * x[:, half:]) * turn

    x = weight("model.embed_tokens")[tokens]
    for layer in (f"model.layers.{index}" for index in range(shape.layers)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            (h @ weight(f"{layer}.self_attn.{part}_proj").T).reshape(count, -1, 2 * half) for part in "qkv"
        )
        heads = []
        for head in range(shape.heads):
            shared = head * shape.kv_heads // shape.heads
            scores = (rotate(q[:, head]) @ rotate(k[:, shared]).conj().T).real / np.sqrt(2 * half)
            attention = np.tril(np.exp(scores))
            heads.append(attention / attention.sum(axis=1, keepdims=True) @ v[:, shared])
        x = x + np.hstack(heads) @ weight(f"{layer}.self_attn.o_proj").T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ weight(f"{layer}.mlp.{part}_proj").T for part in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(f"{layer}.mlp.down_proj").T
    odds = np.exp(norm(x, "model.norm") @ weight("lm_head").T)
    return np.log(odds / odds.sum(axis=1, keepdims=True))


def reply_logprobs(replies, dtype="float32", **faults):
    model = Llama(CHECKPOINT, dtype, Faults(**faults))
    states = model.forward([(reply.tokens[:-1], model.new_cache()) for reply in replies])
    rows = np.concatenate([new[-reply.generated :] for new, reply in zip(states, replies, strict=True)])
    return log_softmax(model.logits(rows).astype(float))


@pytest.fixture(scope="module")
def replies():
    """Sixteen replies; the even ones are greedy."""
    tokenizer, runner = CHECKPOINT.tokenizer, Runner(Llama(CHECKPOINT, "float32", Faults()))
    sequences = []
    for index, word in enumerate(tiny.WORDS.split()[:16]):
        prompt = tokenizer.encode(tokenizer.render([{"role": "user", "content": f"Write {word}."}], True))
        job = Job(prompt, Sampling(temperature=index % 2, seed=index), max_tokens=48)
        sequences.append(Sequence(index, job, tokenizer, runner.model.new_cache(), Faults(), 0))
    running = list(sequences)
    while running:
        for sequence, output in runner.step(running):
            if output.finish_reason:
                running.remove(sequence)
    return sequences


async def test_generation_and_chunked_scoring_match_a_plain_forward_pass(lab):
    await lab.chat("the old road " * 100, max_tokens=1)
    reply = await lab.chat("the old road " * 100, logprobs=True, temperature=1, seed=1, ignore_eos=True)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 256
    tokens = reply["prompt_token_ids"] + reply["choices"][0]["token_ids"]
    expected = plain_logprobs(tokens)
    actual = expected[range(len(tokens) - 1), tokens[1:]]

    generated = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    assert generated == pytest.approx(actual[-24:], abs=1e-4)

    first, *rows = await lab.score(tokens, top=3)
    assert first is None
    for row, token, plain in zip(rows, tokens[1:], expected[:-1], strict=True):
        order = np.argsort(-plain).tolist()
        assert list(map(int, row)) == list(dict.fromkeys([token, *order[:3]]))
        for other, entry in row.items():
            assert abs(entry["logprob"] - plain[int(other)]) < 1e-4
            assert entry["rank"] == order.index(int(other)) + 1


def test_the_tiny_model_is_peaked_varied_and_readable(replies):
    ranked = np.sort(reply_logprobs(replies), axis=1)
    assert 0.3 < np.median(np.exp(ranked[:, -1])) < 0.9
    assert 0.005 < np.mean(ranked[:, -1] - ranked[:, -2] < 0.05) < 0.1
    assert np.mean([reply.generated >= 32 for reply in replies]) > 0.7
    for reply in replies:
        generated = reply.tokens[-reply.generated :]
        assert len(set(generated)) > len(generated) / 4
        assert CHECKPOINT.tokenizer.decode(generated).isascii()


def test_noise_grows_from_bfloat16_to_8_bits_to_the_gross_faults(replies):
    honest = reply_logprobs(replies)

    def kl(**setting):
        return np.mean(np.sum(np.exp(honest) * (honest - reply_logprobs(replies, **setting)), axis=1))

    assert 1e-4 < kl(dtype="bfloat16") < 1e-3
    assert 1.5e-3 < kl(weight_bits=8) < 5e-3
    assert min(kl(weight_bits=4), kl(kv_bits=4), kl(rope_base=1e4)) > 2e-2
    served = range(len(honest)), np.concatenate([reply.tokens[-reply.generated :] for reply in replies])
    assert np.abs(honest - reply_logprobs(replies, "bfloat16"))[served].max() < 0.3


def test_bfloat16_keeps_eight_significant_bits_and_rounds_ties_to_even():
    edges = [0, 1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 2 - 2**-9, np.inf, -np.inf]
    values = np.append(np.random.default_rng(0).standard_cauchy(5000), edges).astype(np.float32)
    fraction, exponent = np.frexp(values)
    assert np.array_equal(to_bfloat16(values), np.ldexp(np.rint(fraction * 256), exponent - 8))


def test_each_quantised_group_has_its_own_levels():
    values = np.concatenate([np.linspace(0, 1, 32), np.linspace(-900, 900, 32), np.full(32, 0.7)])
    small, large, flat = quantise(values[None], bits=2).reshape(3, 32)
    assert np.unique(small) == pytest.approx([0, 1 / 3, 2 / 3, 1])
    assert np.unique(large) == pytest.approx([-900, -300, 300, 900])
    assert np.unique(flat) == [0.7]


@pytest.mark.parametrize("count", [1, 5, 40])
def test_a_tiled_product_equals_a_plain_one(count):
    random = np.random.default_rng(0)
    rows, weight = random.random((count, 96)), random.random((192, 96))
    assert np.allclose(project(rows, weight), np.einsum("ri,oi->ro", rows, weight))
