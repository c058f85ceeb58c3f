"""Replays agent-shaped conversations through `driftgate serve`, between two mocks with prefix caches."""

import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click

from bench.relay import model, tree
from bench.relay.processes import free_ports, running, url
from bench.relay.tables import cell, show
from driftgate.core.evidence import Record
from tests.support.process import ProxyProcess, eventually, fetch, serve

OPENING, NEW, REPLY = 30_000, 800, 200
"""Tokens: a conversation's first prompt, what each step adds to it, and each reply. None is shared."""
AUDITS_TO_PASS = 259

_WORDS = list(model.WORDS.values())
_RNG = random.Random(1)


class Work(NamedTuple):
    candidate: int
    reference: int
    records: list[Record]

    @property
    def if_cold(self) -> int:
        """What the same audits cost as one cold prefill each."""
        return sum(each.traits.prompt_tokens + REPLY for each in self.records if each.cost.tokens)


@contextmanager
def mock() -> Iterator[str]:
    (port,) = free_ports(1)
    with running([sys.executable, "-m", "bench.long_prompts.mock", str(port)], port):
        yield url(port)


@contextmanager
def rig(*flags: str, spot_checks: bool = False) -> Iterator[tuple[ProxyProcess, str, str]]:
    with tempfile.TemporaryDirectory() as name, mock() as candidate, mock() as reference:
        policy = Path(name, "policy.toml")
        policy.write_text("version = 1" if spot_checks else "reference.spot_check_rate = 0")
        usual = "--policy", str(policy), "--preflight", "off", "--reference-tokens-per-second", "1e9"
        with serve(Path(name), candidate, reference, *usual, *flags) as proxy:
            yield proxy, candidate, reference


def text(tokens: int) -> str:
    return "".join(_RNG.choices(_WORDS, k=tokens))


def converse(proxy: ProxyProcess, opening: int, steps: int) -> None:
    turns = [{"role": "user", "content": text(opening)}]
    for _ in range(steps):
        body = {"model": model.NAME, "messages": turns, "max_tokens": REPLY, "temperature": 1}
        message = fetch(proxy.url + "/v1/chat/completions", body)[1]["choices"][0]["message"]
        turns += [message, {"role": "user", "content": text(NEW)}]


def settled(proxy: ProxyProcess) -> list[Record]:
    """The relay reports its queue a few times a second, so one empty reading proves nothing."""

    def idle() -> bool:
        time.sleep(1)
        return not proxy.verdict()["queue"]["bytes"]

    eventually(lambda: idle() and idle(), 600)
    return proxy.records(1)


def work(rate: float, conversations: int, steps: int, *flags: str, spot_checks: bool = False) -> Work:
    with rig("--sample-rate", str(rate), *flags, spot_checks=spot_checks) as (proxy, *servers):
        for _ in range(conversations):
            converse(proxy, OPENING, steps)
        records = settled(proxy)
        return Work(*(fetch(each + "/computed")[1]["count"] for each in servers), records)


def reference_table(conversations: int) -> None:
    runs = {
        "1, 12 steps, `--reference-cache cold`": work(1, 2, 12, "--reference-cache", "cold"),
        "1, 12 steps": work(1, 2, 12),
        "0.05, 50 steps, with spot checks": work(0.05, conversations, 50, spot_checks=True),
    }
    rows = []
    for name, run in runs.items():
        outcomes = Counter(each.reason or each.outcome for each in run.records)
        ratios = run.reference / run.candidate, run.reference / run.if_cold
        to_pass = run.reference / outcomes["clean"] * AUDITS_TO_PASS / 1e6
        said = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
        rows.append([name, *(cell(each, 2) for each in ratios), cell(to_pass, 1), said])
    show(
        "Prompt tokens that the reference computes",
        f"Conversations open with {OPENING:,} tokens. Each step adds {NEW} and a reply of {REPLY}. Both "
        "servers cache blocks of 16 tokens, and count for themselves. Spot checks are off unless named.",
        ["Sample rate", "To the candidate's", "To cold audits'", "Millions for a pass", "Audits"],
        rows,
    )


def _kilobytes(pid: int, field: str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0])


def proxy_cost(tokens: int) -> tuple[float, float]:
    """The median CPU seconds of an audit, and the MB by which three of them raised the processes' peaks."""
    with rig() as (proxy, _, _):
        converse(proxy, 5000, 1)
        proxy.records(1)
        pids, seconds = tree.members(proxy.process.pid), []
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        before = sum(_kilobytes(pid, "VmRSS") for pid in pids)
        for done in (2, 3, 4):
            start = sum(map(tree.process_seconds, pids))
            converse(proxy, tokens, 1)
            eventually(lambda done=done: len(proxy.events("audit")) == done)
            seconds.append(sum(map(tree.process_seconds, pids)) - start)
        if {each.outcome for each in proxy.records(4)} != {"clean"}:
            raise click.ClickException("an audit was not clean")
        return median(seconds), (sum(_kilobytes(pid, "VmHWM") for pid in pids) - before) * 1024 / 1e6


def proxy_table() -> None:
    (small, small_mb), (large, large_mb) = proxy_cost(20_000), proxy_cost(200_000)
    show(
        "What one audit costs the proxy",
        "All its processes, with the default of 32 probes. Memory is the sum of their peaks, over idle.",
        ["Prompt tokens", "CPU, to the first row", "Extra memory, MB"],
        [["20,000", "1", cell(small_mb)], ["200,000", cell(large / small, 1), cell(large_mb)]],
    )


@click.command(help=__doc__)
@click.option("--conversations", default=100, help="How many to send at the sample rate of 5%.")
def main(conversations: int) -> None:
    proxy_table()
    reference_table(conversations)


if __name__ == "__main__":
    main()
