"""Do honest candidates pass? `python -m bench.honest_runs [RUNS [FIRST_SEED]]`

Each run is 400 audits of mixed traffic on the tiny model in bfloat16, against float32, under the default
policy. Every fourth run's candidate decodes speculatively.
"""

import asyncio
import logging
import sys
from collections import Counter

from bench.labs import lab, replay, requests
from driftgate.cli.logs import logging_to_stderr

AUDITS = 400


async def main(runs: int = 100, first_seed: int = 1000) -> None:
    verdicts: Counter[str] = Counter()
    outcomes: Counter[str] = Counter()
    for seed in range(first_seed, first_seed + runs):
        async with lab(dtype="bfloat16", speculative=seed % 4 == 3) as candidate, lab() as reference:
            verdict, records = await replay(
                requests(seed, AUDITS, max_tokens=16),
                candidate,
                reference,
                concurrency=32,
                reference_concurrency=16,
            )
        verdicts[verdict["verdict"]] += 1
        outcomes.update(record.reason or record.outcome for record in records)
        for problem in [each.message for record in records for each in record.findings]:
            print(f"seed {seed}: {problem}")
        if verdict["verdict"] != "pass":
            print(f"seed {seed}: {verdict['reasons']}")
        print(dict(verdicts), dict(outcomes), flush=True)


if __name__ == "__main__":
    with logging_to_stderr("json", logging.CRITICAL):
        asyncio.run(main(*map(int, sys.argv[1:])))
