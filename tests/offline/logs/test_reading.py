import gzip
import io
import json
import pickle
import tracemalloc
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from driftgate.core.config import ConfigError
from driftgate.offline.logs import read_log, source
from driftgate.offline.logs.parsing import MAX_DEPTH, MAX_RECORD_BYTES

A, B, C = ({"prompt": text} for text in "abc")
REPLY = {"choices": []}


def har_entry(body):
    call = {
        "method": "POST",
        "url": "http://engine.example/v1/completions",
        "postData": {"text": json.dumps(body)},
    }
    return {"startedDateTime": "2026-03-02T09:00:00Z", "request": call}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    st.lists(st.text('"\\[]{},:\n\u2028 é雨'), min_size=1, max_size=4),
    st.sampled_from([None, 0, 1, "\t"]),
    st.sampled_from(["array", "sequence", "har", "pairs"]),
    st.integers(1, 9),
)
def test_layout_and_read_size_do_not_change_the_requests(read, monkeypatch, prompts, indent, layout, size):
    monkeypatch.setattr(source, "CHUNK_BYTES", size)
    bodies = [{"prompt": prompt, "stop": ["]"]} for prompt in prompts]
    documents = {
        "array": [bodies],
        "sequence": bodies,
        "har": [
            {"log": {"pages": [{"entries": [A]}], "entries": list(map(har_entry, bodies)), "comment": "x"}}
        ],
        "pairs": [[body, REPLY, {"prompt": "metadata"}] for body in bodies],
    }[layout]
    items = read("\n".join(json.dumps(each, indent=indent, ensure_ascii=False) for each in documents))
    assert [item.body for item in items] == bodies


