"""Four simpler ways to judge a reply. Each says whether it flags the reply, or None if it has no opinion."""

import json
from typing import Any

import aiohttp
import jsonschema

from driftgate.core.apis.request import GenerationRequest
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
    """With no penalty, bias or grammar, for which these baselines cannot allow."""
    request = GenerationRequest("chat", json.loads(record.content["request"]) if record.content else {})
    return request.decoding.greedy and not (request.decoding.steered or request.may_use_grammar)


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


def schemas(record: Record) -> bool | None:
    """Each call is to an offered tool and fits its schema, and so does a finished `response_format` reply."""
    choices = (record.content or {}).get("choices") or [{}]
    if not (record.content and (seen := choices[0].get("delivered"))) or seen["finish_reason"] == "length":
        return None
    body = json.loads(record.content["request"])
    tools = {each["function"]["name"]: each["function"]["parameters"] for each in body.get("tools") or ()}
    texts = [(text, tools.get(name, False)) for name, text in seen["calls"]]
    if "response_format" in body:
        texts.append((seen["content"], body["response_format"]["json_schema"]["schema"]))
    try:
        for text, schema in texts:
            jsonschema.validate(json.loads(text), schema)
    except (ValueError, jsonschema.ValidationError):
        return True
    return False if texts else None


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
    return (
        "".join([message.get("reasoning") or "", message.get("content") or "", *calls])
        != record.content["text"]["0"]
    )
