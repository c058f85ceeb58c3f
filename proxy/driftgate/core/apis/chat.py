"""Chat Completions and the older Completions, the two APIs that need no translation."""

from collections.abc import Sequence

from driftgate.core.apis.base import Api, Translation
from driftgate.core.wire.jsontext import Json, without


class Chat(Api):
    name = "chat"
    path = "/v1/chat/completions"
    aliases = ("/chat/completions",)


class Completions(Api):
    """llama.cpp's `/completion` and `/completions` are not aliases: their replies have another shape."""

    name = "completions"
    path = "/v1/completions"

    def translate(self, body: Json, translation: Translation) -> Json:
        if not (translation.templates_completions and isinstance(body.get("prompt"), str)):
            return body
        return without(body, ("prompt",)) | {"messages": [{"role": "user", "content": body["prompt"]}]}

    def asking_for_logprobs(self, body: Json, top_k: int) -> Json:
        return {"logprobs": top_k}


def tool_call(call_id: object, name: object, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def turns_with_calls(calls: Sequence[tuple[str, str]]) -> list[Json]:
    """An assistant's turn that makes these calls, and an empty result for each, as templates require."""
    made = [tool_call(f"call{at:05}", name, arguments) for at, (name, arguments) in enumerate(calls)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": ""} for call in made]
    return [{"role": "assistant", "content": "", "tool_calls": made}, *results]
