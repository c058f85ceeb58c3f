import json

import pytest

from driftgate.lab import ENGINE, LabConfig, create_app


class Lab:
    """A running lab, and the few ways in which the tests talk to it."""

    def __init__(self, client):
        self.client = client
        self.engine = client.app[ENGINE]
        self.tokenizer = self.engine.checkpoint.tokenizer

    async def post(self, path, **body):
        response = await self.client.post(path, json=body)
        assert response.status == 200, await response.text()
        if not body.get("stream"):
            return await response.json()
        *events, done, rest = (await response.text()).split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    async def chat(self, content="Tell me about the sea.", **fields):
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 24}
        return await self.post("/v1/chat/completions", **body | {"return_token_ids": True} | fields)

    async def complete(self, prompt, **fields):
        return await self.post("/v1/completions", **{"prompt": prompt, "temperature": 0} | fields)

    async def tokens(self, *content, **fields):
        return (await self.chat(*content, **fields))["choices"][0]["token_ids"]

    async def choice(self, *content, **fields):
        return (await self.chat(*content, **fields))["choices"][0]

    async def deltas(self, **fields):
        return [chunk["choices"][0]["delta"] for chunk in (await self.chat(stream=True, **fields))[1:]]

    async def score(self, tokens, top=5, **fields):
        reply = await self.complete(tokens, max_tokens=1, prompt_logprobs=top, **fields)
        return reply["choices"][0]["prompt_logprobs"]


@pytest.fixture
def start(aiohttp_client):
    async def start(**config):
        return Lab(await aiohttp_client(create_app(LabConfig(**config))))

    return start


@pytest.fixture
async def lab(start):
    return await start()
