"""Which headers cross the proxy."""

from multidict import CIMultiDict, CIMultiDictProxy

_HOP_BY_HOP = frozenset(
    ("connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade")
)

MAX_HEADER_BYTES = 64 << 10
"""aiohttp's own limit of 8 KiB is less than some bearer tokens."""


def end_to_end(headers: CIMultiDictProxy[str], *also_drop: str) -> CIMultiDict[str]:
    """A copy, in order and with repeats, of the headers that are not about one connection."""
    named = {name.strip().lower() for value in headers.getall("Connection", ()) for name in value.split(",")}
    dropped = _HOP_BY_HOP.union(named, also_drop)
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)
