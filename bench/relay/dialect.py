"""The model's answers in vLLM's shapes and sizes, joined from pieces that are each built once."""

import itertools
import random
from collections.abc import Iterator
from functools import cache
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from bench.relay import model
from bench.relay.model import LOGPROBS, RANKS, WORDS, successor

Json = dict[str, Any]

STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n"
)
MODELS = {
    "object": "list",
    "data": [{"id": model.NAME, "object": "model", "owned_by": "vllm", "max_model_len": 1 << 20}],
}
_ENVELOPE = {"id": "chatcmpl-b2a8accf7990559d", "created": 1_700_000_000, "model": model.NAME}
_RNG = random.Random(0)


def whole(answer: Json, status: bytes = b"200 OK") -> bytes:
    body = encode(answer)
    head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def closing(start: bytes) -> bytes:
    """The start of a reply, changed to say that the connection ends with it."""
    return start.replace(b"\r\n", b"\r\nconnection: close\r\n", 1)


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def prompt_ids(body: Json) -> list[int]:
    prompt = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
    return model.tokenize(prompt) if isinstance(prompt, str) else prompt


def chat(body: Json) -> Json:
    steps = list(_steps(body))
    tokens = [successor(*step) for step in steps]
    with_ids = bool(body.get("return_token_ids"))
    prompt = prompt_ids(body) if with_ids else None
    prompt_tokens = len(prompt) if prompt else body["messages"][-1]["content"].count(" ")
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": model.detokenize(tokens)},
        "logprobs": {"content": [_entry(*step) for step in steps]} if body.get("logprobs") else None,
        "finish_reason": "length",
        "stop_reason": None,
        "token_ids": tokens if with_ids else None,
    }
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": len(tokens),
        "total_tokens": prompt_tokens + len(tokens),
    }
    return _ENVELOPE | {
        "object": "chat.completion",
        "choices": [choice],
        "usage": usage,
        "prompt_token_ids": prompt,
    }


def stream(body: Json) -> Iterator[bytes]:
    """One write for each token. The head and the role go with the first, and `[DONE]` with the last."""
    with_ids, logprobs = bool(body.get("return_token_ids")), bool(body.get("logprobs"))
    role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
    before = STREAM_HEAD + _event(role, prompt_token_ids=prompt_ids(body) if with_ids else None)
    for count, (token, rank) in enumerate(_steps(body), 1):
        last = count == body["max_tokens"]
        event = before + _token_event(token, rank, with_ids, logprobs, last)
        yield event + chunk(b"data: [DONE]\n\n") + chunk(b"") if last else event
        before = b""


def completion(body: Json) -> Json:
    """Scoring, a probe, or one of the samples that show a server's defaults."""
    prompt = prompt_ids(body)
    steps = itertools.islice(model.walk(prompt[-1], True, _RNG), body["max_tokens"])
    tokens = [successor(*step) for step in steps]
    choice: Json = {"index": 0, "text": model.detokenize(tokens), "finish_reason": "length"}
    if body.get("prompt_logprobs") is not None:
        choice["prompt_logprobs"] = [None, *itertools.starmap(_scores, itertools.pairwise(prompt))]
    if body.get("logprobs"):
        row = {f"token_id:{successor(prompt[-1], rank)}": LOGPROBS[rank] for rank in range(RANKS)}
        choice["logprobs"] = {
            "tokens": [f"token_id:{tokens[0]}"],
            "token_logprobs": LOGPROBS[:1],
            "top_logprobs": [row],
        }
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
    return _ENVELOPE | {"object": "text_completion", "choices": [choice], "usage": usage}


def _steps(body: Json) -> Iterator[model.Step]:
    (last,) = model.tokenize(body["messages"][-1]["content"].rpartition(" ")[2])
    return itertools.islice(model.walk(last, body.get("temperature") == 0, _RNG), body["max_tokens"])


def _event(choice: Json, **fields: object) -> bytes:
    event = _ENVELOPE | {"object": "chat.completion.chunk", "choices": [choice]} | fields
    return chunk(b"data: %b\n\n" % encode(event))


@cache
def _token_event(token: int, rank: int, with_ids: bool, logprobs: bool, last: bool) -> bytes:
    following = successor(token, rank)
    return _event(
        {
            "index": 0,
            "delta": {"content": WORDS[following]},
            "logprobs": {"content": [_entry(token, rank)]} if logprobs else None,
            "finish_reason": "length" if last else None,
            "token_ids": [following] if with_ids else None,
        }
    )


@cache
def _entry(token: int, rank: int) -> Raw:
    """The top 5 lead with the token that was drawn."""

    def named(rank: int) -> Json:
        name = f"token_id:{successor(token, rank)}"
        return {"token": name, "logprob": LOGPROBS[rank], "bytes": list(name.encode())}

    listed = list(dict.fromkeys([rank, *range(5)]))[:5]
    spelling = list(WORDS[successor(token, rank)].encode())
    return Raw(encode(named(rank) | {"bytes": spelling, "top_logprobs": list(map(named, listed))}))


@cache
def _scores(token: int, following: int) -> Raw:
    """The top 20 after `token`, and the token that follows it."""
    ranks = dict.fromkeys([model.rank_of(token, following), *range(RANKS)])
    row = {
        str(successor(token, rank)): {
            "logprob": LOGPROBS[rank] if rank < RANKS else LOGPROBS[-1] - 10,
            "rank": rank + 1,
            "decoded_token": WORDS[successor(token, rank)],
        }
        for rank in ranks
    }
    return Raw(encode(row))
