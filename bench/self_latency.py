"""What does `--reference self` cost the clients of real vLLM? `python -m bench.self_latency [URL]`

Eight clients each send one request after another, for 32 tokens. Rounds go to the server directly and through
a proxy with the default settings, in turns. With no URL, it starts the test model in bfloat16.
"""

import json
import random
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean, median, quantiles

from driftgate.offline.drill import words
from tests.real.process import SERVED_NAME
from tests.real.vllm_server import vllm
from tests.support.process import eventually, serve

CLIENTS, ROUNDS, REQUESTS_PER_ROUND = 8, 10, 24


def seconds(url: str, question: str) -> float:
    body = {"model": SERVED_NAME, "messages": [{"role": "user", "content": question}], "max_tokens": 32}
    sent = json.dumps(body | {"ignore_eos": True}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", sent, {"Content-Type": "application/json"})
    start = time.monotonic()
    with urllib.request.urlopen(request) as reply:
        reply.read()
    return time.monotonic() - start


def main(running: str | None = None) -> None:
    rng, taken = random.Random(0), {"direct": list[float](), "audited": list[float]()}
    with (
        nullcontext(running) if running else vllm("bfloat16") as server,
        tempfile.TemporaryDirectory() as folder,
        serve(Path(folder), server, "self", "--sample-rate", "0.05") as proxy,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        for number in range(ROUNDS):
            for way, url in [("direct", server), ("audited", proxy.url)][:: (-1) ** number]:
                questions = [words.question(rng) for _ in range(REQUESTS_PER_ROUND)]
                taken[way] += clients.map(seconds, [url] * len(questions), questions)
                eventually(lambda: not proxy.verdict()["queue"]["bytes"], 600)
        stated = proxy.verdict()
    print("Audits:", stated["audits"], stated["unaudited"])
    for name, measure in (
        ("Median", median),
        ("Mean", fmean),
        ("95%", lambda each: quantiles(each, n=20)[-1]),
    ):
        direct, audited = measure(taken["direct"]), measure(taken["audited"])
        print(f"{name}: {direct:.2f} s direct, {audited:.2f} s audited, a ratio of {audited / direct:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
