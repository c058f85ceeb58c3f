"""What a recording holds, and what makes one of its items sound."""

import hashlib
import json
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from driftgate.evidence import Decoding, Served
from driftgate.wire.jsontext import Json
from driftgate.wire.request import Endpoint

TokenId = Annotated[int, Field(ge=0, lt=1 << 31)]
Logprob = Annotated[float, Field(le=1e-3, allow_inf_nan=False)]

MAX_MASS = 1.05

_SPECIAL = re.compile(r"<[^<>]+>|\[[A-Z_/]+\]")
_IGNORED = re.compile(r"[\s\ufffd]+")


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Origin(_Stored):
    """Who gave the replies."""

    identity: str
    version: str = ""
    models: tuple[str, ...] = ()
    run: str = ""
    source: Literal["server", "golden file"] = "server"
    stands_in_for: str | None = None
    """Set if this is not the real reference, but a transcription or another proxy for it."""

    @property
    def key(self) -> str:
        return digest(self.model_dump(mode="json"))[:16]

    @property
    def caveat(self) -> str | None:
        """What a verdict that rests on these replies must add."""
        if self.stands_in_for:
            return (
                f"The recorded replies are not the real reference's. They stand in for: {self.stands_in_for}"
            )
        if self.source == "golden file":
            return "The recorded replies come from a golden file, whose origin driftgate cannot check."
        return None


class Position(_Stored):
    token: TokenId
    piece: str = ""
    logprob: Logprob | None
    """None stands for NaN."""
    margin_1_2: float | None = None
    margin_6_7: float | None = None
    top: list[tuple[TokenId, Logprob]]


class Item(_Stored):
    """One prompt and its reply."""

    key: str
    server: str
    source: str
    endpoint: Endpoint
    request: dict[str, Any]
    model: str | None = None
    decoding: Decoding
    prompt_ids: Annotated[list[TokenId], Field(min_length=1)]
    text: str | None
    """None if it was not saved."""
    text_is: Literal["whole", "cut", "parsed"] = "whole"
    """A stop string cuts text and tokens at different places, and a parser takes markup out of the text."""
    rows: Annotated[list[Position], Field(min_length=1)]

    @property
    def served(self) -> Served:
        rows = [
            dict(each.top) | ({} if each.logprob is None else {each.token: each.logprob})
            for each in self.rows
        ]
        non_finite = tuple(at for at, each in enumerate(self.rows) if each.logprob is None)
        return Served(0, self.prompt_ids, [each.token for each in self.rows], rows, non_finite)


@dataclass(slots=True)
class Recording:
    name: str
    origin: Origin
    digest: str = ""
    left_out: dict[str, int] = field(default_factory=dict)
    """Requests that could not be recorded, by reason."""
    failed: int = 0
    """Those among them that the server failed, rather than refused."""
    _packed: dict[str, bytes] = field(default_factory=dict)

    def add(self, item: Item) -> None:
        """Items are kept compressed, since their rows take ten times the room as objects."""
        self._packed[item.key] = zlib.compress(json.dumps(item.model_dump()).encode(), 1)

    def __getitem__(self, key: str) -> Item:
        return Item.model_validate(json.loads(zlib.decompress(self._packed[key])))

    def __contains__(self, key: str) -> bool:
        return key in self._packed

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)


def digest(value: object) -> str:
    """Of the content, so that line endings and spacing do not matter."""
    return hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()


def request_key(endpoint: Endpoint, body: Json) -> str:
    return digest([endpoint, sorted(body.items(), key=lambda pair: pair[0])])[:16]


def unsound(item: Item) -> str | None:
    """What shows that the item's tokens, rows and text do not belong together, if anything."""
    for at, row in enumerate(item.rows):
        if row.logprob is None:
            continue
        listed = dict(row.top)
        if len(listed) != len(row.top):
            return f"the row at position {at} lists a token twice"
        if sum(map(math.exp, listed.values())) > MAX_MASS:
            return f"the row at position {at} has a mass over 1, so it does not hold logprobs"
        if listed.get(row.token, row.logprob) != row.logprob:
            return f"the token at position {at} has another logprob than its row gives it"
        heads = row.token in listed and row.logprob == max(listed.values())
        if item.decoding.greedy and not item.decoding.steered and not heads:
            return f"the token at position {at} does not head its row, though the reply is greedy"
    if item.text is not None and item.text_is != "parsed" and not _decodes(item, _IGNORED.sub("", item.text)):
        return "its tokens do not decode to its text"
    return None


def _decodes(item: Item, text: str) -> bool:
    """Engines leave special tokens out of the text, and differ on white space and broken characters."""
    done = 0
    for row in item.rows:
        piece = _IGNORED.sub("", row.piece)
        if text.startswith(piece, done):
            done += len(piece)
        elif not _SPECIAL.fullmatch(piece):
            return item.text_is == "cut" and piece.startswith(text[done:])
    return done == len(text) or item.text_is == "cut"
