"""Three simpler ways to judge a reply. Each says whether it flags the reply, or None if it has no opinion."""

import json
from typing import Any

import aiohttp

from driftgate.core.evidence import Record


def _positions(record: Record) -> list[tuple[float | None, float, float]]:
    """For each scored token: the candidate's logprob, the reference's, and the reference's best."""
    return [
        (choice["rows"][int(at)].get(token), row[token], max(row.values()))
        for choice in (record.content or {}).get("choices", ())
        for at, row in choice["reference_rows"].items()
        if (token := str(choice["token_ids"][int(at)])) in row
    ]


def _plainly_greedy(record: Record) -> bool:
    return any("agreement" in choice.measures for choice in record.choices)


def exact_with_bands(record: Record) -> bool | None:
    """The same greedy tokens, and logprobs within 0.005 nats on average and 0.1 at worst."""
    positions = _positions(record)
    diffs = [abs(own - theirs) for own, theirs, _ in positions if own is not None]
    if not diffs:
        return None
    flipped = _plainly_greedy(record) and any(theirs < best for _, theirs, best in positions)
    return flipped or sum(diffs) / len(diffs) > 0.005 or max(diffs) > 0.1


def token_gaps(record: Record) -> bool | None:
    """Every greedy token within 0.5 nats of the reference's best."""
    return (
        any(best - theirs > 0.5 for _, theirs, best in _positions(record))
        if _plainly_greedy(record)
        else None
    )


async def regenerate(record: Record, session: aiohttp.ClientSession) -> bool | None:
    """Send the same seeded request to the reference, and compare the text."""
    if not record.content:
        return None
    async with session.post(
        "/v1/chat/completions", json=json.loads(record.content["request"]) | {"stream": False}
    ) as reply:
        message: dict[str, Any] = (await reply.json())["choices"][0]["message"]
    calls = [
        call["function"]["name"] + call["function"]["arguments"] for call in message.get("tool_calls") or ()
    ]
    return "".join([message.get("content") or "", *calls]) != record.content["text"]["0"]
