"""Requests that every dialect is tried on, and the comparison of a sampled reply with a direct one."""

import json

from tests.support.servers import CHAT, COMPLETIONS, chat, completion, events

_KINDS = {
    "greedy": chat(),
    "drawn": chat(temperature=0.8, top_p=0.9),
    "temperature left out": {name: value for name, value in chat().items() if name != "temperature"},
    "penalised": chat(presence_penalty=1.5, frequency_penalty=0.5),
    "stop string": chat(stop=["e ", "an"]),
    "other scripts": chat("海について 🌊", temperature=1),
    "own logprobs": chat(logprobs=True, top_logprobs=2),
    "one token": chat(max_tokens=1),
    "completion": completion(),
    "drawn completion": completion(temperature=0.7),
}
REQUESTS = {
    f"{name}, {how}": body | {"seed": 7, "max_tokens": min(body["max_tokens"], 12)} | fields
    for name, body in _KINDS.items()
    for how, fields in (("whole", {}), ("streamed", {"stream": True}))
} | {"with usage": chat(seed=7, max_tokens=12, stream=True, stream_options={"include_usage": True})}

_VARYING = {
    "id",
    "item_id",
    "created",
    "created_at",
    "prompt_tokens_details",
    "input_tokens_details",
    "timings",
}


def comparable(data):
    """A reply's JSON or its events, without what differs between any two replies."""

    def without(value):
        if isinstance(value, dict):
            return {
                name: without(each) if name != "logprob" else round(each, 1)
                for name, each in value.items()
                if name not in _VARYING
            }
        return [without(each) for each in value] if isinstance(value, list) else value

    return without(json.loads(data) if data.startswith(b"{") else events(data))


async def same_reply_when_sampled(proxy, direct_url, requests, path=None):
    for name, body in requests.items():
        where = path or (CHAT if "messages" in body else COMPLETIONS)
        async with proxy.client.post(direct_url + where, json=body) as direct:
            expected = direct.status, comparable(await direct.read())
        sampled = await proxy.post(body, where)
        assert (sampled.status, comparable(sampled.data)) == expected, name
