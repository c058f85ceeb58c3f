"""Audits as they are shown. For a page they are cut to a bounded size, however large their records are."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from driftgate.core.evidence import Record, Row, top
from driftgate.core.wire.credentials import without_credentials
from driftgate.runs.ledger import Ledger, StoredRun, search
from driftgate.runs.report.delivery import DELIVERY_CHECKS, Delivery, delivery_of
from driftgate.runs.report.turns import MALFORMED, Passage, delivered_passages, prompt_turns

SHOWN_TOKENS = 128
SHOWN_TURNS = 4
SHOWN_CHARACTERS = 1200
SHOWN_FINDINGS = 8
SHOWN_ALTERNATIVES = 5
_NAME_CHARACTERS = 48
_NEAREST_TOKENS = 11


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
    turns: list[Passage]
    """The end of the prompt: each turn's role and text."""
    earlier_turns: int
    delivered: list[Passage]
    tokens: list[Token]
    """The reply's tokens around the `worst` position."""
    length: int
    worst: int
    alternatives: list[Alternative]
    """Each server's most likely tokens at the `worst` position."""
    delivery: Delivery | None = None
    """Set only if a finding is about the delivered text, reasoning or tool calls."""

    @property
    def nearest(self) -> list[Token]:
        """The few tokens around the `worst` position."""
        return self.tokens[_around(self.worst - self.tokens[0].position, _NEAREST_TOKENS, len(self.tokens))]


@dataclass(frozen=True, slots=True)
class Audit:
    record: Record
    """The record without its content, with only the choice that is shown, and its worst finding first."""
    content: Content | None
    has_content: bool


def exported(record: Record, run: StoredRun, position: int, with_content: bool) -> dict[str, Any]:
    """An audit to export as JSON. Credentials are removed, since older ledgers hold requests with them."""
    content = record.content if with_content else None
    content = content and content | {"request": without_credentials(str(content.get("request")))}
    return {"run": run.as_json, "position": position, "audit": replace(record, content=content)}


def look_up(ledger: Ledger, ids: Iterable[str]) -> dict[str, Audit]:
    """Load audits by id, leaving out deleted and damaged ones. This blocks, and may raise `LedgerError`."""
    found = (one.record for each in ids for one in search.by_audit_id(ledger, each) if one.record.id == each)
    return {record.id: audit_of(record) for record in found if record.findings}


def audit_of(record: Record) -> Audit:
    findings = sorted(record.findings, key=lambda each: -each.severity)[:SHOWN_FINDINGS]
    choices = [each for each in record.choices if not findings or each.index == findings[0].choice][:1]
    bare, content = replace(record, content=None, choices=choices, findings=findings), None
    if record.content:
        with suppress(*MALFORMED):
            content = _content(record.content, bare)
    return Audit(bare, content, bool(record.content))


def _content(stored: dict[str, Any], record: Record) -> Content:
    finding = next(iter(record.findings), None)
    turns = prompt_turns(record.traits.endpoint, without_credentials(stored["request"]))
    kept: dict[str, Any] = next(
        (each for each in stored["choices"] if not finding or each["index"] == finding.choice), {}
    )
    ids, pieces, names = kept.get("token_ids", []), kept.get("pieces", []), kept.get("names", {})
    # The position in a prompt or delivery finding is not an index into the reply's tokens.
    of_tokens = finding and finding.check not in ("prompt", *DELIVERY_CHECKS)
    delivery = delivery_of(kept) if any(each.check in DELIVERY_CHECKS for each in record.findings) else None
    worst = max(0, min(finding.position, len(ids) - 1)) if finding and of_tokens else 0

    def name(token: int) -> str:
        return str(names.get(str(token), f"#{token}"))[:_NAME_CHARACTERS]

    def rows(at: int) -> tuple[Row, Row]:
        candidate = kept["rows"][at] if at < len(kept["rows"]) else {}
        return parse_row(candidate), parse_row(kept["reference_rows"].get(str(at), {}))

    tokens, window = [], _around(worst, SHOWN_TOKENS, len(ids))
    for at, token in enumerate(ids[window], window.start):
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
    got = [(label, _shorten(text)) for label, text in delivered_passages(stored, kept)[:SHOWN_FINDINGS]]
    model, earlier = _shorten(stored["model"]), len(turns) - len(shown)
    return Content(model, shown, earlier, got, tokens, len(ids), worst, alternatives, delivery)


def _around(position: int, size: int, length: int) -> slice:
    start = max(0, min(position - size // 2, length - size))
    return slice(start, start + size)


def tokens_to_compare(reference: Row, candidate: Row, served: int) -> list[int]:
    """The tokens to show at one position: each server's most likely ones, and the served one."""
    return list(
        dict.fromkeys([*top(reference, SHOWN_ALTERNATIVES), *top(candidate, SHOWN_ALTERNATIVES), served])
    )


def _shorten(text: str) -> str:
    if (over := len(text) - SHOWN_CHARACTERS) <= 0:
        return text
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n[{over:,} characters left out]\n{text[-half:]}"


def parse_row(stored: dict[str, float]) -> Row:
    return {int(token): float(logprob) for token, logprob in stored.items()}
