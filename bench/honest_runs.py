"""Do honest candidates pass, and how soon? `python -m bench.honest_runs [--from-text]`

Each run is a live proxy with the default policy, on the tiny model in bfloat16 against float32, until its
verdict is decided. Every fourth run's candidate decodes speculatively. The traffic is mixed, on all four
APIs. 3% of the requests are bad ones, and 3% of the clients hang up. Nine requests in ten are sampled, which
leaves enough for the controls.

With `--from-text`, all traffic is Messages and Responses at the default temperature, audited from its text.
A pass then takes about 1,100 requests, so `--requests` can end each run sooner.
"""

import asyncio
import logging
import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import click

from bench.labs import Body, lab, requests
from driftgate.cli.logs import logging_to_stderr
from driftgate.offline import commands
from driftgate.serve.processes import serving
from driftgate.settings import ServeSettings
from tests.doubles import vllm_apis

MAX_REQUESTS = 3000
CLIENTS = 16
BAD_SHARE = HANG_UP_SHARE = 0.03
BAD = [{"max_tokens": 10**6}, {"model": "nonesuch"}, {"temperature": -1}, {"messages": []}]


class Request(NamedTuple):
    path: str
    body: Body
    hangs_up: bool = False


class Result(NamedTuple):
    seed: int
    verdict: str
    sampled: int
    """Requests that had been sampled when the verdict came, whether or not their audits had ended."""
    outcomes: Counter[str]
    problems: list[str]


def traffic(seed: int) -> Iterator[Request]:
    rng = random.Random(seed)
    for body in requests(seed, MAX_REQUESTS, max_tokens=16):
        draw, text = rng.random(), body["messages"][0]["content"]
        common = {"model": "lab", "stream": body["stream"], "temperature": rng.choice([0, 0.8])}
        if draw < BAD_SHARE:
            yield Request("/v1/chat/completions", body | rng.choice(BAD))
        elif draw < BAD_SHARE + HANG_UP_SHARE:
            yield Request(
                "/v1/chat/completions", body | {"max_tokens": 400, "min_tokens": 400}, hangs_up=True
            )
        elif draw < 0.14:
            yield Request("/v1/completions", common | {"prompt": text, "max_tokens": 16})
        elif draw < 0.22:
            yield Request("/v1/responses", common | {"input": text, "max_output_tokens": 16})
        elif draw < 0.26:
            yield Request("/v1/messages", common | {"messages": body["messages"], "max_tokens": 16})
        else:
            yield Request("/v1/chat/completions", body)


def text_traffic(seed: int) -> Iterator[Request]:
    for at, body in enumerate(requests(seed, MAX_REQUESTS, {"default": 1})):
        common = {"model": "lab", "stream": body["stream"]}
        if at % 2:
            yield Request("/v1/messages", common | {"messages": body["messages"], "max_tokens": 24})
        else:
            yield Request("/v1/responses", common | {"input": body["messages"], "max_output_tokens": 24})


async def send(client: aiohttp.ClientSession, url: str, request: Request) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(0.5 if request.hangs_up and not request.body["stream"] else None):
            async with client.post(url + request.path, json=request.body) as reply:
                if not request.hangs_up:
                    await reply.read()
                    return
                for _ in range(12):
                    await reply.content.readline()
                reply.close()


async def run(seed: int, ledger: str, from_text: bool, most: int) -> Result:
    async with AsyncExitStack() as stack:
        candidate, reference = [
            await stack.enter_async_context(
                vllm_apis.serving(await stack.enter_async_context(lab(**options)))
            )
            for options in ({"dtype": "bfloat16", "speculative": seed % 4 == 3}, {})
        ]
        where = {"listen": "127.0.0.1:0", "admin": "127.0.0.1:0", "ledger": ledger, "preflight": "off"}
        pace = {"sample_rate": 0.9, "reference_concurrency": CLIENTS, "reference_tokens_per_second": 1e9}
        pace |= {"evidence": "text", "sample_rate": 1} if from_text else {}
        service = await stack.enter_async_context(
            serving(ServeSettings(candidate=candidate, reference=reference, **where, **pace))
        )
        client = await stack.enter_async_context(aiohttp.ClientSession())
        auditor, waiting, decided = (
            service.auditor,
            islice((text_traffic if from_text else traffic)(seed), most),
            [],
        )
        await auditor.identified.wait()

        async def one_client() -> None:
            while not decided and (request := next(waiting, None)):
                await send(client, service.url, request)
                while len(auditor.recorder.run.open_audits) > 2 * CLIENTS:  # the labs share one core
                    await asyncio.sleep(0.01)
                if (stated := auditor.verdict())["verdict"] != "undecided":
                    ended = sum(stated["audits"].values()) - sum(stated["controls"].values())
                    decided.append((stated, ended + len(auditor.recorder.run.open_audits)))

        await asyncio.gather(*(one_client() for _ in range(CLIENTS)))
        await auditor.finish(60)
        stated, sampled = decided[0] if decided else (auditor.verdict(), most)
    records = list(commands.stored_records(ledger, stated["run"]["id"]))
    outcomes = Counter(
        f"{'control ' * ('control' in each.traits.drawn)}{each.reason or each.outcome}" for each in records
    )
    problems = [each.message for record in records for each in record.findings]
    problems += [each["message"] for each in stated["reasons"] if stated["verdict"] == "fail"]
    return Result(seed, stated["verdict"], sampled, outcomes, problems)


def run_alone(seed: int, from_text: bool, most: int) -> Result:
    with tempfile.TemporaryDirectory() as folder, logging_to_stderr("json", logging.CRITICAL):
        return asyncio.run(run(seed, str(Path(folder, "ledger.db")), from_text, most))


@click.command()
@click.option("--runs", default=100)
@click.option("--first-seed", default=1000)
@click.option("--processes", default=2)
@click.option("--from-text", is_flag=True)
@click.option("--requests", "most", default=MAX_REQUESTS)
def main(runs: int, first_seed: int, processes: int, from_text: bool, most: int) -> None:
    results = []
    with ProcessPoolExecutor(processes) as pool:
        for result in pool.map(
            partial(run_alone, from_text=from_text, most=most), range(first_seed, first_seed + runs)
        ):
            results.append(result)
            print(
                f"seed {result.seed}: {result.verdict} after {result.sampled}", *result.problems, flush=True
            )
    counts = [each.sampled for each in results]
    print(dict(Counter(each.verdict for each in results)))
    print(f"sampled requests to a verdict: a median of {median(counts)}, and at most {max(counts)}")
    print(dict(sum((each.outcomes for each in results), Counter()).most_common()))


if __name__ == "__main__":
    main()
