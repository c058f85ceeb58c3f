"""How fast is each kind of fault caught? `python -m bench.detection [RUNS [FIRST_SEED]]`

Each fault meets traffic that it touches, on the tiny model, under the default policy. The baselines judge
the same replies, and their flags feed the same kind of sequential test, with the whole error budget to
itself. Seeds under 1000 are for tuning, and the docs report the default ones. It prints a table, and draws
docs/reference/detection.svg.

The last three columns are of one run each: the same traffic with `--reference self`, that with a baseline
which an honest lab recorded, and a drill, which is told nothing of the fault.
"""

import asyncio
import logging
import math
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp

from bench import baselines
from bench.labs import MIX, drill, lab, record_baseline, replay, requests
from bench.plot import dot_plot
from driftgate.cli.logs import logging_to_stderr
from driftgate.core.evidence import Record
from driftgate.core.policy import load_policy
from driftgate.core.verdict import Situation, Tally, statement
from driftgate.core.verdict.bets import OverBudget

LIMIT = 40
METHODS = ("driftgate", "Regenerate", "Exact, with bands", "Token gaps", "Schemas")
WITH_ONE_SERVER = ("`self`", "`self` and a baseline", "`drill`")
POLICY = load_policy("default")
PLAIN = {"greedy": 1.0, "sampled": 1.0}


@dataclass(frozen=True)
class Case:
    name: str
    candidate: dict[str, Any]
    traffic: dict[str, float] = field(default_factory=lambda: PLAIN)
    reference: dict[str, Any] = field(default_factory=dict)


FAULTY = (
    Case("1 Stale cache blocks", {"stale_blocks": True}),
    Case("2 Leak within a batch", {"batch_leak": True}),
    Case("3 4-bit KV cache", {"kv_bits": 4}),
    Case("4 Wrong RoPE past 1,024", {"rope_base": 10_000, "rope_from": 1024}, {"long": 1}),
    Case("5 NaN", {"nan_after": 8}),
    Case("5 Stuck token", {"stuck_token": True}),
    Case("6 Doubled BOS", {"double_bos": True}),
    Case("6 Nested schema dropped", {"flatten_schemas": True}, {"own_call": 1}),
    Case("7 Forced greedy", {"force_greedy": True}, {"sampled": 1}),
    Case("7 Temperature 1.0 for 0.8", {"ignore_temperature": True}, {"sampled": 1}),
    Case("7 Top-k ignored", {"ignore_top_k": True}, {"top_k": 1}),
    Case("7 Top-p ignored", {"ignore_top_p": True}, {"top_p": 1}),
    Case("8 Biased acceptance", {"biased_acceptance": True}, {"sampled": 1}),
    Case("9 End token ignored", {"ignore_eos_token": True}, {"to_the_end": 1}),
    Case("9 Early stop", {"early_stop": True}),
    Case("9 Stop string missed", {"missed_stop": True}, {"stop": 1}),
    Case("10 Split characters", {"split_utf8": True}, {"multibyte": 1}),
    Case("10 Spaces dropped", {"drop_spaces": True}, {"streamed": 1}),
    Case("11 Arguments dropped", {"drop_arguments": True}, {"streamed_tool": 1}),
    Case("11 Markup leaked", {"leak_markup": True}, {"tool": 1}),
    Case("11 Call renamed", {"rename_calls": True}, {"own_call": 1}),
    Case("11 Number changed", {"alter_numbers": True}, {"own_call": 1}),
    Case("11 String became a number", {"guess_types": True}, {"own_call": 1}),
    Case("11 White space stripped", {"strip_arguments": True}, {"own_call": 1}),
    Case("11 Second call lost", {"lose_calls": True}, {"two_calls": 1}),
    Case("11 Bad call swallowed", {"swallow_bad_calls": True}, {"bad_call": 1}),
    Case("11 Thought left in the content", {"leak_reasoning": True}, {"thought": 1}),
    Case("12 Schema ignored", {"ignore_schema": True}, {"schema": 1}),
    Case("13 Wrong adapter", {"wrong_adapter": True}, {"adapter": 1}),
    Case("14 Logprobs all zero", {"zero_logprobs": True}),
    Case("14 Logprobs shifted", {"shifted_logprobs": True}),
)
HONEST = (
    Case("14 Honest, reference's scores shifted", {}, reference={"scoring_shift": True}),
    Case("Honest bfloat16", {"dtype": "bfloat16"}, MIX),
    Case("Honest 8-bit weights", {"weight_bits": 8}, MIX),
    Case("Honest speculation", {"speculative": True}, {"sampled": 1}),
    Case("Honest, with a model's bad calls", {}, {"own_call": 2, "bad_call": 1, "thought": 1}),
)


