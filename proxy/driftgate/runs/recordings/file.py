"""The recording file: JSON Lines, with a header, one line for each item, and a closing line."""

import json
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, count
from pathlib import Path
from typing import Any, Self, TextIO

from pydantic import BaseModel, ValidationError

from driftgate.core.config import ConfigError, printable
from driftgate.core.wire.jsontext import Json, dump
from driftgate.runs.recordings.golden import read_golden
from driftgate.runs.recordings.model import Item, Origin, Recording, digest, first_problem, inconsistency

VERSION = 1
MAX_LINE_CHARACTERS = 256 << 20

_ABOUT = {
    "layout": "JSON Lines: this header, one line for each request, and a closing line that lists them.",
    "request": "As sent: greedy and unstreamed. `key` names it, and `server` is a digest of `origin`.",
    "rows": "Row i is the distribution that the reply's token i was picked from. Logprobs are raw, in nats.",
    "top": "[token id, logprob], best first. margin_1_2 and margin_6_7 are the gaps between those ranks.",
    "piece": "The text that the token adds. A character of several tokens comes with the last of them.",
    "digests": "SHA-256 of the compact ASCII JSON of the tokens, the text, and the item without `digests`.",
    "digest": "In the closing line: the same, of the header and that line, which holds every item's digest.",
}


class _Closing(BaseModel):
    items: dict[str, str]
    left_out: dict[str, int]
    failed: int
    digest: str


def _digests(item: Item) -> dict[str, str]:
    parts = {"tokens": [row.token for row in item.rows], "text": item.text, "item": item.model_dump()}
    return {name: digest(part) for name, part in parts.items()}


class RecordingWriter:
    """Writes to `path`.partial, and renames that to `path` only in `finish`."""

    def __init__(self, path: Path, origin: Origin, top_k: int) -> None:
        self.items: dict[str, str] = {}
        self._path = path
        self._partial = path.with_name(path.name + ".partial")
        self._header: Json = {
            "driftgate_recording": VERSION,
            "id": uuid.uuid4().hex,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "top_k": top_k,
            "origin": origin.model_dump(mode="json"),
            "about": _ABOUT,
        }

    def __enter__(self) -> Self:
        self._partial.touch(0o600)  # for its owner only, because it holds prompts
        self._file = self._partial.open("wb")
        self._file.write(dump(self._header) + b"\n")
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._file.close()
        finally:
            self._partial.unlink(missing_ok=True)

    def write(self, item: Item) -> None:
        digests = _digests(item)
        self.items[item.key] = digests["item"]
        self._file.write(dump(item.model_dump() | {"digests": digests}) + b"\n")

    def finish(self, left_out: dict[str, int], failed: int) -> str:
        closing = {"items": self.items, "left_out": left_out, "failed": failed}
        whole = digest([self._header, closing])
        self._file.write(dump(closing | {"digest": whole}) + b"\n")
        self._file.close()
        self._partial.replace(self._path)
        return whole


def open_recording(path: str | Path) -> Recording:
    """Read and check a whole recording or golden file. Raises ConfigError if any part is wrong."""
    name = printable(str(path))
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            lines = _lines(name, file)
            first = next(lines, (0, ""))[1]
            if '"driftgate_recording"' not in first[:10_000]:
                return read_golden(name, first + file.read(MAX_LINE_CHARACTERS))
            return _read(name, _objects(name, chain([(1, first)], lines)))
    except OSError as error:
        raise ConfigError(f"{name}: cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{name}: not UTF-8 text. If it is compressed, unpack it first.") from error


def _lines(name: str, file: TextIO) -> Iterator[tuple[int, str]]:
    for number in count(1):
        line = file.readline(MAX_LINE_CHARACTERS)
        if len(line) == MAX_LINE_CHARACTERS:
            raise ConfigError(f"{name}:{number}: the line is over the limit of 256 MiB")
        if not line:
            return
        if line.strip():
            yield number, line


def _objects(name: str, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Json]]:
    for number, line in lines:
        try:
            yield number, {**json.loads(line)}
        except (ValueError, TypeError, RecursionError) as error:
            raise ConfigError(f"{name}:{number}: the line is cut off, or is not a JSON object") from error


def _read(name: str, lines: Iterator[tuple[int, Json]]) -> Recording:
    number, header = next(lines)
    if (version := header.get("driftgate_recording")) != VERSION:
        raise ConfigError(
            f"{name}: a recording of version {version!r:.20}, and this release reads version {VERSION}"
        )
    try:
        recording = Recording(name, Origin.model_validate(header.get("origin")))
        found: dict[str, str] = {}
        for number, line in lines:
            if "items" in line:
                _close(recording, header, _Closing.model_validate(line), found)
                if extra := next(lines, None):
                    raise ConfigError(f"{name}:{extra[0]}: text after the closing line. Were files joined?")
                return recording
            item = Item.model_validate(line)
            digests = _digests(item)
            if problem := _problem(recording, item, line.get("digests"), digests):
                raise ConfigError(f"{name}:{number}: {problem}")
            recording.add(item)
            found[item.key] = digests["item"]
    except ValidationError as error:
        raise ConfigError(f"{name}:{number}: {first_problem(error)}") from error
    raise ConfigError(f"{name}: the closing line is missing, so the file was cut off")


def _problem(recording: Recording, item: Item, saved: Any, digests: dict[str, str]) -> str | None:
    if item.server != recording.origin.key:
        return "foreign identity: this reply is not from the server that the header names"
    if item.key in recording:
        return f"doubled request: the request from {printable(item.source)} appears twice"
    saved = saved if isinstance(saved, dict) else {}
    for part, what in (("tokens", "changed token"), ("text", "changed text"), ("item", "changed content")):
        if saved.get(part) != digests[part]:
            return f"{what}: {inconsistency(item) or 'the reply does not match its saved digest'}"
    problem = inconsistency(item)
    return problem and f"inconsistent reply: {problem}"


def _close(recording: Recording, header: Json, closing: _Closing, found: dict[str, str]) -> None:
    name = recording.name
    if missing := closing.items.keys() - found.keys():
        raise ConfigError(
            f"{name}: dropped request: {len(missing)} of the {len(closing.items)} recorded are not there"
        )
    if found != closing.items:
        raise ConfigError(f"{name}: the file holds replies that its closing line does not list")
    if digest([header, closing.model_dump(exclude={"digest"})]) != closing.digest:
        raise ConfigError(f"{name}: the digest does not match, so the header or the closing line was changed")
    recording.digest, recording.left_out, recording.failed = closing.digest, closing.left_out, closing.failed
