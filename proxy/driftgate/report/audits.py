"""The worst audits as a page shows them. However large a record is, what is taken from it is bounded."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from driftgate.evidence import Record, Row, top
from driftgate.ledger import Ledger
from driftgate.wire.credentials import without_credentials

SHOWN_TOKENS = 128
SHOWN_TURNS = 4
SHOWN_CHARACTERS = 1200
SHOWN_FINDINGS = 8
_ALTERNATIVES = 5
_NAME_CHARACTERS = 48


class Token(NamedTuple):
    position: int
    text: str
    candidate: float | None
    reference: float | None
    preferred: str | None = None
    """In a greedy reply, the reference's best token, if that is another."""

    @property
    def difference(self) -> float | None:
        if self.candidate is None or self.reference is None:
            return None
        return self.candidate - self.reference


class Alternative(NamedTuple):
    text: str
    candidate: float | None
    reference: float | None
    served: bool


@dataclass(frozen=True, slots=True)
class Content:
    """Everything that comes from a prompt or a reply, and so is not for every reader."""

    model: str
    turns: list[tuple[str, str]]
    """The end of the prompt: each turn's role and text."""
    earlier_turns: int
    tokens: list[Token]
    """Those around `worst`."""
    length: int
    worst: int
    alternatives: list[Alternative]
    """At `worst`."""


@dataclass(frozen=True, slots=True)
class Audit:
    record: Record
    """Without its content, and with its worst finding first."""
    content: Content | None


def look_up(ledger: Ledger, ids: Iterable[str]) -> dict[str, Audit]:
    """Those that were pruned or are damaged are left out. It blocks, and may raise `LedgerError`."""
    found = (record for each in ids for record, _ in ledger.find(each) if record.id == each)
    return {record.id: _audit(record) for record in found if record.findings}


def _audit(record: Record) -> Audit:
    findings = sorted(record.findings, key=lambda each: -each.severity)[:SHOWN_FINDINGS]
    bare, content = replace(record, content=None, choices=[], findings=findings), None
    if record.content:
        with suppress(
            LookupError, TypeError, ValueError, AttributeError, RecursionError
        ):  # the ledger does not check it
            content = _content(record.content, bare)
    return Audit(bare, content)


def _content(stored: dict[str, Any], record: Record) -> Content:
    finding, turns = record.findings[0], _turns(without_credentials(stored["request"]))
    kept: dict[str, Any] = next((each for each in stored["choices"] if each["index"] == finding.choice), {})
    ids, pieces, names = kept.get("token_ids", []), kept.get("pieces", []), kept.get("names", {})
    worst = 0 if finding.check == "prompt" else max(0, min(finding.position, len(ids) - 1))

    def name(token: int) -> str:
        return str(names.get(str(token), f"#{token}"))[:_NAME_CHARACTERS]

    def rows(at: int) -> tuple[Row, Row]:
        mine = kept["rows"][at] if at < len(kept["rows"]) else {}
        return _row(mine), _row(kept["reference_rows"].get(str(at), {}))

    start = max(0, min(worst - SHOWN_TOKENS // 2, len(ids) - SHOWN_TOKENS))
    tokens = []
    for at, token in enumerate(ids[start : start + SHOWN_TOKENS], start):
        candidate, reference = rows(at)
        best = max(reference, key=reference.__getitem__, default=token)
        left = record.traits.greedy and reference.get(best) != reference.get(token)
        text = pieces[at][:_NAME_CHARACTERS] if at < len(pieces) else name(token)
        tokens.append(
            Token(at, text, candidate.get(token), reference.get(token), name(best) if left else None)
        )
    alternatives = []
    if ids and finding.check != "prompt":
        candidate, reference = rows(worst)
        alternatives = [
            Alternative(name(token), candidate.get(token), reference.get(token), token == ids[worst])
            for token in dict.fromkeys(
                [*top(reference, _ALTERNATIVES), *top(candidate, _ALTERNATIVES), ids[worst]]
            )
        ]
    shown = [(role[:_NAME_CHARACTERS], _cut(text)) for role, text in turns[-SHOWN_TURNS:]]
    return Content(
        _cut(stored["model"]), shown, len(turns) - len(shown), tokens, len(ids), worst, alternatives
    )


def _turns(request: str) -> list[tuple[str, str]]:
    """A chat's messages, a completion's prompt, or else the request as it came."""
    with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):
        body = msgspec.json.decode(request)
        if "messages" in body:
            return [(str(each["role"]), _text(each.get("content") or each)) for each in body["messages"]]
        return [("prompt", _text(body["prompt"]))]
    return [("request", request)]


def _text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _cut(text: str) -> str:
    if (over := len(text) - SHOWN_CHARACTERS) <= 0:
        return text
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n[{over:,} characters left out]\n{text[-half:]}"


def _row(stored: dict[str, float]) -> Row:
    return {int(token): float(logprob) for token, logprob in stored.items()}
