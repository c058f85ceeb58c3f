"""Loads the worst audits for a page, cut to a bounded size however large their records are."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from driftgate.core.evidence import Record, Row, top
from driftgate.core.wire.credentials import without_credentials
from driftgate.runs.ledger import Ledger
from driftgate.runs.report.delivery import DELIVERY_CHECKS, Delivery, delivery_of

SHOWN_TOKENS = 128
SHOWN_TURNS = 4
SHOWN_CHARACTERS = 1200
SHOWN_FINDINGS = 8
SHOWN_ALTERNATIVES = 5
_NAME_CHARACTERS = 48
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError)
"""What reading malformed content can raise. The ledger does not validate the content that it stores."""


class Token(NamedTuple):
    position: int
    text: str
    candidate: float | None
    reference: float | None
    preferred: str | None = None
    """In a greedy reply, the reference's most likely token, if it differs from the served one."""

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
    """All that comes from a prompt or a reply. It is private, so a page shows it only if allowed."""

    model: str
    turns: list[tuple[str, str]]
    """The end of the prompt: each turn's role and text."""
    earlier_turns: int
    tokens: list[Token]
    """The reply's tokens around the `worst` position."""
    length: int
    worst: int
    alternatives: list[Alternative]
    """Each server's most likely tokens at the `worst` position."""
    delivery: Delivery | None = None
    """Only for a finding about the text, the reasoning or the calls."""


@dataclass(frozen=True, slots=True)
class Audit:
    record: Record
    """The record without its content and choices, and with its worst finding first."""
    content: Content | None


def look_up(ledger: Ledger, ids: Iterable[str]) -> dict[str, Audit]:
    """Load audits by id, leaving out deleted and damaged ones. This blocks, and may raise `LedgerError`."""
    found = (record for each in ids for record, _ in ledger.find(each) if record.id == each)
    return {record.id: _audit(record) for record in found if record.findings}


def _audit(record: Record) -> Audit:
    findings = sorted(record.findings, key=lambda each: -each.severity)[:SHOWN_FINDINGS]
    bare, content = replace(record, content=None, choices=[], findings=findings), None
    if record.content:
        with suppress(*_MALFORMED):
            content = _content(record.content, bare)
    return Audit(bare, content)


def _content(stored: dict[str, Any], record: Record) -> Content:
    finding, turns = record.findings[0], _turns(without_credentials(stored["request"]))
    kept: dict[str, Any] = next((each for each in stored["choices"] if each["index"] == finding.choice), {})
    ids, pieces, names = kept.get("token_ids", []), kept.get("pieces", []), kept.get("names", {})
    of_tokens = finding.check not in ("prompt", *DELIVERY_CHECKS)  # the others count other positions
    delivery = delivery_of(kept) if any(each.check in DELIVERY_CHECKS for each in record.findings) else None
    worst = 0 if not of_tokens else max(0, min(finding.position, len(ids) - 1))

    def name(token: int) -> str:
        return str(names.get(str(token), f"#{token}"))[:_NAME_CHARACTERS]

    def rows(at: int) -> tuple[Row, Row]:
        candidate = kept["rows"][at] if at < len(kept["rows"]) else {}
        return parse_row(candidate), parse_row(kept["reference_rows"].get(str(at), {}))

    start = max(0, min(worst - SHOWN_TOKENS // 2, len(ids) - SHOWN_TOKENS))
    tokens = []
    for at, token in enumerate(ids[start : start + SHOWN_TOKENS], start):
        candidate, reference = rows(at)
        best = max(reference, key=reference.__getitem__, default=token)
        differs = record.traits.greedy and reference.get(best) != reference.get(token)
        preferred = name(best) if differs else None
        text = pieces[at][:_NAME_CHARACTERS] if at < len(pieces) else name(token)
        tokens.append(Token(at, text, candidate.get(token), reference.get(token), preferred))
    alternatives = []
    if ids and of_tokens:
        candidate, reference = rows(worst)
        alternatives = [
            Alternative(name(token), candidate.get(token), reference.get(token), token == ids[worst])
            for token in tokens_to_compare(reference, candidate, ids[worst])
        ]
    shown = [(role[:_NAME_CHARACTERS], _shorten(text)) for role, text in turns[-SHOWN_TURNS:]]
    model = _shorten(stored["model"])
    return Content(model, shown, len(turns) - len(shown), tokens, len(ids), worst, alternatives, delivery)


def tokens_to_compare(reference: Row, candidate: Row, served: int) -> list[int]:
    """The tokens to show at one position: each server's most likely ones, and the served one."""
    return list(
        dict.fromkeys([*top(reference, SHOWN_ALTERNATIVES), *top(candidate, SHOWN_ALTERNATIVES), served])
    )


def _turns(request: str) -> list[tuple[str, str]]:
    """A chat's messages, a completion's prompt, or else the whole request, as (role, text) pairs."""
    with suppress(*_MALFORMED):
        body = msgspec.json.decode(request)
        if "messages" in body:
            return [(str(each["role"]), _text(each.get("content") or each)) for each in body["messages"]]
        return [("prompt", _text(body["prompt"]))]
    return [("request", request)]


def _text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _shorten(text: str) -> str:
    if (over := len(text) - SHOWN_CHARACTERS) <= 0:
        return text
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n[{over:,} characters left out]\n{text[-half:]}"


def parse_row(stored: dict[str, float]) -> Row:
    return {int(token): float(logprob) for token, logprob in stored.items()}
