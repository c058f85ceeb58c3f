"""The `surprise` test's error rates and power, on real logprobs. `python -m bench.surprise_rates`

The rows are those of SmolLM2-135M-Instruct in tests/data: each real build's, and the reference's at the same
positions. Tokens are drawn from the build's rows, as replies of 100 random positions, and then judged.
"""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import numpy as np

from bench.relay.tables import cell, show
from driftgate.core.checks import surprise
from driftgate.core.checks.draws import possible_draws
from driftgate.core.evidence import Decoding, Evidence, Sampler, Served
from driftgate.core.policy import load_policy
from driftgate.core.verdict import Tally
from tests.support.evidence import measured

POLICY = load_policy("default")
REPLY_TOKENS = 100
SAMPLERS = {
    "Temperature 1": Sampler(1),
    "llama.cpp's defaults": Sampler(0.8, 40, 0.95, 0.05, temperature_last=True),
}
HONEST, BROKEN = ("vllm-bf16", "llamacpp-q8_0"), ("llamacpp-kv-q4_0", "llamacpp-q4_k_m")
NAMES = (
    *(prefix + name for prefix in ("", "certain_") for name in ("positions", "excess", "squares")),
    "unlisted",
    "unlisted_at_most",
)


def draws(build: str, sampler: Sampler) -> tuple[np.ndarray, np.ndarray]:
    """For every token that the build may draw at any position: its chance, and the check's measures."""
    chances, measures = [], []
    for own, trusted in rows_of(build):
        ids, logprobs = zip(*sorted(own.items(), key=lambda entry: -entry[1])[:20], strict=True)
        allowed, left_open, _ = possible_draws(np.array(logprobs), sampler)
        weights = np.exp(np.array(logprobs) / sampler.temperature) * (allowed | left_open)
        for token, chance in zip(ids, weights / weights.sum(), strict=True):
            if chance > 1e-4:
                served = Served(0, [], [token], [{}], sampler=replace(sampler, listed=20))
                evidence = Evidence.of(served, {0: trusted}, Decoding())
                found = surprise.check(evidence, POLICY.limits(surprise.CHECK)).measures
                chances.append(chance)
                measures.append([found.get(name, 0) for name in NAMES])
    return np.array(chances) / sum(chances), np.array(measures)


def rows_of(build: str) -> Iterator[tuple[dict[int, float], dict[int, float]]]:
    for reply in measured(build):
        yield from ((reply.candidate.row(at), reply.reference.row(at)) for at in range(len(reply.positions)))


def run(table: tuple[np.ndarray, np.ndarray], seed: int, replies: int) -> tuple[int | None, int | None]:
    """After how many tokens the excess was first shown to be within bounds, and the run failed."""
    test, within = Tally(POLICY).surprise["messages"], None
    picks = np.random.default_rng(seed).choice(len(table[0]), (replies, REPLY_TOKENS), p=table[0])
    for done, reply in enumerate(picks, 1):
        test.add(dict(zip(NAMES, table[1][reply].sum(axis=0).tolist(), strict=True)))
        within = within or (done * REPLY_TOKENS if test.within else None)
        if test.shown:
            return within, done * REPLY_TOKENS
    return within, None


def main() -> None:
    rows = []
    for name, sampler in SAMPLERS.items():
        for build in (*HONEST, *BROKEN):
            table = draws(build, sampler)
            results = [run(table, seed, 1000) for seed in range(100)]
            excess = table[0] @ table[1][:, 1] / (table[0] @ table[1][:, 0])
            cells = []
            for outcomes in zip(*results, strict=True):
                reached = [each for each in outcomes if each]
                cells += [str(len(reached)), cell(median(reached)) if reached else ""]
            long = run(table, 100, 100_000)[1] if build in HONEST else None
            rows.append(
                [
                    name,
                    build,
                    cell(excess, 3),
                    *cells,
                    "" if build in BROKEN else "Fails" if long else "No fail",
                ]
            )
    heads = ["Sampler", "Build", "Excess", "Within bounds", "After", "Fail", "After", "10 million tokens"]
    show(
        "The surprise test", "100 runs of 100,000 tokens each, with the median count of tokens.", heads, rows
    )


if __name__ == "__main__":
    main()
