"""Which headers cross the proxy. They are passed on as bytes, never decoded."""

from collections.abc import Iterable

Fields = list[tuple[bytes, bytes]]

HOP_BY_HOP = frozenset(b"connection keep-alive proxy-connection te trailer transfer-encoding upgrade".split())

MAX_HEADER_BYTES = 64 << 10
"""The usual limit of 8 KiB is less than some bearer tokens."""


def hop_by_hop(connection: Iterable[bytes]) -> frozenset[bytes]:
    """The names of the hop-by-hop headers, given the values of the `Connection` headers."""
    return HOP_BY_HOP.union(name.strip().lower() for value in connection for name in value.split(b","))


def end_to_end(fields: Iterable[tuple[bytes, bytes]], dropped: frozenset[bytes]) -> Fields:
    """The headers to pass on, in their order and with their repeats."""
    kept, connection = [], []
    for field in fields:
        name = field[0].lower()
        if name not in dropped:
            kept.append(field)
        elif name == b"connection" and field[1].lower() not in (b"keep-alive", b"close"):
            connection.append(field[1])
    return end_to_end(kept, hop_by_hop(connection)) if connection else kept


def head(first_line: bytes, fields: Fields) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, fields), b"\r\n"])
