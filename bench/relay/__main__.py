"""The command line."""

import asyncio
import gc
import os
import platform
import resource
import sys
import time
import traceback

import click
import uvloop

from bench.relay import BenchError, churn, cpu, first_token, large, memory, profile, stall
from bench.relay.relays import ROUTER_VARIABLE, TITLES
from bench.relay.rig import Rig, mock
from bench.relay.tables import Target, show

PARTS = {
    "cpu": cpu.run,
    "profile": profile.run,
    "first-token": first_token.run,
    "stall": stall.run,
    "streams": memory.many_streams,
    "reader": memory.stopped_reader,
    "large": large.run,
    "churn": churn.run,
}
_PART_SECONDS = 900
"""Only keeps a relay that hangs from hanging the run."""


@click.command(epilog=f"vllm-router is installed on first use, unless {ROUTER_VARIABLE} names the program.")
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--quick", is_flag=True, help="Small loads and one round, to try things out.")
@click.option("--relays", default=",".join(TITLES), show_default=True, help="Which of them run.")
@click.option("--workers", type=click.IntRange(1), help="Passed to driftgate.")
def main(parts: tuple[str, ...], quick: bool, relays: str, workers: int | None) -> None:
    """Measure driftgate beside other relays, and print Markdown. With no part named, all of them run."""
    names = list(dict.fromkeys(relays.split(",")))
    if not set(names) <= TITLES.keys():
        raise click.BadParameter(f"choose among {','.join(TITLES)}", param_hint="--relays")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    flags = ["--workers", str(workers)] if workers else []
    targets: list[Target] = []
    broken = []
    for part in parts or PARTS:
        start = time.monotonic()
        try:
            with mock() as candidate, mock() as reference:
                targets += uvloop.run(_run(part, Rig(candidate, reference, names, quick, flags)))
        except (BenchError, OSError):
            traceback.print_exc()
            broken.append(part)
        print(f"{part} took {time.monotonic() - start:.0f} s\n", file=sys.stderr)
    machine = (
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, Python {platform.python_version()}."
    )
    method = machine + " A quick run: its loads are smaller than the targets ask." * quick
    show("Targets", method, ["Target", "Measure", "Figure", "At most", "Result"], (t.row for t in targets))
    if broken:
        sys.exit(f"These parts did not finish: {', '.join(broken)}")


async def _run(part: str, rig: Rig) -> list[Target]:
    gc.collect()
    gc.disable()  # a collection here would be counted against the relay
    async with asyncio.timeout(_PART_SECONDS):
        return await PARTS[part](rig)


if __name__ == "__main__":
    main()
