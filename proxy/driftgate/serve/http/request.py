"""Turns the bytes that a client sends into requests. httptools does the parsing, and there is no I/O here."""

from collections import deque
from contextlib import suppress
from urllib.parse import unquote

import httptools

from driftgate.core.wire.encoding import MAX_REQUEST_BYTES, decoded_body
from driftgate.engines.http.headers import MAX_HEADER_BYTES, Fields, head

MAX_HEADERS = 128

_SINGLE = frozenset(
    b"content-location content-range content-type etag host max-forwards server user-agent".split()
)
"""Headers that HTTP allows only once. Reject a repeat here, or the candidate is blamed for refusing it."""


class Request:
    """A request whose headers have arrived. Its body may still be arriving."""

    __slots__ = (
        "ended",
        "fields",
        "http_1_1",
        "keep_alive",
        "malformed",
        "method",
        "named",
        "parts",
        "path",
        "size",
        "target",
    )

    def __init__(
        self, method: bytes, target: bytes, fields: Fields, http_1_1: bool, keep_alive: bool
    ) -> None:
        self.method = method
        self.target = target if target[:1] == b"/" else _without_host(target)
        """The path and the query, exactly as the client quoted them."""
        self.path = unquote(self.target.partition(b"?")[0].partition(b"#")[0].decode("latin-1"))
        self.fields = fields
        self.named = {name.lower(): value for name, value in reversed(fields)}
        """The first value of each header, by name in lower case."""
        self.http_1_1 = http_1_1
        self.keep_alive = keep_alive
        self.parts: list[bytes] = []
        """The body so far. None of it is kept once it is over the parser's limit."""
        self.size = 0
        """Bytes of the body so far, kept or not."""
        self.ended = self.malformed = False

    def header(self, name: bytes, default: str = "") -> str:
        """`name` is in lower case."""
        return self.named[name].rstrip().decode(errors="surrogateescape") if name in self.named else default

    @property
    def encoding(self) -> str:
        return self.header(b"content-encoding", "identity").lower()

    def decoded(self, body: bytes) -> bytes:
        """The first `MAX_REQUEST_BYTES` of a gzip body, unpacked. Any other body comes back as it is."""
        with suppress(ValueError):
            return decoded_body(body, self.encoding, MAX_REQUEST_BYTES)
        return body

    @property
    def is_websocket(self) -> bool:
        return self.method == b"GET" and self.header(b"upgrade").lower() == "websocket"


def _without_host(target: bytes) -> bytes:
    """`http://host/path` becomes `/path`, since a client does not choose the server."""
    if b"://" in target:
        host_and_path, mark, query = target.partition(b"://")[2].partition(b"?")
        target = host_and_path.partition(b"/")[2] + mark + query
    return b"/" + target


class RequestParser:
    """Bytes that are not HTTP become a `malformed` request, so the error follows the earlier answers."""

    def __init__(self, max_body: int) -> None:
        self.requests: deque[Request] = deque()
        """Oldest first. Only the last can be incomplete."""
        self.unread = bytearray()
        """The bytes that followed a WebSocket or CONNECT request, such as a WebSocket's first frames."""
        self._max_body = max_body
        self._parser = httptools.HttpRequestParser(self)
        self._stopped = self._upgraded = False
        self._target = self._head_to_parse_again = b""
        self._fields: Fields = []
        self._reading: Request | None = None
        """The request whose body comes next."""
        self._unreported = 0
        """Bytes fed since httptools last reported a header or part of a body. It has no size limit itself."""

    def feed(self, data: bytes) -> None:
        if self._stopped:
            if self._upgraded:
                self.unread += data
            return
        self._unreported += len(data)
        rest: bytes | memoryview = data
        while rest:
            try:
                self._parser.feed_data(rest)
                break
            except httptools.HttpParserUpgrade as upgrade:
                rest = self._after_upgrade(memoryview(rest)[upgrade.args[0] :])
            except httptools.HttpParserError:
                self._reject()
                return
        if self._unreported > 2 * MAX_HEADER_BYTES:  # a header is reported only once the next has begun
            self._reject()

    def stop(self) -> None:
        """Drop whatever is fed from now on."""
        self._stopped, self._upgraded = True, False
        self.__dict__.pop("_parser", None)  # break the reference cycle with httptools' parser

    def _after_upgrade(self, rest: memoryview) -> memoryview:
        """httptools stops at any `Upgrade`, and skips the body. Returns what is still to be parsed."""
        again, self._head_to_parse_again = self._head_to_parse_again, b""
        if again:
            self._parser = httptools.HttpRequestParser(self)
            try:
                self._parser.feed_data(again)
                return rest
            except httptools.HttpParserError:
                self._reject()
        else:
            self._stopped = self._upgraded = True
            self.unread += rest
        return rest[:0]

    def _reject(self) -> None:
        if self._reading is None:
            self._reading = Request(b"GET", b"/", [], http_1_1=True, keep_alive=False)
            self.requests.append(self._reading)
        self._reading.malformed = True
        self.stop()

    def on_url(self, piece: bytes) -> None:
        self._target += piece
        if len(self._target) > MAX_HEADER_BYTES:
            raise ValueError("the target is too long")

    def on_header(self, name: bytes, value: bytes) -> None:
        """Trailers come here too. They count toward the limits, and are then dropped."""
        self._unreported = 0
        self._fields.append((name, value))
        if len(self._fields) > MAX_HEADERS or len(name) + len(value) > MAX_HEADER_BYTES:
            raise ValueError("the headers are too large")

    def on_headers_complete(self) -> None:
        parser, target, fields = self._parser, self._target, self._fields
        self._target, self._fields, self._unreported = b"", [], 0
        method, version = parser.get_method(), parser.get_http_version()
        request = Request(method, target, fields, version >= "1.1", parser.should_keep_alive())
        if len(request.named) < len(fields):
            single = [key for name, _ in fields if (key := name.lower()) in _SINGLE]
            if len(set(single)) < len(single):
                raise ValueError("a header is repeated")
        if parser.should_upgrade():
            if not (request.is_websocket or method == b"CONNECT"):  # an offer of HTTP/2, which is passed over
                kept = [field for field in fields if field[0].lower() != b"upgrade"]
                self._head_to_parse_again = head(b"%b %b HTTP/%b" % (method, target, version.encode()), kept)
                return
            request.keep_alive = False
        self._reading = request
        self.requests.append(request)

    def on_body(self, piece: bytes) -> None:
        request, self._unreported = self._reading, 0
        assert request is not None
        request.size += len(piece)
        if request.size <= self._max_body:
            request.parts.append(piece)
        else:
            request.parts.clear()

    def on_message_complete(self) -> None:
        if self._reading is not None:
            self._reading.ended, self._reading = True, None
        self._fields.clear()
