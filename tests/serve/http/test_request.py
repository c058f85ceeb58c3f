"""The same bytes give the same requests, however they are cut into reads."""

import pytest

from driftgate.engines.http.headers import MAX_HEADER_BYTES
from driftgate.serve.http.request import MAX_HEADERS, RequestParser

GET = b"GET /x HTTP/1.1\r\nHost: x\r\n\r\n"
POST = b"POST /x HTTP/1.1\r\nHost: x\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
OFFER = POST + b"Connection: Upgrade\r\nUpgrade: h2c\r\n"
WEBSOCKET = b"GET /x HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: WebSocket\r\n\r\n"
MALFORMED = "malformed"


def parsed(data, step=None, max_body=100):
    parser, step = RequestParser(max_body), step or len(data)
    for start in range(0, len(data), step):
        parser.feed(data[start : start + step])
    return parser


def bodies(parser):
    assert all(each.ended != each.malformed for each in parser.requests)
    return [MALFORMED if each.malformed else b"".join(each.parts) for each in parser.requests]


@pytest.mark.parametrize("step", [None, 1, 7])
@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (POST + b"Content-Length: 3\r\n\r\none" + GET, [b"one", b""]),
        (CHUNKED + b"1;note=a\r\no\r\n2\r\nne\r\n0\r\nTrailer: x\r\n\r\n" + GET, [b"one", b""]),
        ((OFFER + b"Content-Length: 3\r\n\r\none") * 3 + GET, [b"one"] * 3 + [b""]),
        (OFFER + b"Transfer-Encoding: chunked\r\n\r\n3\r\none\r\n0\r\n\r\n" + GET, [b"one", b""]),
        (GET + b"\x16\x03\x01\x02\x00" + GET, [b"", MALFORMED]),
        (CHUNKED + b"1\r\no\r\nzz\r\n" + GET, [MALFORMED]),
        (POST + b"Content-Length: 3\r\nContent-Length: 4\r\n\r\none" + GET, [MALFORMED]),
        (POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n" + GET, [MALFORMED]),
        (OFFER + b"Transfer-Encoding: gzip\r\n\r\n" + GET, [MALFORMED]),
        (GET + POST + b"Content-Type: a\r\ncontent-type: a\r\n\r\n" + GET, [b"", MALFORMED]),
        (POST + b"Cookie: a\r\nCookie: b\r\n\r\n" + GET, [b"", b""]),
        (POST + b"A: b\nContent-Length: 3\r\n\r\none", [MALFORMED]),
    ],
)
def test_where_each_request_ends(data, expected, step):
    assert bodies(parsed(data, step)) == expected


def test_a_trailer_is_no_header_of_its_own_request_or_of_the_next():
    requests = parsed(CHUNKED + b"0\r\nAuthorization: x\r\n\r\n" + GET).requests
    assert [list(each.named) for each in requests] == [[b"transfer-encoding", b"host"], [b"host"]]


@pytest.mark.parametrize("step", [None, 1])
def test_what_follows_a_websocket_s_opening_is_kept_unread(step):
    parser = parsed(WEBSOCKET + GET, step)
    (request,) = parser.requests
    assert (request.is_websocket, request.keep_alive, parser.unread) == (True, False, GET)


@pytest.mark.parametrize(
    ("sent", "target", "path"),
    [
        (b"/v1/chat/%63ompletions?a=%2F", b"/v1/chat/%63ompletions?a=%2F", "/v1/chat/completions"),
        (b"/v1/completions#x", b"/v1/completions#x", "/v1/completions"),
        (b"http://elsewhere:1/v1/models?a=/b", b"/v1/models?a=/b", "/v1/models"),
        (b"http://elsewhere?a=/b", b"/?a=/b", "/"),
        (b"/a?to=http://b/c", b"/a?to=http://b/c", "/a"),
    ],
)
def test_the_target_keeps_its_quoting_and_loses_its_host(sent, target, path):
    (request,) = parsed(b"GET %b HTTP/1.1\r\n\r\n" % sent).requests
    assert (request.target, request.path) == (target, path)


@pytest.mark.parametrize("step", [None, 4096])
@pytest.mark.parametrize(("beyond", "expected"), [(0, b""), (1, MALFORMED)])
def test_the_limits_on_a_head(beyond, expected, step):
    heads = [
        b"GET /x HTTP/1.1\r\n" + b"A: b\r\n" * (MAX_HEADERS + beyond),
        b"GET /x HTTP/1.1\r\n" + b"A: %b\r\n" % (b"b" * (MAX_HEADER_BYTES - 1 + beyond)) * 3,
        b"GET /%b HTTP/1.1\r\nA: %b\r\n"
        % (b"x" * (MAX_HEADER_BYTES - 1 + beyond), b"b" * (MAX_HEADER_BYTES - 1)),
    ]
    assert [bodies(parsed(each + b"\r\n", step)) for each in heads] == [[expected]] * 3


@pytest.mark.parametrize("start", [POST + b"A: ", POST, CHUNKED + b"1;", CHUNKED + b"0\r\nA: "])
def test_a_line_that_never_ends_is_refused(start):
    assert bodies(parsed(start + b"a" * 3 * MAX_HEADER_BYTES, 4096)) == [MALFORMED]


def test_a_body_past_the_limit_is_counted_and_not_kept():
    (request,) = parsed(CHUNKED + b"3c\r\n%b\r\n" % (b"a" * 60) * 9).requests
    assert (request.size, request.parts) == (540, [])
