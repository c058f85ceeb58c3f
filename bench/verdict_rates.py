"""A seeded simulation of the verdict's error rates and speed: `python bench/verdict_rates.py [RUNS]`.

Made-up records go through the real fold, under the default policy. The tests run it with fewer runs.
"""

import copy
import heapq
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, takewhile
from statistics import mean, median

from driftgate.core.evidence import Finding, Record, Traits
from driftgate.core.policy import load_policy
from driftgate.core.verdict import Situation, Tally, statement

POLICY = load_policy("default")
BUDGET = POLICY.verdict.budget
PLAIN = [Finding("kl", "mean KL", 0, 0.02, 0.0075)]
GROSS = [Finding("kl", "mean KL", 0, 5.0, 0.0075, gross=True)]

AUDITS_PER_SECOND = 5
SLOW_SECONDS = 90
UNTOLD_SECONDS = 1.5


def mixed_traits(rng: random.Random, long_share: float) -> Traits:
    """Traffic that reaches every slice, so that every test has its chance to raise a false alarm."""
    prompt = 2000 if rng.random() < long_share else rng.choice([50, 500])
    return Traits(
        request_bytes=4 * prompt,
        load=rng.choice([0, 4, 40]),
        streamed=rng.random() < 0.5,
        greedy=rng.random() < 0.5,
        tools=rng.random() < 0.2,
        model=f"model-{rng.randrange(8)}",
        prompt_tokens=prompt,
        reply_tokens=rng.choice([10, 100, 1000]),
        cache_hit=rng.random() < 0.5,
    )


def traffic(
    seed: int, chance: Callable[[Traits], float], findings: list[Finding] = PLAIN, long_share: float = 0.2
) -> Iterator[Record]:
    """Endless distinct replies, each a violation with the given chance."""
    rng = random.Random(seed)
    kinds = [mixed_traits(rng, long_share) for _ in range(500)]
    pairs = [
        (
            Record("clean", id="", time=0, traits=each),
            Record("violation", id="", time=0, traits=each, findings=findings),
            chance(each),
        )
        for each in kinds
    ]
    while True:
        clean, violation, p = pairs[int(rng.random() * len(pairs))]
        yield violation if rng.random() < p else clean


def late(
    seed: int, records: Iterator[Record], slow: Callable[[Record], float], proxies: int = 1
) -> Iterator[Record]:
    """The records in the order in which their audits end, each as its proxy would store it.

    `slow` gives a record's chance of taking about 90 s. The others take up to 2 s. A proxy knows nothing of
    what the others have begun in the last 1.5 s, which is the longest that they wait to tell the ledger.
    """
    rng, now = random.Random(f"late {seed}"), 0.0
    ending: list[tuple[float, int, int, Record]] = []
    still_open: dict[int, tuple[float, int]] = {}
    for number, record in enumerate(records):
        now += rng.expovariate(AUDITS_PER_SECOND)
        while ending and ending[0][0] <= now:
            end, ended, proxy, due = heapq.heappop(ending)
            del still_open[ended]
            known = (at for at, owner in still_open.values() if owner == proxy or at < end - UNTOLD_SECONDS)
            due.oldest_open = oldest = next(known, None)
            if due.findings and oldest is not None and oldest < due.time:
                due.outran = 1 + len(list(takewhile(due.time.__gt__, known)))
            yield due
        still_open[number] = now, (proxy := rng.randrange(proxies))
        takes = rng.uniform(0, 2) + SLOW_SECONDS * (rng.random() < slow(record))
        heapq.heappush(ending, (now + takes, number, proxy, replace(record, time=now)))


def slow_if_wrong(record: Record) -> float:
    """The worst order for a false pass."""
    return bool(record.findings)


def slow_unless_wrong(record: Record) -> float:
    """The worst order for a false fail, short of one in which no clean reply is quick."""
    return 0 if record.findings else 0.95


def passes(tally: Tally) -> bool:
    # The full statement is slow, and cannot say pass unless this part of it holds.
    return tally.proves_budget() and statement(tally, Situation(0))["verdict"] == "pass"


def audits_to(verdict: str, records: Iterator[Record], limit: int, tally: Tally | None = None) -> int | None:
    """How many audits it takes for `verdict` to be read, when it is read after every one. A fail is final."""
    tally = tally or Tally(POLICY)
    for count, record in zip(range(1, limit + 1), records, strict=False):
        tally.add(record)
        if tally.fail.failed:
            return count if verdict == "fail" else None
        if verdict == "pass" and passes(tally):
            return count
    return None


def share_ever(verdict: str, rate: float, runs: int, audits: int) -> float:
    reached = [audits_to(verdict, traffic(seed, lambda _: rate), audits) for seed in range(runs)]
    return sum(count is not None for count in reached) / runs


def share_ever_when_late(verdict: str, rate: float, runs: int, audits: int, proxies: int = 1) -> float:
    slow = slow_if_wrong if verdict == "pass" else slow_unless_wrong
    orders = (late(seed, traffic(seed, lambda _: rate), slow, proxies) for seed in range(runs))
    return sum(audits_to(verdict, records, audits) is not None for records in orders) / runs


