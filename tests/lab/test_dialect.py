"""The lab against captures of a real vLLM 0.32.0, and against the OpenAI SDK."""

import json
from pathlib import Path

import openai
import pytest

SMOLLM2_VOCABULARY = 49152
CAPTURES = [
    json.loads(line) for line in (Path(__file__).parent / "data/vllm-0.32.0.jsonl").read_text().splitlines()
]


def outline(value, path=""):
    """Every path in a JSON value, with its type. Keys that are tokens count as one key."""
    found = {(path, type(value).__name__)}
    if isinstance(value, list):
        for item in value:
            found |= outline(item, f"{path}[]")
    elif isinstance(value, dict):
        keyed_by_token = path.endswith(("prompt_logprobs[]", "logprobs.top_logprobs[]"))
        for key, item in value.items():
            found |= outline(item, f"{path}.{'*' if keyed_by_token else key}")
    return found


@pytest.mark.parametrize("capture", CAPTURES, ids=lambda capture: capture["name"])
async def test_reply_has_the_status_keys_and_types_of_real_vllm(start, capture):
    lab = await start(served_name="smol")
    body, real = capture["request"], capture["reply"]
    for name in {"prompt", "tokens", "logprob_token_ids"} & set(body or ()):
        # Ids that SmolLM2 knows become ids that the tiny model knows.
        body = body | {name: [token % 256 if token < SMOLLM2_VOCABULARY else token for token in body[name]]}

    if isinstance(real, list):
        reply = await lab.post(capture["path"], **body)
        for position in (0, 1, -1):
            assert outline(reply[position]) == outline(real[position])
    else:
        response = await lab.client.request(capture["method"], capture["path"], json=body)
        assert response.status == capture["status"]
        reply = await response.json()
    assert outline(reply) == outline(real)
    if "error" in real:
        assert reply["error"] | {"message": ""} == real["error"] | {"message": ""}


async def test_the_openai_sdk_reads_whole_and_streamed_replies_alike(start):
    lab = await start(api_key="secret")
    request = {
        "model": "lab",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
        "max_completion_tokens": 12,
        "seed": 3,
        "logprobs": True,
        "top_logprobs": 4,
    }
    async with openai.AsyncOpenAI(base_url=str(lab.client.make_url("/v1")), api_key="secret") as sdk:
        whole = await sdk.chat.completions.create(**request)
        stream = await sdk.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        )
        _, *chunks, last = [chunk async for chunk in stream]
        with pytest.raises(openai.NotFoundError):
            await sdk.chat.completions.create(**request | {"model": "other"})
        with pytest.raises(openai.AuthenticationError):
            await sdk.with_options(api_key="wrong").models.list()

    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].logprobs.content[0] for chunk in chunks] == whole.choices[0].logprobs.content
    assert last.usage.completion_tokens == whole.usage.completion_tokens == len(chunks)


async def test_the_key_guards_only_v1_routes(start):
    lab = await start(api_key="secret", version="1.2.3")
    assert (await lab.client.get("/v1/models")).status == 401
    assert (await lab.client.get("/health")).status == 200
    assert await (await lab.client.get("/version")).json() == {"version": "1.2.3"}


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ""},
        {"prompt": []},
        {"prompt": [[1], []]},
        {"prompt": [-1]},
        {"prompt": [1, "a"]},
        {"prompt": [1] * 4096},
        {"prompt": [1] * 4090, "max_tokens": 7, "stream": True},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"temperature": -1},
        {"temperature": "nan"},
        {"top_p": 0},
        {"n": 10**9},
        {"stop": [""]},
        {"logit_bias": {"99999": 1}},
        {"logit_bias": {"x": 1}},
        {"cache_salt": "a/b"},
        {"cache_salt": "a" * 129},
        {"stream_options": {"include_usage": True}},
    ],
    ids=lambda fields: str(fields)[:40],
)
async def test_a_bad_request_gets_400_and_is_not_counted(lab, fields):
    response = await lab.client.post("/v1/completions", json={"prompt": "Hello"} | fields)
    assert response.status == (await response.json())["error"]["code"] == 400
    assert lab.engine.requests == 0


@pytest.mark.parametrize("body", [b"", b"[]", b"{}", b'{"messages": "hi"}', b'{"messages": ["\xff"]}'])
async def test_a_malformed_body_gets_400(lab, body):
    assert (await lab.client.post("/v1/chat/completions", data=body)).status == 400


async def test_unknown_and_null_fields_are_ignored(lab):
    assert await lab.tokens(cache_prompt=False, priority=10, top_p=None, stop=None) == await lab.tokens()


async def test_a_draw_outside_the_top_k_displaces_rank_k_in_chat_only(lab):
    free = await lab.chat(max_tokens=1, logprobs=True, top_logprobs=3)
    top = [entry["token"] for entry in free["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
    forced = {"max_tokens": 1, "logit_bias": {ord("~"): 100}}

    chat = await lab.chat(logprobs=True, top_logprobs=3, **forced)
    completion = await lab.complete(free["prompt_token_ids"], logprobs=3, **forced)

    entry = chat["choices"][0]["logprobs"]["content"][0]
    assert [other["token"] for other in entry["top_logprobs"]] == ["~", *top[:2]]
    assert list(completion["choices"][0]["logprobs"]["top_logprobs"][0]) == ["~", *top]


async def test_logprob_token_ids_replace_the_top_list(lab):
    reply = await lab.complete(
        "Hello",
        max_tokens=1,
        logprobs=5,
        logprob_token_ids=[200, 7, 200],
        return_token_ids=True,
        return_tokens_as_token_ids=True,
    )
    choice = reply["choices"][0]
    top = choice["logprobs"]["top_logprobs"][0]
    assert list(top) == [f"token_id:{token}" for token in (*choice["token_ids"], 200, 7)]
    scored = await lab.score([*choice["prompt_token_ids"], 200])
    assert top["token_id:200"] == pytest.approx(scored[-1]["200"]["logprob"], abs=1e-5)


@pytest.mark.parametrize("max_tokens", [0, 3])
async def test_echo_puts_the_prompt_first(lab, max_tokens):
    fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    choice = (await lab.complete("The old road", **fields))["choices"][0]
    logprobs = choice["logprobs"]
    assert logprobs["tokens"][:3] == ["The", " old", " road"]
    assert [value is None for value in logprobs["token_logprobs"]] == [True] + [False] * (2 + max_tokens)
    for offset, token in zip(logprobs["text_offset"], logprobs["tokens"], strict=True):
        assert choice["text"].startswith(token, offset)
    chunks = await lab.complete("The old road", stream=True, **fields)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]


async def test_batched_prompts_give_n_choices_each_in_order(lab):
    prompts, fields = ["The sea", "The old road"], {"n": 2, "seed": 5, "temperature": 1, "ignore_eos": True}
    together = await lab.complete(prompts, **fields)
    apart = [
        choice["text"] for prompt in prompts for choice in (await lab.complete(prompt, **fields))["choices"]
    ]
    assert [(choice["index"], choice["text"]) for choice in together["choices"]] == list(enumerate(apart))
    assert len(set(apart)) == 4
    assert (together["usage"]["prompt_tokens"], together["usage"]["completion_tokens"]) == (5, 64)


async def test_tokenize_renders_messages_as_chat_does(lab):
    rendered = await lab.post("/tokenize", messages=[{"role": "user", "content": "Hello"}])
    assert rendered["tokens"] == (await lab.chat("Hello", max_tokens=1))["prompt_token_ids"]
    text = (await lab.post("/detokenize", tokens=rendered["tokens"]))["prompt"]
    assert text.endswith("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
