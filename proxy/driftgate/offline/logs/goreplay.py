"""GoReplay's recordings. Each record is a line with its type, id and time, then raw HTTP, then a separator.

Of the HTTP headers, only the two that say how the body is encoded are kept.
"""

import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import httptools

from driftgate.offline.logs.body import NOT_GENERATION, OTHER_GENERATION, may_generate, path_of, request
from driftgate.offline.logs.cursor import Cursor
from driftgate.offline.logs.field import endpoint_behind_gateway
from driftgate.offline.logs.parsing import CUT_BY_LOGGER, CUT_OFF, MAX_RECORD_BYTES, TOO_LARGE, decode, epoch
from driftgate.offline.logs.record import LoggedRequest, Problem, RecordError, Unusable

FIRST_LINE = re.compile(rb"([123]) [0-9a-f]{16,64} (\d{1,20})[ \t\d-]*\r*\n")

_SEPARATOR = "\n🐵🙈🙉".encode()
_REQUEST = b"1"  # the other types are responses
_MAX_HEAD_BYTES = 1 << 16
_END_OF_HEAD = re.compile(rb"\n\r*\n")
# Content-Length is wrong once an editor has changed the line endings, so the separator ends the body
# instead. An Upgrade header would stop the parser before the body.
_IGNORED_HEADERS = (b"content-length:", b"upgrade:")
_NAMES_A_PROMPT = re.compile(rb'"(messages|prompt)"\s*:')
_REQUEST_START = re.compile(rb"\n1 [0-9a-f]{16,64} \d{1,20}[ \t\d-]*\r*\n[A-Z]{3,7} ")
_NOT_HTTP = (Problem.MALFORMED, "The record is not a valid HTTP/1 request.")


class Payload(NamedTuple):
    line: int
    arrival: float | None
    http: bytes
    is_whole: bool  # false if the file ends before the separator


def payloads(cursor: Cursor) -> Iterator[Payload | Unusable]:
    """The recording's requests, without its responses."""
    while cursor.skip_blank():
        line, first = cursor.line, FIRST_LINE.match(cursor.peek_line(256))
        data = cursor.take_through(_SEPARATOR)
        for _ in _REQUEST_START.finditer(data or b""):
            yield Unusable(
                line, Problem.MALFORMED, "A request follows with no separator. Was the file recoded?"
            )
        if first is None:
            yield Unusable(
                line, Problem.MALFORMED, "The record does not start with GoReplay's type, id and time."
            )
        elif first[1] == _REQUEST and data is None:
            yield Unusable(line, *TOO_LARGE)
        elif first[1] == _REQUEST and data is not None:
            http = data[first.end() :].removesuffix(_SEPARATOR)
            yield Payload(line, epoch(first[2].decode()), http, data.endswith(_SEPARATOR))


def read(payload: Payload) -> LoggedRequest:
    try:
        message = _Request(payload.http)
        url = message.url.decode("latin-1")
        endpoint = endpoint_behind_gateway(message.method, url)
        body = message.body()
        if endpoint is None and not _NAMES_A_PROMPT.search(body):
            generates = may_generate(path_of(url), body.decode(errors="replace"))
            raise RecordError(*(OTHER_GENERATION if generates else NOT_GENERATION))
        return request(decode(body), payload.arrival, endpoint)
    except RecordError as error:
        if not payload.is_whole and error.reason in (Problem.MALFORMED, Problem.NO_BODY, Problem.TRUNCATED):
            raise RecordError(*CUT_OFF) from None
        raise


class _Request:
    """One HTTP request. The parser calls the methods whose names start with `on_`."""

    def __init__(self, http: bytes) -> None:
        self.url = b""
        self._chunked = self._complete = False
        self._compression = b"identity"
        self._chunks = bytearray()
        http = http.lstrip()
        if not (end := _END_OF_HEAD.search(http, 0, _MAX_HEAD_BYTES)):
            raise RecordError(Problem.MALFORMED, "The request's headers do not end within 64 KiB.")
        self._rest = http[end.end() :]
        self._parser = httptools.HttpRequestParser(self)
        self._parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)
        lines = [line.rstrip() for line in http[: end.start()].split(b"\n")]
        kept = [line for line in lines if not line.lower().startswith(_IGNORED_HEADERS)]
        self._feed(b"\r\n".join([*kept, b"", b""]), _NOT_HTTP)
        if not self.url:
            raise RecordError(*_NOT_HTTP)
        self.method = self._parser.get_method().decode()

    def body(self) -> bytes:
        if not self._chunked:
            return _unpack(self._rest, self._compression)
        self._feed(
            self._rest, (Problem.MALFORMED, "The body's chunks are damaged. Were line endings changed?")
        )
        if not self._complete:
            raise RecordError(*CUT_BY_LOGGER)
        return _unpack(bytes(self._chunks), self._compression)

    def _feed(self, data: bytes, problem: tuple[Problem, str]) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if not self._complete:
                raise RecordError(*problem) from None

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"transfer-encoding":
            self._chunked = value.lower().endswith(b"chunked")
        elif name.lower() == b"content-encoding":
            self._compression = value.lower()

    def on_body(self, chunk: bytes) -> None:
        self._chunks += chunk

    def on_message_complete(self) -> None:
        self._complete = True


def _unpack(body: bytes, compression: bytes) -> bytes:
    if compression in (b"", b"identity"):
        return body
    if compression not in (b"gzip", b"x-gzip", b"deflate"):
        raise RecordError(Problem.UNSUPPORTED, "The body is compressed, and not with gzip or deflate.")
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # 32 accepts a gzip or a zlib header
    try:
        body = unpacker.decompress(body, MAX_RECORD_BYTES + 1)
    except zlib.error:
        raise RecordError(
            Problem.MALFORMED, "The compressed body is damaged. Was it saved as text?"
        ) from None
    if len(body) > MAX_RECORD_BYTES:
        raise RecordError(*TOO_LARGE)
    if not unpacker.eof:
        raise RecordError(*CUT_BY_LOGGER)
    return body
