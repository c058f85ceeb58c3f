"""Which headers cross the proxy."""

import re
from collections.abc import Mapping

from multidict import CIMultiDict, CIMultiDictProxy

_HOP_BY_HOP = frozenset(
    ("connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade")
)

_IDENTIFIER = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_UNDECODED = {0xDC00 + byte: byte for byte in range(128, 256)}

MAX_HEADER_BYTES = 64 << 10
"""aiohttp's own limit of 8 KiB is less than some bearer tokens."""


def end_to_end(headers: CIMultiDictProxy[str], *also_drop: str) -> CIMultiDict[str]:
    """A copy, in order and with repeats, of the headers that are not about one connection."""
    named = {name.strip().lower() for value in headers.getall("Connection", ()) for name in value.split(",")}
    dropped = _HOP_BY_HOP.union(named, also_drop)
    return CIMultiDict(
        (name, _writable(value)) for name, value in headers.items() if name.lower() not in dropped
    )


def identifier(headers: Mapping[str, str], name: str) -> str | None:
    """A header's value, if it looks like an id. Anything else could be text that is not to be stored."""
    value = headers.get(name, "")
    return value if _IDENTIFIER.fullmatch(value) else None


def _writable(value: str) -> str:
    """aiohttp writes only UTF-8, and would drop any other byte.

    Those are passed on as their Latin-1 letters.
    """
    return value if value.isascii() else value.translate(_UNDECODED)
