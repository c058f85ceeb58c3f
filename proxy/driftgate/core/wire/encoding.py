"""The content encodings of requests and replies."""

import zlib
from collections.abc import Iterator
from contextlib import suppress

MAX_REQUEST_BYTES = 8 << 20
"""A larger request is not parsed: it would stall other streams, and is too long to score anyway."""
INFLATABLE = (b"gzip", b"deflate")

_INFLATED_AT_ONCE = 64 << 10
_MAX_MEMBERS = 16
"""A gzip body may be several compressed pieces ("members") in a row. Clients usually send one."""
_GZIP = zlib.MAX_WBITS | 16
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def decoded_body(body: bytes, encoding: str, limit: int) -> bytes:
    """The body, decompressed to at most `limit` bytes. Raises ValueError for any compression but gzip."""
    if encoding.lower() == "identity" or not body:
        return body
    # Bytes and members that unpack to nothing still take time, so both are limited too.
    unpacked, rest = b"", body[: 2 * limit]
    with suppress(zlib.error):
        for _ in range(_MAX_MEMBERS):
            member = zlib.decompressobj(_GZIP)
            unpacked += member.decompress(rest, limit - len(unpacked))
            rest = member.unused_data.lstrip(b"\0")
            if len(unpacked) == limit or (member.eof and not rest):
                return unpacked
            if not member.eof:
                break
    raise ValueError("the request is compressed, but not by gzip")


class Inflater:
    """Unpacks a reply as it comes, a bounded part at a time."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)

    @property
    def ended(self) -> bool:
        return self._member.eof

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """Raises ValueError if the data is damaged."""
        part = b""
        while chunk or len(part) == _INFLATED_AT_ONCE:
            if self._member.eof and chunk:  # gzip may have several members
                self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                part = self._member.decompress(chunk, _INFLATED_AT_ONCE)
            except zlib.error as error:
                raise ValueError("the reply is not valid gzip") from error
            if part:
                yield part
            chunk = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
