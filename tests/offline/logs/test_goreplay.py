import gzip
import json
import zlib

import pytest

from driftgate.offline.logs import source
from driftgate.offline.logs.parsing import MAX_RECORD_BYTES

BODY = {"prompt": "three monkeys: 🐵🙈🙉"}
TEXT = json.dumps(BODY, indent=1, ensure_ascii=False).encode()
CHUNKED = b"Transfer-Encoding: chunked"


def record(body=TEXT, *headers, start=b"POST /v1/completions?key=secret HTTP/1.1", kind=1):
    length = [] if CHUNKED in headers else [b"Content-Length: %d" % len(body)]
    head = b"\r\n".join([start, b"Authorization: Bearer secret", *length, *headers])
    return b"%d %s 1772442000000000000 0\n%s\r\n\r\n%s\n%s\n" % (
        kind,
        b"ab" * 12,
        head,
        body,
        "🐵🙈🙉".encode(),
    )


def in_chunks(data):
    return b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in (data[:9], data[9:], b""))


CASES = {
    "plain": (record(), BODY),
    "chunked": (record(in_chunks(TEXT), CHUNKED), BODY),
    "gzip in chunks": (record(in_chunks(gzip.compress(TEXT)), CHUNKED, b"content-encoding: GZIP"), BODY),
    "deflate": (record(zlib.compress(TEXT), b"Content-Encoding: deflate"), BODY),
    "offer of HTTP/2": (record(in_chunks(TEXT), CHUNKED, b"Connection: Upgrade", b"Upgrade: h2c"), BODY),
    "health check": (record(b"", start=b"GET /health HTTP/1.1"), "not_generation"),
    "an engine's own route": (record(b'{"text": "a"}', start=b"POST /generate HTTP/1.1"), "unsupported"),
    "another service": (
        record(b'{"duration": "1d"}', start=b"POST /key/generate HTTP/1.1"),
        "not_generation",
    ),
    "no body": (record(b""), "no_body"),
    "lost packet": (record(TEXT[:12]), "truncated"),
    "lost chunk": (record(in_chunks(TEXT)[:20], CHUNKED), "truncated"),
    "bad chunk": (record(b"zz\r\n", CHUNKED), "malformed"),
    "bad gzip": (record(TEXT, b"Content-Encoding: gzip"), "malformed"),
    "brotli": (record(TEXT, b"Content-Encoding: br"), "unsupported"),
    "not HTTP": (record(start=b"\x16\x03\x01"), "malformed"),
    "endless headers": (record(TEXT, b"A: " + b"a" * 70_000), "malformed"),
    "unpacks too far": (
        record(gzip.compress(bytes(MAX_RECORD_BYTES + 1)), b"Content-Encoding: gzip"),
        "too_large",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_request_is_read_or_reported_and_the_next_goes_on(outcomes, case):
    data, expected = CASES[case]
    assert outcomes(data + record()) == [(1, expected), (data.count(b"\n") + 1, BODY)]


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
@pytest.mark.parametrize("size", [1, 5, 4096])
def test_line_endings_and_read_size_do_not_change_a_body_of_several_lines(read, monkeypatch, ending, size):
    monkeypatch.setattr(source, "CHUNK_BYTES", size)
    data = (record() * 2).replace(b"\r\n", b"\n").replace(b"\n", ending)
    assert [item.body for item in read(data)] == [BODY, BODY]


def test_size_spoils_a_request_but_no_response_matters(read):
    large = b"x" * (MAX_RECORD_BYTES + 200_000)
    too_large, item = read(record(large, kind=2) + record(large) + record())
    assert (too_large.reason, item.body) == ("too_large", BODY)


def test_a_recording_that_stops_inside_a_request_says_so(outcomes):
    assert outcomes(record()[:-40]) == outcomes(record()[:70]) == [(1, "cut_off")]


def test_no_credential_leaves_the_reader(read):
    assert "secret" not in repr(read(b"".join(data for data, _ in CASES.values())))
