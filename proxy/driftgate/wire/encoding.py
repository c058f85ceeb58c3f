"""A request body's content encoding."""

import zlib


def decoded_body(body: bytes, encoding: str, limit: int) -> bytes:
    """At most `limit` bytes of it. Raises ValueError if it is compressed by anything but gzip."""
    if encoding.lower() == "identity":
        return body
    try:
        return zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(body, limit)
    except zlib.error as error:
        raise ValueError("the request is compressed, but not by gzip") from error
