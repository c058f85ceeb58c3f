"""Waiting for driftgate's audits, and saying how they came out."""

import asyncio
import time
from typing import Any

from bench.relay import BenchError
from bench.relay.client import get
from bench.relay.relays import Relay

_PATIENCE_SECONDS = 180


async def finished(relay: Relay, poll_seconds: float = 0.1) -> None:
    """Return when every sampled request has an outcome. Polling costs the relay CPU, so it is sparing."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while relay.admin and _sampled_audits(await get(relay.admin, "/verdict")) < relay.sampled:
        if time.monotonic() > deadline:
            raise BenchError(f"{relay.title} sampled {relay.sampled}, and has only: {await outcomes(relay)}")
        await asyncio.sleep(poll_seconds)


def _sampled_audits(verdict: dict[str, Any]) -> int:
    """A control is an audit too, but the candidate cannot tell it from an unsampled request."""
    return sum(verdict["audits"].values()) - sum(verdict["controls"].values())


async def outcomes(relay: Relay, expected: str | tuple[str, ...] = ()) -> str:
    """For a table's cell. `expected` has the reasons to skip that the load itself causes."""
    if relay.admin is None:
        return ""
    verdict = await get(relay.admin, "/verdict")
    counts = {name: count for name, count in verdict["audits"].items() if count}
    text = ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "none"
    if reasons := verdict["unaudited"]:
        text += f" ({', '.join(reasons)})"
    if repeats := verdict["evidence"]["repeats"]:
        text += f", {repeats:,} repeats"
    if controls := sum(verdict["controls"].values()):
        text += f", {controls:,} of them controls"
    explained = verdict["controls"]["unjudged"] + sum(
        count for reason, count in reasons.items() if reason.endswith(expected)
    )
    return text if counts.get("clean", 0) + explained == sum(counts.values()) else f"**NOT CLEAN**: {text}"


def sound(*cells: str) -> bool:
    return not any("NOT CLEAN" in cell for cell in cells)
