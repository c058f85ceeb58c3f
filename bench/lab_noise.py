"""Print the figures in docs/reference/lab.md: `python bench/lab_noise.py tiny|smollm2`.

data/smollm2-on-vllm.jsonl holds 16 model-written prompts, SmolLM2's replies to them, and the logprobs
that vLLM 0.32.0 gave those replies in float32.
"""

import asyncio
import json
import math
import sys
import time
from pathlib import Path
from statistics import fmean

from aiohttp.test_utils import TestClient, TestServer

from driftgate.lab import LabConfig, create_app
from driftgate.lab.config import parse_faults

SAMPLES = [
    json.loads(line)
    for line in (Path(__file__).parent / "data/smollm2-on-vllm.jsonl").read_text().splitlines()
]
FAULTS = ("weight-bits=8", "kv-bits=4", "weight-bits=4", "rope-base=10000")


def serve(model, dtype="float32", faults=()):
    return TestClient(TestServer(create_app(LabConfig(model, dtype, faults=parse_faults(faults)))))


async def generate(client, index):
    body = {
        "messages": [{"role": "user", "content": SAMPLES[index]["prompt"]}],
        "max_tokens": 48,
        "temperature": 0.8 * (index % 2),
        "seed": index,
        "logprobs": True,
        "top_logprobs": 5,
        "return_token_ids": True,
    }
    reply = await (await client.post("/v1/chat/completions", json=body)).json()
    return {"prompt_ids": reply["prompt_token_ids"], "ids": reply["choices"][0]["token_ids"]}


async def score(client, replies):
    """One row per reply token: its own logprob first, then those of the top 20."""
    rows = []
    for reply in replies:
        body = {"prompt": reply["prompt_ids"] + reply["ids"], "max_tokens": 1, "prompt_logprobs": 20}
        choice = (await (await client.post("/v1/completions", json=body)).json())["choices"][0]
        rows += choice["prompt_logprobs"][len(reply["prompt_ids"]) :]
    return [{token: entry["logprob"] for token, entry in row.items()} for row in rows]


def served(row):
    return next(iter(row.values()))


def kl(honest, other):
    """Over the tokens in both rows, and one bucket for the rest."""
    p, q = ([math.exp(row[token]) for token in honest if token in other] for row in (honest, other))
    p, q = ([*shares, max(1e-7, 1 - sum(shares))] for shares in (p, q))
    return sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))


def report(name, honest, other):
    pairs = list(zip(honest, other, strict=True))
    gaps = [abs(served(a) - served(b)) for a, b in pairs]
    same = fmean(max(a, key=a.get) == max(b, key=b.get) for a, b in pairs)
    print(
        f"| {name} | {same:.1%} | {fmean(gaps):.3f} | {max(gaps):.2f} | {fmean(kl(*p) for p in pairs):.1e} |"
    )


async def main(model):
    async with serve(model) as client:
        await generate(client, -1)  # The first request pays for lazy imports.
        for count in (1, 8, 16):
            began = time.perf_counter()
            replies = await asyncio.gather(*(generate(client, index) for index in range(count)))
            rate = sum(len(reply["ids"]) for reply in replies) / (time.perf_counter() - began)
            print(f"{count} at once: {rate:.0f} tokens/s")
        began = time.perf_counter()
        honest = await score(client, replies)
        print(f"scoring: {(time.perf_counter() - began) / len(replies):.3f} s a reply")
        if model == "smollm2":
            real = [logprob for sample in SAMPLES for logprob in sample["logprobs"]]
            gaps = [
                abs(served(row) - value)
                for row, value in zip(await score(client, SAMPLES), real, strict=True)
            ]
            print(f"against vLLM, over {len(gaps)} tokens: mean {fmean(gaps):.1e}, largest {max(gaps):.1e}")

    print("| Setting | Same top-1 | Mean abs Δ | Largest abs Δ | Mean KL |")
    async with serve(model, "bfloat16") as client:
        report("bfloat16", honest, await score(client, replies))
    for fault in FAULTS:
        async with serve(model, faults=[fault]) as client:
            report(fault, honest, await score(client, replies))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
