"""Print the figures in docs/reference/dashboard.md: `python -m bench.dashboard [AUDITS]`.

Real audits of the lab's tiny model are copied, as distinct replies, until the ledger is full. One in 200 is a
violation with its content. The checkpoint is as far behind as `serve` ever leaves it. A million audits take
2.6 GB in the temporary folder, and are deleted.
"""

import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from driftgate.runs.ledger import Ledger, history
from driftgate.runs.run import CHECKPOINT_RECORDS
from tests.support.process import DRIFTGATE, eventually, fetch, lab, serve
from tests.support.servers import CHAT, chat

SMALL = 1000
REAL_AUDITS = 20
VIOLATION_EVERY = 200
BATCH = 5000
LATER_LOADS = 30
PAGES = {
    "/runs": "",
    "/audits": "",
    "/audits?check=kl": "",
    "/audits?replica=none": "",
    "/audits?slice=tools": ", which no audit is in",
    "/audits/req-500": "",
}
FLAGS = ("--keep-content", "violations")


def real_audits(folder, candidate, reference):
    with serve(folder, candidate, reference, *FLAGS) as proxy:
        for number in range(REAL_AUDITS):
            fetch(proxy.url + CHAT, chat(f"Tell me of sea {number}.", max_tokens=128))
        return proxy.records(REAL_AUDITS, seconds=120)


def fill(folder, size, clean, violations):
    def copy(position):
        kind, key = clean if position % VIOLATION_EVERY else violations, uuid.uuid4().hex
        original = kind[(position + position // VIOLATION_EVERY) % len(kind)]
        ids = {"id": key, "request_id": f"req-{position}", "reply_id": f"chatcmpl-{key[::-1]}"}
        return replace(original, **ids, time=time.time(), fingerprint=key[:16], prompt_fingerprint=key[16:])

    with closing(Ledger(str(folder / "driftgate.db"))) as ledger:
        run, policy = ledger.latest_run("serve", "")
        fold, checkpoint = history.load(ledger, run.id, policy), size - CHECKPOINT_RECORDS + 1
        for start in range(run.size, size, BATCH):
            records = [copy(position) for position in range(start, min(start + BATCH, size))]
            for record in records[: max(0, checkpoint - start)]:
                fold.add(record)
            run, _ = ledger.append(
                replace(run, tripped=time.time() if fold.tally.enforced.failed else None), records
            )
        if checkpoint > 0:
            history.save(ledger, run.id, fold)


def load(url):
    start = time.perf_counter()
    with urllib.request.urlopen(url) as reply:
        page = reply.read()
    assert b'class="text reply"' in page, "the page lacks the worst audits' tokens"
    return time.perf_counter() - start, len(page)


def seconds_for(url):
    """The median of five loads of a page."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        with urllib.request.urlopen(urllib.request.Request(url, headers={"Accept": "text/html"})) as reply:
            reply.read()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(folder, size, candidate, reference):
    start = time.perf_counter()
    with serve(folder, candidate, reference, *FLAGS) as proxy:
        eventually(lambda: sum(proxy.verdict()["audits"].values()) == size, seconds=120)
        resumed, url = time.perf_counter() - start, proxy.admin + "/"
        first, length = load(url)
        later = [load(url)[0] for _ in range(LATER_LOADS)]
        browsing = {f"`{path}`{note}, s": seconds_for(proxy.admin + path) for path, note in PAGES.items()}
    start = time.perf_counter()
    subprocess.run([*DRIFTGATE, "report"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return {
        "`serve` starts and resumes the run, s": resumed,
        "First load of `/`, s": first,
        f"Median of {LATER_LOADS} later loads, s": statistics.median(later),
        "Slowest of them, s": max(later),
        **browsing,
        "`driftgate report`, with Python's start, s": time.perf_counter() - start,
        "The page, kB": length / 1000,
    }


def main(size):
    with tempfile.TemporaryDirectory() as root, lab() as honest:
        with lab("--fault", "kv-bits=4") as faulty:
            violations = [each for each in real_audits(Path(root, "faulty"), faulty, honest) if each.findings]
        results = []
        for name, audits in (("small", SMALL), ("large", size)):
            folder, start = Path(root, name), time.perf_counter()
            fill(folder, audits, real_audits(folder, honest, honest), violations)
            megabytes = (folder / "driftgate.db").stat().st_size / 1e6
            print(f"{audits:,} audits: {megabytes:,.0f} MB, built in {time.perf_counter() - start:.0f} s")
            results.append(measure(folder, audits, honest, honest))
    print(f"\n| | {SMALL:,} audits | {size:,} audits | Ratio |\n|---|---|---|---|")
    small, large = results
    for name in small:
        print(f"| {name} | {small[name]:.3g} | {large[name]:.3g} | {large[name] / small[name]:.1f} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
