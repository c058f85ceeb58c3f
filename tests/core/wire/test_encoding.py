import gzip
import zlib

import pytest

from driftgate.core.wire.encoding import decoded_body

PACKED = gzip.compress(b"abcdef")


@pytest.mark.parametrize(
    ("body", "limit", "expected"),
    [
        (PACKED, 100, b"abcdef"),
        (PACKED + PACKED + bytes(8), 100, b"abcdefabcdef"),
        (gzip.compress(bytes(100_000)), 1000, bytes(1000)),
        (b"", 100, b""),
    ],
    ids=["one member", "two members and padding", "over the limit", "empty"],
)
def test_gzip_is_unpacked_up_to_the_limit(body, limit, expected):
    assert decoded_body(body, "GZIP", limit) == expected


@pytest.mark.parametrize(
    "body",
    [PACKED[:-3], PACKED[:-8] + bytes(8), PACKED + b"junk", zlib.compress(b"a"), gzip.compress(b"") * 17],
    ids=["cut", "bad checksum", "junk after it", "deflate", "many members"],
)
def test_anything_else_is_refused(body):
    with pytest.raises(ValueError, match="not by gzip"):
        decoded_body(body, "gzip", 1000)
