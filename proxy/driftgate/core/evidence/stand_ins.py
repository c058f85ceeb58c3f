"""Made-up ids ("stand-ins") for tokens whose real ids are not known."""

import zlib

STAND_IN = 1 << 31
"""No real token id is this large."""


def stand_in(piece: bytes) -> int:
    """Takes the place of an id, for a token that a server names only by its bytes."""
    return STAND_IN | zlib.crc32(piece)