@pytest.mark.parametrize(
    ("damaged", "reason"),
    [
        (b'{"prompt": "x', "cut_off"),
        (b'{"prompt": "\xe9\x9b', "cut_off"),
        (b'{"messages": [', "cut_off"),
        (b'{"stream": tr', "cut_off"),
        (b"{", "cut_off"),
        (b'mpt": "x"}', "not_json"),
        (b'{"prompt": "x",}', "not_json"),
        (b'{"prompt": "caf\xe9"}', "not_utf8"),
        (b'{"input": "x"}', "not_generation"),
        (b'{"messages": "x"}', "malformed"),
        (b'{"request": "{cut"}', "malformed"),
        (b'{"a":' * 100_000, "too_deep"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_damaged_line_is_reported_and_the_rest_go_on(outcomes, damaged, reason):
    data = b'%s\n{"prompt": "a"}\n\n%s\n{"prompt": "b"}' % (damaged, damaged)
    assert outcomes(data) == [(1, reason), (2, A), (4, reason), (5, B)]


def test_a_request_paired_with_an_error_is_still_read(outcomes):
    assert outcomes([[A, ["rate limit"]], {"request": B, "response": REPLY}]) == [(1, A), (2, B)]


def test_an_array_of_two_requests_is_not_a_pair(outcomes):
    assert outcomes([[A, B], [C]]) == [(1, A), (1, B), (2, C)]


def test_an_array_goes_on_after_a_record_that_lost_a_quote(outcomes):
    text = json.dumps([A, B, C], indent=2).replace('"b"', '"b')
    assert outcomes(text) == [(2, A), (5, "not_json"), (8, C)]


@pytest.mark.parametrize("end", ["", ", ", ', {"prom'])
def test_a_cut_off_array_keeps_its_records_and_says_so_once(outcomes, end):
    assert outcomes('[{"prompt": "a"}' + end) == [(1, A), (1, "cut_off")]


def test_a_document_is_read_after_a_comment_line(outcomes):
    assert outcomes("# exported\n" + json.dumps([A], indent=2)) == [(1, "not_json"), (3, A)]


def test_joined_files_may_each_start_with_a_byte_order_mark(outcomes):
    assert outcomes('\ufeff{"prompt": "a"}\n\ufeff{"prompt": "b"}\n') == [(1, A), (2, B)]


@pytest.mark.parametrize("layout", ["%s\n%s\n%s\n", "[%s,\n%s,\n%s]"])
def test_a_record_over_the_size_limit_is_skipped(outcomes, layout):
    large = '{"prompt": "%s"}' % ("x" * (MAX_RECORD_BYTES - 13))
    assert outcomes(layout % (json.dumps(A), large, json.dumps(B))) == [(1, A), (2, "too_large"), (3, B)]


def test_a_record_at_the_size_limit_is_read(read):
    [item] = read(['{"prompt": "%s"}' % ("x" * (MAX_RECORD_BYTES - 14))])
    assert len(item.body["prompt"]) == MAX_RECORD_BYTES - 14


@pytest.mark.parametrize("layout", ["%s\n%s\n", "[%s,\n%s]"])
def test_nesting_is_read_up_to_its_limit(outcomes, layout):
    deepest, too_deep = ('{"prompt": ' + "[" * n + "]" * n + "}" for n in (MAX_DEPTH - 1, MAX_DEPTH))
    assert outcomes(layout % (too_deep, deepest)) == [(1, "too_deep"), (2, json.loads(deepest))]


@pytest.mark.parametrize("layout", ["lines", "array", "har"])
def test_memory_does_not_grow_with_the_log(tmp_path, layout):
    bodies = [{"prompt": "x" * 50_000}] * 400
    documents = {
        "lines": bodies,
        "array": [bodies],
        "har": [{"log": {"entries": list(map(har_entry, bodies))}}],
    }
    path = tmp_path / "log"
    path.write_text("\n".join(map(json.dumps, documents[layout])))
    tracemalloc.start()
    try:
        assert sum(item.body == bodies[0] for item in read_log(path)) == 400
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_progress_rises_to_one(read):
    assert [item.progress for item in read([A, B, C, A])] == [0.25, 0.5, 0.75, 1]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_pipe_is_read_with_no_progress(monkeypatch, pack):
    monkeypatch.setattr(
        "sys.stdin", SimpleNamespace(buffer=io.BufferedReader(io.BytesIO(pack(b'{"prompt": "a"}\n'))))
    )
    assert [(item.body, item.progress) for item in read_log("-")] == [(A, None)]


@pytest.mark.parametrize("lost", [12, 24])
def test_a_cut_off_gzip_keeps_what_came_before_and_says_so_once(outcomes, lost):
    packed = gzip.compress(b'{"prompt": "a"}\n{"prompt": "b"}\n', compresslevel=0)
    assert outcomes(packed[:-lost]) == [(1, A), (2, "cut_off")]


def test_a_wrong_gzip_checksum_is_reported(outcomes):
    assert outcomes(gzip.compress(b'{"prompt": "a"}\n')[:-8] + bytes(8)) == [(1, A), (2, "damaged")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *((pickle.dumps([A], protocol), "pickle") for protocol in range(6)),
        (gzip.compress(pickle.dumps(A)), "pickle"),
        *((json.dumps(A).encode(name), "UTF-16") for name in ("utf-16", "utf-16-le", "utf-16-be")),
        (b"\x89PNG\r\n\x1a\n\x00\x00", "binary"),
        (b"PK\x03\x04", "zip"),
        (b"prompt,model\na,b\n", "neither JSON records nor"),
        (b'{"prompt": "a"}\r{"prompt": "b"}\r', "carriage return"),
        (b"[2026-03-02 09:00:00] Receive: obj=GenerateReqInput()\n", "log-requests-format json"),
        (b'{"log": "INFO\\n", "stream": "stdout"}', "docker logs"),
        (b'"id","traceId","type","input"\n', "Langfuse's CSV.*JSONL"),
        (b'{"driftgate_capture": 2}', "version 2.*Upgrade"),
    ],
)
def test_an_unusable_file_is_refused_with_its_name_and_cause(read, content, cause):
    with pytest.raises(ConfigError, match=f"log: .*{cause}"):
        read(content)


@pytest.mark.parametrize(("name", "cause"), [("missing", "No such file"), (".", "Is a directory")])
def test_a_path_that_is_not_a_file_is_refused(tmp_path, name, cause):
    with pytest.raises(ConfigError, match=cause):
        list(read_log(tmp_path / name))


def test_an_empty_file_has_no_records(read):
    assert read(b"") == read(b"\n\n") == read(b"[]") == []
