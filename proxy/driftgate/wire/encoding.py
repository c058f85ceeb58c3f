"""A request body's content encoding."""

import gzip
import io
import zlib


def decoded_body(body: bytes, encoding: str, limit: int) -> bytes:
    """At most `limit` bytes of it. Raises ValueError if it is compressed by anything but gzip."""
    if encoding.lower() == "identity":
        return body
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError("the request is compressed, but not by gzip") from error
