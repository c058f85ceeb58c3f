"""What a client makes of a reply, in each API. It shares no code with driftgate, so it can judge it."""

from dataclasses import dataclass, field

from tests.support.servers import events


@dataclass
class Received:
    """All that a client keeps of a reply, less the ids and cache counts, which differ from call to call."""

    status: int
    text: str = ""
    calls: list[list] = field(default_factory=list)
    """The name and the arguments of each."""
    ending: str | None = None
    logprobs: list[float | None] = field(default_factory=list)
    reply_tokens: int | None = None
    prompt_tokens: int | None = None


async def ask(session, url, request, request_id):
    headers = {"X-Request-Id": request_id, "anthropic-version": "2023-06-01"}
    async with session.post(url + request.path, json=request.body, headers=headers) as response:
        received = Received(response.status)
        if response.ok:
            payloads = events(await response.read()) if request.body["stream"] else [await response.json()]
            for payload in payloads:
                _READERS[request.path](received, payload)
        return received


def _completion(received, payload):
    if usage := payload.get("usage"):
        received.prompt_tokens, received.reply_tokens = usage["prompt_tokens"], usage["completion_tokens"]
    for choice in payload.get("choices", ()):
        message = choice.get("message") or choice.get("delta") or {}
        received.text += choice.get("text") or message.get("content") or ""
        for call in message.get("tool_calls") or ():
            if name := call["function"].get("name"):
                received.calls.append([name, ""])
            received.calls[-1][1] += call["function"].get("arguments") or ""
        for entry in (choice.get("logprobs") or {}).get("content") or ():
            received.logprobs.append(entry["logprob"] and round(entry["logprob"], 1))
        received.ending = choice["finish_reason"] or received.ending


def _response(received, payload):
    response = payload.get("response") or payload
    if usage := response.get("usage"):
        received.prompt_tokens, received.reply_tokens = usage["input_tokens"], usage["output_tokens"]
        received.ending = response["status"]
        for item in response["output"]:
            received.text += "".join(part["text"] for part in item.get("content", ()))
            if item["type"] == "function_call":
                received.calls.append([item["name"], item["arguments"]])


def _message(received, payload):
    delta = payload.get("delta", {})
    for block in (*payload.get("content", ()), payload.get("content_block", {}), delta):
        received.text += block.get("text", "")
        if block.get("type") == "tool_use":
            received.calls.append([block["name"], block["input"] or ""])
        if "partial_json" in block:
            received.calls[-1][1] += block["partial_json"]
    if usage := payload.get("usage"):
        received.prompt_tokens = sum(count for name, count in usage.items() if name.endswith("input_tokens"))
        received.reply_tokens = usage["output_tokens"]
        received.ending = (delta or payload)["stop_reason"]


_READERS = {
    "/v1/chat/completions": _completion,
    "/v1/completions": _completion,
    "/v1/responses": _response,
    "/v1/messages": _message,
}
