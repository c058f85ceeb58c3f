"""Where an audit's CPU time goes, in the auditor."""

import asyncio
import json
import os
import signal
import tempfile
from collections import Counter
from pathlib import Path

from bench.relay import audits, tree
from bench.relay.load import CONNECTIONS, closed_loop
from bench.relay.processes import module
from bench.relay.relays import SAMPLED, Relay
from bench.relay.rig import Rig
from bench.relay.tables import Target, cell, show
from bench.relay.traffic import SHORT, STREAM, Chat

_WORK = {
    "Parsing the reference's scores": (":scoring_of",),
    "Calls to the reference, and reading its answers": ("/engines/http/", "/engines/connection.py"),
    "Parsing the candidate's reply": (":read_reply", ":Vllm.read"),
    "The checks": (":run_checks", ":Evidence.of"),
    "The ledger, the verdict and the log": ("/runs/", "/core/verdict/"),
    "The link to the relay": ("/serve/ipc/",),
    "The audit's other steps": ("/driftgate/audit/",),
    "The event loop, threads and the admin port": ("",),
}
"""A stack belongs to the first kind of work that has a name in it."""


async def run(rig: Rig) -> list[Target]:
    loads = [(SHORT, rig.size(30_000, 3000)), (STREAM, rig.size(60, 4) * CONNECTIONS)]
    with tempfile.TemporaryDirectory() as folder:
        async with rig.relay(SAMPLED, program=module("profiled", folder)) as relay:
            columns = [await _profile(rig, relay, Path(folder), chat, count) for chat, count in loads]
            outcomes = await audits.outcomes(relay)
    rows = [[work, *(cell(each[work], 1) for each in columns)] for work in _WORK]
    show(
        "The auditor's CPU for each sampled request",
        f"Its time under the loads of `cpu`, divided up by stacks that are sampled by CPU time. {outcomes}.",
        ["Work", f"Plain reply of {SHORT.tokens} tokens, ms", f"Stream of {STREAM.tokens}, ms"],
        [*rows, ["All", *(cell(sum(each.values()), 1) for each in columns)]],
    )
    return []


async def _profile(rig: Rig, relay: Relay, folder: Path, chat: Chat, count: int) -> dict[str, float]:
    """Milliseconds for each sampled request, by kind of work."""
    auditor = tree.auditor(relay.pid)
    await _stacks(auditor, folder)
    before = tree.process_seconds(auditor)
    await closed_loop(relay.port, chat, count)
    sampled = await rig.settle(relay)
    millis = 1000 * (tree.process_seconds(auditor) - before) / sampled
    samples: Counter[str] = Counter()
    for stack, times in (await _stacks(auditor, folder)).items():
        samples[next(work for work, names in _WORK.items() if any(name in stack for name in names))] += times
    return {work: millis * samples[work] / samples.total() for work in _WORK}


async def _stacks(pid: int, folder: Path) -> dict[str, int]:
    """Those that the process has sampled since it was last asked."""
    (file := folder / str(pid)).unlink(missing_ok=True)
    os.kill(pid, signal.SIGUSR2)
    while not file.exists():
        await asyncio.sleep(0.05)
    stacks: dict[str, int] = json.loads(file.read_text())
    return stacks
