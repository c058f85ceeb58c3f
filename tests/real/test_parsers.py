"""Real parsers: vLLM's on text that a grammar forces, and vLLM's and llama.cpp's on a model's own calls."""

import json
import random
from collections import Counter

import pytest

from driftgate.core.apis.asked import asked
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks import delivery
from driftgate.core.evidence import Delivered, Served, Transcript
from driftgate.core.policy import load_policy
from driftgate.core.verdict import Situation, Tally, statement
from tests.real.traffic import chat, through_proxy
from tests.support.calls import MARKUPS, TOOLS, hermes

CALLS = (
    [("pay", {"to": "Ann", "amount": 8422})],
    [("pay", {"to": "007", "note": '    x = "1"\n'}), ("refund", {"to": "Zoë", "amount": -3})],
    [("refund", {})],
)


def forced(text, stream, number=0):
    forcing = {"structured_outputs": {"choice": [text]}}
    return chat(f"{number}. Say: {text}", tools=TOOLS, stream=stream, max_tokens=200, extra_body=forcing)


def verdict_on(records):
    tally = Tally(load_policy("default"))
    for record in records:
        tally.add(record)
    return statement(tally, Situation(0))


def shown(records):
    print(
        *(
            (each.outcome, each.detail, each.unverified, [f.message for f in each.findings])
            for each in records
        ),
        sep="\n",
    )
    return records


@pytest.mark.vllm
@pytest.mark.parametrize("markup", ["hermes", "qwen3_coder", "pythonic"])
def test_stock_parsers_are_not_blamed(request, tmp_path, markup):
    server = request.getfixturevalue(f"vllm_{markup}")
    texts = [MARKUPS[markup](calls) for calls in CALLS] + ["No call is needed."]
    texts += ["I will pay. " + texts[0]] * (markup != "pythonic")
    if markup == "qwen3_coder":  # this server has a reasoning parser too
        texts = [f"<think>Let me see.</think>{text}" for text in texts]
    requests = [forced(text, stream) for text in texts for stream in (False, True)]
    replies, records = through_proxy(tmp_path, server, server, "--keep-content", "all", requests=requests)
    assert {(each.outcome, each.unverified) for each in shown(records)} == {("clean", ())}
    assert all(key in json.dumps(replies) for key in ('"name": "refund"', '"reasoning"'))
    assert all(parser_free_fault(each) is None for each in records)


def parser_free_fault(record):
    """What the check that needs no parser makes of the same reply."""
    kept, body = record.content["choices"][0], json.loads(record.content["request"])
    seen = Delivered(**kept["delivered"] | {"calls": tuple(map(tuple, kept["delivered"]["calls"]))})
    served = Served(0, kept["prompt_ids"], kept["token_ids"], [])
    wanted = asked(GenerationRequest("chat", body))
    return delivery.fault_in(Transcript(served, asked=wanted, delivered=seen, decoded=kept["written"]))


HERMES_FAULTS = [
    '<tool_call>\n{"arguments": {"to": "a"}, "name": "pay"}\n</tool_call>',
    '<tool_call>\n{"arguments": {"name": "x"}, "name": "pay"}\n</tool_call>',
]


@pytest.mark.vllm
@pytest.mark.parametrize("shared", [False, True])
def test_the_two_faults_of_the_hermes_stream_parser_are_found(
    tmp_path, vllm_hermes, vllm_hermes_twin, shared
):
    reference = vllm_hermes_twin if shared else vllm_hermes
    requests = [forced(text, stream=True) for text in HERMES_FAULTS]
    _, records = through_proxy(tmp_path, vllm_hermes, reference, requests=requests)
    assert {(finding.measure, finding.shared) for each in shown(records) for finding in each.findings} == {
        ("count of tool calls whose arguments the parser broke", shared),
        ("count of tool calls with a changed name", shared),
    }
    assert sum(verdict_on(records)["shared"].values()) == 2 * shared


@pytest.mark.vllm
@pytest.mark.parametrize("reference", ["vllm_hermes", "vllm_hermes_twin"])
def test_the_wrong_tool_call_parser_fails(request, tmp_path, vllm_pythonic, reference):
    requests = [forced(hermes(CALLS[0]), number % 2 == 1, number) for number in range(5)]
    _, records = through_proxy(tmp_path, vllm_pythonic, request.getfixturevalue(reference), requests=requests)
    verdict = verdict_on(shown(records))
    assert (verdict["verdict"], "parser" in verdict["suggestion"]) == ("fail", True)


WEATHER = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
CITIES = "Oslo Lima Cairo Tromsø Kyoto Perth Quito Accra Porto Hanoi Leeds Tunis Turin Sofia Dakar".split()  # noqa: SIM905


def own_calls():
    """Half are streamed, and a third are sampled. One in ten requires a call."""
    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
    for number in range(60):
        city, days = CITIES[number % len(CITIES)], random.Random(number).randint(2, 9) + number // 15 * 8
        fields = {"stream": number % 2 == 1, "temperature": 0.7 * (number % 3 == 0), "seed": number}
        fields |= {"tool_choice": "required"} if number % 10 in (4, 9) and number % 20 < 10 else {}
        yield chat(f"Weather in {city} for {days} days?", tools=tools, max_tokens=80, **fields)


@pytest.mark.parametrize(
    "server",
    [
        pytest.param("vllm_granite", marks=pytest.mark.vllm),
        pytest.param("llamacpp_granite", marks=pytest.mark.llamacpp),
    ],
)
def test_a_models_own_calls_are_clean(request, tmp_path, server):
    pair = request.getfixturevalue(server), request.getfixturevalue(f"{server}_twin")
    replies, records = through_proxy(tmp_path, *pair, "--keep-content", "all", requests=list(own_calls()))
    with_calls = sum('"name": "weather"' in json.dumps(reply) for reply in replies)
    print(with_calls, "have calls;", Counter(name for each in records for name in each.choices[0].measures))
    print(Counter(each.unverified for each in records))
    shown([each for each in records if each.outcome != "clean"])
    for record in (each for each in records if each.findings):
        # vLLM's granite parser really delivers nothing of a required call that is streamed.
        assert all(finding.shared for finding in record.findings)
        assert not any(record.content["choices"][0]["delivered"][part] for part in ("content", "calls"))
    assert sum(each.outcome == "clean" for each in records) >= 57
    assert with_calls >= 45


@pytest.mark.llamacpp
def test_streamed_reasoning_on_llamacpp_is_clean(tmp_path, llamacpp_granite):
    """The model has no thoughts of its own, so it is shown two."""
    turns = [
        "2+2?",
        "<think>Two and two make four.</think>4",
        "3+5?",
        "<think>Three and five make eight.</think>8",
    ]
    shown_turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    requests = [
        chat(
            "",
            messages=[*shown_turns, {"role": "user", "content": "4+3?"}],
            stream=True,
            temperature=heat,
            seed=1,
        )
        for heat in (0, 0.7)
    ]
    replies, records = through_proxy(tmp_path, llamacpp_granite, llamacpp_granite, requests=requests)
    assert all("reasoning_content" in json.dumps(reply) for reply in replies)
    assert {(each.outcome, each.unverified) for each in shown(records)} == {("clean", ())}