def after_clean(audits: int) -> Tally:
    history = Tally(POLICY)
    assert audits_to("fail", traffic(-1, lambda _: 0), audits, history) is None
    return history


def proof_holds(rate: float, seed: int, history: Tally, audits: int) -> Iterator[bool]:
    """After each further audit at `rate`: whether the evidence still proves the budget."""
    tally = copy.deepcopy(history)
    for record in islice(traffic(seed, lambda _: rate), audits):
        tally.add(record)
        yield tally.proves_budget()


def audits_to_lapse(rate: float, runs: int, history: Tally) -> list[int]:
    return [1 + len(list(takewhile(bool, proof_holds(rate, seed, history, 20_000)))) for seed in range(runs)]


def audits_to_fail(
    rate: float, runs: int, findings: list[Finding] = PLAIN, clean_first: int = 0
) -> list[int]:
    history, limit = after_clean(clean_first), 20_000
    return [
        audits_to("fail", traffic(seed, lambda _: rate, findings), limit, copy.deepcopy(history)) or limit
        for seed in range(runs)
    ]


def long_prompts_to_fail(seed: int) -> tuple[int, str]:
    """With 5% long prompts, all of them wrong: how many it takes, and the slice that is named first."""
    tally = Tally(POLICY)
    audits_to("fail", traffic(seed, lambda each: each.prompt_tokens == 2000, long_share=0.05), 20_000, tally)
    return tally.fail.slices["prompt_tokens>=1024"].audits, statement(tally, Situation(0))["reasons"][0][
        "slice"
    ]


def in_conversations(records: Iterator[Record], steps: int) -> Iterator[Record]:
    """The records as conversations of so many steps, one after the other."""
    for at, record in enumerate(records):
        yield replace(record, conversation=f"conversation {at // steps}", earlier_steps=at % steps)


def odd_conversation_fails(seed: int) -> bool:
    """Whether 200 violating steps of one conversation, among 400 other clean replies, fail the build."""
    odd, clean = in_conversations(traffic(seed, lambda _: 1), 200), traffic(seed, lambda _: 0)
    mixed = [*islice(odd, 200), *islice(clean, 400)]
    random.Random(seed).shuffle(mixed)
    return audits_to("fail", iter(mixed), len(mixed)) is not None


def audits_to_pass_in_conversations(steps: int, limit: int = 10_000) -> int | None:
    return audits_to("pass", in_conversations(traffic(0, lambda _: 0), steps), limit)


def main(runs: int) -> None:
    some = max(1, runs // 10)
    print(f"always wrong: fails in at most {max(audits_to_fail(1, some))} audits")
    print(f"always wrong after 100,000 clean: at most {max(audits_to_fail(1, some, clean_first=100_000))}")
    print(f"clean: passes in {audits_to('pass', traffic(0, lambda _: 0), 1000)}")
    print(f"16% wrong: fails in a median of {median(audits_to_fail(0.16, some))}")
    print(f"0.8% gross: fails in a median of {median(audits_to_fail(0.008, some, GROSS))}")
    counts, names = zip(*map(long_prompts_to_fail, range(some)), strict=True)
    print(f"long prompts only: fails within {max(counts)} of them, naming {sorted(set(names))}")
    print(f"one odd conversation: {sum(map(odd_conversation_fails, range(some)))} of {some} fail")
    for steps in (10, 200, 10_000):
        print(f"clean conversations of {steps:,} steps: passes in {audits_to_pass_in_conversations(steps)}")
    print(f"at the budget, 10,000 audits: {share_ever('fail', BUDGET, runs, 10_000):.2%} of {runs} ever fail")
    print(
        f"at 1.5 times the budget: {share_ever('pass', 1.5 * BUDGET, runs, 10_000):.2%} of {runs} ever pass"
    )
    for proxies in (1, 50):
        for verdict, rate in (("fail", BUDGET), ("pass", BUDGET), ("pass", 0.1)):
            share = share_ever_when_late(verdict, rate, runs // 2, 2000, proxies)
            print(f"late, {proxies} proxies, {rate:.0%} wrong: {share:.2%} of {runs // 2} ever {verdict}")
    history = after_clean(100_000)
    for rate in (BUDGET, 1.25 * BUDGET):
        counts = audits_to_lapse(rate, runs // 2, history)
        print(
            f"{rate:.1%} wrong after 100,000 clean: {mean(count <= 1000 for count in counts):.1%} of "
            f"{len(counts)} lapse within 1,000, at a median of {median(counts):.0f}"
        )
    kept = [mean(proof_holds(BUDGET / 4, seed, history, 10_000)) for seed in range(some)]
    print(
        f"a quarter of the budget, 10,000 audits: passing after {mean(kept):.1%} of them, "
        f"and {kept.count(1) / some:.0%} of {some} runs never lapse"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
