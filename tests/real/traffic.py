"""Mixed traffic for real engines, sent by the official OpenAI SDK. The prompts are model-written."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai

from tests.support.process import serve

TOPICS = (
    "tides", "bees", "volcanoes", "glass", "chess", "vaccines", "bridges", "tea", "comets", "violins",
    "deserts", "printing", "whales", "magnets", "bread", "maps", "clocks", "forests", "salt", "kites",
    "rivers", "owls", "paper", "trains", "coral", "lenses", "wool", "storms",
)  # fmt: skip
BLOCK_EACH = ("--mode", "block", "--on-fail", "continue")
"""With no breaker, so that every request is served and judged."""
TOKEN_PROMPT = [504, 913, 4834, 314, 702, 253, 2066]
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 40, "temperature": 0} | fields


def completion(prompt, **fields):
    return {"prompt": prompt, "max_tokens": 40, "temperature": 0} | fields


def plain_requests():
    return [
        chat(f"Explain {topic} in a paragraph.", stream=at % 2 == 1, temperature=0.8 * (at % 4 // 2), seed=at)
        for at, topic in enumerate(TOPICS)
    ]


def special_requests():
    return [
        chat("Describe a harbour.", n=2, temperature=0.8, seed=1),
        chat("Describe a market.", n=2, temperature=0.8, seed=2, stream=True),
        completion("The history of the bicycle begins"),
        completion("To make a good soup, first", stream=True, temperature=0.7, top_p=0.9, seed=3),
        completion(["The moon is", "A good teacher always"]),
        completion(["In winter the", "Once upon a time"], stream=True, n=2, temperature=0.8, seed=4),
        completion(TOKEN_PROMPT),
        completion([TOKEN_PROMPT[:3], TOKEN_PROMPT[:5]], stream=True),
        chat("What is the capital of France?", stop=[" France is"]),
        chat("Tell me about the sea.", stop=["waves", " the end"], stream=True),
        chat("Repeat exactly: 🦊🦊 你好 🦊🦊 你好"),
        chat("Repeat exactly: 🦊🦊 你好 🦊🦊 你好", stream=True),
        chat("Écris une phrase sur l'été à Montréal.", stream=True, stream_options={"include_usage": True}),
        chat("Why do cats purr?", logprobs=True, top_logprobs=3),
        chat("Is water wet?", max_tokens=1),
        chat("List some fruit.", frequency_penalty=1.5, presence_penalty=0.5),
        chat("Write about a road.", logit_bias={"260": -100, "253": 5}, stream=True),
        chat(
            "How is Paris?",
            tools=[{"type": "function", "function": WEATHER}],
            tool_choice="none",
            stream=True,
        ),
        chat(
            "Name a city.",
            response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}},
        ),
    ]


def send(url, request):
    """The reply's chunks as the SDK parsed them, or the error that it raised."""
    with openai.OpenAI(base_url=url + "/v1", api_key="unused", max_retries=0, timeout=900) as client:
        create = client.chat.completions.create if "messages" in request else client.completions.create
        try:
            reply = create(model="smol", **request)
            return [chunk.to_dict(warnings=False) for chunk in (reply if request.get("stream") else [reply])]
        except openai.APIStatusError as error:
            return error


def through_proxy(folder, candidate, reference, *flags, requests=None):
    """Send the whole mix through `driftgate serve`. Returns what the client got, and the records."""
    requests = requests or plain_requests() + special_requests()
    patient = ["--reference-timeout", "600", "--hold-seconds", "600"]
    with serve(folder, candidate, reference, *patient, *flags) as proxy, ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda request: send(proxy.url, request), requests))
        records = proxy.records(len(requests), seconds=1800)
    print("\n", dict(Counter(record.reason or record.outcome for record in records)))
    assert len(records) == len(requests)
    return replies, records


def assert_honest(replies, records):
    assert [reply for reply in replies if isinstance(reply, Exception)] == []
    assert [finding.message for record in records for finding in record.findings] == []
    assert sum(record.outcome == "clean" for record in records) >= 0.9 * len(records)


def assert_caught_and_withheld(replies, records):
    long = [record for record in records if (record.traits.reply_tokens or 0) >= 32]
    caught = [record for record in long if record.outcome == "violation"]
    print(f" {len(caught)} of {len(long)} replies of 32 tokens or more are violations")
    assert len(long) >= 30
    assert len(caught) >= 0.9 * len(long)
    refused = [reply for reply in replies if isinstance(reply, Exception)]
    assert {(error.status_code, error.code) for error in refused} == {(502, "policy_violation")}
    violations = {record.id for record in records if record.outcome == "violation"}
    assert {error.response.headers["X-Driftgate-Audit"] for error in refused} == violations


def assert_audit_is_invisible(folder, url):
    """Each seeded request, once direct to warm the cache, then direct and sampled."""
    requests = [
        request | {"seed": 7, "max_tokens": 8} for request in plain_requests()[:4] + special_requests()
    ]
    with serve(folder, url, url) as proxy:
        for done, request in enumerate(requests, 1):
            send(url, request)
            direct, sampled = send(url, request), send(proxy.url, request)
            assert _comparable(sampled) == _comparable(direct), request
            assert proxy.records(done, seconds=300)[-1].outcome != "violation"


def _comparable(chunks):
    """Without ids and times, and with each choice's chunks together, since choices interleave by chance."""
    for chunk in chunks:
        for name in ("id", "created", "timings"):
            chunk.pop(name, None)
        (chunk.get("usage") or {}).pop("prompt_tokens_details", None)
    return sorted(chunks, key=lambda chunk: [choice["index"] for choice in chunk["choices"]])
