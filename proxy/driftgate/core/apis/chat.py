"""Chat Completions and the older Completions, the two APIs that need no translation."""

from driftgate.core.apis.base import Api
from driftgate.core.wire.jsontext import Json


class Chat(Api):
    name = "chat"
    path = "/v1/chat/completions"
    aliases = ("/chat/completions",)


class Completions(Api):
    """llama.cpp's `/completion` and `/completions` are no aliases: they answer in a shape of their own."""

    name = endpoint = "completions"
    path = "/v1/completions"

    def asking_for_logprobs(self, body: Json, top_k: int) -> Json:
        return {"logprobs": top_k}