@dataclass(frozen=True)
class Result:
    audits: list[float]
    """For each method, the audits that it took to fail the candidate, or infinity."""
    check: str
    reference_tokens: int


def fold(records: list[Record]) -> tuple[float, str, int]:
    tally, tokens = Tally(POLICY), 0
    for count, record in enumerate(records, 1):
        tally.add(record)
        tokens += record.cost.tokens
        if tally.fail.failed:
            return count, statement(tally, Situation(0))["reasons"][0]["check"], tokens
    return math.inf, "reference blamed" if tally.scoring_fault else "", tokens


async def run(case: Case, seed: int, limit: int = LIMIT) -> Result:
    async with lab(**case.candidate) as candidate, lab(**case.reference) as reference:
        _, records = await replay(
            requests(seed, limit, case.traffic), candidate, reference, keep_content="all", concurrency=8
        )
        tests = [OverBudget(POLICY.verdict.budget, 1 / POLICY.verdict.alpha) for _ in METHODS[1:]]
        shown = [math.inf] * len(tests)
        async with aiohttp.ClientSession(reference) as session:
            for count, record in enumerate(records, 1):
                again = await baselines.regenerate(record, session) if shown[0] == math.inf else None
                others = baselines.exact_with_bands, baselines.token_gaps, baselines.schemas
                for at, flag in enumerate([again, *(judge(record) for judge in others)]):
                    if flag is not None and tests[at].add("flag" if flag else None):
                        shown[at] = min(shown[at], count)
    audits, check, tokens = fold(records)
    return Result([audits, *shown], check, tokens)


async def alone(case: Case, seed: int, baseline: Path | None = None) -> float:
    """The audits that the candidate takes to fail as its own reference, or infinity."""
    async with lab(**case.candidate) as candidate:
        options = {"baseline": baseline, "concurrency": 8, "until_decided": True}
        _, records = await replay(requests(seed, LIMIT, case.traffic), candidate, "self", **options)
    return fold(records)[0]


async def drilled(case: Case, seed: int) -> tuple[str, int]:
    """A drill's verdict, and the requests that it took."""
    async with lab(**case.candidate) as candidate, lab(**case.reference) as reference:
        verdict = await drill(candidate, reference, seed=seed)
    return verdict["verdict"], verdict["drill"]["requests"]


async def main(runs: int = 3, first_seed: int = 1000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with lab() as trusted:
            baseline = await record_baseline(trusted, Path(folder, "baseline.jsonl"))
        await table(runs, first_seed, baseline)


async def table(runs: int, first_seed: int, baseline: Path) -> None:
    heads = "Candidate", "Audits to `fail`", "Check named", "Reference tokens", *METHODS[1:], *WITH_ONE_SERVER
    print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    medians = {}
    for case in (*FAULTY, *HONEST):
        results = [await run(case, seed) for seed in range(first_seed, first_seed + runs)]
        medians[case.name] = row = [
            median(each) for each in zip(*(result.audits for result in results), strict=True)
        ]
        never = "missed" if case in FAULTY else "not failed"
        own, *others = [
            never if each == math.inf else f"{each:g}" if case in FAULTY else f"**failed in {each:g}**"
            for each in [*row, *[await alone(case, first_seed, each) for each in (None, baseline)]]
        ]
        verdict, sent = await drilled(case, first_seed)
        others.append(str(sent) if (verdict, case in FAULTY) == ("fail", True) else f"`{verdict}` in {sent}")
        check = Counter(result.check for result in results).most_common(1)[0][0]
        tokens = median(result.reference_tokens for result in results)
        print(f"| {case.name} | {own} | {check} | {tokens:,.0f} | {' | '.join(others)} |", flush=True)
    plot = dot_plot(medians, METHODS, LIMIT, first_honest=len(FAULTY))
    (Path(__file__).parents[1] / "docs/reference/detection.svg").write_text(plot)


if __name__ == "__main__":
    with logging_to_stderr("json", logging.CRITICAL):
        asyncio.run(main(*map(int, sys.argv[1:])))
