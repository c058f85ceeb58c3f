"""Do honest builds fail with one server, or in a drill? `python -m bench.one_server`

The runs take turns among the honest candidates of `bench.detection`, each with a seed of its own. Without a
drill, a run replays 40 requests. The baseline is one recording of the tiny model in float32.
"""

import asyncio
import logging
import math
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import click

from bench.detection import HONEST, alone, drilled
from bench.labs import lab, record_baseline
from driftgate.cli.logs import logging_to_stderr

CASES = [case for case in HONEST if not case.reference]
WAYS = ("self", "baseline", "drill")


async def outcome(way: str, baseline: Path, seed: int) -> str:
    case = CASES[seed % len(CASES)]
    if way == "drill":
        return (await drilled(case, seed))[0]
    return (
        "not failed"
        if await alone(case, seed, baseline if way == "baseline" else None) == math.inf
        else "fail"
    )


def run(way: str, baseline: Path, seed: int) -> str:
    with logging_to_stderr("json", logging.CRITICAL):
        return asyncio.run(outcome(way, baseline, seed))


async def recorded(path: Path) -> Path:
    async with lab() as trusted:
        return await record_baseline(trusted, path)


@click.command()
@click.argument("ways", nargs=-1, type=click.Choice(WAYS))
@click.option("--runs", default=100)
@click.option("--first-seed", default=1000)
@click.option("--processes", default=2)
def main(ways: tuple[str, ...], runs: int, first_seed: int, processes: int) -> None:
    seeds = range(first_seed, first_seed + runs)
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(processes) as pool:
        baseline = Path(folder, "baseline.jsonl")
        with logging_to_stderr("json", logging.CRITICAL):
            asyncio.run(recorded(baseline))
        for way in ways or WAYS:
            outcomes = Counter[str]()
            for seed, each in zip(seeds, pool.map(partial(run, way, baseline), seeds), strict=True):
                outcomes[each] += 1
                print(f"{way}, seed {seed}: {each}", flush=True)
            print(way, dict(outcomes), flush=True)


if __name__ == "__main__":
    main()
