"""What text a reply has, and where it ends."""

import pytest

from driftgate.lab import tiny
from driftgate.lab.text import ReplyText


def test_the_tiny_tokenizer_is_lossless():
    code_points = (*range(0x800), *range(0xE000, 0x110000, 997))
    text = "".join(map(chr, code_points)) + " the \U0001f98a 你好\r\n<|im_end|><|im_"
    tokenizer = tiny.load().tokenizer
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_text_lags_behind_a_stop_string_as_it_did_on_real_vllm():
    text, released = ReplyText([" France is"], keep_stop=False), []
    for piece in (b"The", b" capital", b" of", b" France", b" is"):
        stop = text.push(piece, may_stop=True)
        released.append(text.release(finished=stop is not None))
    assert released == ["", "Th", "e c", "apital ", "of"]


async def test_a_character_of_several_tokens_arrives_with_the_last_of_them(lab):
    # Large biases, and a penalty that uses each up, force these three bytes in this order.
    forced = {"logit_bias": dict(zip("你".encode(), (100, 80, 60), strict=True)), "repetition_penalty": 1000}
    _, *chunks = await lab.chat(stream=True, logprobs=True, max_tokens=3, **forced)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [choice["token_ids"] for choice in choices] == [[byte] for byte in "你".encode()]
    assert [choice["delta"]["content"] for choice in choices] == ["", "", "你"]
    assert [bytes(choice["logprobs"]["content"][0]["bytes"]) for choice in choices] == [
        b"",
        b"",
        "你".encode(),
    ]
    assert (await lab.chat(max_tokens=2, **forced))["choices"][0]["message"]["content"] == ""


async def test_a_stop_string_is_cut_from_the_text_but_its_tokens_stay(lab):
    free = await lab.tokens(ignore_eos=True)
    text = lab.tokenizer.decode(free[:6])
    stop = text[-9:-1]
    choice = (await lab.chat(stop=stop, logprobs=True))["choices"][0]
    assert choice["message"]["content"] == text[:-9]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)
    assert choice["token_ids"] == free[:6]
    assert len(choice["logprobs"]["content"]) == 6

    kept = await lab.chat(stop=[stop], include_stop_str_in_output=True)
    assert kept["choices"][0]["message"]["content"] == text[:-1]
    unmatched = await lab.chat(stop=[text + "\x00"], max_tokens=6)
    assert unmatched["choices"][0]["message"]["content"] == text


@pytest.mark.parametrize(
    ("fields", "words", "ends", "finish_reason"),
    [({}, 0, 1, "stop"), ({"min_tokens": 3}, 3, 1, "stop"), ({"ignore_eos": True}, 0, 5, "length")],
    ids=str,
)
async def test_the_end_token_is_counted_but_not_shown(lab, fields, words, ends, finish_reason):
    eos = lab.tokenizer.eos
    reply = await lab.chat(logit_bias={eos: 100}, max_tokens=5, **fields)
    choice = reply["choices"][0]
    assert choice["token_ids"][words:] == [eos] * ends
    assert choice["message"]["content"] == lab.tokenizer.decode(choice["token_ids"][:words])
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == (finish_reason, words + ends)


async def test_a_stop_token_is_named_as_the_stop_reason(lab):
    first = (await lab.tokens())[0]
    choice = (await lab.chat(stop_token_ids=[first]))["choices"][0]
    assert (choice["message"]["content"], choice["stop_reason"]) == ("", first)
