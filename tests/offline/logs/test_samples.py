import gzip
import json
import re
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from driftgate.core.config import ConfigError
from driftgate.offline.logs import LoggedRequest, read_log
from tests.support.paths import DATA

SAMPLES = DATA / "logs"
TIME = 1772442000.0
VLLM_TIME = (60 * 24 + 9) * 3600
ASK = {"role": "user", "content": "Name one use for a brass hinge."}
HINGE = {"model": "demo-8b", "messages": [ASK], "temperature": 0.7, "max_tokens": 32}
RAIN = {"model": "demo-8b", "prompt": "Three words for rain: pluie, 雨,", "temperature": 0, "max_tokens": 8}
BY_IDS = {
    "prompt": [1, 40, 511, 92, 307, 28, 9, 774, 865, 13, 2, 41],
    "repetition_penalty": 1.0,
    "temperature": 0.7,
    "top_p": 1.0,
    "top_k": 0,
    "max_tokens": 32,
}
FOLLOW_UP = [
    ASK,
    {"role": "assistant", "content": "Hanging a cupboard door."},
    {"role": "user", "content": "And another?"},
]
EXPECTED = {
    "driftgate-capture.jsonl": [
        (1, "chat", HINGE, TIME),
        (2, "completions", RAIN | {"stream": True}, TIME + 0.25),
    ],
    "bare-requests.jsonl": [(1, "chat", HINGE, None), (2, "completions", RAIN | {"stream": True}, None)],
    "request-response-pairs.jsonl": [(1, "chat", HINGE, None)],
    "openai-batch-input.jsonl": [(1, "chat", HINGE, None), (2, "completions", RAIN, None)],
    "litellm-standard.jsonl": [(1, "chat", HINGE | {"stream": False}, TIME)],
    "litellm-spend-logs.jsonl": [(1, "chat", HINGE | {"model": "workshop-chat"}, TIME), (2, "truncated")],
    "sharegpt.json": [(2, "chat", {"messages": [ASK]}, None), (2, "chat", {"messages": FOLLOW_UP}, None)],
    "vllm-requests-legacy.log": [(1, "completions", BY_IDS, VLLM_TIME)],
    "vllm-requests.log": [(1, "completions", BY_IDS, VLLM_TIME), (4, "chat", HINGE, VLLM_TIME)],
    "sglang-requests.jsonl": [(1, "chat", HINGE | {"n": 1, "stream": False, "logprobs": False}, TIME + 1e-4)],
    "capture.har": [(9, "chat", HINGE, TIME)],
    "nginx-access.jsonl": [(1, "chat", HINGE, TIME), (2, "no_body")],
    "envoy-access.jsonl": [(1, "chat", HINGE, TIME)],
    "helicone.jsonl": [(1, "chat", HINGE, TIME)],
    "langfuse-observations.jsonl": [(1, "chat", HINGE, TIME)],
    "otel-genai.jsonl": [(1, "chat", HINGE, TIME)],
    "otel-span-attributes.jsonl": [
        (
            line,
            "chat",
            {"model": "toy", "messages": [{"role": "user", "content": text}], "temperature": 0.5},
            None,
        )
        for line, text in ((1, "How deep is the pond?"), (2, "How wide is the gate?"))
    ],
    "goreplay.gor": [(1, "chat", HINGE, TIME)],
}
ACCESS_LOGS = ("nginx-access.jsonl", "envoy-access.jsonl", "helicone.jsonl")
SAVED = {
    "as it is": lambda data: data,
    "with a byte order mark": lambda data: b"\xef\xbb\xbf" + data,
    "with CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "with CRLF, changed only where it was LF": lambda data: re.sub(rb"\r?\n", b"\r\n", data),
    "with LF": lambda data: data.replace(b"\r\n", b"\n"),
    "with blanks at the end": lambda data: data + b"\n \n",
    "after copy and truncate": lambda data: bytes(100) + data,
    "as gzip": gzip.compress,
    "as two gzip members": lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:]),
}


def brief(item):
    if isinstance(item, LoggedRequest):
        return item.line, item.endpoint, item.body, item.arrival
    return item.line, item.reason


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", EXPECTED)
def test_a_sample_gives_its_requests_with_their_keys_in_order(read, name, saved):
    items = read(SAVED[saved]((SAMPLES / name).read_bytes()))
    assert [brief(item) for item in items] == EXPECTED[name]
    assert [list(item.body) for item in items if isinstance(item, LoggedRequest)] == [
        list(each[2]) for each in EXPECTED[name] if len(each) == 4
    ]


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize("name", [name for name in EXPECTED if name.endswith(".jsonl")])
def test_a_sample_gives_the_same_requests_as_one_array(read, name, indent):
    records = [json.loads(line) for line in (SAMPLES / name).read_bytes().splitlines()]
    items = read(json.dumps(records, indent=indent))
    assert [brief(item)[1:] for item in items] == [each[1:] for each in EXPECTED[name]]


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.endswith((".jsonl", ".gor"))])
def test_blank_lines_and_a_missing_last_line_ending_change_only_the_line_numbers(read, name):
    end = "🙉\n".encode() if name.endswith(".gor") else b"\n"
    items = read(b"\n" + (SAMPLES / name).read_bytes().replace(end, end + b"\n \r\n").rstrip())
    assert [brief(item)[1:] for item in items] == [each[1:] for each in EXPECTED[name]]


@pytest.mark.parametrize("name", ACCESS_LOGS)
def test_naming_the_body_field_gives_the_same_as_leaving_it_to_be_found(name):
    assert [brief(item) for item in read_log(SAMPLES / name, body_field="request_body")] == EXPECTED[name]


def test_batch_output_is_refused_with_advice():
    with pytest.raises(ConfigError, match=r"output\.jsonl: .*Batch output.*input file"):
        list(read_log(SAMPLES / "openai-batch-output.jsonl"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(st.sampled_from(list(EXPECTED)), st.integers(1, 1700))
def test_a_log_cut_anywhere_gives_no_request_that_it_did_not_hold(read, name, size):
    with suppress(ConfigError):
        for item in read((SAMPLES / name).read_bytes()[:size]):
            assert not isinstance(item, LoggedRequest) or brief(item) in EXPECTED[name]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(
    st.sampled_from(list(EXPECTED)),
    st.integers(0, 900),
    st.integers(0, 20),
    st.lists(st.sampled_from(b"[]{}\"'\\,:\n\x00\xff(1"), max_size=3),
)
def test_damage_is_explained_without_quoting_the_log(read, name, at, lost, noise):
    data = (SAMPLES / name).read_bytes()
    with suppress(ConfigError):
        for item in read(data[:at] + bytes(noise) + data[at + lost :]):
            assert isinstance(item, LoggedRequest) or "hinge" not in item.detail
