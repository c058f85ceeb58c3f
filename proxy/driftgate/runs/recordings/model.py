"""What a recording holds, and the check that a recorded reply is consistent with itself."""

import hashlib
import json
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from driftgate.core.apis import Endpoint
from driftgate.core.config import bad_value
from driftgate.core.evidence import Decoding, Served
from driftgate.core.wire.jsontext import Json

TokenId = Annotated[int, Field(ge=0, lt=1 << 31)]
Logprob = Annotated[float, Field(le=1e-3, allow_inf_nan=False)]

MAX_MASS = 1.05  # the most that a row's probabilities may sum to, allowing for rounding

_SPECIAL = re.compile(r"<[^<>]+>|\[[A-Z_/]+\]")
_IGNORED = re.compile(r"[\s\ufffd]+")


class Origin(BaseModel, frozen=True):
    """The server, or the golden file, that the replies came from."""

    identity: str
    version: str = ""
    models: tuple[str, ...] = ()
    run: str = ""
    source: Literal["server", "golden file"] = "server"
    stands_in_for: str | None = None
    """Names the real reference, if the replies come from a substitute for it."""

    @property
    def key(self) -> str:
        return digest(self.model_dump(mode="json"))[:16]

    @property
    def caveat(self) -> str | None:
        """A warning to show with any verdict that is based on these replies."""
        if self.stands_in_for:
            return (
                f"The recorded replies are not the real reference's. They stand in for: {self.stands_in_for}"
            )
        if self.source == "golden file":
            return "The recorded replies come from a golden file, whose origin driftgate cannot check."
        return None


class Position(BaseModel, frozen=True):
    token: TokenId
    piece: str = ""
    logprob: Logprob | None  # None stands for NaN
    margin_1_2: float | None = None
    margin_6_7: float | None = None
    top: list[tuple[TokenId, Logprob]]


class Item(BaseModel, frozen=True):
    """One prompt and its reply."""

    key: str
    server: str
    source: str
    endpoint: Endpoint
    request: dict[str, Any]
    model: str | None = None
    decoding: Decoding
    prompt_ids: Annotated[list[TokenId], Field(min_length=1)]
    text: str | None  # None in a golden file, which saves only tokens
    text_is: Literal["whole", "cut", "parsed"] = "whole"
    """Why the text may differ from the tokens: a stop string "cut" it, or markup was "parsed" out of it."""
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
    left_out: dict[str, int] = field(default_factory=dict)  # requests that were not recorded, by reason
    failed: int = 0  # how many of `left_out` the server failed on, rather than refused
    _packed: dict[str, bytes] = field(default_factory=dict)

    def add(self, item: Item) -> None:
        """Keep the item compressed. As Python objects, its rows would take ten times the memory."""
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
    """The SHA-256 of a JSON value in compact form, so that spacing and line endings do not matter."""
    return hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()


def request_key(endpoint: Endpoint, body: Json) -> str:
    return digest([endpoint, sorted(body.items(), key=lambda pair: pair[0])])[:16]


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))} {bad_value(first)}" if first["loc"] else first["msg"]


def inconsistency(item: Item) -> str | None:
    """Describe how the item's tokens, rows and text contradict each other, or return None if they agree."""
    for at, row in enumerate(item.rows):
        if row.logprob is None:
            continue
        listed = dict(row.top)
        if len(listed) != len(row.top):
            return f"the row at position {at} lists a token twice"
        if sum(map(math.exp, listed.values())) > MAX_MASS:
            return f"the row at position {at} has probabilities that sum to over 1, so it is not logprobs"
        if listed.get(row.token, row.logprob) != row.logprob:
            return f"the token at position {at} has a logprob that differs from the one in its row"
        likeliest = row.token in listed and row.logprob == max(listed.values())
        if item.decoding.greedy and not item.decoding.steered and not likeliest:
            return f"the token at position {at} is not the likeliest in its row, though the reply is greedy"
    if item.text is not None and item.text_is != "parsed" and not _decodes(item, _IGNORED.sub("", item.text)):
        return "its tokens do not decode to its text"
    return None


def _decodes(item: Item, text: str) -> bool:
    """Whether the tokens spell `text`, apart from special tokens, white space and broken characters."""
    done = 0
    for row in item.rows:
        piece = _IGNORED.sub("", row.piece)
        if text.startswith(piece, done):
            done += len(piece)
        elif not _SPECIAL.fullmatch(piece):
            return item.text_is == "cut" and piece.startswith(text[done:])
    return done == len(text) or item.text_is == "cut"
